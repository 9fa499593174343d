"""Decides which tokens each step computes.

A step is a budget of tokens, spent on requests in order of arrival. Planning never needs the result
of a step in flight, so the caller may plan ahead of what it has committed. When KV blocks run out,
the youngest request is preempted: it frees its blocks and is recomputed later. The pool holds at
least one whole context, so the oldest request always advances.

Each running request has a row, its index in the device's per-request state. A request whose prompt
another worker computes gets its row and blocks like any other, and joins no step until the KV
transfer has ended.
"""

import itertools
from collections import OrderedDict, deque
from collections.abc import Callable

from tailrace.engine.draft_strategy import DraftStrategy
from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.kv.transfers import Lease, PendingTransfer, TransferResult
from tailrace.engine.plan import StepPlan, StepResult
from tailrace.engine.request import Failure, Output, Request
from tailrace.engine.sampling.params import variant_of
from tailrace.engine.sequence import Sequence
from tailrace.engine.step import Step
from tailrace.engine.step_stats import StepStats

_ADMISSION_LOOKAHEAD = 256  # How far into the queue admission looks for a request that is ready.

Pending = Callable[[], StepResult]
"""Waits for a step that has been launched."""


class Scheduler:
    """Admits and preempts requests, plans steps and commits their results."""

    def __init__(
        self, blocks: BlockPool, rows: int, step_tokens: int, strategy: DraftStrategy | None = None
    ) -> None:
        self.strategy = strategy or DraftStrategy()
        self.blocks = blocks
        self.rows = rows
        self.stats = StepStats(blocks, self.strategy.drafts)
        self.preemptions = 0
        self._step_tokens = step_tokens
        self._free_rows = list(range(rows, 0, -1))  # Row 0 is reserved for padding.
        self._waiting: OrderedDict[str, Sequence] = OrderedDict()
        self._running: dict[str, Sequence] = {}  # Oldest first.
        self._paused: dict[str, Sequence] = {}
        self._leases: dict[str, Lease] = {}
        self._in_flight: deque[Step] = deque()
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
        """Whether a step is due, for stall detection.

        False while requests may be waiting for a KV transfer, which has its own deadline.
        """
        running = self._running.values()
        return bool(running or self._waiting) and not (
            self._leases or any(sequence.transfer for sequence in running)
        )

    def add(self, request: Request) -> None:
        self._waiting[request.id] = Sequence(request, [*request.prompt, *request.reply])

    def cancel(self, request_id: str) -> None:
        """Cancels a request.

        For one that has ended, this only releases its lease, and `pause` and `resume` do nothing.
        """
        if lease := self._leases.pop(request_id, None):
            self.blocks.release(lease.table)
        self._waiting.pop(request_id, None)
        self._paused.pop(request_id, None)
        if sequence := self._running.get(request_id):
            self._end(sequence)

    def pause(self, request_id: str) -> None:
        """Frees the request's row and blocks, and keeps it out of the queue until it is resumed."""
        if sequence := self._waiting.pop(request_id, None):
            self._move_to_paused(sequence)
        elif sequence := self._running.get(request_id):
            sequence.paused = True
            self._release_row_if_due(sequence)

    def resume(self, request_id: str) -> None:
        if sequence := self._paused.pop(request_id, None):
            self._requeue_at_front(sequence)
        if sequence := sequence or self._running.get(request_id):
            sequence.paused = False

    def finish_transfer(self, transfer: PendingTransfer, result: TransferResult | None) -> None:
        """Ends a KV transfer. Without a `result` it failed, and nothing that it wrote is used."""
        if transfer.closed:
            return
        (sequence := self._running[transfer.request_id]).finish_transfer(result)
        if result:
            self.blocks.adopt_drafts(sequence.table, result.drafted)
            self.blocks.publish(sequence.table, sequence.tokens, sequence.planned)
        else:  # Make it the youngest, or its prefill would take the decoding requests' budget.
            self._running[transfer.request_id] = self._running.pop(transfer.request_id)

    def plan(self) -> StepPlan | None:
        """The next step, or None if nothing can run until a commit or a new request."""
        in_flight = self._in_flight
        if in_flight and self.strategy.needs_commit(in_flight[-1], self._running.values()):
            return None
        plan = StepPlan(self._steps, [], [], [], "greedy")
        step = Step(plan, self._step_tokens, overlapped=bool(in_flight))
        if self._continue_running(step):
            step.had_room = self._admit_waiting(step)
        if not plan.entries:
            return None
        plan.variant = variant_of(sequence.request.sampling for sequence in step.sequences)
        self._steps += 1
        in_flight.append(step)
        return plan

    def launch(self, start: Callable[[StepPlan], Pending]) -> Pending:
        """Adds drafts to the step just planned, and launches it. If this raises, call `abort`."""
        self.strategy.extend(step := self._in_flight[-1])
        pending = start(step.plan)
        self.strategy.launched(step)
        return pending

    def commit(self, result: StepResult) -> list[Output | Failure]:
        """Takes the result of the oldest step in flight."""
        step = self._in_flight.popleft()
        if result.number != (number := step.plan.number):
            raise RuntimeError(f"expected the result of step {number}, not {result.number}")
        self.strategy.learn(step, result, self.stats.step(step, result, self.waiting))
        samples, scores = iter(result.tokens), iter(result.scores)
        counts = result.accepted or itertools.repeat(0)
        outputs = []
        for entry, sequence, length, accepted in zip(
            step.plan.entries, step.sequences, step.lengths, counts, strict=False
        ):
            outputs += (own := sequence.take(entry, accepted, samples, scores))
            if not sequence.ended:  # Rejected drafts' KV lies beyond `verified`.
                verified = min(length + accepted, len(sequence.tokens))
                self.blocks.publish(sequence.table, sequence.tokens, verified)
            if own and own[-1].last:
                self._finish(sequence)
            else:
                self._release_row_if_due(sequence)
        self.stats.tokens["generated"] += len(outputs)
        return outputs

    def abort(self, message: str) -> list[Output | Failure]:
        """Abandons the steps in flight. Their requests fail, and nothing of them is cached."""
        failures: list[Output | Failure] = []
        while self._in_flight:
            for sequence in self._in_flight.popleft().sequences:
                sequence.steps_in_flight -= 1
                if sequence.ended:
                    self._release_row_if_due(sequence)
                else:
                    failures.append(Failure(sequence.request.id, message))
                    self._end(sequence)
        return failures

    def _continue_running(self, step: Step) -> bool:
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

    def _admit_waiting(self, step: Step) -> bool:
        """Returns False if rows or blocks ran out."""
        while self._waiting and self._free_rows and step.budget:
            # The search is bounded, so that a step costs the same however many requests wait.
            candidates = itertools.islice(self._waiting.values(), _ADMISSION_LOOKAHEAD)
            if not (sequence := next((s for s in candidates if s.admissible), None)):
                break
            table = self.blocks.open(sequence.tokens, sequence.reusable)
            if table is None:
                return False  # Admit no later request, or a long prompt could starve.
            self._running[sequence.request.id] = self._waiting.pop(sequence.request.id)
            size = self.blocks.block_size
            self.stats.tokens["cached"] += 0 if sequence.admitted_before else table.known * size
            sequence.assign_row(self._free_rows.pop(), table, size)
            if not sequence.transfer:
                step.add(sequence)
        return bool(self._free_rows)

    def _preempt_youngest(self) -> Sequence:
        _, victim = self._running.popitem()
        self._release_row(victim)
        self._requeue_at_front(victim)
        self.preemptions += 1
        victim.request.timeline.preemptions += 1
        victim.request.timeline.enter("preempted")
        return victim

    def _requeue_at_front(self, sequence: Sequence) -> None:
        self._waiting[sequence.request.id] = sequence
        self._waiting.move_to_end(sequence.request.id, last=False)

    def _finish(self, sequence: Sequence) -> None:
        if lease := sequence.request.lease:
            lease.table, sequence.table = sequence.table, lease.table
            self._leases[sequence.request.id] = lease
        self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        del self._running[sequence.request.id]
        self.strategy.ended(sequence)
        self._release_row_if_due(sequence)

    def _release_row_if_due(self, sequence: Sequence) -> None:
        """Frees an ended or paused sequence's row and blocks once no step in flight writes them."""
        if (sequence.ended or sequence.paused) and not sequence.steps_in_flight:
            self._release_row(sequence)
            if not sequence.ended:
                self._move_to_paused(self._running.pop(sequence.request.id))

    def _move_to_paused(self, sequence: Sequence) -> None:
        self._paused[sequence.request.id] = sequence
        sequence.request.timeline.enter("paused")

    def _release_row(self, sequence: Sequence) -> None:
        sequence.close_transfer()
        self.blocks.release(sequence.table)
        self._free_rows.append(sequence.row)
        sequence.row = 0
