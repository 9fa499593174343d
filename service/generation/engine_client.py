"""What the service sees of an engine, and the streams that carry its outputs to their readers.

`thread_client.py` is the client of an engine on a thread, and `processes/process_client.py` that of
an engine in another process.
"""

import asyncio
import contextlib
import threading
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Awaitable, Hashable, Iterable, Sequence
from typing import Self

from tailrace.engine.errors import EngineError, RequestError
from tailrace.engine.request import Failure, Output

MAX_UNREAD_OUTPUTS = 2048  # When a stream has this many unread outputs, its requests are paused.


class Stream(ABC):
    """Where the outputs of one client request's choices go."""

    def __init__(self, destination: Hashable) -> None:
        self.destination = destination  # A step's outputs for one destination travel together.
        self.paused = False

    @abstractmethod
    def deliver(self, streams: list[Self], outputs: list[Output | Failure]) -> None:
        """Passes on outputs for streams that have this one's destination. It must not block."""


class TokenStream(Stream):
    """Queues outputs for a single reader, on the event loop that made it.

    The engine never blocks on the reader. If the reader falls behind, its requests are paused until
    it has nearly caught up.
    """

    def __init__(self, client: "EngineClient", request_ids: Sequence[str]) -> None:
        self._loop = asyncio.get_running_loop()
        super().__init__(self._loop)
        self.outputs: deque[Output | Failure] = deque()
        self._client, self._request_ids = client, request_ids
        self._arrival: asyncio.Future[None] | None = None  # Set while the reader waits.

    def deliver(self, streams: list[Self], outputs: list[Output | Failure]) -> None:
        with contextlib.suppress(RuntimeError):  # A closed loop has no readers left.
            self._loop.call_soon_threadsafe(self._put_all, streams, outputs)

    def arrival(self) -> Awaitable[None]:
        """Waits until there is an output or a failure."""
        if self.outputs:
            return asyncio.sleep(0)  # A reader with a backlog must not starve the event loop.
        self._arrival = self._loop.create_future()
        return self._arrival

    async def next(self) -> Output:
        await self.arrival()
        if output := self.poll():
            return output
        failure = self.outputs.popleft()
        assert isinstance(failure, Failure)
        if failure.by_grammar:
            raise RequestError(failure.message, code="constraint_failed")
        raise EngineError(failure.message)

    def poll(self) -> Output | None:
        """The next output, if it has come. A failure is left for `next` to raise."""
        outputs = self.outputs
        if not outputs or isinstance(output := outputs[0], Failure):
            return None
        outputs.popleft()
        if self.paused and len(outputs) <= MAX_UNREAD_OUTPUTS // 4:
            self._pause(False)
        return output

    @staticmethod
    def _put_all(streams: Sequence["TokenStream"], outputs: list[Output | Failure]) -> None:
        for stream, output in zip(streams, outputs, strict=True):
            stream.outputs.append(output)
            if arrival := stream._arrival:
                stream._arrival = None
                if not arrival.cancelled():
                    arrival.set_result(None)
            elif not stream.paused and len(stream.outputs) >= MAX_UNREAD_OUTPUTS:
                stream._pause(True)

    def _pause(self, paused: bool) -> None:
        self.paused = paused
        self._client.pause(self._request_ids, paused)


class EngineClient(ABC):
    """Knows an engine's state, and the stream of each open request. Any thread may use it."""

    def __init__(self, speculates: bool) -> None:
        self.error: EngineError | None = None  # Set once no more requests will be served.
        self.speculates = speculates
        self._streams: dict[str, Stream] = {}  # By request id, for requests still in the engine.
        # Reentrant, since the garbage collector may close the engine while this lock is held.
        self._admitting = threading.RLock()

    @property
    @abstractmethod
    def stalled_seconds(self) -> float:
        """How long the engine has had work without finishing a step."""

    @property
    @abstractmethod
    def weight_version(self) -> str: ...

    @property
    @abstractmethod
    def refusal(self) -> str | None:
        """Why the engine takes no new request for now."""

    @abstractmethod
    def pause(self, request_ids: Sequence[str], paused: bool) -> None:
        """Pauses or resumes the requests of one stream."""

    @abstractmethod
    def _cancel(self, request_id: str) -> None: ...

    def check_capacity(self, *, bounded: bool = True) -> None:
        """Raises EngineError if a new request is sure to be refused.

        If `bounded` is false, the queue's limit is ignored.
        """
        if reason := self.error or self.refusal:
            raise EngineError(str(reason))

    async def check_queue(self, bounded: bool) -> None:
        """`check_capacity` for a request that has yet to be tokenized. It may ask the engine."""
        self.check_capacity(bounded=bounded)

    def release(self, request_id: str) -> None:
        """Cancels whatever work the request has left."""
        if self._streams.pop(request_id, None):
            self._cancel(request_id)

    def on_step(self, outputs: Iterable[Output | Failure]) -> None:
        """Hands a step's outputs to their streams, with one delivery for each destination."""
        batches: dict[Hashable, tuple[list[Stream], list[Output | Failure]]]
        batches, known = defaultdict(lambda: ([], [])), self._streams
        for output in outputs:
            find = known.pop if output.finish_reason else known.get
            if stream := find(output.request_id, None):
                streams, batch = batches[stream.destination]
                streams.append(stream)
                batch.append(output)
        for streams, batch in batches.values():
            streams[0].deliver(streams, batch)

    def on_exit(self, error: EngineError) -> None:
        """Fails all open requests and refuses new ones. Only the first error is kept."""
        with self._admitting:
            self.error = self.error or error
        self.on_step(Failure(request_id, str(self.error)) for request_id in list(self._streams))
