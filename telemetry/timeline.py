"""Tracks where one request's time went. Times are nanoseconds since the epoch."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

Stage = Literal[
    "queue",
    "image.encode",
    "prefill.remote",
    "kv.transfer",
    "prefill",
    "decode",
    "preempted",
    "paused",
    "send",
]
Cause = Literal[
    "preparing",
    "queued",
    "image",
    "prefill",
    "transfer",
    "decode",
    "others_prefill",
    "preempted",
    "client",
]
Attributes = dict[str, str | int | float | Sequence[str] | Sequence[int] | None]
"""A span's attributes. None values are left out, and an `error` key marks the span as failed."""

_CAUSES: dict[Stage, Cause] = {
    "queue": "queued",
    "image.encode": "image",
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
    """Accumulates prefill time: each step's duration, times its share of prompts and images.

    A request reads the clock only when it changes stage, so a step costs the same however many
    requests wait.
    """

    running: float = 0
    # Counts only steps that had a free row. In the others, the wait is attributed to the queue.
    waiting: float = 0
    # The steps' decoding time that went to all sequences but one, with equal shares for each.
    shared: float = 0

    def run(self, nanoseconds: float, had_room: bool) -> None:
        self.running += nanoseconds
        self.waiting += nanoseconds * had_room

    def copy(self) -> "PromptClock":
        return PromptClock(self.running, self.waiting, self.shared)

    def set(self, other: "PromptClock") -> None:
        self.running, self.waiting, self.shared = other.running, other.waiting, other.shared


class Interval(NamedTuple):
    """A stretch of time that a request spent in one stage."""

    stage: Stage
    start: int
    end: int
    others: int  # Nanoseconds that went to other requests' prefills.
    own: int  # Nanoseconds that went to the prefills of this request's own choices.
    attributes: Attributes


class _Mark(NamedTuple):
    stage: Stage
    at: int
    clock: PromptClock
    own: PromptClock
    attributes: Attributes

    def since(self, earlier: "_Mark") -> tuple[float, float]:
        """Returns the prefill time that delayed the `earlier` mark's stage: (all, its own)."""
        if earlier.stage == "queue":
            return (
                self.clock.waiting - earlier.clock.waiting,
                self.own.waiting - earlier.own.waiting,
            )
        prompts = self.clock.running - earlier.clock.running
        own = self.own.running - earlier.own.running
        if earlier.stage in ("prefill", "decode"):
            return prompts, own
        if earlier.stage == "image.encode":  # Its own time is the image's.
            return prompts - own, 0
        # A prefill worker reports its own figure.
        reported = earlier.attributes.get("others_prefill_seconds")
        return 1e9 * reported if isinstance(reported, float) else 0, 0


class TimelineUpdate(NamedTuple):
    """Brings a copy of a timeline, in another process, up to date."""

    cached_tokens: int
    preemptions: int
    weight_version: str | None
    grammar_seconds: float | None
    own: PromptClock
    first: int  # `marks` replace those from this index on.
    marks: list[tuple[Stage, int, PromptClock, PromptClock, dict[str, Any]]]


def _no_grammar() -> None:
    return None


@dataclass(slots=True)
class Timeline:
    """The stages that a request passes through.

    Marks are only appended, so another thread may read them at any time.
    """

    cached_tokens: int = 0
    preemptions: int = 0
    weight_version: str | None = None  # Set when the engine takes the request, before any output.
    stage: Stage | None = None
    own: PromptClock = field(default_factory=PromptClock)  # Shared by a request's choices.
    clock: PromptClock = field(default_factory=PromptClock)
    trace: object = None  # Set if the spans of this request's steps should link to its span.
    grammar_seconds: Callable[[], float | None] = _no_grammar  # Its time on masks so far.
    on_mark: Callable[[], None] | None = None  # Called whenever it enters a stage.
    _marks: list[_Mark] = field(default_factory=list)
    _reported: int = 0  # The marks that `update` has given for good.

    @property
    def first_token(self) -> int | None:
        return next((mark.at for mark in self._marks if mark.stage == "decode"), None)

    def shared_seconds(self) -> float:
        """The part of its decoding so far that went to other sequences in the same steps."""
        marks = [*self._marks, self._mark("send", time.time_ns())]
        decoding = (pair for pair in itertools.pairwise(marks) if pair[0].stage == "decode")
        return sum(min(b.clock.shared - a.clock.shared, b.at - a.at) for a, b in decoding) / 1e9

    def enter(self, stage: Stage, attributes: Attributes | None = None) -> None:
        """Begins a stage.

        With `attributes`, it begins anew even if it is the current stage. The caller may add to the
        attributes later.
        """
        if stage != self.stage or attributes:
            self.stage = stage
            self._marks.append(self._mark(stage, time.time_ns(), attributes))
            if self.on_mark:
                self.on_mark()

    def stay(self, stage: Stage, attributes: Attributes) -> None:
        """Begins a stage, unless it is the current one and has these attributes."""
        if stage != self.stage or attributes != self._marks[-1].attributes:
            self.enter(stage, attributes)

    def intervals(self, ended: int) -> list[Interval]:
        """The stages up to `ended`.

        Later marks are dropped, since the engine may run a cancelled request for one more step.
        """
        marks = [*(mark for mark in self._marks if mark.at <= ended), self._mark("send", ended)]
        intervals = []
        for mark, after in itertools.pairwise(marks):
            prompts, own = after.since(mark)
            # The clock moves by whole steps, and a request may arrive in the middle of one.
            others = int(min(max(0, prompts - own), after.at - mark.at))
            own = int(min(own, after.at - mark.at - others))
            intervals.append(
                Interval(mark.stage, mark.at, after.at, others, own, dict(mark.attributes))
            )
        return intervals

    @property
    def settled(self) -> bool:
        """Whether `update` will have nothing new until the next mark."""
        if self.stage == "decode":
            return self.grammar_seconds() is None
        return self.stage in ("queue", "preempted", "paused", "send")

    def update(self) -> TimelineUpdate:
        """What has changed since the last call. The last mark's attributes may always have."""
        first, marks = self._reported, self._marks[self._reported :]
        self._reported += max(0, len(marks) - 1)
        counts = self.cached_tokens, self.preemptions, self.weight_version
        return TimelineUpdate(*counts, self.grammar_seconds(), self.own, first, [*marks])

    def apply(self, update: TimelineUpdate) -> None:
        self.cached_tokens, self.preemptions, self.weight_version, seconds, own = update[:5]
        self.grammar_seconds = lambda: seconds
        self.own.set(own)
        self._marks[update.first :] = [_Mark(*mark) for mark in update.marks]
        self.stage = self._marks[-1].stage if self._marks else None

    def _mark(self, stage: Stage, at: int, attributes: Attributes | None = None) -> _Mark:
        return _Mark(stage, at, self.clock.copy(), self.own.copy(), attributes or {})


def split(
    total: int, upload: int, intervals: Iterable[Interval], images: int = 0
) -> dict[Cause, float]:
    """Divides `total` nanoseconds into seconds by cause.

    `upload` is the request body's time, and `images` the time spent preparing its images.
    """
    parts: dict[Cause, int] = dict.fromkeys(get_args(Cause), 0)
    parts["client"], parts["image"] = upload, images
    for stage, start, end, others, own, _ in intervals:
        parts[_CAUSES[stage]] += end - start - others - own
        parts["prefill"] += own
        parts["others_prefill"] += others
    parts["preparing"] = total - sum(parts.values())  # All else before the queue.
    return {cause: max(0, part) / 1e9 for cause, part in parts.items()}  # A clock may be set back.


def slowest(seconds: dict[Cause, float]) -> Cause:
    return max(seconds, key=seconds.__getitem__)
