"""Says whose turn it is. Client requests take turns, however many choices each one has.

- A request with no running choice goes first, in the order of `Line`. The others take turns to
  start one more choice, and those below an equal share of the rows go before those above it.
- The choice to preempt is the youngest of the request that runs the most.
- If most running choices belong to different requests that have more waiting, none may have a
  surplus. A request for a single choice then goes first, and may preempt one of them all the same.
- A request with at most half as many prompt tokens left may overtake a prompt that is under way,
  unless that has a higher priority.

No method looks at more than the running choices and a bounded part of the queue, so a step costs
the same however many requests wait.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable

from tailrace.engine.line import Line
from tailrace.engine.sequence import Sequence, SequenceGroup

_LOOKAHEAD = 256  # How far into the queue a search goes.
_SHORT_LINE = 8  # The queue is long if more requests than this have no running choice.


class FairQueue:
    """Keeps the waiting and the running choices in order, for the scheduler."""

    def __init__(self) -> None:
        self.waiting: dict[str, Sequence] = {}
        self.running: dict[str, Sequence] = {}  # Oldest first.
        # The groups that have a waiting choice: those with none running, and the others.
        self._unserved = Line()
        self._served: OrderedDict[SequenceGroup, None] = OrderedDict()

    def enqueue(self, sequence: Sequence, front: bool = False) -> None:
        group, name = sequence.group, sequence.request.id
        self.waiting[name] = group.waiting[name] = sequence
        group.waiting.move_to_end(name, last=not front)
        group.waiting_tokens += sequence.backlog
        self._place(group)
        if front and not group.running:
            self.put_first(group)

    def dequeue(self, request_id: str) -> Sequence | None:
        if sequence := self.waiting.pop(request_id, None):
            del sequence.group.waiting[request_id]
            sequence.group.waiting_tokens -= sequence.backlog
            self._place(sequence.group)
        return sequence

    def start(self, sequence: Sequence) -> None:
        name = sequence.request.id
        self.running[name] = sequence.group.running[name] = sequence
        self.dequeue(name)

    def stop(self, sequence: Sequence) -> None:
        group = sequence.group
        del self.running[sequence.request.id], group.running[sequence.request.id]
        if group.running:
            return
        self._place(group)
        # A request normally goes to the back after each choice. In a long queue, its prompt would
        # be evicted from the prefix cache meanwhile, so the other choices of that prompt go next.
        following = next(iter(group.waiting.values()), None)
        long_line = len(self._unserved) > _SHORT_LINE
        if long_line and following and following.request.prompt == sequence.request.prompt:
            self.put_first(group)

    def ready(self, budget: int) -> tuple[list[Sequence], list[Sequence]]:
        """The running choices that get one token of a step's `budget`, and the prompts under way.

        While some request has yet to decode, surplus choices leave half of the budget for prompts.
        """
        ready = [sequence for sequence in self.running.values() if sequence.is_ready()]
        prompts = [s for s in ready if s.prefill - s.planned > 1]
        decodes = [s for s in ready if s.prefill - s.planned <= 1] if prompts else ready
        if len(decodes) > budget // 2 and (self._unserved or prompts):
            oldest = {sequence.group: sequence for sequence in reversed(decodes)}
            if self._unserved or any(sequence.group not in oldest for sequence in prompts):
                decodes.sort(key=lambda sequence: oldest[sequence.group] is not sequence)
                del decodes[max(len(oldest), budget // 2) :]
        return decodes[:budget], prompts

    def next_waiting(self, free_rows: int, only: SequenceGroup | None = None) -> Sequence | None:
        """The choice to admit next, of any group or `only` of one."""
        depth = max(1, _LOOKAHEAD // max(1, len(self._unserved) + len(self._served)))
        unserved: Iterable[SequenceGroup] = itertools.islice(self._unserved, _LOOKAHEAD)
        if self._crowded and not only:
            runs = self._unserved.first(_LOOKAHEAD)
            unserved = (g for run in runs for g in sorted(run, key=lambda group: not group.single))
        for group in [only] if only else itertools.chain(unserved, self._in_turn(free_rows)):
            for sequence in itertools.islice(group.waiting.values(), depth):
                if sequence.admissible:
                    return sequence
        return None

    def victim(self) -> Sequence:
        """The choice to preempt. It is the oldest of all only if it runs alone."""
        youngest, crowded = reversed(self.running.values()), self._crowded
        return max(
            youngest, key=lambda s: (len(s.group.running), crowded and bool(s.group.waiting))
        )

    def surplus_for(self, group: SequenceGroup) -> Sequence | None:
        """The choice that must make way for one of `group`'s, if any.

        Its own group never has the right to take the place back, so the two can't thrash.
        """
        if not self.running:
            return None
        victim = self.victim()
        surplus = len(victim.group.running) > len(group.running) + 1
        return victim if surplus or (self._crowded and group.single) else None

    def put_first(self, group: SequenceGroup) -> None:
        if group.running:
            self._served.move_to_end(group, last=False)
        else:
            self._unserved.put_first(group)

    def overtakers(self, ahead: SequenceGroup, prompts: list[Sequence]) -> list[SequenceGroup]:
        """The groups that may overtake `ahead`, smallest first. `prompts` are those under way.

        Between requests of like size, order of arrival gives the shorter mean wait.
        """
        unserved, most = self._unserved.first(_LOOKAHEAD)[:1], ahead.backlog // 2
        groups = itertools.chain((s.group for s in prompts), *unserved, self._served)
        urgent = (group for group in groups if group.priority <= ahead.priority)
        sizes = {group: size for group in urgent if (size := group.backlog) <= most}
        return sorted(sizes, key=sizes.__getitem__)

    @property
    def _crowded(self) -> bool:
        return len(self._served) > max(1, len(self.running) // 2)

    def _in_turn(self, free_rows: int) -> list[SequenceGroup]:
        if not (groups := self._served):
            return []
        share = (free_rows + sum(len(group.running) for group in groups)) // len(groups)
        return sorted(groups, key=lambda group: max(len(group.running), share - 1))

    def _place(self, group: SequenceGroup) -> None:
        """Puts a group in the right queue. One that has just been served goes to the back."""
        self._served.pop(group, None)
        if group.running or not group.waiting:
            self._unserved.discard(group)
        else:
            self._unserved.add(group)
        if group.running and group.waiting:
            self._served[group] = None
