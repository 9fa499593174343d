"""Drafts with a smaller model, or with the checkpoint's multi-token-prediction layer.

The draft model's KV cache uses the target model's block tables, and is filled only when drafts are
wanted. So it takes no time otherwise, and a prefix hit reuses whatever it has already computed.
"""

from collections.abc import Callable

from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.limits import Limits
from tailrace.engine.plan import DraftPlan, Drafts, Feed, StepPlan
from tailrace.engine.sequence import Sequence
from tailrace.engine.step import DraftOffer


class ModelDrafter:
    """A `Drafter` that plans the passes of a draft model or an MTP layer."""

    def __init__(
        self,
        run: Callable[[DraftPlan], Drafts],
        blocks: BlockPool,
        limits: Limits,
        context: int,
        cost_ratio: float,
        lead: int,
    ) -> None:
        """Slot i of the draft cache takes token i + `lead`.

        `lead` is 1 for an MTP layer, which also takes the target model's hidden state i, and
        otherwise 0.
        """
        self.name, self.cost_ratio = "mtp" if lead else "draft", cost_ratio
        self._run, self._blocks, self._limits = run, blocks, limits
        self._context, self._lead = context, lead

    def offer(self, sequence: Sequence) -> DraftOffer | None:
        most = min(self._limits.drafts, self._context + 1 - len(sequence.tokens))
        backlog = len(sequence.tokens) - self._lead - self._start(sequence)
        return DraftOffer(most, backlog=backlog - 1) if most > 0 else None

    def draft(self, step: StepPlan, depths: dict[Sequence, int]) -> Drafts:
        """Catches up by at most a step's budget of tokens, and drafts only once caught up."""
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
            self._mark_drafted(sequence, feed.start + len(feed.tokens) * (not behind))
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
        """The first slot to compute. The last token is always computed, for its logits."""
        return min(self._drafted(sequence), len(sequence.tokens) - self._lead - 1)

    def _drafted(self, sequence: Sequence) -> int:
        return self._blocks.drafted(sequence.table)

    def _mark_drafted(self, sequence: Sequence, slots: int) -> None:
        self._blocks.mark_drafted(sequence.table, slots)

    def _feed(self, sequence: Sequence) -> Feed:
        start = self._start(sequence)
        return Feed(sequence.row, start, sequence.tokens[start + self._lead :])


class WindowDrafter(ModelDrafter):
    """Plans the passes of an MTP layer that attends only to a window, which it keeps by row.

    That cache is neither shared nor transferred. Its keys depend only on the layer's inputs, so
    catching up takes at most a window of tokens, however long the context.
    """

    def __init__(
        self,
        run: Callable[[DraftPlan], Drafts],
        blocks: BlockPool,
        limits: Limits,
        context: int,
        cost_ratio: float,
        window: int,
    ) -> None:
        super().__init__(run, blocks, limits, context, cost_ratio, lead=1)
        self._window = window

    def fill(self, sequence: Sequence) -> None:
        """The decode worker gets the target's states with the snapshot, and catches up itself."""

    def _drafted(self, sequence: Sequence) -> int:
        return max(sequence.table.drafted, len(sequence.tokens) - self._lead - self._window)

    def _mark_drafted(self, sequence: Sequence, slots: int) -> None:
        sequence.table.drafted = slots


def _take(feeds: list[Feed], room: int) -> list[Feed]:
    """Removes up to `room` tokens from the feeds' beginnings, and leaves each at least one."""
    taken = []
    for index, (row, start, tokens) in enumerate(feeds):
        if count := min(room, len(tokens) - 1):
            taken.append(Feed(row, start, tokens[:count]))
            feeds[index] = Feed(row, start + count, tokens[count:])
            room -= count
    return taken
