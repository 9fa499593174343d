"""Decides which tokens each step computes.

A step is a budget of tokens, spent on requests in order of arrival. Planning never needs the result
of a step in flight, so the caller may plan ahead of what it has committed. When blocks run out, the
youngest request gives its own up and is computed again later. The pool holds at least one whole
context, so the oldest request always advances.
"""

import time
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from tailrace.engine.kv.blocks import BlockPool, BlockTable
from tailrace.engine.plan import Admission, Entry, Grant, StepPlan, StepResult
from tailrace.engine.request import Failure, FinishReason, Output, Request
from tailrace.engine.sampling.params import variant_of


@dataclass(slots=True, eq=False)
class _Sequence:
    """A request while it holds a row and blocks."""

    request: Request
    tokens: list[int]  # The prompt, then the committed samples.
    row: int
    table: BlockTable
    prefill: int  # Tokens that it had on admission; the later ones come from the device.
    planned: int  # Tokens that are in the cache, or in a step in flight.
    steps_in_flight: int = 0
    ended: bool = False

    @property
    def wants_more(self) -> bool:
        return self.planned < len(self.request.prompt) + self.request.max_tokens - 1


@dataclass(frozen=True, slots=True)
class _Waiting:
    request: Request
    tokens: list[int]


@dataclass(slots=True)
class _Step:
    number: int
    budget: int
    admissions: list[Admission] = field(default_factory=list)
    grants: list[Grant] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    members: list[tuple[_Sequence, int]] = field(default_factory=list)  # With its length after.

    def add(self, sequence: _Sequence) -> None:
        start, tokens = sequence.planned, None
        if start < sequence.prefill:
            tokens = sequence.tokens[start : start + self.budget]
        count = len(tokens) if tokens else 1
        sequence.planned += count
        sequence.steps_in_flight += 1
        self.budget -= count
        self.entries.append(Entry(sequence.row, tokens, sequence.planned >= sequence.prefill))
        self.members.append((sequence, sequence.planned))


class Scheduler:
    def __init__(self, blocks: BlockPool, rows: int, step_tokens: int) -> None:
        self.blocks = blocks
        self.preemptions = 0
        self._step_tokens = step_tokens
        self._free_rows = list(range(rows, 0, -1))  # Row 0 is padding's.
        self._waiting: OrderedDict[str, _Waiting] = OrderedDict()
        self._running: dict[str, _Sequence] = {}  # Oldest first.
        self._in_flight: deque[_Step] = deque()
        self._steps = 0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> int:
        return len(self._running)

    def add(self, request: Request) -> None:
        self._waiting[request.id] = _Waiting(request, list(request.prompt))

    def cancel(self, request_id: str) -> None:
        """Does nothing if the request has already ended."""
        self._waiting.pop(request_id, None)
        if sequence := self._running.get(request_id):
            self._end(sequence)

    def plan(self) -> StepPlan | None:
        """The next step, or None if nothing can run until a commit or a new request."""
        step = _Step(self._steps, self._step_tokens)
        if self._continue_running(step):
            self._admit_waiting(step)
        if not step.entries:
            return None
        self._steps += 1
        self._in_flight.append(step)
        variant = variant_of(sequence.request.sampling for sequence, _ in step.members)
        return StepPlan(step.number, step.admissions, step.grants, step.entries, variant)

    def commit(self, result: StepResult) -> list[Output | Failure]:
        """Takes the result of the oldest step in flight."""
        step = self._in_flight.popleft()
        if result.number != step.number:
            raise RuntimeError(f"expected the result of step {step.number}, not {result.number}")
        samples = iter(result.tokens)
        outputs = []
        for entry, (sequence, computed) in zip(step.entries, step.members, strict=True):
            token = next(samples) if entry.samples else None
            sequence.steps_in_flight -= 1
            if sequence.ended:
                self._release_if_done(sequence)
                continue
            self.blocks.publish(sequence.table, sequence.tokens, computed)
            if token is not None:
                outputs.append(self._append(sequence, token))
        return outputs

    def _continue_running(self, step: _Step) -> bool:
        """Returns False if blocks ran short, in which case no one new should be admitted."""
        preemptions = self.preemptions
        for sequence in list(self._running.values()):
            if not step.budget or sequence.ended or not sequence.wants_more:
                continue
            held = len(sequence.table.blocks)
            while not self.blocks.grow(sequence.table, sequence.planned + 1):
                # A commit may free blocks, and a victim's tokens must all be on the host.
                if self._in_flight or self._preempt_youngest() is sequence:
                    return False
            if len(sequence.table.blocks) > held:
                step.grants.append(Grant(sequence.row, held, sequence.table.blocks[held:]))
            step.add(sequence)
        return self.preemptions == preemptions

    def _admit_waiting(self, step: _Step) -> None:
        while self._waiting and self._free_rows and step.budget:
            head = next(iter(self._waiting.values()))
            table = self.blocks.open(head.tokens)
            if table is None:
                return  # No one overtakes it, or a long prompt could wait for ever.
            request, cached = head.request, table.known * self.blocks.block_size
            row = self._free_rows.pop()
            sequence = _Sequence(request, head.tokens, row, table, len(head.tokens), cached)
            del self._waiting[request.id]
            self._running[request.id] = sequence
            if request.timeline.admitted is None:
                request.timeline.admitted = time.time_ns()
                request.timeline.cached_tokens = cached
            step.admissions.append(Admission(row, cached, request.sampling))
            step.grants.append(Grant(row, 0, list(table.blocks)))
            step.add(sequence)

    def _preempt_youngest(self) -> _Sequence:
        victim = next(reversed(self._running.values()))
        self._end(victim)
        self._waiting[victim.request.id] = _Waiting(victim.request, victim.tokens)
        self._waiting.move_to_end(victim.request.id, last=False)
        self.preemptions += 1
        victim.request.timeline.preemptions += 1
        return victim

    def _append(self, sequence: _Sequence, token: int) -> Output | Failure:
        request = sequence.request
        if token < 0:
            self._end(sequence)
            position = len(sequence.tokens)
            return Failure(request.id, f"the model's logits at position {position} are not finite")
        sequence.tokens.append(token)
        count = len(sequence.tokens) - len(request.prompt)
        if count == 1:
            request.timeline.first_token = time.time_ns()
        reason: FinishReason | None = None
        if token in request.end_tokens:
            reason = "stop"
        elif count == request.max_tokens:
            reason = "length"
        if reason:
            self._end(sequence)
        return Output(request.id, token, reason)

    def _end(self, sequence: _Sequence) -> None:
        sequence.ended = True
        del self._running[sequence.request.id]
        self._release_if_done(sequence)

    def _release_if_done(self, sequence: _Sequence) -> None:
        """A step in flight may still write to an ended sequence's row and blocks."""
        if not sequence.steps_in_flight:
            self.blocks.release(sequence.table)
            self._free_rows.append(sequence.row)
