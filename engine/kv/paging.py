"""How many blocks a model's state takes, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Paging:
    """A model's block tables, and the size of a snapshot of its per-row state."""

    # For each table, the keys that a query sees, or None for all. Tables with None come first.
    windows: tuple[int | None, ...] = (None,)
    snapshot: int = 0  # In blocks. It is 0 if no layer keeps state by row.

    def first_needed(self, table: int, position: int, block_size: int) -> int:
        """The index of the first block that the token at `position` attends to."""
        window = self.windows[table]
        return max(0, position + 1 - window) // block_size if window else 0

    def most_held(self, table: int, tokens: int, step_tokens: int, block_size: int) -> int:
        """The most blocks that one table holds at once while `tokens` tokens are computed."""
        whole, window = -(-tokens // block_size), self.windows[table]
        return min(whole, -(-(window + step_tokens) // block_size) + 2) if window else whole

    def needed(self, tokens: int, step_tokens: int, block_size: int) -> int:
        """The blocks that are sure to see one request of `tokens` through."""
        # It may start from a cached window and snapshot, and hold those until others have come
        # from another worker.
        held = (
            self.most_held(table, tokens, (window or 0) + block_size + step_tokens, block_size)
            for table, window in enumerate(self.windows)
        )
        return sum(held) + 2 * self.snapshot

    def holding(self, tokens: int, block_size: int) -> int:
        """The blocks that hold `tokens` tokens if none is behind a window."""
        return len(self.windows) * -(-tokens // block_size) + 2 * self.snapshot

    def capacity(self, blocks: int, block_size: int) -> int:
        """The reverse of `holding`."""
        return (blocks - 2 * self.snapshot) // len(self.windows) * block_size
