# Jaeger without Go: docker compose -f tools/jaeger/compose.yaml up
#
# Start the server with the variables below, and open http://127.0.0.1:16686.
#   OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318
#   OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf
#   OTEL_METRICS_EXPORTER=none
name: tailrace-jaeger
services:
  jaeger:
    image: jaegertracing/jaeger:2.12.0
    environment:
      JAEGER_LISTEN_HOST: 0.0.0.0 # Inside the container. The host publishes on loopback only.
    ports:
      - 127.0.0.1:${JAEGER_UI_PORT:-16686}:16686
      - 127.0.0.1:${JAEGER_OTLP_GRPC_PORT:-4317}:4317
      - 127.0.0.1:${JAEGER_OTLP_HTTP_PORT:-4318}:4318
