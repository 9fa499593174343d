"""Lets the engines of several models share one device."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator

from tailrace.telemetry.timeline import PromptClock


class Turns:
    """A first-come, first-served lock, so that a busy engine can't keep the device from another."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: deque[object] = deque()

    @contextlib.contextmanager
    def taking(self, clock: PromptClock) -> Iterator[int]:
        """Holds the device. Any wait goes on `clock`, so requests report it as others' work.

        Yields the nanoseconds for which work that can pause may keep the device. That is less than
        the turns that it waited for took on average, so turns can't grow from round to round.
        """
        share = 0
        with self._changed:
            self._line.append(ticket := object())
            if self._line[0] is not ticket:
                since, engines = time.time_ns(), len(self._line)
                self._changed.wait_for(lambda: self._line[0] is ticket)
                clock.run(waited := time.time_ns() - since, had_room=True)
                share = waited // engines
        try:
            yield share
        finally:
            with self._changed:
                self._line.popleft()
                self._changed.notify_all()
