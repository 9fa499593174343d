"""Makes and exports spans on threads of their own, so that no collector holds up a step."""

import logging
import queue
import threading
from collections.abc import Callable, Mapping

from opentelemetry.context import Context
from opentelemetry.sdk.trace import SpanLimits, TracerProvider, sampling
from opentelemetry.trace import SpanKind, set_span_in_context

from tailrace.telemetry import spans
from tailrace.telemetry.exporters import CountingProcessor, exporters, resource, setting
from tailrace.telemetry.propagators import propagator
from tailrace.telemetry.records import (
    Attributes,
    DispatchRecord,
    Execution,
    RequestRecord,
    StartupRecord,
    StepRecord,
)

Record = RequestRecord | StepRecord | StartupRecord | DispatchRecord | Execution

_log = logging.getLogger(__name__)
_BACKLOG = 8192


class Tracing:
    """Opens request spans, and turns queued records into spans on a background thread.

    With no exporter it records nothing, and only gives requests their trace ids.
    """

    def __init__(self) -> None:
        self._processors = [CountingProcessor(exporter) for exporter in exporters("TRACES")]
        self.enabled = bool(self._processors)
        self._propagate = propagator()
        wanted = setting("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT").lower()
        self.captures_content = wanted in ("true", "span_only", "span_and_event")
        links = None if setting("OTEL_SPAN_LINK_COUNT_LIMIT") else spans.MOST_LINKS
        # The global provider is left to any program that embeds the engine. The configured sampler
        # chooses requests. A second provider samples everything, since a step is wanted whenever
        # one of its requests is.
        self._ids = spans.ChosenIds()  # Used only on the tracing thread.
        kinds = (
            (None if self.enabled else sampling.ALWAYS_OFF, None),
            (sampling.ALWAYS_ON, self._ids),
        )
        providers = [
            TracerProvider(sampler, resource(), False, None, ids, SpanLimits(max_links=links))
            for sampler, ids in kinds
        ]
        for provider in providers:
            for processor in self._processors:
                provider.add_span_processor(processor)
        self._tracer, self._always_on_tracer = (p.get_tracer("tailrace") for p in providers)
        self._records: queue.SimpleQueue[Record | None] = queue.SimpleQueue()
        self._lost = 0
        self.on_step: Callable[[StepRecord], None] | None = None  # Told of each that gets a span.
        self.other_counts: dict[int, Mapping[str, int]] = {}  # The `counts` of other processes.
        self._thread = threading.Thread(target=self._run, name="tailrace-tracing", daemon=True)
        self._thread.start()

    @property
    def counts(self) -> dict[str, int]:
        """Counts exported and dropped spans. A lost record counts as one dropped span."""
        tallies = [processor.tally for processor in self._processors]
        dropped = self._lost + sum(tally.dropped for tally in tallies)
        own = {"exported": sum(tally.exported for tally in tallies), "dropped": dropped}
        every = [own, *self.other_counts.values()]
        return {outcome: sum(counts[outcome] for counts in every) for outcome in own}

    def open(
        self, name: str, start: int, attributes: Attributes, headers: Mapping[str, str] | None
    ) -> spans.RequestTrace:
        """Opens a request's span.

        Its parent is in the HTTP `headers`, or if those are None it is the caller's current span.
        """
        kind, parent = SpanKind.INTERNAL, None
        if headers is not None:
            kind, parent = SpanKind.SERVER, self._propagate.extract(headers, Context())
        span = self._tracer.start_span(name, parent, kind, spans.known(attributes), None, start)
        # With tracing off, propagate the parent: an unsampled span would tell the next process not
        # to sample.
        return spans.RequestTrace(
            span, set_span_in_context(span, parent) if self.enabled else parent
        )

    def carrier(self, trace: spans.RequestTrace) -> dict[str, str]:
        """The headers with which another process joins the trace."""
        headers: dict[str, str] = {}
        self._propagate.inject(headers, trace.propagated)
        return headers

    def record(self, record: Record) -> None:
        """Queues a record without blocking.

        Under load, step records are dropped first, so that requests keep their traces.
        """
        if self._records.qsize() < (_BACKLOG // 2 if isinstance(record, StepRecord) else _BACKLOG):
            self._records.put(record)
            if self.on_step and isinstance(record, StepRecord):
                self.on_step(record)
        else:
            self._lost += 1

    def shutdown(self) -> None:
        """Waits for the collector, however long that takes."""
        self._records.put(None)
        self._thread.join()
        for processor in self._processors:
            processor.shutdown()  # type: ignore[no-untyped-call]

    def _run(self) -> None:
        while record := self._records.get():
            try:
                match record:
                    case StepRecord():
                        spans.emit_step(self._always_on_tracer, self._ids, record)
                    case DispatchRecord():
                        spans.emit_dispatch(self._always_on_tracer, self._ids, record)
                    case Execution():
                        spans.emit_execution(self._always_on_tracer, record)
                    case RequestRecord():
                        spans.emit_request(self._tracer, record)
                    case StartupRecord() if "always_off" not in setting("OTEL_TRACES_SAMPLER"):
                        # Bypasses the sampler, since ratio sampling could drop the only start-up
                        # span.
                        spans.emit_startup(self._always_on_tracer, record)
            except Exception:
                self._lost += 1
                _log.exception("a span could not be made")
