"""One rank's KV cache as raw memory, for copying whole blocks and for pre-faulting them."""

import contextlib
import mmap
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


class Pages:
    """Views each of one rank's cache tensors as int64 words, [blocks, words per block]."""

    def __init__(self, memory: Sequence[Tensor], blocks: int) -> None:
        self._pages = [part.view(blocks, -1).view(torch.int64) for part in memory]
        self.widths = [8 * page.shape[1] for page in self._pages]
        self.block_bytes, self.device = sum(self.widths), memory[0].device

    def copy(self, blocks: Sequence[int], payload: Tensor, to_cache: bool) -> None:
        """Copies `blocks` to `payload`, or from it if `to_cache`, and waits for the copy.

        The payload holds all the blocks of the first cache tensor, then those of the next, and so
        on.
        """
        with self._side_stream():
            index = torch.tensor(blocks, device=self.device)
            parts = torch.split(payload, [len(blocks) * width for width in self.widths])
            for page, part in zip(self._pages, parts, strict=True):
                words = part.view(torch.int64).view(len(blocks), -1)
                if to_cache:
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
    def _side_stream(self) -> Iterator[None]:
        if self.device.type != "cuda":
            yield
            return
        with torch.cuda.stream(torch.cuda.Stream(self.device)):  # type: ignore[no-untyped-call]
            yield
            self.wait_for_device()
