"""Plain records of what happened. Times are nanoseconds since the epoch."""

import contextlib
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from tailrace.telemetry.timeline import Attributes as Attributes
from tailrace.telemetry.timeline import Cause, Interval

Outcome = Literal["finished", "cancelled", "failed", "rejected"]
Lap = tuple[str, float]  # A kernel's name, and the seconds of one launch.


class Phase(NamedTuple):
    name: str
    start: int
    end: int
    attributes: Attributes


@dataclass(slots=True)
class Phases:
    """Times the parts of a start-up, or of a request's preparation."""

    done: list[Phase] = field(default_factory=list)

    @contextlib.contextmanager
    def __call__(self, name: str, **attributes: str | int | None) -> Iterator[Attributes]:
        start = time.time_ns()
        known: Attributes = dict(attributes)
        try:
            yield known
        finally:
            self.done.append(Phase(name, start, time.time_ns(), known))


@dataclass(frozen=True, slots=True)
class StartupRecord:
    start: int
    end: int
    phases: Sequence[Phase]
    attributes: Attributes
    error: str | None


@dataclass(frozen=True, slots=True)
class RequestRecord:
    trace: object
    ended: int
    outcome: Outcome
    error: str | None  # Only if the server was at fault.
    attributes: Attributes
    phases: Sequence[Phase]
    intervals: Sequence[Interval]
    seconds: dict[Cause, float]


class SpanIds(NamedTuple):
    """Chosen before the span is made, so that other processes can name it as a parent."""

    trace: int
    span: int

    @classmethod
    def new(cls) -> Self:
        return cls(secrets.randbits(128) or 1, secrets.randbits(64) or 1)


@dataclass(frozen=True, slots=True)
class Execution:
    """One rank's work on a step."""

    parent: SpanIds
    rank: int
    step: int | None
    start: int
    end: int
    phases: Sequence[Phase]
    failure: tuple[str, Attributes] | None = None  # The error, and its facts.


@dataclass(frozen=True, slots=True)
class DispatchRecord:
    """Rank 0 hands a step to all ranks, itself included."""

    start: int
    ranks: int
    own: Execution


class Member(NamedTuple):
    trace: object
    tokens: int
    is_prompt: bool


@dataclass(frozen=True, slots=True)
class StepRecord:
    number: int
    start: int
    end: int
    kept: str  # Why it has a span.
    members: Sequence[Member]
    graph: str | None
    sampling: str
    padding: int
    device_seconds: float
    laps: Sequence[Lap]
    waiting: int
    active_blocks: int
    total_blocks: int
    draft: Phase | None = None
    accepted: Sequence[int] | None = None  # Drafts by member, if the engine speculates.
    dispatch: DispatchRecord | None = None


@dataclass(frozen=True, slots=True)
class EngineCounts:
    """What the metrics observe."""

    requests: dict[str, int]  # By state.
    blocks: dict[str, int]  # By state.
    tokens: dict[str, int]  # By kind.
    steps: dict[str, int]  # By mode.
    preemptions: int
    busy_seconds: float
