"""Copies blocks between the caches and parcels: flat bytes, which a transceiver can move.

It runs beside the steps, on another thread. A transceiver never touches a cache itself, so a peer
that is late can't write to blocks that have gone to another request.
"""

import contextlib
import mmap
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

_PARCEL_BYTES = {"cpu": 4 << 20, "cuda": 64 << 20}


class Pages:
    """One rank's caches of every kind, each as a row of words for each block."""

    def __init__(self, memory: Sequence[Tensor], blocks: int) -> None:
        self._pages = [part.view(blocks, -1).view(torch.int64) for part in memory]
        self.widths = [8 * page.shape[1] for page in self._pages]
        self.block_bytes, self.device = sum(self.widths), memory[0].device

    def copy(self, blocks: Sequence[int], parcel: Tensor, inward: bool) -> None:
        """Returns when it is done. The parcel has each page's share of the blocks in turn."""
        with self._beside_the_steps():
            index = torch.tensor(blocks, device=self.device)
            parts = torch.split(parcel, [len(blocks) * width for width in self.widths])
            for page, part in zip(self._pages, parts, strict=True):
                words = part.view(torch.int64).view(len(blocks), -1)
                if inward:
                    page.index_copy_(0, index, words.to(self.device))
                else:
                    words.copy_(page.index_select(0, index))

    def touch(self, block: int) -> None:
        """Makes an unused block resident."""
        for page in self._pages:
            page[block, :: mmap.PAGESIZE // 8] = 0

    def wait_for_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    @contextlib.contextmanager
    def _beside_the_steps(self) -> Iterator[None]:
        if self.device.type != "cuda":
            yield
            return
        with torch.cuda.stream(torch.cuda.Stream(self.device)):  # type: ignore[no-untyped-call]
            yield
            self.wait_for_device()


class Parcels:
    """All ranks' shares of some blocks, in order of rank."""

    def __init__(
        self, pages: Pages, block_bytes: int, copy: Callable[[Sequence[int], Tensor, bool], None]
    ) -> None:
        """`block_bytes` and `copy` span the ranks."""
        self.device, self.block_bytes, self._copy = pages.device, block_bytes, copy
        self._blocks = max(1, _PARCEL_BYTES[pages.device.type] // block_bytes)
        self.largest = self._blocks * block_bytes

    def divide(self, blocks: Sequence[int]) -> list[Sequence[int]]:
        return [blocks[at : at + self._blocks] for at in range(0, len(blocks), self._blocks)]

    def pack(self, blocks: Sequence[int], buffer: Tensor) -> Tensor:
        self._copy(blocks, parcel := buffer[: len(blocks) * self.block_bytes], False)
        return parcel

    def unpack(self, blocks: Sequence[int], parcel: Tensor) -> None:
        self._copy(blocks, parcel, True)
