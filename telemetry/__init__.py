"""OpenTelemetry set-up, and the records that spans are made from."""
