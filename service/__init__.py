"""The command line, the HTTP API and the embedded API: all that turns text into requests."""
