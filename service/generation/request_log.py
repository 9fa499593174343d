"""Records every request, however it ends: a count, a log line, metrics and a trace."""

import contextlib
import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeVar

from tailrace.engine.errors import EngineError, RequestError, StartupError
from tailrace.engine.pooling.queue import Job
from tailrace.service.generation.dialect import Endpoint
from tailrace.service.generation.output import Reply
from tailrace.service.generation.span_attributes import content_attributes, reply_attributes
from tailrace.service.otel import checking_otel_variables, flush
from tailrace.telemetry.metrics import Metrics
from tailrace.telemetry.records import (
    Attributes,
    Outcome,
    Phases,
    RequestFigures,
    RequestRecord,
    StartupRecord,
)
from tailrace.telemetry.spans import RequestTrace
from tailrace.telemetry.timeline import Cause, Interval, slowest, split
from tailrace.telemetry.tracing import Tracing

_log = logging.getLogger(__name__)
_QUOTED_CHARACTERS = 200  # The most that a log field quotes of what a client sent.


class RequestKind(Protocol):
    """Names a kind of request in spans and in ids. An `Endpoint` is one."""

    @property
    def operation(self) -> str: ...

    @property
    def id_prefix(self) -> str: ...


class LoadedModel(Protocol):
    """What a `startup` span says of a model."""

    kernels: str
    processor: str


class Totals(Protocol):
    """The counts and metrics of all the requests of a server that has several processes."""

    def count(self, record: RequestRecord, figures: RequestFigures) -> None: ...

    def prometheus_text(self) -> bytes: ...


Loaded = TypeVar("Loaded", bound=LoadedModel)


def quoted(text: str | None) -> str | None:
    """A client's text, cut to fit a log field. The log's formatter escapes it."""
    return text[:_QUOTED_CHARACTERS] if text else None


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why a request was refused. It leaves out the error's message, which may quote the prompt."""

    reason: str
    param: str | None = None  # The field at fault.

    @classmethod
    def of(cls, error: Exception) -> Self:
        if not isinstance(error, RequestError):
            return cls(type(error).__name__)
        param = quoted(error.param)
        return cls(error.code or f"invalid {param or 'body'}", param)


@dataclass(slots=True, eq=False)
class RequestContext:
    """The ids, trace and timing of one request, from its arrival until it is recorded."""

    id: str  # Unique, unlike `reply_id`.
    operation: str
    model: str  # MODEL's name, until `serve_with` gives another.
    arrived: int  # Nanoseconds since the epoch.
    trace: RequestTrace
    trace_id: str | None  # A router that exports no spans uses its worker's trace id.
    phases: Phases = field(default_factory=Phases)
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # Closed at its end.
    upload: int = 0  # Nanoseconds spent receiving the request body.
    asked: Attributes = field(default_factory=dict)  # What its span says about its fields.
    reply: Reply | None = None  # Set when the request is admitted.
    job: Job | None = None  # Set in its place, for an embedder or a reranker.
    status: int | None = None  # The HTTP status, once the response has started.
    refusal: str | None = None  # Why the request was refused, as a short code.
    param: str | None = None  # The field that a refusal names.
    client_request_id: str | None = None  # The caller's own X-Request-Id or `request_id`.
    chosen_id: str | None = None  # The reply's id, if the client chose it.
    # The reply's `created` timestamp, in seconds since the epoch.
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def reply_id(self) -> str:
        return self.chosen_id or self.id

    @property
    def linked_trace(self) -> RequestTrace | None:
        """Its trace, if the spans of its steps should link to it."""
        return self.trace if self.trace.span.is_recording() else None

    def take_request_id(self, endpoint: Endpoint[Any], given: str | None) -> None:
        """Names the request by its body's `request_id`, which other requests may have too."""
        if not given:
            return
        self.client_request_id = self.client_request_id or given
        if not endpoint.recall:  # There a reply's id is the key under which it is stored.
            self.chosen_id = endpoint.id_prefix + given
        named = {"gen_ai.response.id": self.reply_id, "tailrace.client_request_id": given}
        self.trace.span.set_attributes(named)

    def serve_with(self, model: str) -> None:
        if model != self.model:
            self.model, span = model, self.trace.span
            span.update_name(f"{self.operation} {model}")
            span.set_attributes({"gen_ai.request.model": model, "gen_ai.response.model": model})

    def refuse(self, refusal: Refusal) -> None:
        self.refusal, self.param = refusal.reason, refusal.param

    def latency_breakdown(self, now: int) -> tuple[list[Interval], dict[Cause, float]]:
        """Returns the slowest choice's intervals, and the request's seconds so far by cause."""
        admitted = self.reply.slowest.request if self.reply else self.job
        intervals = admitted.timeline.intervals(now) if admitted else []
        images = sum(p.end - p.start for p in self.phases.done if p.name.startswith("image."))
        return intervals, split(now - self.arrived, self.upload, intervals, images)


