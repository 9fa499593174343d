"""Measures committed steps: token counts, the prompt clock, and records for step spans."""

import itertools
import time
from collections import Counter
from collections.abc import Callable

from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.plan import StepResult
from tailrace.engine.step import Step
from tailrace.telemetry.records import StepEntry, StepRecord
from tailrace.telemetry.steps import StepSample
from tailrace.telemetry.timeline import PromptClock


class StepStats:
    """Counts each committed step's tokens, attributes its time, and records it for tracing."""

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

    def step(self, step: Step, result: StepResult, waiting: int) -> float:
        """Measures a step, and returns its seconds apart from any overlap with the step before.

        Call it before the sequences take the result, so that the time counts in their old stage.
        """
        start, end = max(step.planned_at, self._last_end), time.time_ns()
        self._last_end = end
        plan, sequences = step.plan, step.sequences
        chunks = [(e, s) for e, s in zip(plan.entries, sequences, strict=True) if e.tokens]
        prompt = sum(len(entry.tokens or ()) for entry, _ in chunks)
        encoded = sum(step.encoders.values())
        per_token = (end - start) / (prompt + encoded + len(sequences) - len(chunks))
        for entry, sequence in chunks:
            sequence.request.timeline.own.run(per_token * len(entry.tokens or ()), step.had_room)
        for sequence, cost in step.encoders.items():
            sequence.request.timeline.own.run(per_token * cost, step.had_room)
        self.clock.run(per_token * (prompt + encoded), step.had_room)
        self.clock.shared += per_token * max(0, len(sequences) - len(chunks) - 1)
        self.tokens["prompt"] += prompt
        if result.accepted:
            self.tokens["accepted"] += (accepted := sum(result.accepted))
            self.tokens["rejected"] += plan.tokens - len(sequences) - accepted

        everyone = itertools.chain(sequences, step.encoders)
        if self._record and any(True for s in everyone if s.request.timeline.trace):
            first = any(entry.samples for entry, _ in chunks)
            kept = self._sample.reason(start, end, len(sequences), first) if self._sample else "all"
            if kept:
                self._record(self._describe(step, result, start, kept, waiting))
        return (end - start) / 1e9

    def _describe(
        self, step: Step, result: StepResult, start: int, kept: str, waiting: int
    ) -> StepRecord:
        plan, cost, use = step.plan, result.cost, self._blocks.use
        entries = [
            StepEntry(sequence.request.timeline.trace, entry.length, bool(entry.tokens))
            for entry, sequence in zip(plan.entries, step.sequences, strict=True)
        ]
        encoders = (sequence for sequence in step.encoders if sequence not in step.shares)
        entries += [StepEntry(sequence.request.timeline.trace, 0, True) for sequence in encoders]
        return StepRecord(
            number=plan.number,
            start=start,
            end=self._last_end,
            kept=kept,
            entries=entries,
            graph=cost.graph,
            sampling=plan.variant,
            padding=cost.padding,
            device_seconds=cost.seconds,
            laps=cost.laps,
            waiting=waiting,
            active_blocks=use.active,
            total_blocks=use.total,
            draft=step.drafting.phase,
            dispatch=cost.dispatch,
            accepted=result.accepted or [0] * len(entries) if self._speculates else None,
        )
