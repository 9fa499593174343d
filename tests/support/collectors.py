"""OTLP collectors on loopback."""

import contextlib
import http.server
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from unittest import mock

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as metric_services
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as trace_services

from tests.support.servers import mocking


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


def seconds(span):
    return (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9


@dataclass
class Collector:
    env: dict = field(default_factory=dict)
    headers: dict = field(default_factory=dict)
    services: set = field(default_factory=set)
    spans: list = field(default_factory=list)
    metrics: dict = field(default_factory=dict)

    def take(self, request, headers):
        self.headers |= {name.lower(): value for name, value in headers}
        for batch in getattr(request, "resource_spans", ()):
            self.services.add(attributes(batch.resource)["service.name"])
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        for batch in getattr(request, "resource_metrics", ()):
            self.metrics |= {m.name: m for scope in batch.scope_metrics for m in scope.metrics}

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def children(self, parent):
        return [span for span in self.spans if span.parent_span_id == parent.span_id]

    @property
    def requests(self):
        """In order of arrival."""
        found = (span for span in self.spans if "tailrace.outcome" in attributes(span))
        return sorted(found, key=lambda span: span.start_time_unix_nano)


@contextlib.contextmanager
def _over_http(collector):
    kinds = {
        "/v1/traces": traces.ExportTraceServiceRequest,
        "/v1/metrics": metrics.ExportMetricsServiceRequest,
    }

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.take(kinds[self.path].FromString(body), self.headers.items())
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with mocking(Handler, http.server.HTTPServer) as port:
        yield port


@contextlib.contextmanager
def _over_grpc(collector):
    class Servicer:
        def __init__(self, response):
            self.response = response

        def Export(self, request, context):
            collector.take(request, context.invocation_metadata())
            return self.response

    server = grpc.server(ThreadPoolExecutor(1))
    trace_services.add_TraceServiceServicer_to_server(
        Servicer(traces.ExportTraceServiceResponse()), server
    )
    metric_services.add_MetricsServiceServicer_to_server(
        Servicer(metrics.ExportMetricsServiceResponse()), server
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield port
    finally:
        server.stop(0).wait()


@contextlib.contextmanager
def collecting(protocol="http/protobuf"):
    """A server in this process waits for it to take the last spans, however long that takes."""
    collector = Collector({"OTEL_EXPORTER_OTLP_TIMEOUT": "120"})
    with (
        (_over_grpc if protocol == "grpc" else _over_http)(collector) as port,
        mock.patch("tailrace.service.otel._FLUSH_SECONDS", 120),
    ):
        collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{port}"
        if protocol == "grpc":
            collector.env["OTEL_EXPORTER_OTLP_PROTOCOL"] = protocol
        yield collector
