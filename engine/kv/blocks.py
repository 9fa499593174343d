"""Allocates KV blocks, counts their references, and gives finished ones to the prefix cache.

A request can start from a cached prefix only where every layer's state is at hand: the blocks of
each window, and a snapshot of any per-row state. Those are kept at a few *checkpoints*: the last
block boundary of a prompt, the last of a reply, and where a prompt leaves a cached prefix.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tailrace.engine.kv.paging import Paging
from tailrace.engine.kv.prefix_cache import Prefix, PrefixCache


@dataclass(slots=True, eq=False)
class BlockTable:
    """The blocks that one sequence holds. A slot is one token's place in them."""

    # For each of the model's tables, the blocks in order. Those behind a window are 0.
    tables: list[list[int]] = field(default_factory=lambda: [[]])
    prefixes: list[Prefix] = field(default_factory=list)  # Of its blocks in the prefix cache.
    drafted: int = 0  # The number of leading slots that a draft model has also filled.
    checkpoints: list[int] = field(default_factory=list)  # In its prompt, as numbers of tokens.
    slid: int = 0  # The position whose windows are the oldest that it still holds.
    snapshot: list[int] = field(default_factory=list)  # The state to start from, or to send.
    # Blocks for the snapshot that a transfer needs, which must not fail for lack of room.
    reserved: list[int] = field(default_factory=list)
    saving: dict[int, list[int]] = field(default_factory=dict)  # Snapshots in flight, by length.
    latest: Prefix | None = None  # It has the reply's latest snapshot, which the next replaces.

    @property
    def blocks(self) -> list[int]:
        return self.tables[0]

    @property
    def known(self) -> int:
        return len(self.prefixes)

    def transferred(self, first: int) -> list[int]:
        """What passes between workers if the receiver has the `first` leading blocks cached."""
        paged = [block for blocks in self.tables for block in blocks[first:] if block]
        return paged + (self.reserved or self.snapshot)


@dataclass(frozen=True, slots=True)
class BlockUse:
    """Counts of the pool's blocks, for metrics and spans."""

    total: int
    active: int  # Held by a sequence.
    cached: int  # Held only by the prefix cache, and reclaimed on demand.


