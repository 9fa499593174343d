"""Turns records into spans."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import (
    Link,
    NonRecordingSpan,
    Span,
    SpanContext,
    StatusCode,
    TraceFlags,
    Tracer,
    set_span_in_context,
)

from tailrace.telemetry.records import (
    Attributes,
    DispatchRecord,
    Execution,
    Phase,
    RequestRecord,
    StartupRecord,
    StepRecord,
)
from tailrace.telemetry.timeline import slowest

MOST_LINKS = 16_384  # A full step has no more requests.
_MOST_LINKS_BACK = 4096


@dataclass(slots=True, eq=False)
class RequestTrace:
    """A request's open span, and the end times and contexts of recent steps to link back to."""

    span: Span
    propagated: Context | None = None  # The parent context to propagate to another process.
    steps: deque[tuple[int, SpanContext]] = field(
        default_factory=lambda: deque(maxlen=_MOST_LINKS_BACK)
    )

    @property
    def id(self) -> str | None:
        context = self.span.get_span_context()
        return f"{context.trace_id:032x}" if context.is_valid else None


class ChosenIds(RandomIdGenerator):
    """Generates random ids, except that a `trace` or `span` id that is set is used next, once."""

    trace = span = 0

    def generate_trace_id(self) -> int:
        chosen, self.trace = self.trace, 0
        return chosen or super().generate_trace_id()

    def generate_span_id(self) -> int:
        chosen, self.span = self.span, 0
        return chosen or super().generate_span_id()


def known(attributes: Attributes, prefix: str = "") -> dict[str, Any]:
    return {prefix + name: value for name, value in attributes.items() if value is not None}


def _child(tracer: Tracer, parent: Span, phase: Phase, links: Sequence[Link] = ()) -> None:
    context, attributes = set_span_in_context(parent), known(phase.attributes, "tailrace.")
    error = attributes.pop("tailrace.error", None)
    span = tracer.start_span(
        phase.name, context, attributes=attributes, links=links, start_time=phase.start
    )
    _fail(span, error)
    span.end(phase.end)


def _fail(span: Span, error: str | None) -> None:
    if error:
        span.set_status(StatusCode.ERROR, error)


def emit_startup(tracer: Tracer, record: StartupRecord) -> None:
    attributes = known(record.attributes, "tailrace.")
    span = tracer.start_span("startup", Context(), attributes=attributes, start_time=record.start)
    for phase in record.phases:
        _child(tracer, span, phase)
    _fail(span, record.error)
    span.end(record.end)


def emit_request(tracer: Tracer, record: RequestRecord) -> None:
    """Gives the request's span a child for each stage that it reached, and ends it."""
    assert isinstance(record.trace, RequestTrace)
    span, steps = record.trace.span, record.trace.steps
    span.set_attributes(known(record.attributes))
    span.set_attributes({f"tailrace.time.{cause}": part for cause, part in record.seconds.items()})
    span.set_attribute("tailrace.slowest_cause", slowest(record.seconds))
    span.set_attribute("tailrace.outcome", record.outcome)
    _fail(span, record.error)
    for phase in record.phases:
        _child(tracer, span, phase)
    for stage, start, end, others, _, noted in record.intervals:
        links = []
        while steps and steps[0][0] <= end:
            links.append(Link(steps.popleft()[1]))
        attributes = noted | {"others_prefill_seconds": others / 1e9 or None}
        _child(tracer, span, Phase(stage, start, end, attributes), links)
    span.end(record.ended)


def emit_dispatch(
    tracer: Tracer, ids: ChosenIds, record: DispatchRecord, step: Span | None = None
) -> None:
    """Emits rank 0's dispatch span. Without a `step` span, as after a failure, it is a root."""
    own, context = record.own, set_span_in_context(step) if step else Context()
    ids.trace, ids.span = 0 if step else own.parent.trace, own.parent.span
    attributes = known({"tailrace.ranks": record.ranks, "tailrace.step.number": own.step})
    span = tracer.start_span(
        "worker.dispatch", context, attributes=attributes, start_time=record.start
    )
    _record_failure(span, own)
    emit_execution(tracer, own)
    span.end(own.end)


def emit_execution(tracer: Tracer, record: Execution) -> None:
    parent = NonRecordingSpan(SpanContext(*record.parent, True, TraceFlags(TraceFlags.SAMPLED)))
    attributes = known({"tailrace.rank": record.rank, "tailrace.step.number": record.step})
    span = tracer.start_span(
        "worker.execute",
        set_span_in_context(parent),
        attributes=attributes,
        start_time=record.start,
    )
    for phase in record.phases:
        _child(tracer, span, phase)
    _record_failure(span, record)
    span.end(record.end)


def _record_failure(span: Span, record: Execution) -> None:
    if record.failure:
        _fail(span, record.failure[0])
        span.set_attributes(known(record.failure[1], "tailrace.wait."))


def emit_step(tracer: Tracer, ids: ChosenIds, record: StepRecord) -> None:
    """Emits a step's span in a trace of its own, since it belongs to all of its requests alike."""
    prompt = sum(entry.tokens for entry in record.entries if entry.is_prompt)
    attributes: Attributes = {
        "number": record.number,
        "kept": record.kept,
        "requests": len(record.entries),
        "prompt_tokens": prompt,
        "decode_tokens": sum(entry.tokens for entry in record.entries) - prompt,
        "padding_tokens": record.padding,
        "graph": record.graph or "eager",
        "sampling": record.sampling,
        "device_seconds": record.device_seconds,
        "waiting_requests": record.waiting,
        "kv_active_blocks": record.active_blocks,
        "kv_total_blocks": record.total_blocks,
    }
    shares: defaultdict[RequestTrace, Counter[str]] = defaultdict(Counter)
    for trace, tokens, is_prompt in record.entries:
        if isinstance(trace, RequestTrace):  # A request's choices share one trace.
            shares[trace][f"tailrace.step.{'prompt' if is_prompt else 'decode'}_tokens"] += tokens
    attributes["tokens_by_link"] = [share.total() for share in shares.values()]
    ids.trace, ids.span = record.ids
    span = tracer.start_span(
        "engine.step",
        Context(),
        attributes=known(attributes, "tailrace.step.")
        | known({"tailrace.accepted_counts": record.accepted}),
        links=[Link(trace.span.get_span_context(), share) for trace, share in shares.items()],
        start_time=record.start,
    )
    for trace in shares:
        trace.steps.append((record.end, span.get_span_context()))
    for phase in (*_speculation_phases(record), *_kernel_phases(record)):
        _child(tracer, span, phase)
    if record.dispatch:
        emit_dispatch(tracer, ids, record.dispatch, span)
    span.end(record.end)


def _speculation_phases(record: StepRecord) -> Iterable[Phase]:
    if record.draft:
        yield record.draft
        if any(drafted := [entry.tokens - 1 for entry in record.entries]):
            attributes: Attributes = {
                "verify.drafted_counts": drafted,
                "verify.accepted_tokens": sum(record.accepted or ()),
            }
            yield Phase("verify", record.draft.end, record.end, attributes)


def _kernel_phases(record: StepRecord) -> Iterable[Phase]:
    """Yields one phase for each kernel, summing its launches. The phases are laid end to end."""
    launches = defaultdict(list)
    for name, seconds in record.laps:
        launches[name].append(seconds)
    start = record.start
    for name, times in launches.items():
        end = start + round(sum(times) * 1e9)
        yield Phase(name, start, end, {"kernel.launches": len(times), "kernel.seconds": sum(times)})
        start = end
