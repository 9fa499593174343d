"""One rank's KV cache as raw memory, for copying whole blocks and for pre-faulting them."""

import contextlib
import mmap
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


class Pages:
    """One rank's caches of every kind, each as a row of words for each block."""

    def __init__(self, memory: Sequence[Tensor], blocks: int) -> None:
        self._pages = [part.view(blocks, -1).view(torch.int64) for part in memory]
        self.widths = [8 * page.shape[1] for page in self._pages]
        self.block_bytes, self.device = sum(self.widths), memory[0].device

    def copy(self, blocks: Sequence[int], payload: Tensor, inward: bool) -> None:
        """Returns when it is done. The parcel has each page's share of the blocks in turn."""
        with self._beside_the_steps():
            index = torch.tensor(blocks, device=self.device)
            parts = torch.split(payload, [len(blocks) * width for width in self.widths])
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
