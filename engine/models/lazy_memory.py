"""Buffers that are sized for the largest step, and on a CPU take memory only as steps use it."""

import math
import mmap

import torch
from torch import Tensor

_SMALLEST = 1 << 20


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.zeros`, which would write to every page."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _SMALLEST:
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=dtype).view(shape)
