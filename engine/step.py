"""A step as the host knows it: its plan, and the sequences that its entries belong to."""

import time
from dataclasses import dataclass, field

from tailrace.engine.plan import StepPlan
from tailrace.engine.sequence import Sequence
from tailrace.engine.speculation.drafter import Round


@dataclass(slots=True)
class Step:
    plan: StepPlan
    budget: int  # Tokens that it still has room for.
    sequences: list[Sequence] = field(default_factory=list)  # One for each entry.
    lengths: list[int] = field(default_factory=list)  # Of each one's cache after it, less drafts.
    planned_at: int = field(default_factory=time.time_ns)
    overlapped: bool = False  # The step before it was still in flight when it was planned.
    had_room: bool = False  # Only its budget kept a waiting request out.
    drafting: Round = field(default_factory=Round)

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
