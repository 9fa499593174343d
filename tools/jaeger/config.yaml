# Jaeger 2 with OTLP in, memory as storage, and every port on loopback. `run` sets the variables.
service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
  telemetry:
    metrics:
      level: none # Any other level opens one more port.
    logs:
      level: error

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 127.0.0.1:${env:JAEGER_OTLP_GRPC_PORT}
      http:
        endpoint: 127.0.0.1:${env:JAEGER_OTLP_HTTP_PORT}

exporters:
  jaeger_storage_exporter:
    trace_storage: memory

extensions:
  jaeger_storage:
    backends:
      memory:
        memory:
          max_traces: 100000 # The oldest go first. Every exported step is a trace.
  jaeger_query:
    storage:
      traces: memory
    http:
      endpoint: 127.0.0.1:${env:JAEGER_UI_PORT}
    grpc:
      endpoint: 127.0.0.1:0 # Unused, but it cannot be turned off, and defaults to every interface.
    ui:
      assets_path: "${env:JAEGER_UI_ASSETS:-}"
    enable_tracing: false # Otherwise Jaeger traces its own queries.
