"""The trellis code that quantizes a package's MLPs, in the form that every back end takes.

docs/packages.md specifies it. An atom is 32 intermediate channels of one expert, and a block is 32
x 32 of an atom's weights. Weights are stored as streams of 3- or 4-bit symbols. The latest 12 bits
of a stream, its window, select one weight's integer value, its level.
"""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

ATOM = 32
"""The intermediate channels in an atom, and also the side of a block of weights."""
STREAMS = 4 * ATOM
"""The streams in one matrix of an atom: one for each output of a block and each input modulo 4."""
WINDOW = 12
"""The number of bits of a stream that determine one weight."""
LARGEST_LEVEL = 45
"""Keeps the L2 norm of 16 levels within the int8 kernels' bound (cpu/native/quantize.h)."""
TAPS = {4: ((1, 2, 1), (0, 1, 0)), 3: ((2, 1, 4, 2), (0, 1, 1, 0))}
"""For each symbol width: the factors of a window's symbols in the coarse and fine table indices.

The newest symbol comes first.
"""

_LARGEST_ROTATION = 1024


@dataclass(frozen=True, slots=True)
class Code:
    """A codebook. A level is the sum of entries from two tables of 16, `coarse` and `fine`.

    Two byte shuffles therefore decode a whole vector.
    """

    bits: int
    coarse: tuple[int, ...]
    fine: tuple[int, ...]

    def levels(self) -> Tensor:
        """The level of every window, as [4096] int8. A window's lowest bits are its oldest."""
        shifts = torch.arange(WINDOW - self.bits, -1, -self.bits)
        symbols = torch.arange(1 << WINDOW)[:, None] >> shifts & (1 << self.bits) - 1
        coarse, fine = ((symbols * torch.tensor(taps)).sum(1) % 16 for taps in TAPS[self.bits])
        return (torch.tensor(self.coarse)[coarse] + torch.tensor(self.fine)[fine]).to(torch.int8)


@dataclass(frozen=True, slots=True)
class CodedWeights:
    """One layer's trellis-coded experts.

    An atom's matrices are its gate (if it has one), up and down projections. `padded` is the hidden
    size, rounded up to whole blocks. All tensors but `codes` are float32.
    """

    code: Code
    codes: Tensor  # [experts, atoms, matrices, blocks, bits, STREAMS] uint8
    scales: Tensor  # [experts, atoms, matrices, ATOM]: one for each channel
    biases: Tensor | None  # [experts, atoms, matrices - 1, ATOM]
    input_scales: Tensor  # [padded]
    output_scales: Tensor  # [padded]
    output_bias: Tensor | None  # [padded]


def rotation_size(padded: int) -> int:
    """The hidden dimension is rotated in runs of this many values."""
    return min(padded & -padded, _LARGEST_ROTATION)


@functools.cache
def _sylvester(size: int) -> Tensor:
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    return functools.reduce(torch.kron, [pair] * (size.bit_length() - 1), torch.ones(1, 1))


def hadamard(x: Tensor, size: int) -> Tensor:
    """Rotates each run of `size` values along the last dimension. It is its own inverse."""
    runs = x.reshape(-1, size // ATOM, ATOM) @ _sylvester(ATOM).to(x)
    if size > ATOM:
        runs = _sylvester(size // ATOM).to(x) @ runs
    return runs.reshape(x.shape) / math.sqrt(size)


def as_streams(blocks: Tensor) -> Tensor:
    """[..., blocks, outputs, inputs] to [..., steps, STREAMS]"""
    by_quad = torch.unflatten(blocks, -1, (ATOM // 4, 4)).transpose(-3, -2)
    return by_quad.reshape(*blocks.shape[:-3], -1, STREAMS)


def as_blocks(streams: Tensor) -> Tensor:
    by_quad = streams.reshape(*streams.shape[:-2], -1, ATOM // 4, ATOM, 4)
    return by_quad.transpose(-3, -2).flatten(-2)


def decode(codes: Tensor, levels: Tensor) -> Tensor:
    """[..., blocks, bits, STREAMS] to the levels of [..., blocks, outputs, inputs]"""
    bits = codes.shape[-2]
    # Each stream's bytes, after the two zeros that its first windows reach back into.
    stream = torch.nn.functional.pad(codes.flatten(-3, -2).int(), (0, 0, 2, 2))
    words = stream[..., :-2, :] | stream[..., 1:-1, :] << 8 | stream[..., 2:, :] << 16
    steps = torch.arange(8 * codes.shape[-3], device=codes.device)
    first = 16 + (steps + 1) * bits - WINDOW
    windows = words[..., first // 8, :] >> (first % 8)[:, None] & (1 << WINDOW) - 1
    return as_blocks(levels[windows])
