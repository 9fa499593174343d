"""A step as the host knows it: its plan, and the sequences that its entries belong to."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from tailrace.engine.plan import StepPlan
from tailrace.engine.sequence import Sequence
from tailrace.telemetry.records import Phase


class DraftOffer(NamedTuple):
    """What a drafter could propose for one sequence, before any drafting is done."""

    most: int  # The most tokens that the drafter could propose.
    kind: int = 0  # Acceptance rates are tracked by kind, such as an n-gram match's length.
    backlog: int = 0  # Tokens that the draft model must catch up on first.


@dataclass(slots=True)
class DraftRound:
    """The drafting for one step."""

    offers: dict[Sequence, DraftOffer] = field(default_factory=dict)
    phase: Phase | None = None  # Times the drafting. None if no drafts were requested.
    # The drafts as proposed, before an end token or a grammar cut them short.
    drafted: dict[Sequence, list[int]] = field(default_factory=dict)
    seconds: float = 0  # Time in a draft model's passes. Other drafting counts as step time.


@dataclass(slots=True)
class Step:
    """A step's plan, with the host-side state that is needed to commit its result."""

    plan: StepPlan
    budget: int  # Tokens that it still has room for.
    sequences: list[Sequence] = field(default_factory=list)  # One for each entry.
    # Each sequence's cached length after the step, not counting drafts.
    lengths: list[int] = field(default_factory=list)
    planned_at: int = field(default_factory=time.time_ns)
    overlapped: bool = False  # The step before it was still in flight when it was planned.
    # Rows and blocks were free, so only the token budget could keep a request waiting.
    had_room: bool = False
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
