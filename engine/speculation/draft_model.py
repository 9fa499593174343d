"""Drafts with a smaller model, or with the checkpoint's multi-token-prediction layer.

Its cache lies in the target's blocks, and is filled only when drafts are wanted. So it costs
nothing while they aren't, and a prefix hit brings whatever it has already computed.
"""

from collections.abc import Callable

from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.limits import Limits
from tailrace.engine.plan import DraftPlan, Drafts, Feed, StepPlan
from tailrace.engine.sequence import Sequence
from tailrace.engine.step import DraftOffer


class ModelDrafter:
    def __init__(
        self,
        run: Callable[[DraftPlan], Drafts],
        blocks: BlockPool,
        limits: Limits,
        context: int,
        share: float,
        lead: int,
    ) -> None:
        """Slot i of its cache takes token i + `lead`: 1 if it also takes the target's state i."""
        self.name, self.share = "mtp" if lead else "draft", share
        self._run, self._blocks, self._limits = run, blocks, limits
        self._context, self._lead = context, lead

    def offer(self, sequence: Sequence) -> DraftOffer | None:
        most = min(self._limits.drafts, self._context + 1 - len(sequence.tokens))
        backlog = len(sequence.tokens) - self._lead - self._start(sequence)
        return DraftOffer(most, backlog=backlog - 1) if most > 0 else None

    def draft(self, step: StepPlan, depths: dict[Sequence, int]) -> Drafts:
        """It catches up by at most a step's tokens at a time, and drafts once it has."""
        deepest = sorted(depths, key=depths.__getitem__, reverse=True)
        feeds = [self._feed(sequence) for sequence in deepest]
        size = self._limits.picks
        backlog: list[list[Feed]] = []
        while (behind := sum(len(feed.tokens) for feed in feeds) > size) and (
            len(backlog) < self._limits.step_tokens // size
        ):
            backlog.append(_take(feeds, size))
        wanted = [] if behind else [depths[sequence] for sequence in deepest]
        drafts = self._run(DraftPlan(step, backlog, [] if behind else feeds, wanted))
        for sequence, feed in zip(deepest, feeds, strict=True):
            self._blocks.mark_drafted(sequence.table, feed.start + len(feed.tokens) * (not behind))
        found = dict(zip(deepest, drafts.tokens, strict=False))
        return Drafts([found.get(s, []) for s in depths], drafts.passes, drafts.caught_up)

    def fill(self, sequence: Sequence) -> None:
        row, size = sequence.row, self._limits.picks
        end = min(sequence.planned, len(sequence.tokens) - 1, self._context)
        tokens = sequence.tokens[self._lead : end + self._lead]
        if starts := range(self._blocks.drafted(sequence.table), end, size):
            backlog = [[Feed(row, start, tokens[start : start + size])] for start in starts]
            self._run(DraftPlan(StepPlan(-1, [], [], [], "greedy"), backlog, [], []))
            self._blocks.mark_drafted(sequence.table, end)

    def _start(self, sequence: Sequence) -> int:
        """The last token is always computed, for its logits."""
        return min(self._blocks.drafted(sequence.table), len(sequence.tokens) - self._lead - 1)

    def _feed(self, sequence: Sequence) -> Feed:
        start = self._start(sequence)
        return Feed(sequence.row, start, sequence.tokens[start + self._lead :])


def _take(feeds: list[Feed], room: int) -> list[Feed]:
    """Removes up to `room` tokens from the feeds' beginnings, and leaves each at least one."""
    taken = []
    for index, (row, start, tokens) in enumerate(feeds):
        if count := min(room, len(tokens) - 1):
            taken.append(Feed(row, start, tokens[:count]))
            feeds[index] = Feed(row, start + count, tokens[count:])
            room -= count
    return taken
