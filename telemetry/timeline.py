"""Where one request's time went. Times are nanoseconds since the epoch."""

import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, get_args

Stage = Literal[
    "queue", "prefill.remote", "kv.transfer", "prefill", "decode", "preempted", "paused", "send"
]
Cause = Literal[
    "preparing", "queued", "prefill", "transfer", "decode", "others_prefill", "preempted", "client"
]
Attributes = dict[str, str | int | float | Sequence[str] | Sequence[int] | None]
"""For a span. None is left out, and `error` marks the span as failed."""

_CAUSES: dict[Stage, Cause] = {
    "queue": "queued",
    "prefill.remote": "prefill",
    "kv.transfer": "transfer",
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

    def run(self, nanoseconds: float, had_room: bool) -> None:
        self.running += nanoseconds
        self.waiting += nanoseconds * had_room


class Interval(NamedTuple):
    stage: Stage
    start: int
    end: int
    held: int  # The part of it that went to other requests' prompts.
    own: int  # And to the prompts of this request's choices.
    attributes: Attributes


class _Mark(NamedTuple):
    stage: Stage
    at: int
    clock: PromptClock
    own: PromptClock
    attributes: Attributes

    def since(self, earlier: "_Mark") -> tuple[float, float]:
        """The time of all prompts and of its own, as they held up the earlier mark's stage."""
        if earlier.stage == "queue":
            return (
                self.clock.waiting - earlier.clock.waiting,
                self.own.waiting - earlier.own.waiting,
            )
        if earlier.stage in ("prefill", "decode"):
            return (
                self.clock.running - earlier.clock.running,
                self.own.running - earlier.own.running,
            )
        reported = earlier.attributes.get("others_prefill_seconds")  # By a prefill worker.
        return 1e9 * reported if isinstance(reported, float) else 0, 0


@dataclass(slots=True)
class Timeline:
    """It is only ever appended to, so another thread may read it at any time."""

    cached_tokens: int = 0
    preemptions: int = 0
    stage: Stage | None = None
    own: PromptClock = field(default_factory=PromptClock)  # Shared by a request's choices.
    clock: PromptClock = field(default_factory=PromptClock)
    trace: object = None  # Set if the steps that it is in should link to it.
    _marks: list[_Mark] = field(default_factory=list)

    @property
    def first_token(self) -> int | None:
        return next((mark.at for mark in self._marks if mark.stage == "decode"), None)

    def enter(self, stage: Stage, attributes: Attributes | None = None) -> None:
        """With `attributes`, which may yet be added to, the stage begins anew."""
        if stage != self.stage or attributes:
            self.stage = stage
            self._marks.append(self._mark(stage, time.time_ns(), attributes))

    def intervals(self, ended: int) -> list[Interval]:
        """The engine may go on with a cancelled request for a step after its end."""
        marks = [*(mark for mark in self._marks if mark.at <= ended), self._mark("send", ended)]
        intervals = []
        for mark, after in itertools.pairwise(marks):
            prompts, own = after.since(mark)
            # The clock moves by whole steps, and a request may arrive in the middle of one.
            held = int(min(max(0, prompts - own), after.at - mark.at))
            own = int(min(own, after.at - mark.at - held))
            intervals.append(
                Interval(mark.stage, mark.at, after.at, held, own, dict(mark.attributes))
            )
        return intervals

    def _mark(self, stage: Stage, at: int, attributes: Attributes | None = None) -> _Mark:
        return _Mark(stage, at, replace(self.clock), replace(self.own), attributes or {})


def split(total: int, upload: int, intervals: Iterable[Interval]) -> dict[Cause, float]:
    """Seconds by cause. They sum to `total`, of which the body's arrival took `upload`."""
    parts: dict[Cause, int] = dict.fromkeys(get_args(Cause), 0)
    parts["client"] = upload
    for stage, start, end, held, own, _ in intervals:
        parts[_CAUSES[stage]] += end - start - held - own
        parts["prefill"] += own
        parts["others_prefill"] += held
    parts["preparing"] = total - sum(parts.values())  # All else before the queue.
    return {cause: max(0, part) / 1e9 for cause, part in parts.items()}  # A clock may be set back.


def slowest(seconds: dict[Cause, float]) -> Cause:
    return max(seconds, key=seconds.__getitem__)
