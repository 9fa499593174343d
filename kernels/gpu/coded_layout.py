"""The layout of a package's codes on the GPU. kernels/trellis.py defines the terms.

A run is the 8 symbols that one stream has in one block. It is held as a word with a symbol in each
nibble, the oldest lowest. A step is 4 blocks of a projection's inputs, so one thread has 4 runs of
each of its outputs. They take 4 words. With 3 bits they take 3, whose spare bits hold the fourth.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.gpu.launcher import tiles
from tailrace.kernels.trellis import ATOM

RUNS = 4
"""The blocks of inputs in a step."""
OUTPUTS = 2 * ATOM
"""The outputs of one program. A projection is padded to whole programs and whole steps."""
_ONES = 0x11111111
_SLICE = 1 << 27  # Bytes that are rearranged at a time, which bounds the temporaries.


def _respaced(runs: Tensor, old: int, new: int) -> Tensor:
    """Moves a word's 3-bit symbols from `old` bits apart to `new` bits apart."""
    moved = runs & 7
    for symbol in range(1, 8):
        moved |= (runs >> symbol * old & 7) << symbol * new
    return moved


def _runs(codes: Tensor) -> Tensor:
    """Bytes [..., bits, STREAMS] to words [..., ATOM, 4]."""
    bits = codes.shape[-2]
    runs = functional.pad(codes.mT, (0, 4 - bits)).contiguous().view(torch.int32)
    return (runs if bits == 4 else _respaced(runs, 3, 4)).view(*codes.shape[:-2], ATOM, 4)


def _bytes(runs: Tensor, bits: int) -> Tensor:
    runs = (runs if bits == 4 else _respaced(runs, 4, 3)).contiguous()
    return runs.view(torch.uint8).view(*runs.shape[:-2], -1, 4)[..., :bits].mT


def _folded(runs: Tensor, bits: int) -> Tensor:
    """[experts, blocks of inputs, outputs, 4] to [experts, steps, bits, outputs, 4]"""
    runs = functional.pad(runs, (0, 0, 0, -runs.shape[2] % OUTPUTS, 0, -runs.shape[1] % RUNS))
    words = torch.unflatten(runs, 1, (-1, RUNS))
    if bits == 4:
        return words
    return torch.stack([words[:, :, i] | (words[:, :, 3] >> i & _ONES) << 3 for i in range(3)], 2)


def _unfolded(words: Tensor) -> Tensor:
    """[steps, bits, outputs, 4] to [blocks of inputs, outputs, 4]"""
    if words.shape[1] == 3:
        spare = words >> 3 & _ONES
        last = spare[:, :1] | spare[:, 1:2] << 1 | spare[:, 2:] << 2
        words = torch.cat([words & 7 * _ONES, last], 1)
    return words.flatten(0, 1)


@dataclass(frozen=True, slots=True)
class DeviceCodes:
    """One layer's codes. Each projection is int32 [experts, steps, bits, outputs, 4 streams]."""

    shape: tuple[int, ...]  # Of `CodedWeights.codes`.
    expand: Tensor  # The outputs are each atom's gate, if it has one, and then its up.
    reduce: Tensor

    @classmethod
    def pack(cls, codes: Tensor, device: torch.device) -> Self:
        experts, atoms, matrices, blocks, bits, _ = codes.shape

        def empty(inputs: int, outputs: int) -> Tensor:
            size = experts, tiles(inputs, RUNS), bits, tiles(outputs * ATOM, OUTPUTS) * OUTPUTS, 4
            return torch.empty(size, dtype=torch.int32, device=device)

        expand, reduce = empty(blocks, atoms * (matrices - 1)), empty(atoms, blocks)
        together = max(1, _SLICE // codes[0].numel())
        for first in range(0, experts, together):
            runs = _runs(codes[own := slice(first, first + together)].to(device))
            expand[own] = _folded(runs[:, :, :-1].movedim(3, 1).flatten(2, 4), bits)
            reduce[own] = _folded(runs[:, :, -1].flatten(2, 3), bits)
        return cls(tuple(codes.shape), expand, reduce)

    def __getitem__(self, index: tuple[int, slice]) -> Tensor:
        """Some atoms of one expert in the package's layout, which is how the reference reads."""
        (expert, own), (_, atoms, matrices, blocks, bits, _) = index, self.shape
        first, end, _ = own.indices(atoms)
        width = (matrices - 1) * ATOM
        expand = _unfolded(self.expand[expert, :, :, first * width : end * width])[:blocks]
        expand = expand.reshape(blocks, end - first, matrices - 1, ATOM, 4).movedim(0, 2)
        reduce = _unfolded(self.reduce[expert, first // RUNS : tiles(end, RUNS)])
        reduce = reduce[first % RUNS :][: end - first, : blocks * ATOM]
        return _bytes(torch.cat([expand, reduce.reshape(-1, 1, blocks, ATOM, 4)], 1), bits)
