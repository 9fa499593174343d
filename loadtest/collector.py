"""Receives a server's spans over OTLP, and sums the kernels' times in them."""

import contextlib
import http.server
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

BETWEEN = "between kernels"


@dataclass(frozen=True)
class Collector:
    """The variables that make a server export to it, and the batches of spans that have come."""

    variables: dict[str, str]
    batches: list[bytes]

    def decode_step(self) -> dict[str, float]:
        """Mean seconds by kernel, over the steps without a prompt. Needs --trace-detail kernel."""
        spans = [
            (span, {attribute.key: attribute.value for attribute in span.attributes})
            for batch in self.batches
            for resource in ExportTraceServiceRequest.FromString(batch).resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]
        steps = {
            span.span_id: (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
            for span, attributes in spans
            if span.name == "engine.step"
            and not attributes["tailrace.step.prompt_tokens"].int_value
        }
        totals: defaultdict[str, float] = defaultdict(float)
        for span, attributes in spans:
            if span.parent_span_id in steps:
                totals[span.name] += attributes["tailrace.kernel.seconds"].double_value
        totals[BETWEEN] = sum(steps.values()) - sum(totals.values())
        return {name: total / len(steps) for name, total in totals.items()}


@contextlib.contextmanager
def collecting() -> Iterator[Collector]:
    """The collector shares the server's cores, so it parses nothing until it is asked to."""
    batches: list[bytes] = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                batches.append(body)
            self.send_response_only(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "OTEL_BSP_SCHEDULE_DELAY": "500",  # So that spans are exported soon after their work.
        }
        try:
            yield Collector(variables, batches)
        finally:
            server.shutdown()