@dataclass(slots=True)
class RequestResult:
    """How a request ended: the figures for its log line, metrics and span."""

    admitted: bool
    seconds: dict[Cause, float]
    intervals: Sequence[Interval] = ()
    finished: bool = False
    fault: str | None = None  # The error that ended the request after admission.
    fault_kind: str | None = None  # The error's type, set only if the server was to blame.
    first_token: int | None = None  # When the first token came, in nanoseconds since the epoch.
    tokens: tuple[int | None, int | None] = None, None  # Prompt tokens, completion tokens.
    slowest_tokens: int = 0  # Completion tokens of the slowest choice, which `intervals` describe.
    finish_reasons: Sequence[str] = ()
    attributes: Attributes = field(default_factory=dict)

    def figures(self, ctx: RequestContext, ended: int) -> RequestFigures:
        queued = [each.end - each.start for each in self.intervals if each.stage == "queue"]
        decoding = [each for each in self.intervals if each.stage == "decode"]
        first, later_tokens = self.first_token, self.slowest_tokens - 1
        per_token = None
        if decoding and later_tokens > 0 and self.finished and not (self.fault or ctx.refusal):
            per_token = (decoding[-1].end - decoding[0].start) / 1e9 / later_tokens
        return RequestFigures(
            operation=ctx.operation,
            model=ctx.model,
            seconds=(ended - ctx.arrived) / 1e9,
            queue_seconds=sum(queued) / 1e9 if queued else None,
            first_token_seconds=(first - ctx.arrived) / 1e9 if first else None,
            seconds_per_token=per_token,
            prompt_tokens=self.tokens[0],
            completion_tokens=self.tokens[1],
            finish_reasons=self.finish_reasons,
        )


