"""The threads that decode, render and tokenize clients' inputs.

Tokenizing takes over a hundred times its input's size in memory, and can't be interrupted. So each
size class has a few threads of its own. That bounds the bytes in work at once, and no input
waits for a thread that a much larger one holds.
"""

import asyncio
import contextlib
import heapq
import itertools
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol, TypeVar

from tailrace.engine.errors import BusyError, EngineError

T = TypeVar("T")

THREADS_BY_BYTES = {64 << 10: 4, 1 << 20: 2, math.inf: 1}  # By the largest input of each class.
WAIT_SECONDS = 120


class Offload(Protocol):
    """Runs work off the event loop, as `asyncio.to_thread` does."""

    async def __call__(self, work: Callable[[], T], /) -> T: ...


class _SizeClass:
    """The threads for inputs of one size class. A free thread takes the smallest that waits."""

    def __init__(self, threads: int) -> None:
        self._executor = ThreadPoolExecutor(threads, "tailrace-input")
        self._lock, self._serial = threading.Lock(), itertools.count()
        self._heap: list[tuple[tuple[int, int], int, Future[Any]]] = []
        # Kept out of the heap, so that a cancelled job's input is freed at once.
        self.jobs: dict[Future[Any], Callable[[], object]] = {}
        self._closed: str | None = None

    async def run(self, rank: tuple[int, int], work: Callable[[], T]) -> T:
        job: Future[T] = Future()
        result = asyncio.wrap_future(job)
        try:
            self._submit(rank, job, work)
            await asyncio.wait([result], timeout=WAIT_SECONDS)
            if job.cancel():
                raise BusyError(
                    f"the request waited {WAIT_SECONDS} s for other inputs to be tokenized; "
                    "try again later"
                )
            return await result
        finally:
            job.cancel()
            result.cancel()
            self.jobs.pop(job, None)
            # An error's traceback holds this frame. With these, that would be a cycle, which would
            # keep the input in memory until the next full garbage collection.
            del job, result

    def close(self, reason: str) -> None:
        with self._lock:
            self._closed = reason
        self._executor.shutdown(wait=False, cancel_futures=True)
        for job in list(self.jobs):
            with contextlib.suppress(InvalidStateError):
                job.set_exception(EngineError(reason))

    def _submit(self, rank: tuple[int, int], job: Future[T], work: Callable[[], T]) -> None:
        with self._lock:
            if self._closed:
                raise EngineError(self._closed)
            self.jobs[job] = work
            heapq.heappush(self._heap, (rank, next(self._serial), job))
            try:
                self._executor.submit(self._run_smallest)
            except RuntimeError as error:
                raise EngineError(f"no thread is available for the request: {error}") from None

    def _run_smallest(self) -> None:
        with self._lock:
            job = heapq.heappop(self._heap)[-1]
            work = self.jobs.get(job)
            if self._closed or not work or not job.set_running_or_notify_cancel():
                return
        with contextlib.suppress(InvalidStateError):  # `close` may have failed the job meanwhile.
            try:
                job.set_result(work())
            except BaseException as error:  # A panic in a Rust library is not an `Exception`.
                job.set_exception(error)
        del job  # As in `run`.


class WorkPool:
    """Runs the work on inputs, smallest first. Work that is cancelled while it waits never runs."""

    def __init__(self) -> None:
        self._size_classes = {
            most: _SizeClass(threads) for most, threads in THREADS_BY_BYTES.items()
        }
        self._arrivals = itertools.count()

    @property
    def jobs(self) -> int:
        """How many jobs wait or run for a caller that is still there."""
        return sum(len(size_class.jobs) for size_class in self._size_classes.values())

    def for_input(self, size: int) -> Offload:
        """Runs each stage of the work on an input of `size` bytes.

        All stages share one place in the queue, so inputs don't pile up in their decoded form.
        They raise BusyError if they wait too long.
        """
        size_class = next(
            size_class for most, size_class in self._size_classes.items() if size <= most
        )
        return partial(size_class.run, (size, next(self._arrivals)))

    def close(self, reason: str) -> None:
        """Fails all work with an EngineError. Any thread may call it."""
        for size_class in self._size_classes.values():
            size_class.close(reason)
