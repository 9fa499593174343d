"""Decides which tokens each step computes.

A step is a budget of tokens, spent on requests in order of arrival. Planning never needs the result
of a step in flight, so the caller may plan ahead of what it has committed. When blocks run out, the
youngest request gives its own up and is computed again later. The pool holds at least one whole
context, so the oldest request always advances.

A step with drafts is alone in flight: they follow tokens that the host has seen, and the next step
depends on how many are accepted.

A request whose prompt another worker computes gets its row and blocks like any other, and joins no
step until the transfer has ended.
"""

import itertools
import time
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.meter import Meter
from tailrace.engine.plan import Admission, Entry, Grant, Mask, StepPlan, StepResult
from tailrace.engine.request import Failure, Output, Request
from tailrace.engine.sampling.params import variant_of
from tailrace.engine.sequence import Sequence
from tailrace.engine.speculation.speculator import Round, Speculator
from tailrace.engine.transfer.holds import Delivery, Landing, Lease


@dataclass(slots=True)
class _Step:
    number: int
    budget: int
    planned_at: int = field(default_factory=time.time_ns)
    had_room: bool = False  # Only its budget kept a waiting request out.
    admissions: list[Admission] = field(default_factory=list)
    grants: list[Grant] = field(default_factory=list)
    masks: list[Mask] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    members: list[tuple[Sequence, int]] = field(default_factory=list)  # With its length after.
    drafting: Round = field(default_factory=Round)

    @property
    def sequences(self) -> list[Sequence]:
        return [sequence for sequence, _ in self.members]

    def add(self, sequence: Sequence) -> None:
        if not sequence.granted:
            self.admissions.append(sequence.admission())
        self.grants += sequence.grants()
        self.entries.append(entry := sequence.next_entry(self.budget))
        self.members.append((sequence, sequence.planned))
        self.budget -= entry.length
        if mask := sequence.mask():
            self.masks.append(mask)


