"""A step as the host knows it: its plan, and the sequences that its entries belong to."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.plan import Pick, SamplerPlan, StepPlan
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
    # The tokens allotted to each sequence. They can be taken back until the plan is written.
    shares: dict[Sequence, int] = field(default_factory=dict)
    # The sequences that could take more prompt tokens in this step, oldest first.
    prompts: list[Sequence] = field(default_factory=list)
    sequences: list[Sequence] = field(default_factory=list)  # One for each entry.
    # Each sequence's cached length after the step, not counting drafts.
    lengths: list[int] = field(default_factory=list)
    deferred: list[int] = field(default_factory=list)  # The entries whose masks come late.
    planned_at: int = field(default_factory=lambda: time.time_ns())
    overlapped: bool = False  # The step before it was still in flight when it was planned.
    # Rows and blocks were free, so only the token budget could keep a request waiting.
    had_room: bool = True
    drafting: DraftRound = field(default_factory=DraftRound)
    # The sequences whose images it encodes, and what that costs, in tokens.
    encoders: dict[Sequence, float] = field(default_factory=dict)
    overhang: int = 0  # Tokens beyond its budget, which keep an image's tokens together.
    held_back: bool = False  # A prompt stopped short of an image, for lack of room.

    def allot_decodes(self, sequences: list[Sequence]) -> None:
        """Comes first, so that the index of a decode's entry is also that of its token."""
        self.shares = dict.fromkeys(sequences, 1)
        self.budget -= len(sequences)

    def allot_prompt(self, sequence: Sequence, share: int, sated: bool) -> None:
        """Raises the share of one of `prompts`. If `sated`, it can take no more in this step."""
        self.budget -= share - self.shares.get(sequence, 0)
        if share:
            self.shares[sequence] = share
        if sated:
            self.prompts.remove(sequence)

    def drop(self, sequence: Sequence) -> None:
        self.budget += self.shares.pop(sequence, 0)
        if sequence in self.prompts:
            self.prompts.remove(sequence)

    def write_plan(self, pool: BlockPool) -> None:
        """Turns the shares into the plan.

        Most sequences need only an entry. To save host time, the others are picked out by their
        fields, with no call for each sequence.
        """
        plan, batch, size = self.plan, list(self.shares), pool.block_size
        plan.admissions = [s.admission() for s in batch if not s.granted]
        plan.entries = [s.next_entry(share) for s, share in self.shares.items()]
        plan.grants = [grant for s in batch if s.planned > s.room for grant in s.grants(size)]
        if pool.paging.snapshot:
            ends = (s for s in batch if not (s.planned % size or s.held))
            plan.saves = [save for s in ends if (save := s.save(pool))]
        if masked := [s for s in batch if s.masked]:
            plan.masks = [mask for s in masked if not s.defers and (mask := s.mask())]
            self.deferred = [index for index, s in enumerate(batch) if s.masked and s.defers]
            plan.deferred = bool(self.deferred)
        if any(True for s in batch if s.request.sampling.temperature):
            plan.variant = "general"
        self.sequences, self.lengths = batch, [s.planned for s in batch]

    def plan_sampler(self) -> SamplerPlan:
        """Collects the late masks. The step before this one must have been committed."""
        sampler = SamplerPlan()
        for index in self.deferred:
            if (sequence := self.sequences[index]).ended:
                continue
            pick = Pick(index, sequence.row, sequence.planned - 1)
            if sequence.held:
                sampler.resumed.append(pick)
            sequence.held = sequence.awaits_mask
            if sequence.held:
                sampler.held.append(pick)
            elif mask := sequence.mask():
                sampler.masks.append(mask)
        return sampler
