"""The asyncio side of the engine thread: it admits, cancels and streams requests."""

import asyncio
import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tailrace.engine.core import EngineCore, IdleTask, StepRunner, no_idle_task
from tailrace.engine.errors import BusyError, EngineError, RequestError
from tailrace.engine.request import Failure, Output, Request
from tailrace.engine.scheduler import Scheduler

MOST_UNREAD = 2048  # Outputs; beyond it, a stream's requests are paused.


class TokenStream:
    """The outputs of requests that share a reader. The engine never waits for that reader."""

    def __init__(self, core: EngineCore, request_ids: Sequence[str]) -> None:
        self.loop = asyncio.get_running_loop()
        self.outputs: asyncio.Queue[Output | Failure] = asyncio.Queue()
        self._core, self._request_ids = core, request_ids
        self._paused = False

    def put(self, output: Output | Failure) -> None:
        self.outputs.put_nowait(output)
        if not self._paused and self.outputs.qsize() >= MOST_UNREAD:
            self._paused = True
            for request_id in self._request_ids:
                self._core.pause(request_id)

    async def next(self) -> Output:
        if self._paused and self.outputs.qsize() <= MOST_UNREAD // 4:
            self._paused = False
            for request_id in reversed(self._request_ids):
                self._core.resume(request_id)
        if not self.outputs.empty():
            await asyncio.sleep(0)  # A reader that is catching up must not hold the loop.
        output = await self.outputs.get()
        if isinstance(output, Failure):
            if output.by_grammar:
                raise RequestError(output.message, code="constraint_failed")
            raise EngineError(output.message)
        return output


def _deliver(batch: list[tuple[TokenStream, Output | Failure]]) -> None:
    for stream, output in batch:
        stream.put(output)


class EngineClient:
    """Requests may come from any number of event loops."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: StepRunner,
        max_queue: int,
        idle_task: IdleTask = no_idle_task,
    ) -> None:
        self.error: EngineError | None = None  # Set once no more requests will be served.
        self.speculates = scheduler.strategy.drafts
        self._scheduler, self._max_queue = scheduler, max_queue
        self._streams: dict[str, TokenStream] = {}  # For the requests that the engine has.
        self._admitting = threading.RLock()  # The garbage collector may close an engine.
        self._core = EngineCore(scheduler, runner, self, idle_task)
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

    def check_room(self, elsewhere: int = 0, bounded: bool = True) -> None:
        """The scheduler's own count lags by a step, which a burst would slip through."""
        scheduler = self._scheduler
        queued = max(scheduler.waiting, len(self._streams) - scheduler.paused - scheduler.rows)
        if self.error:
            raise EngineError(str(self.error))
        if (queued := queued + elsewhere) >= self._max_queue and bounded:
            raise BusyError(f"{queued} requests are waiting, and --max-queue is {self._max_queue}")

    def admit(self, *requests: Request, bounded: bool = True) -> TokenStream:
        """Every admitted request must be released, however it ends."""
        stream = TokenStream(self._core, [request.id for request in requests])
        with self._admitting:
            self.check_room(bounded=bounded)
            self._streams |= {request.id: stream for request in requests}
        for request in requests:
            request.timeline.clock = self._scheduler.stats.clock
            request.timeline.own = requests[0].timeline.own
            request.timeline.enter("queue")
            self._core.submit(request)
        return stream

    def release(self, request_id: str) -> None:
        """Cancels whatever work the request has left."""
        if self._streams.pop(request_id, None):
            self._core.cancel(request_id)

    def close(self, reason: str = "the engine is closed") -> None:
        """Ends open requests with an EngineError at once, then waits for the current step."""
        self.on_exit(EngineError(reason))
        self._core.stop()

    def on_step(self, outputs: Iterable[Output | Failure]) -> None:
        batches = defaultdict(list)
        for output in outputs:
            find = self._streams.pop if output.last else self._streams.get
            if stream := find(output.request_id, None):
                batches[stream.loop].append((stream, output))
        for loop, batch in batches.items():
            with contextlib.suppress(RuntimeError):  # The loop has closed, and its readers with it.
                loop.call_soon_threadsafe(_deliver, batch)

    def on_exit(self, error: EngineError) -> None:
        with self._admitting:
            self.error = self.error or error
        self.on_step(Failure(request_id, str(self.error)) for request_id in list(self._streams))
