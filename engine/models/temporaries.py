"""Memory for a matrix between its file and its packed form.

The system zeroes each fresh page when it is first touched, which takes longer than reading a
weight into it. So a loading thread uses the same memory again, and frees it when it ends.
"""

import math
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tailrace.kernels.cpu.memory import map_bytes

_SMALLEST = 128 << 10  # malloc reuses smaller blocks by itself.
_LARGEST_KEPT = 64 << 20
_HUGE_PAGE = 2 << 20
_thread = threading.local()


@dataclass(slots=True)
class _Region:
    memory: Tensor
    user: weakref.ref[Any] | None = None  # It lives as long as any view of the tensor does.

    @property
    def is_free(self) -> bool:
        return self.user is None or self.user() is None


def reuse_on_this_thread() -> None:
    _thread.regions = []


def temporary(dtype: torch.dtype, *shape: int) -> Tensor:
    """Like `torch.empty`, which it is on a thread that has not called `reuse_on_this_thread`."""
    regions: list[_Region] | None = getattr(_thread, "regions", None)
    size = math.prod(shape) * dtype.itemsize
    if regions is None or size < _SMALLEST:
        return torch.empty(shape, dtype=dtype)
    fitting = (each for each in regions if each.is_free and len(each.memory) >= size)
    if not (region := min(fitting, key=lambda each: len(each.memory), default=None)):
        region = _Region(map_bytes(size + -size % _HUGE_PAGE))
        if size <= _LARGEST_KEPT:
            regions[:] = [*(each for each in regions if not each.is_free), region]
    region.user = weakref.ref(array := region.memory[:size].numpy())
    return torch.from_numpy(array).view(dtype).view(shape)
