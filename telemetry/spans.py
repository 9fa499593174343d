"""Turns records into spans."""

import itertools

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, StatusCode, Tracer, set_span_in_context

from tailrace.telemetry.records import RequestRecord


def emit_request(tracer: Tracer, record: RequestRecord) -> None:
    """A server span, with a child for each stage that the request reached."""
    timeline = record.timeline
    span = tracer.start_span(
        f"{record.operation} {record.model}",
        Context(),
        SpanKind.SERVER,
        start_time=record.arrived,
        attributes={
            "gen_ai.operation.name": record.operation,
            "gen_ai.request.model": record.model,
            "gen_ai.response.id": record.id,
            "tailrace.outcome": record.outcome,
        },
    )
    if record.prompt_tokens is not None and record.completion_tokens is not None:
        span.set_attribute("gen_ai.usage.input_tokens", record.prompt_tokens)
        span.set_attribute("gen_ai.usage.output_tokens", record.completion_tokens)
        span.set_attribute("tailrace.cached_tokens", timeline.cached_tokens)
        span.set_attribute("tailrace.preemptions", timeline.preemptions)
    if record.finish_reasons:
        span.set_attribute("gen_ai.response.finish_reasons", record.finish_reasons)
    if record.cause:
        span.set_status(StatusCode.ERROR, record.cause)

    # The engine may go on with a cancelled request for a step after its end.
    marks = (timeline.queued, timeline.admitted, timeline.first_token)
    starts = [mark for mark in marks if mark is not None and mark <= record.ended]
    stages = itertools.pairwise([*starts, record.ended])
    for name, (start, end) in zip(("queue", "prefill", "decode"), stages, strict=False):
        tracer.start_span(name, set_span_in_context(span), start_time=start).end(end)
    span.end(record.ended)
