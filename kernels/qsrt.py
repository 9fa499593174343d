"""QSRT's trellis code for experts, in the form that every back end takes.

An expert's intermediate channels form records of 128, and the records form pairs. A pair has 3 bits
a weight in both records, or is uneven: 2 bits in the first and 4 in the second. A tile is 16 inputs
by 16 outputs, stored as a circular string of 256 symbols. The 16 bits that end with a symbol, its
window, are hashed to a rank, and the rank selects one of 4,096 float8 values.

With C a matrix's values and Had a Hadamard transform of each 128, a projection is
Had(Had(x * input scales) @ C) * output scales.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

TILE = 16
RECORD = 128
"""The channels in a record. Hadamard transforms and int8 activations have groups of this size."""
PAIR = 2 * RECORD
PAIR_ATOMS = RECORD // TILE
"""An atom holds one tile's width of channels from both records of a pair."""
PAIR_BITS = 6
"""The bits for a weight in a pair's first record, plus those in its second."""
MULTIPLIER, INCREMENT = 0x3FA7D929, 0xC928FD8E
UNIT = 2.0**-9
"""Every value is a whole multiple of this, its level."""


@dataclass(frozen=True, slots=True)
class QsrtWeights:
    """Whole pairs of some of a layer's experts. Matrices come in the order gate, up, down.

    A matrix's codes in an atom are the first record's tiles along the hidden axis, and then the
    second's.
    """

    uneven: Tensor  # [experts, pairs, 2] bool: in the gate and up projections, and in down
    codes: Tensor  # [experts, pairs, PAIR_ATOMS, 3, 2 * PAIR_BITS * hidden] uint8
    channel_scales: Tensor  # [experts, 3, pairs * PAIR] float16: of outputs, outputs and inputs
    hidden_scales: Tensor  # [experts, 3, hidden] float16: of inputs, inputs and outputs

    def check(self, experts: int, hidden: int, channels: int) -> None:
        """Raises a ValueError unless the tensors have these sizes."""
        if hidden % RECORD or channels % PAIR:
            raise ValueError(f"QSRT experts can't be {hidden} by {channels}")
        pairs = channels // PAIR
        for part, expected in (
            (self.uneven, (experts, pairs, 2)),
            (self.codes, (experts, pairs, PAIR_ATOMS, 3, 2 * PAIR_BITS * hidden)),
            (self.channel_scales, (experts, 3, channels)),
            (self.hidden_scales, (experts, 3, hidden)),
        ):
            if part.shape != expected:
                raise ValueError(f"a QSRT tensor has shape {tuple(part.shape)}, not {expected}")


@functools.cache
def codebook() -> Tensor:
    """The 4,096 float8 values: each is the commonest among 16 neighbouring Gaussian quantiles."""
    quantiles = 1.5 * torch.special.ndtri((torch.arange(1 << 16).double() + 0.5) / (1 << 16))
    rounded = quantiles.to(torch.float8_e4m3fn).view(torch.uint8).long()
    rounded = rounded.masked_fill(rounded == 0x80, 0).view(-1, 16)
    counts = torch.zeros(len(rounded), 256).scatter_add_(1, rounded, torch.ones(rounded.shape))
    return counts.argmax(1).to(torch.uint8).view(torch.float8_e4m3fn)  # A tie goes to the first.


@functools.cache
def values(bits: int) -> Tensor:
    """The float8 value of each of the 65,536 windows, for symbols of so many bits."""
    window, width = torch.arange(1 << 16), 16 - bits
    history, mask = window >> bits, (1 << width) - 1
    mixed = history ^ history >> 11
    product = (MULTIPLIER * (mixed ^ mixed << 11 & mask) + INCREMENT) & 0xFFFFFFFF
    mirrored = sum((window >> bit & 1) << bits - 1 - bit for bit in range(bits))
    rank = (mirrored ^ product >> 32 - bits) << width | product & mask
    return codebook()[rank >> 4]


def decode_tiles(tiles: Tensor) -> Tensor:
    """[..., 32 * bits] uint8 to the float32 values of [..., inputs, outputs]"""
    bits, stack = tiles.shape[-1] // 32, tiles.shape[:-1]
    # A tile is little-endian 32-bit words, each read from its top bit down.
    string = torch.unflatten(tiles, -1, (-1, 4)).flip(-1).flatten(-2).int()
    triples = string.roll(2, -1) << 16 | string.roll(1, -1) << 8 | string
    last = torch.arange(bits - 1, 256 * bits, bits, device=tiles.device)
    windows = triples[..., last // 8] >> (7 - last % 8) & 0xFFFF
    decoded = values(bits).float().to(tiles.device)[windows]
    # A symbol's number is made of these digits: output, input / 2, output / 8, input / 8, input.
    digits = decoded.view(-1, 8, 4, 2, 2, 2)
    return digits.permute(0, 4, 2, 5, 3, 1).reshape(*stack, TILE, TILE)


def decode(weights: QsrtWeights, expert: int, matrix: int) -> Tensor:
    """One matrix's float32 values, without its scales and transforms, as [inputs, outputs]."""
    hidden, down = weights.hidden_scales.shape[-1], matrix == 2
    records = []
    for codes, uneven in zip(weights.codes[expert], weights.uneven[expert].tolist(), strict=True):
        first = 2 if uneven[down] else 3
        for record in codes[:, matrix].tensor_split([2 * first * hidden], -1):
            tiles = decode_tiles(torch.unflatten(record, -1, (hidden // TILE, -1)))
            by_channel = tiles.permute(0, 2, 1, 3) if down else tiles.permute(0, 3, 1, 2)
            records.append(by_channel.reshape(RECORD, hidden))
    return torch.cat(records) if down else torch.cat(records).T
