"""Plain records of what happened. Times are nanoseconds since the epoch."""

import contextlib
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Self

from tailrace.telemetry.timeline import Attributes as Attributes
from tailrace.telemetry.timeline import Cause, Interval

Outcome = Literal["finished", "cancelled", "failed", "rejected"]
Lap = tuple[str, float]  # A kernel's name, and the seconds of one launch.


class Phase(NamedTuple):
    """A named, timed piece of work, which becomes a child span."""

    name: str
    start: int
    end: int
    attributes: Attributes


@dataclass(slots=True)
class Phases:
    """Times the parts of a start-up, or of a request's preparation."""

    done: list[Phase] = field(default_factory=list)
    shows_progress: ClassVar[bool] = False  # If not, libraries keep their own progress bars.

    @contextlib.contextmanager
    def __call__(self, name: str, **attributes: str | int | None) -> Iterator[Attributes]:
        start = time.time_ns()
        known: Attributes = dict(attributes)
        try:
            yield known
        finally:
            self.done.append(Phase(name, start, time.time_ns(), known))

    def advance(self, done: int, total: int) -> None:
        """The current phase has handled `done` of `total` bytes. A subclass may show that."""


@dataclass(frozen=True, slots=True)
class StartupRecord:
    """The data for the `startup` span."""

    start: int
    end: int
    phases: Sequence[Phase]
    attributes: Attributes
    error: str | None


@dataclass(frozen=True, slots=True)
class RequestRecord:
    """The data for an ended request's spans and metrics."""

    trace: object
    ended: int
    outcome: Outcome
    error: str | None  # Only if the server was at fault.
    attributes: Attributes
    phases: Sequence[Phase]
    intervals: Sequence[Interval]
    seconds: dict[Cause, float]


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestFigures:
    """What the histograms record of an ended request. None is not recorded."""

    operation: str
    model: str
    seconds: float
    queue_seconds: float | None
    first_token_seconds: float | None
    seconds_per_token: float | None
    prompt_tokens: int | None
    completion_tokens: int | None
    finish_reasons: Sequence[str]  # One for each choice that has ended.


class SpanIds(NamedTuple):
    """Ids chosen before their span is made, so that other processes can name it as a parent."""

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
    failure: tuple[str, Attributes] | None = None  # The error's message and attributes.


@dataclass(frozen=True, slots=True)
class DispatchRecord:
    """Rank 0's dispatch of a step to all ranks, with its own execution of that step."""

    start: int
    ranks: int
    own: Execution


class StepEntry(NamedTuple):
    """One entry of a step: its request's trace, its token count, and whether it is a prefill."""

    trace: object
    tokens: int
    is_prompt: bool


@dataclass(frozen=True, slots=True)
class StepRecord:
    """The data for an `engine.step` span."""

    number: int
    start: int
    end: int
    kept: str  # Why this step was sampled for a span.
    entries: Sequence[StepEntry]
    graph: str | None
    sampling: str
    padding: int
    device_seconds: float
    laps: Sequence[Lap]
    waiting: int
    active_blocks: int
    total_blocks: int
    draft: Phase | None = None
    accepted: Sequence[int] | None = None  # Accepted drafts by entry, under speculation.
    dispatch: DispatchRecord | None = None
    _ids: SpanIds = field(default_factory=SpanIds.new)

    @property
    def ids(self) -> SpanIds:
        """Those that its span will have, in the trace that any other ranks have been told of."""
        dispatch = self.dispatch
        return self._ids._replace(trace=dispatch.own.parent.trace) if dispatch else self._ids


@dataclass(frozen=True, slots=True)
class EngineCounts:
    """A snapshot of the engine's counters, which the metrics read."""

    requests: dict[str, int]  # By state.
    blocks: dict[str, int]  # By state.
    tokens: dict[str, int]  # By kind.
    steps: dict[str, int]  # By mode.
    preemptions: int
    busy_seconds: float
    adapters: dict[str, int] = field(default_factory=dict)  # Open requests, by loaded adapter.
    adapter_slots: int = 0  # How many adapters it can hold.

    @classmethod
    def total(cls, engines: Iterable[Self]) -> Self:
        def added(*values: Any) -> Any:
            if not isinstance(values[0], dict):
                return sum(values)
            names = dict.fromkeys(name for each in values for name in each)
            return {name: sum(each.get(name, 0) for each in values) for name in names}

        return cls(*map(added, *map(astuple, engines)))
