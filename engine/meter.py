"""Measures committed steps: token counts, the prompt clock, and records for step spans."""

import time
from collections import Counter
from collections.abc import Callable

from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.plan import StepPlan, StepResult
from tailrace.engine.sequence import Sequence
from tailrace.telemetry.records import Member, Phase, StepRecord
from tailrace.telemetry.steps import StepSample
from tailrace.telemetry.timeline import PromptClock


class Meter:
    def __init__(self, blocks: BlockPool, speculates: bool) -> None:
        self.clock = PromptClock()
        self.tokens = Counter(prompt=0, cached=0, generated=0)
        if speculates:
            self.tokens.update(accepted=0, rejected=0)
        self._blocks, self._speculates = blocks, speculates
        self._record: Callable[[StepRecord], None] | None = None
        self._sample: StepSample | None = None
        self._last_end = 0

    def trace(self, record: Callable[[StepRecord], None], every_step: bool) -> None:
        self._record, self._sample = record, None if every_step else StepSample()

    def step(
        self,
        plan: StepPlan,
        sequences: list[Sequence],
        result: StepResult,
        draft: Phase | None,
        planned_at: int,
        had_room: bool,
        waiting: int,
    ) -> float:
        """Call it before the sequences take the result, so that it counts in their old stage.

        Returns the seconds that the step added to the one before it.
        """
        start, end = max(planned_at, self._last_end), time.time_ns()
        self._last_end = end
        chunks = [(e, s) for e, s in zip(plan.entries, sequences, strict=True) if e.tokens]
        prompt = sum(len(entry.tokens or ()) for entry, _ in chunks)
        per_token = (end - start) / (prompt + len(sequences) - len(chunks))
        for entry, sequence in chunks:
            sequence.request.timeline.own.run(per_token * len(entry.tokens or ()), had_room)
        self.clock.run(per_token * prompt, had_room)
        self.tokens["prompt"] += prompt
        if result.accepted:
            self.tokens["accepted"] += (accepted := sum(result.accepted))
            self.tokens["rejected"] += plan.tokens - len(sequences) - accepted

        if not (self._record and any(sequence.request.timeline.trace for sequence in sequences)):
            return (end - start) / 1e9
        first = any(entry.samples for entry, _ in chunks)
        kept = self._sample.reason(start, end, len(sequences), first) if self._sample else "all"
        if kept:
            members = [
                Member(sequence.request.timeline.trace, entry.length, bool(entry.tokens))
                for entry, sequence in zip(plan.entries, sequences, strict=True)
            ]
            counts = result.accepted or [0] * len(members)
            cost, use = result.cost, self._blocks.use
            self._record(
                StepRecord(
                    number=plan.number,
                    start=start,
                    end=end,
                    kept=kept,
                    members=members,
                    graph=cost.graph,
                    sampling=plan.variant,
                    padding=cost.padding,
                    device_seconds=cost.seconds,
                    laps=cost.laps,
                    waiting=waiting,
                    active_blocks=use.active,
                    total_blocks=use.total,
                    draft=draft,
                    dispatch=cost.dispatch,
                    accepted=counts if self._speculates else None,
                )
            )
        return (end - start) / 1e9
