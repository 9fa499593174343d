"""Decodes a block of QSRT's tiles in registers. kernels/qsrt.py defines the terms.

A tile's string is cut into 8 runs of 32 symbols. A run is BITS words, and holds all 16 inputs of
two outputs that are 8 apart. One thread decodes a whole run, from those words and the one before.
A quad is 4 consecutive symbols, whose windows all fit in one word.

The codebook is computed, not looked up: a warp's 32 look-ups would touch most of the table's cache
lines. As in decoding.py, the weights are the tensor cores' left operand, and only loads and
constants may enter into them.
"""

import triton
import triton.language as tl

from tailrace.kernels import qsrt
from tailrace.kernels.gpu.decoding import halves

_TILE, _RECORD = tl.constexpr(qsrt.TILE), tl.constexpr(qsrt.RECORD)
_MULTIPLIER, _INCREMENT = tl.constexpr(qsrt.MULTIPLIER), tl.constexpr(qsrt.INCREMENT)
_RUNS = tl.constexpr(8)
# Values are decoded this many times too small, so that float8's subnormals are float16's.
GAIN = tl.constexpr(256.0)
# With u in (-1, 1) the middle of an entry's ranks, the entry is u * cubic(log2(EDGE - u * u)),
# rounded to float8. The cubic is a linear program's fit. Its results could be off by a relative
# 1e-5, dozens of times the error of float32 and of the logarithm, and still all round correctly.
EDGE = 1 - 2.0**-12
CUBIC = 1.8791666501108806, -0.3433439225043011, 0.009659463386416375, 0.0012377986361058755
_EDGE = tl.constexpr(EDGE)
_C0, _C1, _C2, _C3 = (tl.constexpr(term / GAIN.value) for term in CUBIC)


@triton.jit
def _quad(words: tl.tuple, QUAD: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """The word that starts with a quad's first window."""
    START: tl.constexpr = 16 + (4 * QUAD + 1) * BITS
    quad = words[START // 32] << START % 32
    if START % 32 + 16 + 3 * BITS > 32:
        quad |= words[START // 32 + 1] >> 32 - START % 32
    return quad


@triton.jit
def _quads(words: tl.tuple, FIRST: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """The four quads of one of a run's outputs, along two new axes."""
    even = tl.join(_quad(words, FIRST, BITS), _quad(words, FIRST + 4, BITS))
    return tl.join(even, tl.join(_quad(words, FIRST + 2, BITS), _quad(words, FIRST + 6, BITS)))


@triton.jit
def _logic(TEXT: tl.constexpr, a: tl.tensor, b: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """One instruction, where the compiler would rearrange the operators and take more."""
    c = tl.full(a.shape, C, tl.uint32)
    return tl.inline_asm_elementwise(TEXT, "=r,r,r,r", [a, b, c], tl.uint32, True, 1)


@triton.jit
def _hashed(
    quads: tl.tensor, mirrored: tl.tensor, SYMBOL: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """A word with one symbol's rank: its top BITS bits at the top, and the others at the bottom."""
    WIDTH: tl.constexpr = 16 - BITS
    AT: tl.constexpr = 32 - WIDTH - SYMBOL * BITS  # The lowest bit of the history.
    ENDS: tl.constexpr = (1 << WIDTH - 11) - 1 << AT
    # The two xor-shifts add the history's top bits to its lowest, and put the lowest at the top.
    mixed = _logic("lop3.b32 $0, $1, $2, $3, 0x78;", quads, quads >> 11, ENDS)  # a ^ (b & c)
    mixed = _logic("lop3.b32 $0, $1, $2, $3, 0xD8;", mixed, quads << 11, ENDS << 11)  # c ? b : a
    product = (mixed >> AT & (1 << WIDTH) - 1) * _MULTIPLIER + _INCREMENT
    return product ^ mirrored << AT - BITS


@triton.jit
def _unrounded(hashed: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The codebook's entry for each rank, in float32, before it is rounded to float8."""
    fields = hashed & ((1 << BITS) - 1 << 32 - BITS | (1 << 16 - BITS) - 16)
    # Adds both halves to the bits of the float 256, whose last place is 2**-15.
    bits = tl.inline_asm_elementwise(
        "dp2a.lo.u32.u32 $0, $1, 0x0101, 0x43800000;", "=r,r", [fields], tl.uint32, True, 1
    )
    u = bits.to(tl.float32, bitcast=True) - (257 - 2.0**-12)
    log = tl.inline_asm_elementwise(
        "lg2.approx.ftz.f32 $0, $1;", "=r,r", [_EDGE.value - u * u], tl.float32, True, 1
    )
    return u * (((log * _C3 + _C2) * log + _C1) * log + _C0)


@triton.jit
def _values(quads: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Each quad's float16 values, along two new axes."""
    mirrored = tl.inline_asm_elementwise("brev.b32 $0, $1;", "=r,r", [quads], tl.uint32, True, 1)
    mirrored &= 0xFFFFFF00  # So that no shift of it reaches a rank's lower field.
    even = tl.join(_hashed(quads, mirrored, 0, BITS), _hashed(quads, mirrored, 2, BITS))
    odd = tl.join(_hashed(quads, mirrored, 1, BITS), _hashed(quads, mirrored, 3, BITS))
    both = _unrounded(even, BITS), _unrounded(odd, BITS)
    pairs = tl.inline_asm_elementwise(
        "cvt.rz.f16x2.f32 $0, $2, $1;", "=r,r,r", both, tl.uint32, True, 1
    )
    pairs = pairs + 0x00400040 & 0xFF80FF80  # Rounds both halves to three mantissa bits.
    return halves(pairs).to(tl.float16, bitcast=True)


@triton.jit
def decode(
    tiles: tl.tensor,
    OUTPUT_STEP: tl.constexpr,
    INPUT_STEP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Decodes float16 [OUTPUTS, 128 inputs], divided by GAIN, with inputs at their `columns`.

    `tiles` points to the first tile's words. The steps are the words from a tile to the next.
    """
    TILES: tl.constexpr = OUTPUTS // _TILE
    row, column = tl.arange(0, TILES * _RUNS)[:, None], tl.arange(0, _RECORD // _TILE)[None, :]
    tile, run = row // _RUNS * OUTPUT_STEP + column * INPUT_STEP, row % _RUNS * BITS
    before = (run + _RUNS * BITS - 1) % (_RUNS * BITS)  # The first run follows the tile's last.
    words: tl.tuple = (tl.load(tiles + (tile + before)),)
    for word in tl.static_range(BITS):
        words += (tl.load(tiles + (tile + run + word)),)
    values = _values(tl.join(_quads(words, 0, BITS), _quads(words, 1, BITS)), BITS)
    # The axes are digits: output / 16, output, input / 16, input / 2, output / 8, input / 8, input.
    values = tl.reshape(values, (TILES, _RUNS, _RECORD // _TILE, 4, 2, 2, 2))
    return tl.reshape(tl.permute(values, (0, 4, 1, 5, 3, 2, 6)), (OUTPUTS, _RECORD))


@triton.jit
def columns(inputs: tl.tensor) -> tl.tensor:
    """The column where `decode` puts each of 128 inputs.

    The tensor cores give one thread the same two columns of every 16. So that those are one run's
    inputs, an input's tile and its place among the tile's pairs are swapped.
    """
    return inputs & 1 | (inputs & 14) << 3 | inputs >> 3 & 14
