"""A step as the host knows it: its plan, and the sequences that its entries belong to."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from tailrace.engine.plan import StepPlan
from tailrace.engine.sequence import Sequence
from tailrace.telemetry.records import Phase


class DraftOffer(NamedTuple):
    most: int  # Tokens that it could draft.
    kind: int = 0  # Acceptance is tracked apart for each.
    backlog: int = 0  # Tokens that it would have to compute first.


@dataclass(slots=True)
class DraftRound:
    """The drafting for one step."""

    offers: dict[Sequence, DraftOffer] = field(default_factory=dict)
    phase: Phase | None = None  # If anything was asked for.
    drafted: dict[Sequence, list[int]] = field(default_factory=dict)  # Before any were cut.
    seconds: float = 0  # Of a model's passes. Other drafting counts as part of the step.


@dataclass(slots=True)
class Step:
    plan: StepPlan
    budget: int  # Tokens that it still has room for.
    sequences: list[Sequence] = field(default_factory=list)  # One for each entry.
    lengths: list[int] = field(default_factory=list)  # Of each one's cache after it, less drafts.
    planned_at: int = field(default_factory=time.time_ns)
    overlapped: bool = False  # The step before it was still in flight when it was planned.
    had_room: bool = False  # Only its budget kept a waiting request out.
    drafting: DraftRound = field(default_factory=DraftRound)

    def add(self, sequence: Sequence) -> None:
        plan = self.plan
        if not sequence.granted:
            plan.admissions.append(sequence.admission())
        plan.grants += sequence.grants()
        plan.entries.append(entry := sequence.next_entry(self.budget))
        if mask := sequence.mask():
            plan.masks.append(mask)
        self.sequences.append(sequence)
        self.lengths.append(sequence.planned)
        self.budget -= entry.length
