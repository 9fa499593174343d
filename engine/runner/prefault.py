"""Keeps the next blocks of a CPU's cache resident, so that a prompt waits for no page faults.

In a virtual machine they can take 3% of its time, until the cache has been filled once.
"""

from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.runner.pages import Pages

_BYTES = 64 << 20


class Prefaulter:
    def __init__(self, pool: BlockPool, pages: Pages) -> None:
        self._pool, self._pages, self._touched = pool, pages, 0
        self._blocks = _BYTES // pages.block_bytes if pages.device.type == "cpu" else 0

    def __call__(self) -> bool:
        """Touches one block, or returns False. Only for the thread that gives blocks out."""
        pool = self._pool
        block = max(self._touched, pool.reached) + 1
        if block > min(pool.total, pool.reached + self._blocks):
            return False
        self._pages.touch(block)
        self._touched = block
        return True
