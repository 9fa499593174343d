"""A tree of token prefixes, and the blocks that hold each one's state. It allocates nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tailrace.engine.kv.paging import Paging


@dataclass(slots=True, eq=False)
class Prefix:
    """A prefix of whole blocks. It stays in the tree while it has a block or a longer prefix."""

    # The prefix before it, and its last block's tokens. Those are compared in full, so a hit can't
    # be a hash collision.
    key: "tuple[Prefix | None, tuple[int, ...]]"
    blocks: list[int]  # For each table, the block of its last tokens, or 0.
    snapshot: list[int] = field(default_factory=list)  # The per-row state after its last token.
    children: int = 0
    # A request has started from these, so others may. They stay until they are evicted.
    windows_wanted: bool = False
    snapshot_wanted: bool = False


class PrefixCache:
    """Finds the longest cached prefix from which every layer can go on."""

    def __init__(self, paging: Paging, block_size: int) -> None:
        self._paging, self._size = paging, block_size
        self._prefixes: dict[tuple[Prefix | None, tuple[int, ...]], Prefix] = {}
        self._owners: dict[int, Prefix] = {}
        self._whole_tables = paging.windows.count(None)

    def __contains__(self, block: int) -> bool:
        return block in self._owners

    def match(self, tokens: Sequence[int], most: int) -> tuple[list[Prefix], int]:
        """Looks up at most `most` leading tokens.

        Returns the prefixes that can be used, shortest first, and the number that matched. The two
        differ if a window's blocks or a snapshot is missing.
        """
        matched = list(self._walk(tokens, most))
        usable = len(matched)
        while usable and (shorter := self._at_most(matched, usable)) < usable:
            usable = shorter
        return matched[:usable], len(matched)

    def _at_most(self, matched: list[Prefix], count: int) -> int:
        """Returns `count` if so many blocks can be used, and otherwise the next count to try."""
        paging = self._paging
        if paging.snapshot and not matched[count - 1].snapshot:
            return count - 1
        for table in range(self._whole_tables, len(paging.windows)):
            first = paging.first_needed(table, count * self._size, self._size)
            for index in range(count - 1, first - 1, -1):
                if not matched[index].blocks[table]:
                    return index
        return count

    def extend(self, parent: Prefix | None, tokens: Sequence[int], blocks: Sequence[int]) -> Prefix:
        """Adds one block of tokens to a prefix. Where it is cached already, those blocks stay."""
        if not (prefix := self._prefixes.get(key := (parent, tuple(tokens)))):
            prefix = self._prefixes[key] = Prefix(key, [0] * len(blocks))
            if parent:
                parent.children += 1
        for table, block in enumerate(blocks):
            if block and not prefix.blocks[table]:
                prefix.blocks[table], self._owners[block] = block, prefix
        return prefix

    def replace(self, prefix: Prefix, table: int, block: int) -> None:
        """Caches `block` in place of one that holds the same."""
        del self._owners[prefix.blocks[table]]
        prefix.blocks[table], self._owners[block] = block, prefix

    def add_snapshot(self, prefix: Prefix, blocks: list[int]) -> None:
        if not prefix.snapshot:
            prefix.snapshot = list(blocks)
            self._owners |= dict.fromkeys(blocks, prefix)

    def forget(self, block: int) -> list[int]:
        """Takes a block out of the cache, with the rest of its snapshot. Returns all those."""
        prefix: Prefix | None = self._owners[block]
        assert prefix
        if block in prefix.blocks:
            prefix.blocks[prefix.blocks.index(block)], forgotten = 0, [block]
        else:
            forgotten, prefix.snapshot, prefix.snapshot_wanted = prefix.snapshot, [], False
        for each in forgotten:
            del self._owners[each]
        while prefix and not (prefix.children or prefix.snapshot or any(prefix.blocks)):
            if self._prefixes.get(prefix.key) is not prefix:
                break  # It was removed while a request that had its own copy was still running.
            del self._prefixes[prefix.key]
            if prefix := prefix.key[0]:
                prefix.children -= 1
        return forgotten

    def _walk(self, tokens: Sequence[int], most: int) -> Iterator[Prefix]:
        prefix, size = None, self._size
        for start in range(0, most - size + 1, size):
            prefix = self._prefixes.get((prefix, tuple(tokens[start : start + size])))
            if not (prefix and all(prefix.blocks[: self._whole_tables])):
                return
            yield prefix
