"""Decodes a package's weights in registers, and multiplies by them. coded_layout.py has the terms.

A thread works on a run's 8 symbols at once, as the nibbles of a word, and looks levels up four at a
time in tables that it holds in registers. As in decoding.py, the weights are the tensor cores' left
operand, and only loads and constants may enter into them.
"""

from typing import NamedTuple, Self

import triton
import triton.language as tl

from tailrace.kernels import trellis
from tailrace.kernels.gpu import coded_layout
from tailrace.kernels.gpu.decoding import halves
from tailrace.kernels.gpu.linear import product

_ATOM, _STEP = tl.constexpr(trellis.ATOM), tl.constexpr(coded_layout.RUNS * trellis.ATOM)
_ONES, _EVEN = tl.constexpr(0x11111111), tl.constexpr(0x0F0F0F0F)


class Codebook(NamedTuple):
    """A `Code` as a kernel's constants. A table is 16 bytes, each an entry less the least entry.

    So neither a byte nor a sum of one from each table exceeds 2 * LARGEST_LEVEL, which fits 7 bits.
    """

    bits: int
    coarse: int
    fine: int
    lowest: int  # The level for which that sum is zero.

    @classmethod
    def of(cls, code: trellis.Code) -> Self:
        tables = code.coarse, code.fine
        raised = (bytes(entry - min(table) for entry in table) for table in tables)
        coarse, fine = (int.from_bytes(table, "little") for table in raised)
        return cls(code.bits, coarse, fine, sum(map(min, tables)))


@triton.jit
def _load_runs(
    words: tl.tensor, present: tl.tensor, OUTPUTS: tl.constexpr, BITS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A step's four runs of each stream."""
    a = tl.load(words, present, 0).to(tl.uint32, bitcast=True)
    b = tl.load(words + 4 * OUTPUTS, present, 0).to(tl.uint32, bitcast=True)
    c = tl.load(words + 8 * OUTPUTS, present, 0).to(tl.uint32, bitcast=True)
    if BITS == 4:
        d = tl.load(words + 12 * OUTPUTS, present, 0).to(tl.uint32, bitcast=True)
    else:
        d = a >> 3 & _ONES | b >> 2 & 2 * _ONES | c >> 1 & 4 * _ONES
        a, b, c = a & 7 * _ONES, b & 7 * _ONES, c & 7 * _ONES
    return a, b, c, d


@triton.jit
def _indices(run: tl.tensor, before: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The coarse and the fine index of each symbol's window, by trellis.TAPS."""
    second, third = run << 4 | before >> 28, run << 8 | before >> 24
    if BITS == 4:
        fine, whole = second, run + 2 * second + third
        even = (run & _EVEN) + 2 * (second & _EVEN) + (third & _EVEN)
    else:
        # Symbols have 3 bits, so two of them add without a carry.
        fine, outer = second + third, run + (run << 12 | before >> 20)
        whole = 2 * outer + second + 4 * third
        even = 2 * (outer & _EVEN) + (second & _EVEN) + 4 * (third & _EVEN)
    # Summed apart, the even nibbles carry only into the odd ones' places, and the reverse.
    return even & _EVEN | (whole - even) & _EVEN << 4, fine


@triton.jit
def _pick(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Each of the four lowest nibbles picks a byte of two words, or from 8 on that byte's sign."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.uint32, True, 1
    )


@triton.jit
def _constant(like: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return tl.full(like.shape, BITS & 0xFFFFFFFF, tl.uint32)


@triton.jit
def _look_up(indices: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """Each word's 8 entries, as two words of bytes along a new axis.

    No entry has a sign bit, so the half of the table that an index doesn't name gives zero.
    """
    flipped = indices ^ 8 * _ONES
    low, high = tl.join(indices, indices >> 16), tl.join(flipped, flipped >> 16)
    first = _pick(_constant(low, TABLE), _constant(low, TABLE >> 32), low)
    return first + _pick(_constant(low, TABLE >> 64), _constant(low, TABLE >> 96), high)


@triton.jit
def _joined(runs: tl.tuple) -> tl.tensor:
    return tl.join(tl.join(runs[0], runs[2]), tl.join(runs[1], runs[3]))


@triton.jit
def _levels(runs: tl.tuple, before: tl.tuple, CODE: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """A step's levels [outputs, inputs], with each block's inputs in `input_order`."""
    BITS: tl.constexpr = CODE.bits  # Triton 3.6 passes an attribute on only by a name.
    COARSE: tl.constexpr = CODE.coarse
    FINE: tl.constexpr = CODE.fine
    coarse, fine = _indices(_joined(runs), _joined(before), BITS)
    sums = _look_up(coarse, COARSE) + _look_up(fine, FINE)
    # With this byte above it, a sum is added to the float 128, or in float16 to 1,024.
    HALF: tl.constexpr = tl.bfloat16 if TYPE.is_bf16() else tl.float16
    top = _constant(sums, 0x43 if TYPE.is_bf16() else 0x64)
    pairs = tl.join(
        _pick(sums, top, _constant(sums, 0x4140)), _pick(sums, top, _constant(sums, 0x4342))
    )
    OUTPUTS: tl.constexpr = sums.shape[0]
    bits = tl.permute(tl.reshape(halves(pairs), (OUTPUTS, 4, _STEP // 8, 2)), (0, 2, 1, 3))
    raised = tl.reshape(bits, (OUTPUTS, _STEP)).to(HALF, bitcast=True)
    return (raised - ((128.0 if TYPE.is_bf16() else 1024.0) - CODE.lowest)).to(TYPE)


@triton.jit
def input_order() -> tl.tensor:
    """The input that must lie in each of a block's 32 columns.

    Hopper's tensor cores give one thread two neighbouring columns of every 8, and a stream has
    every fourth input. Other chips give it four of every 16, which costs them some warp shuffles.
    """
    column = tl.arange(0, _ATOM)
    return column & 24 | column >> 1 & 3 | (column & 1) << 2


@triton.jit
def multiply_steps(
    inputs: tl.tensor,
    has_row: tl.tensor,
    words: tl.tensor,
    n: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DOWN: tl.constexpr,
    CODE: tl.constexpr,
) -> tl.tensor:
    """Multiplies the rows at `inputs` [rows, 1] by the levels of an expert's outputs `n` [n, 1].

    A stream runs along the hidden dimension: the outputs if DOWN, and otherwise the inputs.
    """
    BITS: tl.constexpr = CODE.bits
    SIZE: tl.constexpr = BITS * OUTPUTS * 4  # The words of a step.
    k, own = tl.arange(0, _STEP)[None, :], n * 4 + tl.arange(0, 4)[None, :]
    total = tl.zeros((n.shape[0], inputs.shape[0]), tl.float32)
    for step in range(first, end):
        inside = has_row if INPUTS % _STEP == 0 else has_row & (k + step * _STEP < INPUTS)
        x, at = tl.load(inputs + k + step * _STEP, inside, 0.0), words + own + step * SIZE
        runs = _load_runs(at, True, OUTPUTS, BITS)
        if DOWN:
            before = _load_runs(at - 4 * _ATOM, n >= _ATOM, OUTPUTS, BITS)
        else:
            before = _load_runs(at - SIZE, step > 0, OUTPUTS, BITS)[3], runs[0], runs[1], runs[2]
        total = product(_levels(runs, before, CODE, x.dtype), tl.trans(x), total)
    return tl.trans(total)