class RequestLog:
    """Tracks open requests, and owns the tracing and metrics that record each one as it ends."""

    def __init__(self, model: str, vllm_names: bool = False, totals: Totals | None = None) -> None:
        """A front end is given the `totals` that it shares with others, and keeps none itself."""
        self.open: set[RequestContext] = set()
        self.outcomes: Counter[Outcome] = Counter()
        self.model = model
        with checking_otel_variables():
            self.tracing = tracing = Tracing()
            self.metrics = Metrics(lambda: tracing.counts, vllm_names, export=totals is None)
        self._totals = totals

    def rename(self, model: str) -> None:
        self.model = model

    def count(self, record: RequestRecord, figures: RequestFigures) -> None:
        if self._totals:
            return self._totals.count(record, figures)
        self.outcomes[record.outcome] += 1
        return self.metrics.record(record, figures)

    def prometheus_text(self) -> bytes:
        return (self._totals or self.metrics).prometheus_text()

    def close(self) -> None:
        flush(spans=self.tracing.shutdown, metrics=self.metrics.shutdown)
        self.metrics.observe(dict, 0)

    def record_startup(self, name: str, phases: Phases, load: Callable[[], Loaded]) -> Loaded:
        """Calls `load`, and records its phases in a `startup` span, whether or not it succeeds."""
        start, earlier, error = time.time_ns(), len(phases.done), None
        described: Attributes = {"model": name}
        try:
            model = load()
            described |= {"kernels": model.kernels, "processor": model.processor}
            return model
        except StartupError as raised:
            error = str(raised)
            raise
        finally:
            own = phases.done[earlier:]
            self.tracing.record(StartupRecord(start, time.time_ns(), own, described, error))

    @contextlib.contextmanager
    def track(
        self,
        kind: RequestKind,
        http: Attributes | None = None,
        headers: Mapping[str, str] | None = None,
        request_id: str | None = None,
    ) -> Iterator[RequestContext]:
        """Tracks a request from before validation. On exit, closes its reply and records it."""
        request_id, arrived = request_id or f"{kind.id_prefix}{uuid.uuid4().hex}", time.time_ns()
        attributes: Attributes = {
            "gen_ai.operation.name": kind.operation,
            "gen_ai.provider.name": "tailrace",
            "gen_ai.request.model": self.model,
            "gen_ai.response.model": self.model,
            "gen_ai.response.id": request_id,
            **(http or {}),
        }
        trace = self.tracing.open(f"{kind.operation} {self.model}", arrived, attributes, headers)
        self.open.add(
            ctx := RequestContext(request_id, kind.operation, self.model, arrived, trace, trace.id)
        )
        try:
            yield ctx
        except Exception as error:
            if not (ctx.reply and ctx.reply.error):
                ctx.refuse(Refusal.of(error))
            raise
        finally:
            try:
                self._close(ctx)
            finally:
                self.open.discard(ctx)
                ctx.held.close()

    def _result(self, ctx: RequestContext, now: int) -> RequestResult:
        intervals, seconds = ctx.latency_breakdown(now)
        if job := ctx.job:
            # A response that never started means that the client left while it was being encoded.
            result = RequestResult(True, seconds, intervals, ctx.status is not None)
            result.tokens, result.finish_reasons = (job.tokens, None), ["stop"]
            result.attributes = {"tailrace.inputs": len(job.inputs)}
            if job.error:
                result.fault, result.fault_kind = str(job.error), type(job.error).__name__
            return result
        if not (reply := ctx.reply):
            return RequestResult(False, seconds)
        reply.close()
        result = RequestResult(
            True, seconds, intervals, reply.finished, str(reply.error or "") or None
        )
        if isinstance(reply.error, EngineError):
            result.fault_kind = type(reply.error).__name__
        firsts = (choice.request.timeline.first_token for choice in reply.choices)
        result.first_token = min(filter(None, firsts), default=None)
        result.tokens = reply.prompt_tokens, reply.completion_tokens
        result.slowest_tokens = reply.slowest.tokens
        result.finish_reasons = [c.finish_reason for c in reply.choices if c.finish_reason]
        if ctx.trace.span.is_recording():
            content = content_attributes(reply) if self.tracing.captures_content else {}
            result.attributes = reply_attributes(reply) | content
        return result

    def _close(self, ctx: RequestContext) -> None:
        result = self._result(ctx, ended := time.time_ns())
        outcome: Outcome = "finished" if result.finished else "cancelled"
        if reason := result.fault or ctx.refusal:
            outcome = "failed" if result.admitted or ctx.status == 500 else "rejected"
        ours = result.fault_kind or (ctx.status or 0) >= 500 or (result.admitted and ctx.refusal)
        error, (prompt, completion) = reason if ours else None, result.tokens
        attributes: Attributes = {
            **ctx.asked,
            **result.attributes,
            "http.response.status_code": ctx.status,
            "tailrace.reason": reason,
            "error.type": error and (ctx.refusal or result.fault_kind),
            "gen_ai.usage.input_tokens": prompt,
            "gen_ai.usage.output_tokens": completion,
        }
        phases, intervals, seconds = [*ctx.phases.done], result.intervals, result.seconds
        record = RequestRecord(
            ctx.trace, ended, outcome, error, attributes, phases, intervals, seconds
        )
        if ctx.trace.span.is_recording():
            self.tracing.record(record)
        self.count(record, figures := result.figures(ctx, ended))
        first = figures.first_token_seconds
        fields = {
            "id": ctx.reply_id,
            "unique_id": ctx.id if ctx.chosen_id else None,
            "model": ctx.model if ctx.model != self.model else None,
            "client_request_id": ctx.client_request_id,
            "trace_id": ctx.trace_id,
            "status": ctx.status,
            "seconds": round(figures.seconds, 3),
            "first_token_seconds": None if first is None else round(first, 3),
            "slowest_cause": slowest(seconds),
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "reason": reason,
            "param": ctx.param,
        }
        _log.info("request %s", outcome, extra={"fields": fields})
