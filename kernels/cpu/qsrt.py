"""QSRT's experts on the CPU: their native layout, and the codebook as the kernels look it up."""

import functools
from typing import Any

import torch
from torch import Tensor

from tailrace.kernels.cpu.memory import Arena
from tailrace.kernels.interface import ExpertShape
from tailrace.kernels.qsrt import PAIR_BITS, UNIT, QsrtWeights, codebook

_SEGMENT = 32
_SLOT = 1 << 10  # A line's value for each slot.
_TAIL, _INNER = 0, (61, 62)  # The segments that no line fits.
_SPLIT = 1890  # The level here gets a second slot, without which no line fits its segment.
_OVERREAD = 64  # The kernels load this many bytes past the last strip, and ignore them.


def _line(places: Tensor, slots: Tensor) -> tuple[int, int]:
    """A slope above 0 and a base, such that (base + slope * places) // _SLOT equals `slots`."""
    slopes = torch.arange(1, _SLOT)
    lowest = slots * _SLOT - slopes[:, None] * places
    fit = (lowest.amax(1) < lowest.amin(1) + _SLOT).nonzero()[0, 0]
    return int(slopes[fit]), int(lowest[fit].max())


@functools.cache
def _tables() -> Tensor:
    """The `Codebook` of native/qsrt_code.h: tables that fit AVX-512's registers, then all levels.

    The codebook is symmetric, and its negative half rises through only 76 levels. That half is cut
    into 64 segments. In each, a straight line maps a place to one of 64 slots, which hold the
    levels. Three segments rise too unevenly for that, and have a table entry for each place.
    """
    levels = (codebook().float() / UNIT).long()
    places = torch.arange(len(levels) // 2).view(-1, _SEGMENT)
    lined = [segment for segment in range(len(places)) if segment not in (_TAIL, *_INNER)]
    keys = 2 * levels[places[lined]] + (places[lined] >= _SPLIT)
    distinct, numbers = torch.unique(keys, return_inverse=True)
    slopes, bases, slots, inner = torch.zeros(4, 64, dtype=torch.long)
    for segment, own in zip(lined, numbers, strict=True):
        slopes[segment], bases[segment] = _line(places[segment], own)
    slots[: len(distinct)] = distinct // 2
    inner[places[list(_INNER)] % 64] = levels[places[list(_INNER)]]
    return torch.cat([slopes, bases, slots, inner, levels[places[_TAIL]], levels]).to(torch.int16)


def pack(
    module: Any, device: Any, arena: Arena, shape: ExpertShape, weights: QsrtWeights
) -> tuple[Any, list[Tensor]]:
    """Returns the native layer and its memory.

    `module` is the kernel set's extension, and `device` is its thread pool.
    """
    sizes = shape.count, shape.hidden, shape.intermediate
    weights.check(*sizes)
    codes = weights.codes.to(torch.uint8).contiguous()
    bits = PAIR_BITS // 2 + weights.uneven.bool().mT[..., None] * torch.tensor([-1, 1])
    memory = [
        _tables(),
        arena.take(codes.numel() + _OVERREAD),
        arena.place(bits, torch.uint8),
        arena.place(weights.channel_scales, torch.float16),
        arena.place(weights.hidden_scales, torch.float16),
    ]
    native = module.Qsrt(*sizes, *(part.data_ptr() for part in memory))
    device.pack_qsrt(native, codes.data_ptr())
    return native, memory
