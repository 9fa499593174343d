"""The client of an engine that runs on a thread of this process."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent import futures

from tailrace.engine.core import EngineCore, IdleTask, Job, StepRunner, no_idle_task
from tailrace.engine.errors import BusyError, EngineError
from tailrace.engine.request import Request
from tailrace.engine.scheduler import Scheduler
from tailrace.engine.turns import Turns
from tailrace.service.generation.engine_client import EngineClient, Stream


class ThreadClient(EngineClient):
    """Starts the engine thread, and admits requests to it within the queue's limit."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: StepRunner,
        max_queue: int,
        idle_task: IdleTask = no_idle_task,
        turns: Turns | None = None,
    ) -> None:
        super().__init__(scheduler.strategy.drafts)
        self._refusal: str | None = None
        self._scheduler, self._max_queue = scheduler, max_queue
        self._core = EngineCore(scheduler, runner, self, idle_task, turns)
        self.wake, self.finish_transfer, self.end_lease = (
            self._core.wake,
            self._core.finish_transfer,
            self._core.cancel,
        )
        self._core.start()

    @property
    def stalled_seconds(self) -> float:
        return self._core.stalled_seconds

    @property
    def working_seconds(self) -> float:
        return self._core.working_seconds

    @property
    def weight_version(self) -> str:
        return self._core.weight_version

    @property
    def refusal(self) -> str | None:
        return self._refusal or self._core.refusal

    def name_weights(self, version: str) -> None:
        self._core.weight_version = version

    def refuse(self, reason: str | None, queued_too: bool = True) -> None:
        """Refuses new requests with an EngineError, until it is called with None.

        `queued_too` also fails those that were admitted but have not reached the scheduler.
        """
        self._refusal = reason
        if queued_too:
            self._core.refusal = reason

    def later(self, work: Callable[[], None]) -> None:
        """Has the engine thread do some work between steps, without waiting for it."""
        self._core.call(Job("", work))

    def run(self, work: Callable[[], None], name: str, seconds: float, alone: bool = False) -> None:
        """As `later`, but waits, and raises what the work does. `alone` is as in `EngineCore.call`.

        Work that has not begun within `seconds` is dropped, with an EngineError.
        """
        job, deadline = Job(name, work), time.monotonic() + seconds
        self._core.call(job, alone)
        try:
            while not futures.wait([job.done], min(0.1, seconds)).done:
                if (self.error or time.monotonic() > deadline) and job.done.cancel():
                    late = (
                        f"{name} changed nothing: the engine was still busy after {seconds:g} s "
                        "(--update-timeout); let open requests end, and try again"
                    )
                    raise EngineError(str(self.error or late))
            job.done.result()
        finally:
            if not job.done.cancel():  # After Ctrl-C, it may still be reading the caller's tensors.
                futures.wait([job.done])
            self.wake()

    def check_capacity(self, also_waiting: int = 0, bounded: bool = True, choices: int = 1) -> None:
        """Raises EngineError if the engine has stopped, or BusyError if the queue is full.

        `also_waiting` counts requests that wait outside the engine, such as for a grammar to
        compile. If `bounded` is false, the queue's limit is ignored. `choices` is the size of the
        request that asks.
        """
        super().check_capacity()
        at_most = max(len(self._streams), self._scheduler.waiting) + also_waiting
        if not bounded or at_most < self._max_queue:
            return
        if (queued := self._queued(choices) + also_waiting) >= self._max_queue:
            raise BusyError(f"{queued} requests are waiting, and --max-queue is {self._max_queue}")

    def _queued(self, most: int) -> int:
        """Counts waiting choices, but at most `most` of any one request.

        Requests take turns, so a batch delays a smaller request by no more choices than that has.
        """
        sizes = Counter(list(self._streams.values()))  # The engine's thread removes streams.
        beyond = sum(size - most for size in sizes.values() if size > most)
        # The scheduler's count lags by a step and would miss a burst, so open streams count too.
        unpaused = sum(min(size, most) for stream, size in sizes.items() if not stream.paused)
        return max(0, self._scheduler.waiting - beyond, unpaused - self._scheduler.rows)

    def admit(self, stream: Stream, requests: Sequence[Request], bounded: bool = True) -> None:
        """Submits one client request's choices. The caller must release each, however it ends."""
        with self._admitting:
            self.check_capacity(bounded=bounded, choices=len(requests))
            self._streams |= {request.id: stream for request in requests}
        for request in requests:
            request.timeline.clock = self._scheduler.stats.clock
            request.timeline.own = requests[0].timeline.own
            request.timeline.enter("queue")
        self._core.submit(*requests)

    def pause(self, request_ids: Sequence[str], paused: bool) -> None:
        for request_id in request_ids if paused else reversed(request_ids):
            if stream := self._streams.get(request_id):
                stream.paused = paused
            (self._core.pause if paused else self._core.resume)(request_id)

    def _cancel(self, request_id: str) -> None:
        self._core.cancel(request_id)

    def close(self, reason: str = "the engine is closed") -> None:
        """Ends open requests with an EngineError at once, then waits for the current step."""
        self.on_exit(EngineError(reason))
        self._core.stop()