class BlockPool:
    """Hands out blocks and reuses cached prefixes.

    Blocks are numbered from 1. Padding tokens write to block 0.
    """

    def __init__(
        self, total: int, block_size: int, prefix_cache: bool, paging: Paging | None = None
    ) -> None:
        self.total, self.block_size, self.paging = total, block_size, paging or Paging()
        self.prefix_cache = prefix_cache
        self.reached = 0  # The highest block number ever allocated.
        self._cache = PrefixCache(self.paging, block_size)
        self._sliding = [table for table, window in enumerate(self.paging.windows) if window]
        # A stack, so that memory which is already resident is used first.
        self._free = list(range(total, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Cached but unreferenced, oldest first.
        self._holders: dict[int, int] = {}
        self._drafted: set[int] = set()  # Blocks that a draft model has filled.
        self._replying: set[BlockTable] = set()  # Those whose replies get snapshots.

    @property
    def use(self) -> BlockUse:
        return BlockUse(self.total, len(self._holders), len(self._idle))

    @property
    def has_checkpoints(self) -> bool:
        return bool(self._sliding or self.paging.snapshot)

    def boundary(self, length: int) -> int:
        """The last block boundary before the last of `length` tokens."""
        return max(0, length - 1) // self.block_size * self.block_size

    def cached(self, tokens: Sequence[int], reusable: int) -> int:
        """Counts the tokens that `open` would now take from the prefix cache."""
        return len(self._cache.match(tokens, reusable)[0]) * self.block_size

    def open(
        self,
        tokens: Sequence[int],
        reusable: int | None = None,
        step_tokens: int | None = None,
        transfers: bool = False,
    ) -> BlockTable | None:
        """Takes cached blocks for `tokens`, and new ones for the rest; None if too few are free.

        At most `reusable` tokens come from the cache. By default that is all but the last, whose
        logits are needed. A table with a window gets its blocks later, from `grow`, at most
        `step_tokens` at a time. `transfers` says that the state may pass to or from another worker.
        """
        size, length, paging = self.block_size, len(tokens), self.paging
        prefixes, matched = self._cache.match(tokens, length - 1 if reusable is None else reusable)
        table = self._starting_from(prefixes)
        hits = [block for blocks in (*table.tables, table.snapshot) for block in blocks if block]
        left = length - table.known * size
        reserved = paging.snapshot if transfers and self.boundary(length) > table.slid else 0
        needed = reserved + sum(block in self._idle for block in hits)
        for index in range(len(table.tables)):
            needed += paging.most_held(index, left, step_tokens or left, size)
        if needed > self._available():
            return None
        self._hold(hits)
        for prefix in prefixes[self._oldest_needed(table.slid) :] if self._sliding else ():
            prefix.windows_wanted = True
        if prefixes:
            prefixes[-1].snapshot_wanted = True
        for window, blocks in zip(paging.windows, table.tables, strict=True):
            blocks += self._take(0 if window else -(-left // size))
        table.reserved = self._take(reserved)
        # A chat's next turn may lack the prompt's last few tokens, such as an opening think tag.
        ends = {self.boundary(length - dropped) for dropped in (0, size // 4)}
        wanted = {matched * size, *ends} if self.prefix_cache or transfers else ()
        table.checkpoints = sorted(at for at in wanted if at > table.slid)
        return table

    def grow(self, table: BlockTable, length: int) -> bool:
        """Makes room for `length` tokens, or changes nothing and returns False."""
        count = -(-length // self.block_size)
        if count <= len(table.tables[-1]):  # No table is shorter than the last.
            return True
        short = [blocks for blocks in table.tables if len(blocks) < count]
        if count * len(short) - sum(map(len, short)) > self._available():
            return False
        for blocks in short:
            blocks += self._take(count - len(blocks))
        return True

    def chunk_end(self, table: BlockTable, start: int, end: int) -> int:
        """Where a chunk of the prompt must stop, so that the state can be saved at a checkpoint."""
        if not self.paging.snapshot:
            return end
        return min([end, *(at for at in table.checkpoints if at > start)])

    def drafts_before_snapshot(self, length: int, drafts: int) -> int:
        """Limits the drafts after `length` tokens, so that no draft ends a block."""
        if not (self.paging.snapshot and self.prefix_cache):
            return drafts
        return min(drafts, max(0, -length % self.block_size - 1))

    def plan_snapshot(self, table: BlockTable, length: int, in_reply: bool) -> list[int]:
        """Returns the blocks in which to save the state after `length` tokens, if it is wanted."""
        if not self.paging.snapshot or length % self.block_size:
            return []
        # The snapshots of running replies get at most half of the room, or they would keep evicting
        # each other's and every prompt's.
        if in_reply and 2 * (len(self._replying) + 1) * self.paging.snapshot <= self._available():
            self._replying.add(table)
        wanted = self.prefix_cache and (table in self._replying or length in table.checkpoints)
        if table.reserved and [length] == table.checkpoints[-1:]:
            table.saving[length] = list(table.reserved)
            self._hold(table.reserved)
        elif wanted and self.paging.snapshot <= self._available():
            table.saving[length] = self._take(self.paging.snapshot)
        return table.saving.get(length, [])

    def advance(self, table: BlockTable, tokens: Sequence[int], computed: int, sends: bool) -> None:
        """Caches what the first `computed` tokens left, and releases what no later token needs.

        If the sequence `sends` its state to another worker, it keeps its snapshot for that.
        """
        self.publish(table, tokens, computed)
        if self.paging.snapshot:
            self._publish_snapshots(table, computed)
            if not sends:
                self._let_go(table.snapshot)
                table.snapshot = []
        if self._sliding and (boundary := self.boundary(computed)) > table.slid:
            self._slide(table, boundary)

    def publish(self, table: BlockTable, tokens: Sequence[int], computed: int) -> None:
        """Adds the full blocks among the first `computed` tokens to the prefix cache."""
        size, prefixes = self.block_size, table.prefixes
        while self.prefix_cache and ((index := len(prefixes)) + 1) * size <= computed:
            blocks = [blocks[index] for blocks in table.tables]
            own = tokens[index * size : (index + 1) * size]
            prefixes.append(self._cache.extend(prefixes[-1] if index else None, own, blocks))
            # An older copy that nobody holds may soon be evicted, so the new one replaces it.
            for number, (old, new) in enumerate(zip(prefixes[-1].blocks, blocks, strict=True)):
                if new and old in self._idle:
                    self._cache.replace(prefixes[-1], number, new)
                    del self._idle[old]
                    self._free.append(old)

    def expect_transfer(self, table: BlockTable, length: int) -> list[int]:
        """Just after `open`, returns the blocks that another worker's prefill must fill."""
        for index in self._sliding:
            first = self.paging.first_needed(index, self.boundary(length), self.block_size)
            table.tables[index] += [0] * (first - table.known)
        grown = self.grow(table, length)
        assert grown, "`open` has checked that the last window fits"
        return table.transferred(table.known)

    def abandon_transfer(self, table: BlockTable) -> None:
        for index in self._sliding:
            self._let_go(table.tables[index][table.known :])
            del table.tables[index][table.known :]

    def adopt_transfer(self, table: BlockTable, tokens: Sequence[int], drafted: int) -> int:
        """Takes in what another worker computed. Returns the position from which to go on here.

        The sender's draft model had filled `drafted` slots.
        """
        # Only the blocks after the prefix hit came, so the earlier ones must be drafted here.
        if drafted > self.drafted(table) >= table.known * self.block_size:
            self.mark_drafted(table, drafted)
        resume = self.boundary(len(tokens)) if self.paging.snapshot else len(tokens) - 1
        self.publish(table, tokens, resume)
        if self.paging.snapshot:
            self._let_go(table.snapshot)
            table.snapshot, table.reserved = table.reserved, []
            if self.prefix_cache:
                self._cache.add_snapshot(table.prefixes[-1], table.snapshot)
        return resume

    def mark_drafted(self, table: BlockTable, slots: int) -> None:
        size = self.block_size
        self._drafted.update(table.blocks[table.drafted // size : slots // size])
        table.drafted = slots

    def drafted(self, table: BlockTable) -> int:
        """Counts the table's drafted slots, including those in blocks shared with others."""
        index = table.drafted // self.block_size
        while index < table.known and table.blocks[index] in self._drafted:
            index += 1
            table.drafted = index * self.block_size
        return table.drafted

    def release(self, table: BlockTable) -> None:
        """Drops the table's references.

        The last blocks are released first, so that they are evicted before their prefix.
        """
        self._replying.discard(table)
        for blocks in (table.snapshot, table.reserved, *table.saving.values()):
            self._let_go(blocks)
            blocks.clear()
        for index in reversed(range(len(table.blocks))):
            self._let_go(blocks.pop() for blocks in table.tables if index < len(blocks))

    def clear(self) -> None:
        """Empties the prefix cache. No sequence may hold a block."""
        assert not self._holders
        self._cache = PrefixCache(self.paging, self.block_size)
        self._free, self.reached = list(range(self.total, 0, -1)), 0
        self._idle.clear()
        self._drafted.clear()

    def _starting_from(self, prefixes: list[Prefix]) -> BlockTable:
        """A table of the blocks that the token after `prefixes` needs. None is held yet."""
        start, tables = len(prefixes) * self.block_size, []
        for index in range(len(self.paging.windows)):
            first = self.paging.first_needed(index, start, self.block_size)
            tables.append([0] * first + [prefix.blocks[index] for prefix in prefixes[first:]])
        snapshot = list(prefixes[-1].snapshot) if prefixes else []
        return BlockTable(tables, prefixes, slid=start, snapshot=snapshot)

    def _oldest_needed(self, position: int) -> int:
        return min(self.paging.first_needed(i, position, self.block_size) for i in self._sliding)

    def _slide(self, table: BlockTable, position: int) -> None:
        """Releases the blocks behind the windows of `position`.

        With several tables they leave the prefix cache too, unless a checkpoint needs them. They
        would otherwise crowd out the far fewer blocks that a hit needs.
        """
        size, first_needed = self.block_size, self.paging.first_needed
        for index in self._sliding:
            blocks = table.tables[index]
            kept = [range(first_needed(index, at, size), at // size) for at in table.checkpoints]
            for at in range(*(first_needed(index, end, size) for end in (table.slid, position))):
                block, blocks[at] = blocks[at], 0
                self._let_go([block])
                if block in self._idle and len(table.tables) > 1:
                    prefix = table.prefixes[at]
                    prefix.windows_wanted |= any(at in window for window in kept)
                    if not prefix.windows_wanted:
                        self._forget(block)
        table.slid = position

    def _publish_snapshots(self, table: BlockTable, computed: int) -> None:
        for length in [length for length in table.saving if length <= computed]:
            blocks = table.saving.pop(length)
            if self.prefix_cache:
                prefix = table.prefixes[length // self.block_size - 1]
                replaced, table.latest = table.latest, None if prefix.snapshot else prefix
                prefix.snapshot_wanted |= length in table.checkpoints
                self._cache.add_snapshot(prefix, blocks)
                if replaced and replaced.snapshot and not replaced.snapshot_wanted:
                    self._forget(replaced.snapshot[0])
            self._let_go(blocks)

    def _available(self) -> int:
        return len(self._free) + len(self._idle)

    def _take(self, count: int) -> list[int]:
        blocks = []
        for _ in range(count):
            if not self._free:
                self._forget(next(iter(self._idle)))
            blocks.append(block := self._free.pop())
            self._holders[block], self.reached = 1, max(self.reached, block)
            self._drafted.discard(block)
        return blocks

    def _hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def _let_go(self, blocks: Iterable[int]) -> None:
        """Drops a reference to each block but 0. That is the only way back into the pool."""
        for block in filter(None, blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._cache:
                    self._idle[block] = None
                else:
                    self._free.append(block)

    def _forget(self, block: int) -> None:
        """Evicts a block from the prefix cache. One that a sequence holds is freed later."""
        for each in self._cache.forget(block):
            if each in self._idle:
                del self._idle[each]
                self._free.append(each)
