"""The pieces of the attention kernels that write and read an 8-bit KV cache.

Fp8 codes travel as int8 and are converted with integer arithmetic, because Triton has no e4m3 type
on GPUs before Ada.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.scaled_cache import LARGEST_FP8, LARGEST_INT8, LEAST_PEAK, ScaledCache

_LARGEST_INT8, _LARGEST_FP8 = tl.constexpr(LARGEST_INT8), tl.constexpr(LARGEST_FP8)
_LEAST_PEAK = tl.constexpr(LEAST_PEAK)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding it leaves the nearest integer in the low bits.


def operands(cache: Tensor | ScaledCache) -> tuple[Tensor, int, Tensor | None]:
    """A cache of either kind as kernel arguments: its elements, its block stride and its scales."""
    if isinstance(cache, Tensor):
        return cache, cache.stride(0), None
    return cache.codes.view(torch.int8), cache.codes.stride(0), cache.scales


@triton.jit
def spread_outliers(a: tl.tensor, b: tl.tensor, STAGES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The Hadamard rotation of heads whose halves are the rows of `a` and `b`."""
    i = tl.broadcast_to(tl.arange(0, a.shape[1])[None, :], a.shape)
    for stage in tl.static_range(STAGES - 1):
        partner, upper = i ^ (1 << stage), (i & (1 << stage)) != 0
        a = tl.gather(a, partner, 1) + tl.where(upper, -a, a)
        b = tl.gather(b, partner, 1) + tl.where(upper, -b, b)
    GAIN: tl.constexpr = 2 ** (-STAGES / 2)
    return (a + b) * GAIN, (a - b) * GAIN


@triton.jit
def largest_code(FP8: tl.constexpr) -> tl.tensor:
    return _LARGEST_FP8 if FP8 else _LARGEST_INT8


@triton.jit
def scale_of(magnitudes: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Each row's scale, as [rows, 1].

    Division here and in `encode` is exact. 16-bit values often land on a tie between two codes,
    and the start-up check needs those to round as they do in the reference.
    """
    peak = tl.maximum(tl.max(magnitudes, 1, keep_dims=True), _LEAST_PEAK)
    return tl.div_rn(peak, tl.zeros_like(peak) + largest_code(FP8))


@triton.jit
def _nearest(x: tl.tensor) -> tl.tensor:
    """The nearest integer, modulo 256, with ties to even."""
    return (x + _ROUNDER).to(tl.int32, bitcast=True) & 0xFF


@triton.jit
def encode(x: tl.tensor, scale: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    x = tl.div_rn(x, tl.broadcast_to(scale, x.shape))
    if FP8:
        size = tl.abs(x)
        bits = size.to(tl.int32, bitcast=True)
        # Rounds away 20 bits of the mantissa, to even, and changes the exponent's bias to 7.
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
        codes = tl.where(size < 2**-6, _nearest(size * 2**9), normal) | tl.where(x < 0, 0x80, 0)
    else:
        codes = _nearest(x)
    return codes.to(tl.int8)


@triton.jit
def widen(stored: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Makes numbers of fp8 codes, in units of `code_unit`. Other elements are numbers already."""
    if FP8:  # Float16 has one more bit of exponent, which is cleared.
        stored = ((stored.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True)
    return stored


@triton.jit
def code_unit(FP8: tl.constexpr) -> tl.tensor:
    return 2.0 ** (15 - 7) if FP8 else 1.0  # The difference of the exponents' biases.