class Scheduler:
    def __init__(
        self, blocks: BlockPool, rows: int, step_tokens: int, speculator: Speculator | None = None
    ) -> None:
        self.speculator = speculator
        self.blocks = blocks
        self.rows = rows
        self.meter = Meter(blocks, speculator is not None)
        self.preemptions = 0
        self._step_tokens = step_tokens
        self._free_rows = list(range(rows, 0, -1))  # Row 0 is padding's.
        self._waiting: OrderedDict[str, Sequence] = OrderedDict()
        self._running: dict[str, Sequence] = {}  # Oldest first.
        self._paused: dict[str, Sequence] = {}
        self._leases: dict[str, Lease] = {}
        self._in_flight: deque[tuple[_Step, StepPlan]] = deque()
        self._steps = 0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def paused(self) -> int:
        return len(self._paused)

    @property
    def owes_a_step(self) -> bool:
        """Not while it may be waiting for a transfer, which has a deadline of its own."""
        running = self._running.values()
        return bool(running or self._waiting) and not (
            self._leases or any(sequence.landing for sequence in running)
        )

    def add(self, request: Request) -> None:
        self._waiting[request.id] = Sequence(request, [*request.prompt, *request.reply])

    def cancel(self, request_id: str) -> None:
        """If the request has ended, it only ends its lease. `pause` and `resume` do nothing."""
        if lease := self._leases.pop(request_id, None):
            self.blocks.release(lease.table)
        self._waiting.pop(request_id, None)
        self._paused.pop(request_id, None)
        if sequence := self._running.get(request_id):
            self._end(sequence)

    def pause(self, request_id: str) -> None:
        """The request gives up its row and blocks, and waits apart until it is resumed."""
        if sequence := self._waiting.pop(request_id, None):
            self._set_aside(sequence)
        elif sequence := self._running.get(request_id):
            sequence.paused = True
            self._unseat_if_due(sequence)

    def resume(self, request_id: str) -> None:
        if sequence := self._paused.pop(request_id, None):
            self._wait_first(sequence)
        if sequence := sequence or self._running.get(request_id):
            sequence.paused = False

    def land(self, landing: Landing, delivery: Delivery | None) -> None:
        """A transfer has ended. Without a delivery, nothing that it wrote is used."""
        if landing.closed:
            return
        (sequence := self._running[landing.request_id]).land(delivery)
        if delivery:
            self.blocks.adopt_drafts(sequence.table, delivery.drafted)
            self.blocks.publish(sequence.table, sequence.tokens, sequence.planned)
        else:  # As the youngest, or its prompt would take the budget of those that are decoding.
            self._running[landing.request_id] = self._running.pop(landing.request_id)

    def plan(self) -> StepPlan | None:
        """The next step, or None if nothing can run until a commit or a new request."""
        if self._in_flight and self._drafts_need_a_commit():
            return None
        step = _Step(self._steps, self._step_tokens)
        if self._continue_running(step):
            step.had_room = self._admit_waiting(step)
        if not step.entries:
            return None
        self._steps += 1
        variant = variant_of(sequence.request.sampling for sequence, _ in step.members)
        plan = StepPlan(
            step.number, step.admissions, step.grants, step.entries, variant, step.masks
        )
        self._in_flight.append((step, plan))
        return plan

    def add_drafts(self) -> None:
        """To the step that was just planned. If the drafter raises, the step must be aborted."""
        if self.speculator:
            step, plan = self._in_flight[-1]
            step.drafting = self.speculator.extend(plan, step.sequences, len(self._in_flight) > 1)

    def fill_drafts(self) -> None:
        """Once that step has been launched."""
        if self.speculator:
            self.speculator.fill(self._in_flight[-1][0].sequences)

    def commit(self, result: StepResult) -> list[Output | Failure]:
        """Takes the result of the oldest step in flight."""
        step, plan = self._in_flight.popleft()
        if result.number != step.number:
            raise RuntimeError(f"expected the result of step {step.number}, not {result.number}")
        sequences, draft = step.sequences, step.drafting.phase
        seconds = self.meter.step(
            plan, sequences, result, draft, step.planned_at, step.had_room, self.waiting
        )
        if self.speculator:
            self.speculator.learn(plan, sequences, result, step.drafting, seconds)
        samples, scores = iter(result.tokens), iter(result.scores)
        outputs = []
        for entry, (sequence, computed), accepted in zip(
            step.entries, step.members, result.accepted or itertools.repeat(0), strict=False
        ):
            outputs += (own := sequence.take(entry, accepted, samples, scores))
            if not sequence.ended:  # What the step cached of rejected drafts lies beyond.
                verified = min(computed + accepted, len(sequence.tokens))
                self.blocks.publish(sequence.table, sequence.tokens, verified)
            if own and (isinstance(own[-1], Failure) or own[-1].finish_reason):
                if lease := sequence.request.lease:
                    lease.table, sequence.table = sequence.table, lease.table
                    self._leases[sequence.request.id] = lease
                self._end(sequence)
            else:
                self._unseat_if_due(sequence)
        self.meter.tokens["generated"] += len(outputs)
        return outputs

    def abort(self, message: str) -> list[Output | Failure]:
        """The steps in flight will give no result. Their requests fail, and nothing is cached."""
        failures: list[Output | Failure] = []
        while self._in_flight:
            for sequence, _ in self._in_flight.popleft()[0].members:
                sequence.steps_in_flight -= 1
                if sequence.ended:
                    self._unseat_if_due(sequence)
                else:
                    failures.append(Failure(sequence.request.id, message))
                    self._end(sequence)
        return failures

    def _drafts_need_a_commit(self) -> bool:
        if self.speculator is None:
            return False
        batch = [sequence for sequence in self._running.values() if not sequence.landing]
        return self._in_flight[-1][1].verifies or self.speculator.wants(batch)

    def _continue_running(self, step: _Step) -> bool:
        """Returns False if blocks ran short, in which case no one new should be admitted."""
        preemptions = self.preemptions
        for sequence in list(self._running.values()):
            if not (step.budget and sequence.ready):
                continue
            while not self.blocks.grow(sequence.table, sequence.planned + 1):
                # A commit may free blocks, and a victim's tokens must all be on the host.
                if self._in_flight or self._preempt_youngest() is sequence:
                    return False
            step.add(sequence)
        return self.preemptions == preemptions

    def _admit_waiting(self, step: _Step) -> bool:
        """Returns False if rows or blocks ran out."""
        while self._waiting and self._free_rows and step.budget:
            sequence = next((s for s in self._waiting.values() if s.seatable), None)
            if sequence is None:
                break
            table = self.blocks.open(sequence.tokens, sequence.reusable)
            if table is None:
                return False  # No one overtakes it, or a long prompt could wait for ever.
            self._running[sequence.request.id] = self._waiting.pop(sequence.request.id)
            size = self.blocks.block_size
            self.meter.tokens["cached"] += 0 if sequence.seated_before else table.known * size
            sequence.seat(self._free_rows.pop(), table, size)
            if not sequence.landing:
                step.add(sequence)
        return bool(self._free_rows)

    def _preempt_youngest(self) -> Sequence:
        _, victim = self._running.popitem()
        self._unseat(victim)
        self._wait_first(victim)
        self.preemptions += 1
        victim.request.timeline.preemptions += 1
        victim.request.timeline.enter("preempted")
        return victim

    def _wait_first(self, sequence: Sequence) -> None:
        self._waiting[sequence.request.id] = sequence
        self._waiting.move_to_end(sequence.request.id, last=False)

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        del self._running[sequence.request.id]
        if self.speculator:
            self.speculator.depths.saw_end(sequence)
        self._unseat_if_due(sequence)

    def _unseat_if_due(self, sequence: Sequence) -> None:
        """A step in flight may still write to the row and blocks of one that has stopped."""
        if (sequence.ended or sequence.paused) and not sequence.steps_in_flight:
            self._unseat(sequence)
            if not sequence.ended:
                self._set_aside(self._running.pop(sequence.request.id))

    def _set_aside(self, sequence: Sequence) -> None:
        self._paused[sequence.request.id] = sequence
        sequence.request.timeline.enter("paused")

    def _unseat(self, sequence: Sequence) -> None:
        sequence.close_landing()
        self.blocks.release(sequence.table)
        self._free_rows.append(sequence.row)
        sequence.row = 0
