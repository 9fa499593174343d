"""Zeroed memory on huge pages, which becomes resident only when it is touched."""

import contextlib
import mmap
import threading

import torch
from torch import Tensor

_CHUNK = 256 << 20
_CACHE_LINE = 64


def map_bytes(size: int) -> Tensor:
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # Huge pages are only a request.
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)


class Arena:
    """Allocates matrices contiguously: most are smaller than a huge page, and are read in order."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)
        self._lock = threading.Lock()  # Layers may load on several threads.

    def take(self, size: int) -> Tensor:
        size += -size % _CACHE_LINE
        with self._lock:
            if size > len(self._rest):
                self._rest = map_bytes(max(size, _CHUNK))
            taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def place(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        """A contiguous copy of `source`, converted to `dtype`."""
        size = source.numel() * dtype.itemsize
        return self.take(size)[:size].view(dtype).view(source.shape).copy_(source)
