"""Clocks that a test moves, so that no measured time depends on the machine."""

import asyncio
import itertools
import time
from types import SimpleNamespace


class StagedClock:
    """Replaces `time.time_ns`. It moves when it is advanced, and by a microsecond when read."""

    def __init__(self, monkeypatch):
        self._offset, self._readings = time.time_ns(), itertools.count(step=1000)
        monkeypatch.setattr(time, "time_ns", self.now)

    def now(self):
        return self._offset + next(self._readings)

    def advance(self, seconds):
        self._offset += round(seconds * 1e9)


def skip_waits(monkeypatch, *modules):
    """The running loop jumps to its next timer in place of waiting. The modules share its clock."""
    loop, now = asyncio.get_running_loop(), time.monotonic()
    select = loop._selector.select

    def jump(seconds):
        nonlocal now
        now += 1e-6 + (seconds or 0)
        return select(None if seconds is None else 0)

    monkeypatch.setattr(loop._selector, "select", jump)
    monkeypatch.setattr(loop, "time", lambda: now)
    clock = SimpleNamespace(**vars(time) | {"monotonic": loop.time})
    for module in modules:
        monkeypatch.setattr(module, "time", clock)
