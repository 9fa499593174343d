"""Decides which tokens each step computes.

A step is a budget of tokens. Each decoding sequence gets one, and prompts get the rest, oldest
first. A much smaller request may overtake a prompt, but leaves it a part of every step. Planning
never needs the result of a step in flight, so the caller may plan ahead of what it has committed.

Rows and KV blocks are shared between client requests, in the order that `FairQueue` gives. When
they run out, a sequence is preempted: it frees its row and blocks, and is recomputed later. The
pool holds at least one whole context, so the oldest sequence always advances.

Each running request has a row, its index in the device's per-request state. A request whose prompt
another worker computes gets its row and blocks like any other, and joins no step until the KV
transfer has ended.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable

from tailrace.engine.draft_strategy import DraftStrategy
from tailrace.engine.fairness import FairQueue
from tailrace.engine.image_scheduler import ImageScheduler
from tailrace.engine.kv.blocks import BlockPool, BlockTable
from tailrace.engine.kv.transfers import Lease, PendingTransfer, TransferResult
from tailrace.engine.plan import SamplerPlan, StepPlan, StepResult
from tailrace.engine.request import Failure, Output, Request
from tailrace.engine.sequence import Sequence, SequenceGroup
from tailrace.engine.step import Step
from tailrace.engine.step_stats import StepStats

# While smaller requests go before a long prompt, it still gets this share of a step's prefill.
_OVERTAKEN_SHARE = 0.25

Pending = Callable[[], StepResult]
"""Waits for a step that has been launched."""


class _CommitFirstError(Exception):
    """Planning needs a preemption, which must wait for the steps in flight."""


class Scheduler:
    """Admits and preempts requests, plans steps and commits their results."""

    def __init__(
        self,
        blocks: BlockPool,
        rows: int,
        step_tokens: int,
        strategy: DraftStrategy | None = None,
        images: ImageScheduler | None = None,
    ) -> None:
        self.images = images
        self.strategy = strategy or DraftStrategy()
        self.blocks = blocks
        self.rows = rows
        self.stats = StepStats(blocks, self.strategy.drafts)
        self.preemptions = 0
        self._step_tokens = step_tokens
        self._longest_chunk = step_tokens + (images.overhang if images else 0)
        self._free_rows = list(range(rows, 0, -1))  # Row 0 is reserved for padding.
        self._queue = FairQueue()
        self._paused: dict[str, Sequence] = {}
        self._leases: dict[str, Lease] = {}
        self._in_flight: deque[Step] = deque()
        self._steps = 0

    @property
    def waiting(self) -> int:
        return len(self._queue.waiting)

    @property
    def running(self) -> int:
        return len(self._queue.running)

    @property
    def paused(self) -> int:
        return len(self._paused)

    @property
    def owes_a_step(self) -> bool:
        """Whether a step is due, for stall detection.

        False while requests may be waiting for a KV transfer, which has its own deadline.
        """
        running = self._queue.running.values()
        return bool(running or self._queue.waiting) and not (
            self._leases or any(sequence.transfer for sequence in running)
        )

    def add(self, *choices: Request) -> None:
        """Queues the choices of one client request, or raises ValueError for an unusable image."""
        group = SequenceGroup(choices[0].priority)
        sequences = [Sequence(each, [*each.prompt, *each.reply], group) for each in choices]
        for sequence in sequences:  # This may raise, so it comes before any choice is queued.
            self._place_images(sequence)
        for sequence in sequences:
            if not group.waiting:  # A chat's next turn is small if its history is cached.
                sequence.likely_cached = self.blocks.cached(sequence.keys, sequence.reusable)
            self._queue.enqueue(sequence)

    def cancel(self, request_id: str) -> None:
        """Cancels a request.

        For one that has ended, this only releases its lease, and `pause` and `resume` do nothing.
        """
        if lease := self._leases.pop(request_id, None):
            self.blocks.release(lease.table)
        self._queue.dequeue(request_id)
        self._paused.pop(request_id, None)
        if sequence := self._queue.running.get(request_id):
            self._end(sequence)

    def pause(self, request_id: str) -> None:
        """Frees the request's row and blocks, and keeps it out of the queue until it is resumed."""
        if sequence := self._queue.dequeue(request_id):
            self._move_to_paused(sequence)
        elif sequence := self._queue.running.get(request_id):
            sequence.paused = True
            self._release_row_if_due(sequence)

    def resume(self, request_id: str) -> None:
        if sequence := self._paused.pop(request_id, None):
            self._queue.enqueue(sequence, front=True)
        if sequence := sequence or self._queue.running.get(request_id):
            sequence.paused = False

    def finish_transfer(self, transfer: PendingTransfer, result: TransferResult | None) -> None:
        """Ends a KV transfer. Without a `result` it failed, and nothing that it wrote is used."""
        if not transfer.closed:
            self._queue.running[transfer.request_id].finish_transfer(result, self.blocks)

    def plan(self) -> StepPlan | None:
        """The next step, or None if nothing can run until a commit or a new request."""
        in_flight, running = self._in_flight, self._queue.running.values()
        if in_flight and self.strategy.needs_commit(in_flight[-1], running):
            return None
        plan = StepPlan(self._steps, [], [], [], "greedy")
        step = Step(plan, self._step_tokens, overlapped=bool(in_flight))
        preemptions = self.preemptions
        try:
            self._allot_decodes(step)
            self._allot_prompts(step)
        except _CommitFirstError:
            return None
        if not (step.shares or (self.images and self.images.has_passes)):
            # A preemption may have freed the room that an earlier prompt lacked.
            return self.plan() if step.held_back and self.preemptions > preemptions else None
        step.had_room &= bool(self._free_rows)
        step.write_plan(self.blocks)
        if self.images:
            self.images.write(step)
        self._steps += 1
        in_flight.append(step)
        return plan

    def launch(self, start: Callable[[StepPlan], Pending]) -> Pending:
        """Adds drafts to the step just planned, and launches it. If this raises, call `abort`."""
        self.strategy.extend(step := self._in_flight[-1])
        pending = start(step.plan)
        self.strategy.launched(step)
        return pending

    def plan_sampler(self) -> SamplerPlan:
        """Completes a deferred step, once it is the only one in flight."""
        (step,) = self._in_flight
        return step.plan_sampler()

    def commit(self, result: StepResult) -> list[Output | Failure]:
        """Takes the result of the oldest step in flight."""
        step = self._in_flight.popleft()
        if result.number != (number := step.plan.number):
            raise RuntimeError(f"expected the result of step {number}, not {result.number}")
        self.strategy.learn(step, result, self.stats.step(step, result, self.waiting))
        samples, scores = iter(result.tokens), iter(result.scores)
        counts, size = result.accepted or itertools.repeat(0), self.blocks.block_size
        outputs: list[Output | Failure] = []
        for entry, sequence, length, accepted in zip(
            step.plan.entries, step.sequences, step.lengths, counts, strict=False
        ):
            sequence.steps_in_flight -= 1
            if entry.tokens or entry.drafts:
                outputs += sequence.take_all(entry, accepted, samples, scores)
                self._cache(sequence, length + accepted)
            else:  # A plain decode, which skips the loop of `take_all` to save host time.
                score = None if entry.top is None else next(scores)
                if output := sequence.take(next(samples), score):
                    outputs.append(output)
                if length % size < 2:  # The pool acts only at the end of a block and after it.
                    self._cache(sequence, length)
            if sequence.complete and not sequence.ended:
                self._finish(sequence)
            elif sequence.ended or sequence.paused:
                self._release_row_if_due(sequence)
        self.stats.tokens["generated"] += len(outputs)
        return outputs

    def abort(self, message: str) -> list[Output | Failure]:
        """Abandons the steps in flight. Their requests fail, and nothing of them is cached."""
        steps, self._in_flight = self._in_flight, deque()
        for sequence in (sequence for step in steps for sequence in step.sequences):
            sequence.steps_in_flight -= 1
        failures: list[Output | Failure] = []
        for sequence in (s for step in steps for s in (*step.sequences, *step.encoders) if s.row):
            if sequence.ended:
                self._release_row_if_due(sequence)
            else:
                failures.append(Failure(sequence.request.id, message))
                self._end(sequence)
        if self.images:
            self.images.abort()
        return failures

    def _place_images(self, sequence: Sequence) -> None:
        if sequence.request.images:
            if not self.images:
                raise ValueError("the model takes no images")
            self.images.place(sequence)

    def _allot_decodes(self, step: Step) -> None:
        decodes, step.prompts = self._queue.ready(step.budget)
        step.allot_decodes(decodes)
        for sequence in [s for s in decodes if s.planned >= s.room and not s.held]:
            self._make_room(step, sequence, 1)

    def _allot_prompts(self, step: Step) -> None:
        overtaken = False
        while step.budget and (sequence := self._next_prompt(step)):
            if not overtaken and sequence.group.backlog > step.budget:
                overtaken = True
                self._overtake(step, sequence.group)
            if sequence.row:
                self._allot_prompt(step, sequence)

    def _overtake(self, step: Step, ahead: SequenceGroup) -> None:
        """Serves smaller requests before one that would take the rest of the step."""
        reserve = math.ceil(step.budget * _OVERTAKEN_SHARE)
        for group in self._queue.overtakers(ahead, step.prompts):
            while step.budget > reserve and (sequence := self._next_prompt(step, group)):
                self._allot_prompt(step, sequence, reserve)
            if step.budget <= reserve or not (group.running or step.had_room):
                return  # If this request found no room for a first choice, larger ones won't.

    def _allot_prompt(self, step: Step, sequence: Sequence, reserve: int = 0) -> None:
        """Gives a prompt as much of the budget as it can use, apart from `reserve` tokens."""
        start = sequence.planned
        wanted = self.blocks.chunk_end(sequence.table, start, sequence.prefill) - start
        budget = step.budget - reserve
        share = offered = min(wanted, step.shares.get(sequence, 0) + budget)
        if self.images and sequence.images:
            share = self.images.allow(step, sequence, offered, budget)
        if self._make_room(step, sequence, share):
            step.allot_prompt(sequence, share, sated=share == wanted or share != offered)

    def _next_prompt(self, step: Step, only: SequenceGroup | None = None) -> Sequence | None:
        """The oldest prompt that wants tokens, of any group or `only` of one.

        A sequence is admitted no sooner than it can get tokens. By then the prompts before it are
        in the prefix cache, where it may find the part that they share.
        """
        while not (sequence := next((s for s in step.prompts if only in (None, s.group)), None)):
            waiting = self._queue.next_waiting(len(self._free_rows), only)
            if not (waiting and self._admit(step, waiting)):
                return None  # Admit no later request, or a long prompt could starve.
        return sequence

    def _admit(self, step: Step, sequence: Sequence) -> bool:
        """Gives a waiting sequence a row and blocks. False if it must go on waiting."""
        if self._awaits_checkpoint(sequence) or not (table := self._open_table(step, sequence)):
            return False
        self._queue.start(sequence)
        if not sequence.admitted_before:
            self.stats.tokens["cached"] += table.known * self.blocks.block_size
        sequence.assign_row(self._free_rows.pop(), table, self.blocks)
        if not sequence.transfer:
            step.prompts.append(sequence)
        return True

    def _awaits_checkpoint(self, sequence: Sequence) -> bool:
        """A prompt that can start only from a checkpoint waits while a shared part is computed."""
        if not (self.blocks.prefix_cache and self.blocks.has_checkpoints):
            return False
        size, running = self.blocks.block_size, self._queue.running.values()
        return any(other.is_about_to_cache(sequence, size) for other in running)

    def _open_table(self, step: Step, sequence: Sequence) -> BlockTable | None:
        """Preempts other requests' surplus until a row and blocks are free. None if that fails."""
        transfers = bool(sequence.request.lease or sequence.request.source)
        asked = sequence.keys, sequence.reusable, self._longest_chunk, transfers
        while not (self._free_rows and (table := self.blocks.open(*asked))):
            if not (victim := self._queue.surplus_for(sequence.group)):
                step.had_room = False
                return None
            self._preempt(step, victim)
            self._queue.put_first(sequence.group)  # So that no other request takes the freed room.
        return table

    def _make_room(self, step: Step, sequence: Sequence, tokens: int) -> bool:
        """Preempts until the sequence has blocks for more tokens. False if it had to go itself."""
        while sequence.row and not self.blocks.grow(sequence.table, sequence.planned + tokens):
            step.had_room = False
            self._preempt(step, self._queue.victim())
        return bool(sequence.row)

    def _preempt(self, step: Step, victim: Sequence) -> None:
        if self._in_flight:  # A commit may free room, and a victim's tokens must be on the host.
            raise _CommitFirstError
        step.drop(victim)
        self._queue.stop(victim)
        self._release_row(victim)
        self._queue.enqueue(victim, front=True)
        self.preemptions += 1
        victim.request.timeline.preemptions += 1
        victim.request.timeline.enter("preempted")

    def _cache(self, sequence: Sequence, computed: int) -> None:
        """Tells the pool how many of a sequence's tokens are computed."""
        if not sequence.ended:
            verified = min(computed, len(sequence.tokens))  # Rejected drafts' KV lies beyond it.
            sends = sequence.request.lease is not None
            self.blocks.advance(sequence.table, sequence.keys, verified, sends)

    def _finish(self, sequence: Sequence) -> None:
        """Ends a complete sequence. Any lease takes over its blocks, for sending to a peer."""
        if lease := sequence.request.lease:
            lease.table, sequence.table = sequence.table, lease.table
            self._leases[sequence.request.id] = lease
        self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        self._queue.stop(sequence)
        self.strategy.ended(sequence)
        self._release_row_if_due(sequence)

    def _release_row_if_due(self, sequence: Sequence) -> None:
        """Frees an ended or paused sequence's row and blocks once no step in flight writes them."""
        if (sequence.ended or sequence.paused) and not sequence.steps_in_flight:
            self._release_row(sequence)
            if not sequence.ended:
                self._queue.stop(sequence)
                self._move_to_paused(sequence)

    def _move_to_paused(self, sequence: Sequence) -> None:
        self._paused[sequence.request.id] = sequence
        sequence.request.timeline.enter("paused")

    def _release_row(self, sequence: Sequence) -> None:
        sequence.close_transfer()
        if self.images:
            self.images.release(sequence)
        sequence.likely_cached = sequence.table.known * self.blocks.block_size
        self.blocks.release(sequence.table)
        self._free_rows.append(sequence.row)
        sequence.row = 0
