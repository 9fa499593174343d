"""Bounded pools of threads, in which work never waits for a thread that could not be started."""

import collections
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from tailrace.engine.errors import EngineError

T = TypeVar("T")

_IDLE_SECONDS = 0.25  # An exiting interpreter waits this long for an idle thread.
_DEEP_STACK_BYTES = 1 << 30
_stack_size = threading.Lock()  # Python has one setting for all new threads.


def _start(name: str, work: Callable[[], None], stack_bytes: int = 0) -> None:
    with _stack_size:
        usual = threading.stack_size(stack_bytes)
        try:
            # Not a daemon: Python would end it inside llguidance, which aborts the process.
            threading.Thread(target=work, name=name, daemon=False).start()
        except RuntimeError as error:
            raise EngineError(
                f"no thread can be started for a grammar ({error}); "
                "try again, or raise the server's limits on processes and virtual memory"
            ) from None
        finally:
            threading.stack_size(usual)


def _run(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:  # A panic in Rust is not an Exception.
            future.set_exception(error)


def on_a_deep_stack(work: Callable[[], T]) -> T:
    """Runs `work` on a new thread, whose stack is freed when it ends, or raises EngineError."""
    result: Future[T] = Future()
    _start("tailrace-compile", partial(_run, result, work), _DEEP_STACK_BYTES)
    return result.result()


class SerialQueue:
    """Jobs that run in order, one at a time, on the threads of a pool."""

    def __init__(self, schedule: Callable[["SerialQueue", Callable[[], None]], None]) -> None:
        self._schedule = schedule
        self.jobs: collections.deque[Callable[[], None]] = collections.deque()

    def submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        self._schedule(self, partial(_run, future, partial(work, *arguments)))
        return future


class ThreadPool:
    """Up to `limit` threads, at which queues take turns. Threads start on demand and end when idle.

    A queue holds at most one thread, so its slow job delays no other queue until all are taken.
    """

    def __init__(self, name: str, limit: int) -> None:
        self._name, self._limit = name, limit
        self._changed = threading.Condition()
        self._queues: weakref.WeakSet[SerialQueue] = weakref.WeakSet()
        self._waiting: collections.deque[SerialQueue] = collections.deque()
        self._threads = self._busy = 0

    def serial_queue(self) -> SerialQueue:
        """Raises EngineError if the pool has no thread and can't start one.

        One thread stays for as long as any queue exists, so a queue's jobs are sure to run.
        """
        with self._changed:
            self._grow_to(1)
            self._queues.add(queue := SerialQueue(self._schedule))
        return queue

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Runs one job in a queue of its own, or raises EngineError."""
        return self.serial_queue().submit(work)

    def _schedule(self, queue: SerialQueue, job: Callable[[], None]) -> None:
        with self._changed:
            if not queue.jobs:
                self._grow_to(self._busy + len(self._waiting) + 1)
                self._waiting.append(queue)
                self._changed.notify()
            queue.jobs.append(job)

    def _grow_to(self, wanted: int) -> None:
        if self._threads < min(wanted, self._limit):
            try:
                _start(self._name, self._serve)
                self._threads += 1
            except EngineError:
                if not self._threads:
                    raise

    def _serve(self) -> None:
        while self._take_a_turn():
            pass

    def _take_a_turn(self) -> bool:
        with self._changed:
            while not self._changed.wait_for(lambda: self._waiting, _IDLE_SECONDS):
                if self._threads > 1 or not self._queues or not threading.main_thread().is_alive():
                    self._threads -= 1
                    return False
            queue = self._waiting.popleft()
            self._busy += 1
        queue.jobs[0]()  # It stays in the queue while it runs, which marks the queue as scheduled.
        with self._changed:
            self._busy -= 1
            queue.jobs.popleft()
            if queue.jobs:
                self._waiting.append(queue)
        return True
