"""One step, as plain data: all that a runner in any process needs in order to run it."""

from dataclasses import dataclass, field

from tailrace.engine.sampling.params import Sampling, Variant


@dataclass(frozen=True, slots=True)
class Admission:
    """A request takes over a row."""

    row: int
    length: int  # Tokens that are already in its blocks.
    sampling: Sampling
    prompt: tuple[int, ...] = ()  # This and the reply so far are only for penalties.
    reply: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Grant:
    """Blocks for a row's table, from index `first` on."""

    row: int
    first: int
    blocks: list[int]


@dataclass(frozen=True, slots=True)
class Mask:
    """Limits a row's samples, while it has at most `until` tokens."""

    row: int
    until: int
    allowed: bytes | None  # A bit for each id; None allows all.
    banned: frozenset[int]  # Unless nothing else is allowed.


@dataclass(frozen=True, slots=True)
class Targets:
    """Prompt tokens to score: the successors of an entry's tokens from index `first` on."""

    first: int
    tokens: list[int]
    top: int


@dataclass(frozen=True, slots=True)
class Score:
    """A token's place under the raw logits, and the likeliest tokens there."""

    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]


@dataclass(slots=True)
class Entry:
    """One request's share of a step."""

    row: int
    tokens: list[int] | None  # None is the row's latest sample, which stays on the device.
    samples: bool
    top: int | None = None  # Asks for the sample's score, with this many alternatives.
    targets: Targets | None = None


@dataclass(frozen=True, slots=True)
class StepPlan:
    number: int
    admissions: list[Admission]
    grants: list[Grant]
    entries: list[Entry]
    variant: Variant
    masks: list[Mask] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(len(entry.tokens) if entry.tokens else 1 for entry in self.entries)

    @property
    def scored(self) -> bool:
        return any(entry.targets or entry.top is not None for entry in self.entries)


@dataclass(frozen=True, slots=True)
class Cost:
    seconds: float = 0  # On the device.
    graph: str | None = None
    padding: int = 0
    laps: list[tuple[str, float]] = field(default_factory=list)  # Each kernel's, if profiled.


@dataclass(frozen=True, slots=True)
class StepResult:
    number: int
    tokens: list[int]  # One for each entry that samples; negative if its logits were not finite.
    scores: list[Score] = field(default_factory=list)  # By entry: its targets', then its sample's.
    cost: Cost = field(default_factory=Cost, compare=False)  # It differs between equal runs.
