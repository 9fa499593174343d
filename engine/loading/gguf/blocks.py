"""GGUF's tensor types, and how their blocks become `Quantized` matrices without any rounding.

A block holds 32 to 256 neighbouring weights of one row. Its fields have the names that ggml gives
them. Unpacking is much of a model's start-up time, so bits are moved in 64-bit words, a cache's
worth at a time.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.kernels.quantized import FP4, INT8, Codebook, Factor, Quantized

Array = NDArray[Any]
_Factors = tuple[tuple[Array, ...], tuple[Array, ...]]  # The scale's and the offset's, by block.

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_WEIGHTS_AT_ONCE = 1 << 18
_IQ4 = Codebook(4, table=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))


@dataclass(frozen=True, slots=True)
class _Bits:
    """A field that holds `count` bits of each value.

    The lowest bits of its first `run` bytes belong to the first `run` values, the next bits of the
    same bytes to the next `run` values, and so on.
    """

    field: str
    count: int
    run: int

    def spread(self, blocks: Array, shift: int = 0) -> Array:
        """One byte for each value, with these bits moved up by `shift`."""
        packed = _field(blocks, self.field)
        if self.count == self.run == 1:
            return np.unpackbits(packed, bitorder="little") * np.uint8(1 << shift)
        shifts = _shifts(self.count, self.run)
        words = np.repeat(packed.view(f"V{self.run}"), 8 // self.count).view(shifts.dtype)
        for first in range(0, len(words), len(shifts)):
            some = words[first : first + len(shifts)]
            some >>= shifts[: len(some)]
        words &= int.from_bytes(bytes([(1 << self.count) - 1]) * words.itemsize)
        if shift:
            words <<= shift
        return words.view(np.uint8)


@functools.cache
def _shifts(count: int, run: int) -> Array:
    """For each word of repeated runs, where its bits are. numpy is slow to broadcast short rows."""
    word = np.dtype(np.uint8 if run % 8 else np.uint64)
    pattern = np.arange(0, 8, count, dtype=word).repeat(run // word.itemsize)
    return np.tile(pattern, _WEIGHTS_AT_ONCE // pattern.nbytes)


def _field(blocks: Array, name: str, dtype: type[np.generic] = np.uint8) -> Array:
    """A flat copy of one field of every block."""
    return blocks[name].copy().view(dtype)


def _half(blocks: Array, name: str = "d") -> Array:
    return _field(blocks, name, np.float16)


def _scale(blocks: Array) -> _Factors:
    return (_half(blocks),), ()


def _scale_and_minimum(blocks: Array) -> _Factors:
    return (_half(blocks),), (-_half(blocks, "m"),)


def _q2_k(blocks: Array) -> _Factors:
    both = _field(blocks, "scales")
    return (both & 15, _half(blocks)), (both >> 4, _half(blocks, "dmin"))


def _six_bit_scales(low: _Bits, high: _Bits) -> Callable[[Array], _Factors]:
    def factors(blocks: Array) -> _Factors:
        scales = low.spread(blocks) | high.spread(blocks, low.count)
        return (scales.view(np.int8) - 32, _half(blocks)), ()

    return factors


def _q4_k(blocks: Array) -> _Factors:
    """Eight 6-bit scales and minimums share three words.

    The first four of each have the low bits of a word of their own. The last four have the spare
    bits of that word above a half of the third.
    """
    words = _field(blocks, "scales", np.uint32).reshape(-1, 3).T
    both = np.empty((2, len(blocks), 2), np.uint32)
    for index, own in enumerate(both):
        own[:, 0] = words[index] & 0x3F3F3F3F
        own[:, 1] = (words[2] >> 4 * index) & 0x0F0F0F0F | (words[index] >> 2) & 0x30303030
    scales, minimums = both.view(np.uint8)
    return (scales, _half(blocks)), (minimums, _half(blocks, "dmin"))


def _q6_k(blocks: Array) -> _Factors:
    return (_field(blocks, "scales", np.int8), _half(blocks)), ()


def _mxfp4(blocks: Array) -> _Factors:
    return (_field(blocks, "e"),), ()


def _nvfp4(blocks: Array) -> _Factors:
    scales = _field(blocks, "d")
    scales[scales == 0x7F] = 0  # ggml reads this NaN as zero, and ignores the sign.
    return (scales & 0x7F,), ()


@dataclass(frozen=True, slots=True)
class _Blocks:
    """A quantized type."""

    weights: int  # In each block.
    fields: dict[str, int]  # The bytes of each, in order.
    codebook: Codebook
    factors: Callable[[Array], _Factors]
    low: _Bits | None  # None if the codes are the signed bytes of "qs".
    high: _Bits | None = None
    encoding: Any = None  # The scales' `Factor.encoding`.

    def unpack(self, raw: Array, width: int) -> Quantized:
        blocks = raw.view([(name, f"V{size}") for name, size in self.fields.items()])
        rows = len(blocks) * self.weights // width
        codes = np.empty(len(blocks) * self.weights, np.uint8)
        step = _WEIGHTS_AT_ONCE // self.weights
        for first in range(0, len(blocks), step):
            some = blocks[first : first + step]
            self._codes(some, codes[first * self.weights :][: len(some) * self.weights])
        # A block of zeros gives each factor's group size, even if there are no rows.
        sample = self.factors(np.zeros(1, blocks.dtype))
        scales, offsets = (
            tuple(
                self._factor(values, rows, width, self.weights // one.size)
                for values, one in zip(*each, strict=True)
            )
            for each in zip(self.factors(blocks), sample, strict=True)
        )
        return Quantized(torch.from_numpy(codes).view(rows, width), self.codebook, scales, offsets)

    def _codes(self, blocks: Array, out: Array) -> None:
        if not self.low:
            np.bitwise_xor(_field(blocks, "qs"), INT8.zero, out=out)
        elif self.high:
            np.bitwise_or(
                self.low.spread(blocks), self.high.spread(blocks, self.low.count), out=out
            )
        else:
            out[:] = self.low.spread(blocks)

    def _factor(self, values: Array, rows: int, width: int, group: int) -> Factor:
        return Factor(torch.from_numpy(values).view(rows, width // group), group, self.encoding)


_HALVES, _FIFTH = _Bits("qs", 4, 16), _Bits("qh", 1, 1)
_K_TWO, _K_FOUR, _K_HIGH = _Bits("qs", 2, 32), _Bits("qs", 4, 32), _Bits("qh", 1, 32)
_QUANTIZED = {
    "Q8_0": _Blocks(32, {"d": 2, "qs": 32}, INT8, _scale, None),
    "Q4_0": _Blocks(32, {"d": 2, "qs": 16}, Codebook(4, 8), _scale, _HALVES),
    "Q4_1": _Blocks(32, {"d": 2, "m": 2, "qs": 16}, Codebook(4), _scale_and_minimum, _HALVES),
    "Q5_0": _Blocks(32, {"d": 2, "qh": 4, "qs": 16}, Codebook(5, 16), _scale, _HALVES, _FIFTH),
    "Q5_1": _Blocks(
        32, {"d": 2, "m": 2, "qh": 4, "qs": 16}, Codebook(5), _scale_and_minimum, _HALVES, _FIFTH
    ),
    "Q2_K": _Blocks(256, {"scales": 16, "qs": 64, "d": 2, "dmin": 2}, Codebook(2), _q2_k, _K_TWO),
    "Q3_K": _Blocks(
        256,
        {"qh": 32, "qs": 64, "scales_l": 8, "scales_h": 4, "d": 2},
        Codebook(3, 4),
        _six_bit_scales(_Bits("scales_l", 4, 8), _Bits("scales_h", 2, 4)),
        _K_TWO,
        _K_HIGH,
    ),
    "Q4_K": _Blocks(256, {"d": 2, "dmin": 2, "scales": 12, "qs": 128}, Codebook(4), _q4_k, _K_FOUR),
    "Q5_K": _Blocks(
        256,
        {"d": 2, "dmin": 2, "scales": 12, "qh": 32, "qs": 128},
        Codebook(5),
        _q4_k,
        _K_FOUR,
        _K_HIGH,
    ),
    "Q6_K": _Blocks(
        256,
        {"ql": 128, "qh": 64, "scales": 16, "d": 2},
        Codebook(6, 32),
        _q6_k,
        _Bits("ql", 4, 64),
        _Bits("qh", 2, 32),
    ),
    "IQ4_NL": _Blocks(32, {"d": 2, "qs": 16}, _IQ4, _scale, _HALVES),
    "IQ4_XS": _Blocks(
        256,
        {"d": 2, "scales_h": 2, "scales_l": 4, "qs": 128},
        _IQ4,
        _six_bit_scales(_Bits("scales_l", 4, 1), _Bits("scales_h", 2, 1)),
        _HALVES,
    ),
    "MXFP4": _Blocks(32, {"e": 1, "qs": 16}, FP4, _mxfp4, _HALVES, encoding="e8m0"),
    "NVFP4": _Blocks(64, {"d": 4, "qs": 32}, FP4, _nvfp4, _Bits("qs", 4, 8), encoding="e4m3"),
}
TYPES = (*FLOATS, *_QUANTIZED)
"""The names of the tensor types that are served."""


def block_size(type_name: str) -> tuple[int, int]:
    """The weights and the bytes in one block. A float is a block by itself."""
    if type_name in FLOATS:
        return 1, FLOATS[type_name].itemsize
    return _QUANTIZED[type_name].weights, sum(_QUANTIZED[type_name].fields.values())


def unpack(type_name: str, raw: Array, width: int) -> Tensor | Quantized:
    """Turns the flat bytes of whole rows into a [rows, width] matrix."""
    if type_name in FLOATS:
        dtype = FLOATS[type_name]
        flat = torch.from_numpy(raw).view(dtype) if raw.size else torch.empty(0, dtype=dtype)
        return flat.view(len(flat) // width, width)
    return _QUANTIZED[type_name].unpack(raw, width)


def is_finite(matrix: Tensor | Quantized) -> bool:
    """Whether every weight of an unpacked matrix is a number."""
    if not len(matrix):
        return True
    if isinstance(matrix, Tensor):
        return all(extreme.isfinite() for extreme in matrix.aminmax())
    return all(map(_is_finite, (*matrix.scales, *matrix.offsets)))


def _is_finite(factor: Factor) -> bool:
    values = factor.values.numpy()
    if factor.encoding:  # The largest e2m1 value times a larger power of two overflows float32.
        return bool(values.max() <= (252 if factor.encoding == "e8m0" else 0x7E))
    return values.dtype != np.float16 or bool((values.view(np.uint16) & 0x7FFF).max() < 0x7C00)
