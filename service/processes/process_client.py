"""The client of an engine that runs in another process."""

import asyncio
import contextlib
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from opentelemetry.trace import SpanContext, TraceFlags

from tailrace.engine.errors import EngineError
from tailrace.engine.pooling.queue import Job
from tailrace.engine.request import Failure
from tailrace.service.generation.engine_client import EngineClient, Stream
from tailrace.service.generation.submission import Submission
from tailrace.service.processes import messages
from tailrace.service.processes.link import Link, fail
from tailrace.service.processes.messages import Linked, ModelStatus, Step
from tailrace.telemetry.records import Phases
from tailrace.telemetry.spans import RequestTrace
from tailrace.telemetry.timeline import PromptClock, Timeline


class ProcessClient(EngineClient):
    """Keeps copies of one model's status and of its requests' timelines, which messages update."""

    def __init__(self, link: Link, number: int, status: ModelStatus, speculates: bool) -> None:
        super().__init__(speculates)
        self.status, self._link, self._number = status, link, number
        self._stuck: str | None = None
        self._clock = PromptClock()
        self._timelines: dict[str, Timeline] = {}  # By request id.
        self._traces: dict[int, RequestTrace] = {}  # By span id.
        self._calls: set[Future[Any]] = set()

    @property
    def stalled_seconds(self) -> float:
        return self.status.stalled_seconds

    @property
    def weight_version(self) -> str:
        return self.status.weight_version

    @property
    def refusal(self) -> str | None:
        return self._stuck or self.status.refusal

    async def check_queue(self, bounded: bool) -> None:
        self.check_capacity()
        if bounded and self.status.queue_full:  # It may have room by now.
            await self._call(messages.CheckQueue(self._number))

    async def submit(
        self, submission: Submission, stream: Stream, phases: Phases, held: contextlib.ExitStack
    ) -> None:
        """As `ServedModel.submit`. The engine's process applies the queue's limit."""
        requests, span = submission.requests, self._watch_trace(submission.trace, held)
        for request in requests:
            request.timeline.own = requests[0].timeline.own
            self._watch(request.id, request.timeline, held)
        with self._admitting:
            self.check_capacity()
            self._streams |= {request.id: stream for request in requests}
        try:
            call = messages.Submit(self._number, replace(submission, trace=None), span)
            done, refusal = await self._call(call)
            phases.done += done
            if refusal:
                raise refusal
        except BaseException:
            self._release_all([request.id for request in requests])
            raise

    async def pool(
        self, request_id: str, job: Job, trace: RequestTrace | None, held: contextlib.ExitStack
    ) -> None:
        """Has an embedder or a reranker fill in the job's vectors."""
        self._watch(request_id, job.timeline, held)
        span = self._watch_trace(trace, held)
        job.vectors = await self._call(messages.Pool(self._number, request_id, job.inputs, span))

    def pause(self, request_ids: Sequence[str], paused: bool) -> None:
        self._link.tell(messages.Pause(self._number, request_ids, paused))

    def take_step(self, step: Step) -> None:
        self._clock.set(step.clock)
        for request_id, update in step.timelines.items():
            if timeline := self._timelines.get(request_id):
                timeline.apply(update)
        if step.error:  # Whoever reads a failure must find that the engine has stopped.
            self.error = self.error or EngineError(step.error)
        self.on_step(step.outputs)

    def take_status(self, status: ModelStatus) -> None:
        self.status = status
        if status.error:
            self.on_exit(EngineError(status.error))

    def take_link(self, linked: Linked) -> None:
        step = SpanContext(*linked.step, False, TraceFlags(TraceFlags.SAMPLED))
        for trace in filter(None, map(self._traces.get, linked.requests)):
            trace.steps.append((linked.end, step))

    def stuck(self, reason: str | None) -> None:
        """Fails open requests and refuses new ones, until it is called with None."""
        with self._admitting:
            self._stuck = reason
        if reason:
            self._fail_calls(reason)
            if request_ids := list(self._streams):
                self.on_step(Failure(request_id, reason) for request_id in request_ids)
                self._release_all(request_ids)

    def on_exit(self, error: EngineError) -> None:
        super().on_exit(error)
        self._fail_calls(str(self.error))

    def _cancel(self, request_id: str) -> None:
        self._release_all([request_id])

    def _release_all(self, request_ids: Sequence[str]) -> None:
        for request_id in request_ids:
            self._streams.pop(request_id, None)
        self._link.tell(messages.Release(self._number, request_ids))

    async def _call(self, message: object) -> Any:
        with self._admitting:
            self.check_capacity()
            self._calls.add(answer := self._link.call(message))
        try:
            return await asyncio.wrap_future(answer)
        finally:
            self._calls.discard(answer)

    def _fail_calls(self, reason: str) -> None:
        for answer in list(self._calls):
            fail(answer, EngineError(reason))

    def _watch(self, request_id: str, timeline: Timeline, held: contextlib.ExitStack) -> None:
        self._timelines[request_id], timeline.clock = timeline, self._clock
        held.callback(self._timelines.pop, request_id, None)

    def _watch_trace(
        self, trace: RequestTrace | None, held: contextlib.ExitStack
    ) -> SpanContext | None:
        if not trace:
            return None
        span = trace.span.get_span_context()
        self._traces[span.span_id] = trace
        held.callback(self._traces.pop, span.span_id, None)
        return span
