"""What every drafter does. Drafts decide only how fast a reply comes, never what it says."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tailrace.engine.plan import StepPlan
from tailrace.engine.sequence import Sequence
from tailrace.telemetry.records import Phase


class Offer(NamedTuple):
    most: int  # Tokens that it could draft.
    kind: int = 0  # Acceptance is tracked apart for each.
    backlog: int = 0  # Tokens that it would have to compute first.


@dataclass(frozen=True, slots=True)
class Drafts:
    tokens: list[list[int]]  # For each sequence; perhaps fewer than were asked for.
    passes: list[tuple[str, int]] = field(default_factory=list)  # A graph's name, and its tokens.
    caught_up: int = 0  # Tokens of backlog, in passes of their own.


@dataclass(slots=True)
class Round:
    """The drafting for one step."""

    offers: dict[Sequence, Offer] = field(default_factory=dict)
    phase: Phase | None = None  # If anything was asked for.
    drafted: dict[Sequence, list[int]] = field(default_factory=dict)  # Before any were cut.
    seconds: float = 0  # Of a model's passes. Other drafting counts as part of the step.


class Drafter(Protocol):
    name: str
    share: float  # A first guess at a pass's cost, over that of the target's.

    def offer(self, sequence: Sequence) -> Offer | None:
        """Computes nothing on the device."""

    def draft(self, step: StepPlan, depths: dict[Sequence, int]) -> Drafts:
        """Guesses each sequence's next tokens, before the step is launched."""

    def fill(self, sequence: Sequence) -> None:
        """Catches up with the prompt's tokens that have been launched, if it has a cache."""
