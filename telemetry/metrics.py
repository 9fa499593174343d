"""Publishes metrics over OTLP and to Prometheus, reading the engine's counters at collection."""

import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import Histogram, Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from prometheus_client import CollectorRegistry, generate_latest

from tailrace.telemetry.exporters import exporters, resource
from tailrace.telemetry.records import EngineCounts, RequestFigures, RequestRecord
from tailrace.telemetry.vllm_names import VllmSeries

# The bucket boundaries that the GenAI conventions advise, in seconds.
_BUCKETS = {
    "request.duration": [0.01 * 2**i for i in range(14)],
    "time_to_first_token": [
        *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1),
        *(0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0),
    ],
    "time_per_output_token": [
        *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2),
        *(0.3, 0.4, 0.5, 0.75, 1.0, 2.5),
    ],
}
_GAUGES = (
    ("tailrace.requests", "requests", "state", "{choice}", "Choices in the engine"),
    ("tailrace.kv.blocks", "blocks", "state", "{block}", "Blocks of the KV cache"),
)
_COUNTERS = (
    ("tailrace.tokens", "tokens", "kind", "{token}", "Prompt, reply and draft tokens"),
    ("tailrace.steps", "steps", "mode", "{step}", "Steps, replayed or eager"),
    ("tailrace.preemptions", "preemptions", "", "{preemption}", "Times a choice lost its blocks"),
    ("tailrace.device.busy", "busy_seconds", "", "s", "Time that the device spent on steps"),
)


def _observations(label: str, value: Mapping[str, int] | float) -> Iterator[Observation]:
    if isinstance(value, Mapping):
        yield from (Observation(count, {label: name}) for name, count in value.items())
    else:
        yield Observation(value)


def _error_type(record: RequestRecord) -> str:
    """The span's `error.type` if the server was at fault, and otherwise the HTTP status.

    A refusal's own reason names a field of the client's choosing, so it would make endless series.
    """
    kind, status = (
        record.attributes.get(key) for key in ("error.type", "http.response.status_code")
    )
    return str(kind or (status if isinstance(status, int) and status >= 400 else "_OTHER"))


class Metrics:
    """Records request latencies and observes the engine, through one meter provider."""

    def __init__(
        self,
        span_counts: Callable[[], Mapping[str, int]],
        vllm_names: bool = False,
        export: bool = True,
    ) -> None:
        """Unless `export`, nothing is sent to a collector."""
        self._engines: Callable[[], Mapping[str, EngineCounts]] = dict
        self._registry, self._scraping = CollectorRegistry(), threading.Lock()
        self._vllm = VllmSeries(self._registry) if vllm_names else None
        readers = [
            PrometheusMetricReader(scope_info_enabled=False, registry=self._registry),
            *map(PeriodicExportingMetricReader, exporters("METRICS") if export else ()),
        ]
        self._provider = MeterProvider(readers, resource(), shutdown_on_exit=False)
        meter = self._provider.get_meter("tailrace")

        def histogram(name: str, description: str) -> Histogram:
            return meter.create_histogram(
                f"gen_ai.server.{name}",
                "s",
                description,
                explicit_bucket_boundaries_advisory=_BUCKETS[name],
            )

        self._duration = histogram("request.duration", "From arrival to the last byte")
        self._first_token = histogram("time_to_first_token", "From arrival to the first token")
        self._per_token = histogram("time_per_output_token", "A request's mean, after the first")
        self._queue = meter.create_histogram(
            "tailrace.request.queue_time",
            "s",
            "From admission to the first step",
            explicit_bucket_boundaries_advisory=[0.001 * 2**i for i in range(18)],
        )
        self._time = meter.create_counter("tailrace.request.time", "s", "Latency, by its cause")
        for create, table in (
            (meter.create_observable_gauge, _GAUGES),
            (meter.create_observable_counter, _COUNTERS),
        ):
            for name, field, label, unit, description in table:
                create(name, [partial(self._observe, field, label)], unit, description)
        meter.create_observable_counter(
            "tailrace.spans",
            [lambda _: _observations("outcome", span_counts())],
            "{span}",
            "Spans, exported or dropped",
        )

    def observe(self, engines: Callable[[], Mapping[str, EngineCounts]], block_tokens: int) -> None:
        """`engines` reads each model's counters, by its name."""
        self._engines = engines
        if self._vllm:
            self._vllm.engines, self._vllm.block_tokens = engines, block_tokens

    def record(self, record: RequestRecord, figures: RequestFigures) -> None:
        labels = {
            "gen_ai.operation.name": figures.operation,
            "gen_ai.provider.name": "tailrace",
            "gen_ai.request.model": figures.model,
            "gen_ai.response.model": figures.model,
        }
        ending: dict[str, str] = {"outcome": record.outcome}
        if record.outcome in ("failed", "rejected"):
            ending["error.type"] = _error_type(record)
        self._duration.record(figures.seconds, labels | ending)
        for cause, seconds in record.seconds.items():
            if seconds > 0:
                self._time.add(seconds, {"cause": cause})
        for histogram, value in (
            (self._queue, figures.queue_seconds),
            (self._first_token, None if "error.type" in ending else figures.first_token_seconds),
            (self._per_token, figures.seconds_per_token),
        ):
            if value is not None:
                histogram.record(value, labels)
        if self._vllm and record.outcome == "finished":
            self._vllm.record(figures)

    def prometheus_text(self) -> bytes:
        with self._scraping:  # Concurrent scrapes would each get part of the other's data.
            return generate_latest(self._registry)

    def shutdown(self) -> None:
        """Waits for the collector, however long that takes."""
        self._provider.shutdown()

    def _observe(self, field: str, label: str, _: Any) -> Iterator[Observation]:
        if engines := self._engines():
            yield from _observations(label, getattr(EngineCounts.total(engines.values()), field))
