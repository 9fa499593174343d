"""Where one request's time went. Times are nanoseconds since the epoch."""

import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

Stage = Literal["queue", "prefill", "decode", "preempted", "paused", "send"]
Cause = Literal["preparing", "queued", "prefill", "decode", "others_prefill", "preempted", "client"]

_CAUSES: dict[Stage, Cause] = {
    "queue": "queued",
    "prefill": "prefill",
    "decode": "decode",
    "preempted": "preempted",
    "paused": "client",
    "send": "client",
}


@dataclass(slots=True)
class PromptClock:
    """Runs while the engine computes prompts: by each step's time, times their share of its tokens.

    A request reads it only when it changes stage, so a step costs the same however many wait.
    """

    running: float = 0
    waiting: float = 0  # Only in steps that had a row to spare: else the queue is to blame.


class Interval(NamedTuple):
    stage: Stage
    start: int
    end: int
    held: int  # The part of it that went to other requests' prompts.


class _Mark(NamedTuple):
    stage: Stage
    at: int
    running: float
    waiting: float


@dataclass(slots=True)
class Timeline:
    """The engine thread only appends to it, so another thread may read it at any time."""

    cached_tokens: int = 0
    preemptions: int = 0
    stage: Stage | None = None
    own: float = 0  # Its own prompt's part of the clock.
    clock: PromptClock = field(default_factory=PromptClock)
    trace: object = None  # Set if the steps that it is in should link to it.
    _marks: list[_Mark] = field(default_factory=list)

    def enter(self, stage: Stage) -> None:
        if stage != self.stage:
            self.stage = stage
            self._marks.append(self._mark(stage, time.time_ns()))

    def intervals(self, ended: int) -> list[Interval]:
        """The engine may go on with a cancelled request for a step after its end."""
        marks = [*(mark for mark in self._marks if mark.at <= ended), self._mark("send", ended)]
        intervals = []
        for mark, after in itertools.pairwise(marks):
            held = after.running - mark.running if mark.stage in ("prefill", "decode") else 0
            held = after.waiting - mark.waiting if mark.stage == "queue" else held
            # The clock moves by whole steps, and a request may arrive in the middle of one.
            intervals.append(
                Interval(mark.stage, mark.at, after.at, round(min(held, after.at - mark.at)))
            )
        return intervals

    def _mark(self, stage: Stage, at: int) -> _Mark:
        return _Mark(stage, at, self.clock.running - self.own, self.clock.waiting)


def split(total: int, upload: int, intervals: Iterable[Interval]) -> dict[Cause, float]:
    """Seconds by cause. They sum to `total`, of which the body's arrival took `upload`."""
    parts: dict[Cause, int] = dict.fromkeys(get_args(Cause), 0)
    parts["client"] = upload
    for stage, start, end, held in intervals:
        parts[_CAUSES[stage]] += end - start - held
        parts["others_prefill"] += held
    parts["preparing"] = total - sum(parts.values())  # All else before the queue.
    return {cause: part / 1e9 for cause, part in parts.items()}


def slowest(seconds: dict[Cause, float]) -> Cause:
    return max(seconds, key=seconds.__getitem__)
