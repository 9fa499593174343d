"""The trellis code of packaged MLPs, as every back end takes it. docs/packages.md specifies it."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

ATOM = 32
"""An atom's intermediate channels, and the side of a block of weights."""
STREAMS = 4 * ATOM
"""In a matrix of an atom: one for each of a block's outputs, and for each input modulo 4."""
WINDOW = 12
"""The bits of its stream that decide a weight."""
LARGEST_LEVEL = 45
"""Then 16 levels are no longer than the int8 kernels allow (cpu/native/quantize.h)."""
TAPS = {4: ((1, 2, 1), (0, 1, 0)), 3: ((2, 1, 4, 2), (0, 1, 1, 0))}
"""By bits: what each symbol of a window adds to the coarse and the fine index, the newest first."""

_LARGEST_ROTATION = 1024


@dataclass(frozen=True, slots=True)
class Code:
    """A level is a sum from two tables of 16, so two byte shuffles decode a whole vector."""

    bits: int
    coarse: tuple[int, ...]
    fine: tuple[int, ...]

    def levels(self) -> Tensor:
        """Of every window, whose oldest symbol is in its lowest bits. [4096] int8."""
        shifts = torch.arange(WINDOW - self.bits, -1, -self.bits)
        symbols = torch.arange(1 << WINDOW)[:, None] >> shifts & (1 << self.bits) - 1
        coarse, fine = ((symbols * torch.tensor(taps)).sum(1) % 16 for taps in TAPS[self.bits])
        return (torch.tensor(self.coarse)[coarse] + torch.tensor(self.fine)[fine]).to(torch.int8)


@dataclass(frozen=True, slots=True)
class CodedWeights:
    """A layer's experts. An atom's matrices are its gate, if it has one, its up and its down.

    `padded` is the hidden size, rounded up to whole blocks. All but the codes are float32.
    """

    code: Code
    codes: Tensor  # [experts, atoms, matrices, blocks, bits, STREAMS] uint8
    scales: Tensor  # [experts, atoms, matrices, ATOM]: of each channel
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
