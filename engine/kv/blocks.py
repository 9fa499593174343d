"""Allocates KV blocks, counts their references, and keeps the prefix cache."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

# A full block's key is the serial number of the prefix before it, and its own tokens. Serials are
# never reused and the tokens are compared in full, so a hit can't be a hash collision.
_Key = tuple[int, tuple[int, ...]]
_EMPTY_PREFIX = 0


@dataclass(frozen=True, slots=True)
class _Cached:
    block: int
    serial: int


@dataclass(slots=True)
class BlockTable:
    """The KV blocks of one sequence, in order. A slot is one token's place in them."""

    blocks: list[int] = field(default_factory=list)
    known: int = 0  # The number of leading blocks whose tokens are in the prefix cache.
    serial: int = _EMPTY_PREFIX  # Identifies the prefix that those blocks hold.
    drafted: int = 0  # The number of leading slots that a draft model has also filled.


@dataclass(frozen=True, slots=True)
class BlockUse:
    """Counts of the pool's blocks, for metrics and spans."""

    total: int
    active: int  # Held by a sequence.
    cached: int  # Held only by the prefix cache, and reclaimed on demand.


class BlockPool:
    """Hands out KV blocks and reuses cached prefixes.

    Blocks are numbered from 1. Padding tokens write to block 0.
    """

    def __init__(self, total: int, block_size: int, prefix_cache: bool) -> None:
        self.total = total
        self.block_size = block_size
        self.reached = 0  # The highest block number ever allocated.
        self._prefix_cache = prefix_cache
        # A stack, so that memory which is already resident is used first.
        self._free = list(range(total, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Cached but unreferenced, oldest first.
        self._holders: dict[int, int] = {}
        self._cached: dict[_Key, _Cached] = {}
        self._keys: dict[int, _Key] = {}
        self._drafted: set[int] = set()  # Blocks that a draft model has filled.
        self._serials = itertools.count(_EMPTY_PREFIX + 1)

    @property
    def use(self) -> BlockUse:
        return BlockUse(self.total, len(self._holders), len(self._idle))

    def open(self, tokens: Sequence[int], reusable: int | None = None) -> BlockTable | None:
        """Allocates blocks for all of `tokens`, cached ones first; None if too few are free.

        At most `reusable` tokens come from the cache. By default that is all but the last, whose
        logits are needed.
        """
        table = self._lookup(tokens, len(tokens) - 1 if reusable is None else reusable)
        revived = sum(block in self._idle for block in table.blocks)
        if self._missing(table, len(tokens)) + revived > self._available():
            return None
        for block in table.blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        self.grow(table, len(tokens))
        return table

    def cached(self, tokens: Sequence[int], reusable: int) -> int:
        """Counts the tokens that `open` would now take from the prefix cache."""
        return self._lookup(tokens, reusable).known * self.block_size

    def grow(self, table: BlockTable, length: int) -> bool:
        """Makes room for `length` tokens, or changes nothing and returns False."""
        missing = self._missing(table, length)
        if missing > self._available():
            return False
        for _ in range(missing):
            block = self._free.pop() if self._free else self._evict()
            self._holders[block], self.reached = 1, max(self.reached, block)
            self._drafted.discard(block)
            table.blocks.append(block)
        return True

    def publish(self, table: BlockTable, tokens: Sequence[int], computed: int) -> None:
        """Adds the full blocks among the first `computed` tokens to the prefix cache."""
        while self._prefix_cache and (table.known + 1) * self.block_size <= computed:
            key = self._next_key(table, tokens)
            if key not in self._cached:  # Otherwise another request computed this block first.
                block = table.blocks[table.known]
                self._cached[key] = _Cached(block, next(self._serials))
                self._keys[block] = key
            table.known, table.serial = table.known + 1, self._cached[key].serial

    def mark_drafted(self, table: BlockTable, slots: int) -> None:
        size = self.block_size
        self._drafted.update(table.blocks[table.drafted // size : slots // size])
        table.drafted = slots

    def adopt_drafts(self, table: BlockTable, slots: int) -> None:
        """Records that the prefill worker's draft model had filled `slots` of the table.

        Only the blocks after the prefix hit were transferred, so this applies only if the local
        draft model has filled the earlier ones.
        """
        if slots > self.drafted(table) >= table.known * self.block_size:
            self.mark_drafted(table, slots)

    def drafted(self, table: BlockTable) -> int:
        """Counts the table's drafted slots, including those in blocks shared with others."""
        index = table.drafted // self.block_size
        while index < table.known and table.blocks[index] in self._drafted:
            index += 1
            table.drafted = index * self.block_size
        return table.drafted

    def release(self, table: BlockTable) -> None:
        """Drops the table's references, which is the only way that a block returns to the pool.

        The last block is released first, so that it is evicted before its prefix.
        """
        while table.blocks:
            block = table.blocks.pop()
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._keys:
                self._idle[block] = None
            else:
                self._free.append(block)

    def _lookup(self, tokens: Sequence[int], most: int) -> BlockTable:
        """The cached blocks of at most `most` leading tokens. It takes no reference to them."""
        table = BlockTable()
        while (table.known + 1) * self.block_size <= most and (
            hit := self._cached.get(self._next_key(table, tokens))
        ):
            table.blocks.append(hit.block)
            table.known, table.serial = table.known + 1, hit.serial
        return table

    def _available(self) -> int:
        return len(self._free) + len(self._idle)

    def _missing(self, table: BlockTable, length: int) -> int:
        return -(-length // self.block_size) - len(table.blocks)

    def _next_key(self, table: BlockTable, tokens: Sequence[int]) -> _Key:
        start = table.known * self.block_size
        return table.serial, tuple(tokens[start : start + self.block_size])

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._cached[self._keys.pop(block)]
        return block
