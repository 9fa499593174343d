"""Adds drafts to the scheduler's decode steps, and learns from how many are accepted.

A step samples at every draft's position, with that position's noise, and accepts a draft only if it
equals the token sampled there. So the tokens are those of plain decoding.
"""

import time
from collections.abc import Collection, Iterable
from dataclasses import replace

from tailrace.engine.draft_strategy import DraftStrategy
from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.plan import Drafts, StepPlan, StepResult
from tailrace.engine.sequence import Sequence
from tailrace.engine.speculation.costs import Costs
from tailrace.engine.speculation.depths import Depths
from tailrace.engine.speculation.drafter import Drafter
from tailrace.engine.step import DraftOffer, DraftRound, Step
from tailrace.telemetry.records import Attributes, Phase


class Speculator(DraftStrategy):
    """The scheduler's strategy for speculative decoding, with any drafter."""

    drafts = True

    def __init__(self, drafter: Drafter, blocks: BlockPool, picks: int) -> None:
        """A step with drafts has at most `picks` tokens."""
        self.drafter, self.costs = drafter, Costs(drafter.cost_ratio)
        self.depths = Depths(self.costs)
        self._blocks, self._picks = blocks, picks

    def needs_commit(self, newest: Step, running: Iterable[Sequence]) -> bool:
        """A step with drafts must be the only one in flight.

        Its drafts follow tokens that the host has seen, and the next step depends on how many are
        accepted.
        """
        batch = [sequence for sequence in running if not sequence.transfer]
        return newest.plan.verifies or bool(self._choose(self._offers(batch), len(batch)))

    def extend(self, step: Step) -> None:
        if not step.encoders:
            step.drafting = self._draft(step.plan, step.sequences, step.overlapped)

    def _draft(self, plan: StepPlan, batch: list[Sequence], overlapped: bool) -> DraftRound:
        """An overlapped step gets no drafts, since its last tokens are still on the device."""
        offers = self._offers(batch)
        if overlapped or plan.deferred or not (depths := self._choose(offers, len(batch))):
            return DraftRound(offers)
        start = time.time_ns()
        depths = {s: room for s, depth in depths.items() if (room := self._grant(plan, s, depth))}
        if not depths:
            return DraftRound(offers)
        drafts = self.drafter.draft(plan, depths)
        drafted = dict(zip(depths, drafts.tokens, strict=True))
        for index, sequence in enumerate(batch):
            if tokens := drafted.get(sequence):
                plan.entries[index] = entry = replace(plan.entries[index])  # Other steps share it.
                plan.masks.extend(sequence.add_drafts(entry, tokens))
        end = time.time_ns()
        seconds = (end - start) / 1e9 if drafts.passes else 0
        self._learn_passes(drafts, seconds)
        self.depths.saw_backlog(drafts.caught_up or sum(offers[s].backlog for s in depths))
        attributes: Attributes = {
            "draft.drafter": self.drafter.name,
            "draft.tokens": sum(map(len, drafts.tokens)),
            "draft.caught_up_tokens": drafts.caught_up or None,
            "draft.graphs": [name for name, _ in drafts.passes] or None,
        }
        return DraftRound(offers, Phase("draft", start, end, attributes), drafted, seconds)

    def launched(self, step: Step) -> None:
        """Fills the draft cache of prompts that are prefilled for another worker.

        That cache is transferred with their blocks, so no stream waits for a catch-up later.
        """
        for sequence in step.sequences:
            if sequence.request.lease:
                self.drafter.fill(sequence)

    def learn(self, step: Step, result: StepResult, seconds: float) -> None:
        plan, drafting = step.plan, step.drafting
        if step.encoders:  # Its time says nothing of what tokens cost.
            return
        if any(entry.tokens for entry in plan.entries):
            self.costs.saw_prompt(plan.tokens, seconds)
            return
        if not drafting.phase:
            self.depths.saw_plain(seconds * bool(drafting.offers))
        self.costs.saw_decode(plan.tokens, max(seconds - drafting.seconds, 1e-6))
        accepted = dict(zip(step.sequences, result.accepted, strict=False))
        for sequence, drafts in drafting.drafted.items():
            if drafts:
                kind = drafting.offers[sequence].kind
                self.depths.saw_round(sequence, kind, len(drafts), accepted.get(sequence, 0))

    def ended(self, sequence: Sequence) -> None:
        self.depths.saw_end(sequence)

    def _learn_passes(self, drafts: Drafts, seconds: float) -> None:
        costs, passes = self.costs, [tokens for _, tokens in drafts.passes]
        if not drafts.caught_up:
            costs.saw_drafts(passes, seconds)
            return
        drafting = passes[len(passes) - max(map(len, drafts.tokens)) :]
        seconds -= costs.cost_ratio * sum(map(costs.step, drafting))
        costs.saw_backlog(drafts.caught_up, max(seconds, 0))

    def _offers(self, batch: Collection[Sequence]) -> dict[Sequence, DraftOffer]:
        if len(batch) >= self._picks or any(sequence.prefilling for sequence in batch):
            return {}
        return {
            sequence: offer._replace(most=min(offer.most, sequence.remaining - 1))
            for sequence in batch
            if sequence.remaining > 1 and (offer := self.drafter.offer(sequence))
        }

    def _choose(self, offers: dict[Sequence, DraftOffer], batch: int) -> dict[Sequence, int]:
        return self.depths.choose(offers, batch, self._picks - batch)

    def _grant(self, plan: StepPlan, sequence: Sequence, depth: int) -> int:
        """Allocates blocks for `depth` drafts without preempting. Returns how many drafts fit."""
        depth = self._blocks.drafts_before_snapshot(sequence.planned, depth)
        self._blocks.grow(sequence.table, sequence.planned + depth)
        plan.grants.extend(sequence.grants(self._blocks.block_size))
        return min(depth, sequence.room - sequence.planned)
