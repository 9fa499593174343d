"""Builds the exporters that the standard OTEL_* variables ask for.

Each exporter reads its own endpoint and headers from the environment.
"""

import importlib
import os
import sys
import threading
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, Literal

from opentelemetry.sdk.metrics.export import ConsoleMetricExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import (
    BatchSpanProcessor,
    ConsoleSpanExporter,
    SpanExporter,
    SpanExportResult,
)

_PACKAGES = {"grpc": "grpc", "http/protobuf": "http"}
_LINKS_AT_A_TIME = 20_000  # Links in one export. A gRPC collector accepts at most 4 MiB.
_CLASSES = {
    "TRACES": (ConsoleSpanExporter, "trace_exporter", "OTLPSpanExporter"),
    "METRICS": (ConsoleMetricExporter, "metric_exporter", "OTLPMetricExporter"),
}


def setting(*variables: str) -> str:
    return next(filter(None, (os.environ.get(name, "").strip() for name in variables)), "")


def _count(variable: str, default: int) -> int:
    if not (value := setting(variable) or str(default)).isdecimal():
        raise ValueError(f"{variable} is {value!r}, but must be a whole number")
    return int(value)


def resource() -> Resource:
    ours = Resource.create({"service.name": "tailrace", "service.version": version("tailrace")})
    return ours.merge(OTELResourceDetector().detect())


def exporters(signal: Literal["TRACES", "METRICS"]) -> list[Any]:
    """Builds one signal's exporters. Raises ValueError if a variable has an unsupported value."""

    def otlp(name: str) -> str:
        return setting(f"OTEL_EXPORTER_OTLP_{signal}_{name}", f"OTEL_EXPORTER_OTLP_{name}")

    names = setting(f"OTEL_{signal}_EXPORTER").lower() or "otlp" * bool(otlp("ENDPOINT"))
    if setting("OTEL_SDK_DISABLED").lower() == "true":
        return []
    console, module, kind = _CLASSES[signal]
    made = []
    for name in dict.fromkeys(names.replace(",", " ").split()):
        if name == "console":
            made.append(console(out=sys.stdout))
        elif name == "otlp":
            if (protocol := otlp("PROTOCOL").lower() or "http/protobuf") not in _PACKAGES:
                raise ValueError(f"the OTLP protocol is {protocol!r}; use http/protobuf or grpc")
            path = f"opentelemetry.exporter.otlp.proto.{_PACKAGES[protocol]}.{module}"
            options = {}
            # The gRPC exporter refuses the value "none", so it is passed as an option.
            if protocol == "grpc" and otlp("COMPRESSION").lower() == "none":
                options["compression"] = importlib.import_module("grpc").Compression.NoCompression
            made.append(getattr(importlib.import_module(path), kind)(**options))
        elif name != "none" and (signal, name) != ("METRICS", "prometheus"):
            raise ValueError(f"OTEL_{signal}_EXPORTER has {name!r}; use otlp, console or none")
    return made


class _Tally(SpanExporter):
    """Wraps an exporter to count its spans, and to split batches that have too many links."""

    def __init__(self, exporter: SpanExporter) -> None:
        self.exported = self.dropped = self.queued = 0
        self.lock = threading.Lock()
        self._exporter = exporter

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        if len(spans) > 1 and sum(len(span.links) for span in spans) > _LINKS_AT_A_TIME:
            self.export(spans[: len(spans) // 2])
            return self.export(spans[len(spans) // 2 :])
        result = SpanExportResult.FAILURE
        try:
            result = self._exporter.export(spans)
        finally:
            with self.lock:
                self.queued -= len(spans)
                self.exported += len(spans) * (result is SpanExportResult.SUCCESS)
                self.dropped += len(spans) * (result is not SpanExportResult.SUCCESS)
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()


class CountingProcessor(BatchSpanProcessor):
    """A batch processor that counts the spans dropped from a full queue, as the SDK's does not."""

    def __init__(self, exporter: SpanExporter) -> None:
        self.tally = _Tally(exporter)
        self._most = _count("OTEL_BSP_MAX_QUEUE_SIZE", 8192)
        batch = _count("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", min(512, self._most))
        super().__init__(self.tally, self._most, max_export_batch_size=batch)

    def on_end(self, span: ReadableSpan) -> None:
        if not (span.context and span.context.trace_flags.sampled):
            return
        with self.tally.lock:
            if self.tally.queued >= self._most:
                self.tally.dropped += 1
                return
            self.tally.queued += 1
        super().on_end(span)
