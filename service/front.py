"""The asyncio side of the engine thread: it admits, cancels and streams requests."""

import asyncio
import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterable

from tailrace.engine.core import Core, StepRunner
from tailrace.engine.errors import EngineError
from tailrace.engine.request import Failure, Output, Request
from tailrace.engine.scheduler import Scheduler


class TokenStream:
    """One request's outputs. The engine never waits for its reader."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.outputs: asyncio.Queue[Output | Failure] = asyncio.Queue()

    async def next(self) -> Output:
        output = await self.outputs.get()
        if isinstance(output, Failure):
            raise EngineError(output.message)
        return output


def _deliver(batch: list[tuple[TokenStream, Output | Failure]]) -> None:
    for stream, output in batch:
        stream.outputs.put_nowait(output)


class Front:
    """Requests may come from any number of event loops."""

    def __init__(self, scheduler: Scheduler, runner: StepRunner) -> None:
        self.error: EngineError | None = None  # Set once the engine thread has ended.
        self._streams: dict[str, TokenStream] = {}
        self._admitting = threading.Lock()
        self._core = Core(scheduler, runner, self)
        self._core.start()

    def admit(self, request: Request) -> TokenStream:
        """Every admitted request must be released, however it ends."""
        with self._admitting:
            if self.error:
                raise EngineError(str(self.error))
            stream = self._streams[request.id] = TokenStream()
        self._core.submit(request)
        return stream

    def release(self, request_id: str) -> None:
        """Cancels whatever work the request has left."""
        if self._streams.pop(request_id, None):
            self._core.cancel(request_id)

    def close(self) -> None:
        """Waits for the current step. Open requests end with an EngineError."""
        self._core.stop()

    def on_step(self, outputs: Iterable[Output | Failure]) -> None:
        batches = defaultdict(list)
        for output in outputs:
            if stream := self._streams.get(output.request_id):
                batches[stream.loop].append((stream, output))
        for loop, batch in batches.items():
            with contextlib.suppress(RuntimeError):  # The loop has closed, and its readers with it.
                loop.call_soon_threadsafe(_deliver, batch)

    def on_exit(self, error: EngineError) -> None:
        with self._admitting:
            self.error = error
        self.on_step(Failure(request_id, str(error)) for request_id in list(self._streams))
