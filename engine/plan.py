"""One step, as plain data: all that a runner in any process needs in order to run it."""

from dataclasses import dataclass

from tailrace.engine.sampling.params import Sampling, Variant


@dataclass(frozen=True, slots=True)
class Admission:
    """A request takes over a row."""

    row: int
    length: int  # Tokens that are already in its blocks.
    sampling: Sampling


@dataclass(frozen=True, slots=True)
class Grant:
    """Blocks for a row's table, from index `first` on."""

    row: int
    first: int
    blocks: list[int]


@dataclass(slots=True)
class Entry:
    """One request's share of a step."""

    row: int
    tokens: list[int] | None  # None is the row's latest sample, which stays on the device.
    samples: bool


@dataclass(frozen=True, slots=True)
class StepPlan:
    number: int
    admissions: list[Admission]
    grants: list[Grant]
    entries: list[Entry]
    variant: Variant

    @property
    def tokens(self) -> int:
        return sum(len(entry.tokens) if entry.tokens else 1 for entry in self.entries)


@dataclass(frozen=True, slots=True)
class StepResult:
    number: int
    tokens: list[int]  # One for each entry that samples; negative if its logits were not finite.
