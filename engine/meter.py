"""Measures committed steps: token counts, the prompt clock, and records for step spans."""

import time
from collections.abc import Callable

from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.plan import StepPlan, StepResult
from tailrace.engine.sequence import Sequence
from tailrace.telemetry.records import Member, StepRecord
from tailrace.telemetry.steps import StepSample
from tailrace.telemetry.timeline import PromptClock


class Meter:
    def __init__(self, blocks: BlockPool) -> None:
        self.clock = PromptClock()
        self.tokens = {"prompt": 0, "cached": 0, "generated": 0}
        self._blocks = blocks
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
        planned_at: int,
        had_room: bool,
        waiting: int,
    ) -> None:
        """Call it before the sequences take the result, so that it counts in their old stage."""
        start, end = max(planned_at, self._last_end), time.time_ns()
        self._last_end = end
        chunks = [(e, s) for e, s in zip(plan.entries, sequences, strict=True) if e.tokens]
        prompt = sum(len(entry.tokens or ()) for entry, _ in chunks)
        per_token = (end - start) / (prompt + len(sequences) - len(chunks))
        for entry, sequence in chunks:
            sequence.request.timeline.own.run(per_token * len(entry.tokens or ()), had_room)
        self.clock.run(per_token * prompt, had_room)
        self.tokens["prompt"] += prompt

        if not (self._record and any(sequence.request.timeline.trace for sequence in sequences)):
            return
        first = any(entry.samples for entry, _ in chunks)
        kept = self._sample.reason(start, end, len(sequences), first) if self._sample else "all"
        if kept:
            members = [
                Member(
                    sequence.request.timeline.trace, len(entry.tokens or (0,)), bool(entry.tokens)
                )
                for entry, sequence in zip(plan.entries, sequences, strict=True)
            ]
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
                )
            )
