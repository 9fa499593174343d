"""Exports spans by OTLP, from a thread of its own, as the standard OTEL_* variables say."""

import logging
import os
import queue
import threading
from typing import Self

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from tailrace.telemetry.records import RequestRecord
from tailrace.telemetry.spans import emit_request

_log = logging.getLogger(__name__)
_BACKLOG = 4096
_FLUSH_SECONDS = 3


class TracingError(Exception):
    """The OTEL_* variables ask for something that can't be done."""


def _otlp_setting(name: str) -> str | None:
    variables = (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, map(os.environ.get, variables)), None)


def _exporter() -> SpanExporter:
    """The exporters read the endpoint, headers and the rest by themselves."""
    protocol = _otlp_setting("PROTOCOL") or "http/protobuf"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter()
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter()
    raise TracingError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}; use http/protobuf or grpc")


class Tracing:
    @classmethod
    def from_environment(cls) -> Self | None:
        wanted = _otlp_setting("ENDPOINT") and os.environ.get("OTEL_TRACES_EXPORTER") != "none"
        try:
            return cls(_exporter()) if wanted else None
        except ValueError as error:
            raise TracingError(f"an OTEL_* variable is not valid: {error}") from None

    def __init__(self, exporter: SpanExporter) -> None:
        resource = Resource.create({SERVICE_NAME: "tailrace"})
        # Not the global provider, which belongs to a program that embeds the engine.
        self._provider = TracerProvider(
            resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._records: queue.SimpleQueue[RequestRecord | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tailrace-tracing", daemon=True)
        self._thread.start()

    def record(self, record: RequestRecord) -> None:
        """Never blocks."""
        if self._records.qsize() < _BACKLOG:
            self._records.put(record)
        else:
            _log.warning("dropped the trace of %s: %d are waiting", record.id, _BACKLOG)

    def close(self) -> None:
        self._records.put(None)
        self._thread.join(_FLUSH_SECONDS)
        if self._thread.is_alive():
            _log.warning("the collector did not take the last spans within %d s", _FLUSH_SECONDS)

    def _run(self) -> None:
        tracer = self._provider.get_tracer("tailrace")
        while record := self._records.get():
            emit_request(tracer, record)
        self._provider.shutdown()
