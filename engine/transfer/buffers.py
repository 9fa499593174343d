"""Copies blocks between the KV cache and transfer buffers: flat bytes that a transceiver moves.

The copies run on another thread, alongside the steps. A transceiver never touches a cache itself,
so a late peer can't write to blocks that have gone to another request.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from tailrace.engine.runner.pages import Pages

_BUFFER_BYTES = {"cpu": 4 << 20, "cuda": 64 << 20}


class TransferBuffers:
    """Packs KV blocks into payloads that each fit a transfer buffer, and unpacks them.

    A payload holds every rank's shard of its blocks, in rank order.
    """

    def __init__(
        self, pages: Pages, block_bytes: int, copy: Callable[[Sequence[int], Tensor, bool], None]
    ) -> None:
        """`block_bytes` is summed over the ranks, and `copy` copies on all of them."""
        self.device, self.block_bytes, self._copy = pages.device, block_bytes, copy
        self._blocks = max(1, _BUFFER_BYTES[pages.device.type] // block_bytes)
        self.largest = self._blocks * block_bytes

    def divide(self, blocks: Sequence[int]) -> list[Sequence[int]]:
        return [blocks[at : at + self._blocks] for at in range(0, len(blocks), self._blocks)]

    def pack(self, blocks: Sequence[int], buffer: Tensor) -> Tensor:
        self._copy(blocks, payload := buffer[: len(blocks) * self.block_bytes], False)
        return payload

    def unpack(self, blocks: Sequence[int], payload: Tensor) -> None:
        self._copy(blocks, payload, True)
