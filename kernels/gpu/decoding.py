"""Decodes a block of a `Packed` matrix in registers, and multiplies by it.

The weights are the tensor cores' left operand, which is the only one that Hopper can take from
registers. Codes become 16-bit floats two at a time, by masks rather than conversions.

Triton decodes straight into that operand's registers only if it is computed from loads and
constants alone. Any use of `tl.arange` or of a scalar variable sends the decoded weights through
shared memory, which is several times the work. That is why words are taken apart by `tl.join`.
"""

import triton
import triton.language as tl

from tailrace.kernels.gpu import packed
from tailrace.kernels.gpu.linear import product

BLOCK, _RUNS, _PLACES = map(tl.constexpr, (packed.BLOCK, packed.RUNS, packed.PLACES))
_BOTH = tl.constexpr(0x10001)  # Repeats a 16-bit pattern in both halves of a word.


@triton.jit
def _load(
    words: tl.tensor,
    n: tl.tensor,
    has_output: tl.tensor,
    block: tl.tensor,
    OUTPUTS: tl.constexpr,
    SECTION: tl.constexpr,
) -> tl.tensor:
    words += SECTION.start + block // SECTION.blocks * (OUTPUTS * SECTION.words)
    at = n * SECTION.words + tl.arange(0, SECTION.words)[None, :]
    return tl.load(words + at, has_output, 0).to(tl.uint32, bitcast=True)


@triton.jit
def _fields(words: tl.tensor, BITS: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Each word becomes COUNT, with its lowest fields in turn at the bottom. None is masked."""
    SIZE: tl.constexpr = words.shape[1] * COUNT
    for level in tl.static_range(1, 4):
        if COUNT >> level:
            words = tl.join(words, words >> (COUNT >> level) * BITS)
    return tl.reshape(words, (words.shape[0], SIZE))


@triton.jit
def _pairs(
    words: tl.tensor,
    n: tl.tensor,
    has_output: tl.tensor,
    block: tl.tensor,
    OUTPUTS: tl.constexpr,
    PLANE: tl.constexpr,
) -> tl.tensor:
    """[outputs, places * runs], with a code at the bottom of each half of a word."""
    own = _load(words, n, has_output, block, OUTPUTS, PLANE)
    if PLANE.bits == 1:
        shifts = tl.load(words + tl.arange(0, 2)[None, :, None]).to(tl.uint32, bitcast=True)
        own = tl.reshape(own[:, None, :] >> shifts, (n.shape[0], _PLACES))
    return _fields(own, PLANE.bits, _PLACES * _RUNS // own.shape[1])


@triton.jit
def _permute(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Each of the four lowest nibbles of `selectors` picks one of the eight bytes of two words."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.uint32, True, 1
    )


@triton.jit
def _word(like: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return tl.full(like.shape, BITS & 0xFFFFFFFF, tl.uint32)


@triton.jit
def _table_bytes(codes: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """Looks up the four lowest codes of each word, in a table that is held in four registers."""
    within = codes & 0x7777
    low = _permute(_word(codes, TABLE), _word(codes, TABLE >> 32), within)
    high = _permute(_word(codes, TABLE >> 64), _word(codes, TABLE >> 96), within)
    return _permute(low, high, codes >> 1 & 0x4444 | 0x3210)


@triton.jit
def _table_pairs(words: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """Like `_pairs`, with each 4-bit code replaced by its byte of the table."""
    left, right = _table_bytes(words, TABLE), _table_bytes(words >> 16, TABLE)
    first = _permute(left, right, _word(words, 0x5410))
    second = _permute(left, right, _word(words, 0x7632))
    return _fields(tl.reshape(tl.join(first, second), (words.shape[0], 2 * words.shape[1])), 8, 2)


@triton.jit
def halves(pairs: tl.tensor) -> tl.tensor:
    """Each word's low and high 16 bits, along a new axis."""
    # With a shift and a cast instead, the compiler swaps the halves and then swaps them back.
    first = tl.inline_asm_elementwise("mov.b32 {$0, _}, $1;", "=h,r", [pairs], tl.uint16, True, 1)
    second = tl.inline_asm_elementwise("mov.b32 {_, $0}, $1;", "=h,r", [pairs], tl.uint16, True, 1)
    return tl.join(first, second)


@triton.jit
def _floats(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Reads each word as two floats, which gives [outputs, runs, 16]."""
    bits = tl.permute(tl.reshape(halves(pairs), (pairs.shape[0], _PLACES, _RUNS, 2)), (0, 2, 1, 3))
    return tl.reshape(bits, (pairs.shape[0], _RUNS, 2 * _PLACES)).to(HALF, bitcast=True)


@triton.jit
def _values(
    words: tl.tensor,
    n: tl.tensor,
    has_output: tl.tensor,
    block: tl.tensor,
    LAYOUT: tl.constexpr,
    HALF: tl.constexpr,
    GAIN: tl.constexpr,
) -> tl.tensor:
    """What the codes stand for, exactly. Float codes are divided by GAIN."""
    MANTISSA: tl.constexpr = 10 if HALF.is_fp16() else 7
    BIAS: tl.constexpr = 15 if HALF.is_fp16() else 127
    # The float 2**MANTISSA. An integer that is put into its mantissa is added to it.
    MAGIC: tl.constexpr = (BIAS + MANTISSA << MANTISSA) * _BOTH
    LOW: tl.constexpr = LAYOUT.low  # Triton 3.6 passes an attribute on only by a name.
    HIGH: tl.constexpr = LAYOUT.high
    BITS: tl.constexpr = 8 if LAYOUT.kind == "table" else LOW.bits
    ZERO: tl.constexpr = 128 if LAYOUT.kind == "table" else LAYOUT.zero
    if LAYOUT.kind == "table":
        codes = _load(words, n, has_output, block, LAYOUT.outputs, LOW)
        pairs = _table_pairs(codes, LAYOUT.table)
    else:
        pairs = _pairs(words, n, has_output, block, LAYOUT.outputs, LOW)
    if LAYOUT.kind == "fp4" or LAYOUT.kind == "fp8":
        # Moving the fields into place leaves only the exponent's bias to correct.
        FRACTION: tl.constexpr = 1 if BITS == 4 else 3
        SMALL_BIAS: tl.constexpr = 1 if BITS == 4 else 7
        sign = (pairs & (_BOTH << BITS - 1)) << 16 - BITS
        size = (pairs & ((1 << BITS - 1) - 1) * _BOTH) << MANTISSA - FRACTION
        values = _floats(sign | size, HALF) * (2.0 ** (BIAS - SMALL_BIAS) / GAIN)
    elif BITS > MANTISSA:
        # The top bit doesn't fit, so it chooses between subtracting 256 and 128.
        top = pairs & 0x80 * _BOTH ^ (MAGIC + 0x80 * _BOTH)
        values = _floats(pairs & 0x7F * _BOTH | MAGIC, HALF) - _floats(top, HALF)
    else:
        pairs = pairs & ((1 << BITS) - 1) * _BOTH | MAGIC
        if HIGH is not None:
            high = _pairs(words, n, has_output, block, LAYOUT.outputs, HIGH)
            pairs |= (high & ((1 << HIGH.bits) - 1) * _BOTH) << BITS
        values = _floats(pairs, HALF) - (2.0**MANTISSA + ZERO)
    return values


@triton.jit
def load_factor(
    words: tl.tensor,
    n: tl.tensor,
    has_output: tl.tensor,
    block: tl.tensor,
    OUTPUTS: tl.constexpr,
    SECTION: tl.constexpr,
) -> tl.tensor:
    """A factor's values in a block, as float32 [outputs, values]."""
    bits = _load(words, n, has_output, block, OUTPUTS, SECTION) >> SECTION.shift
    bits = _fields(bits, SECTION.bits, SECTION.values // SECTION.words)
    if SECTION.kind == "float32":
        x = bits.to(tl.float32, bitcast=True)
    elif SECTION.kind == "bfloat16":
        x = (bits << 16).to(tl.float32, bitcast=True)
    elif SECTION.kind == "float16":
        x = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    elif SECTION.kind == "e8m0":  # Its smallest value is subnormal.
        x = tl.maximum((bits & 0xFF) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif SECTION.kind == "e4m3":
        x = ((bits & 0x80) << 24 | (bits & 0x7F) << 20).to(tl.float32, bitcast=True) * 2.0**120
    else:
        BIAS: tl.constexpr = 128 if SECTION.kind == "int8" else 0
        x = (bits & 0xFF ^ (0x4B000000 + BIAS)).to(tl.float32, bitcast=True) - (2.0**23 + BIAS)
    return x


@triton.jit
def _by_run(x: tl.tensor) -> tl.tensor:
    """[outputs, runs]. The compiler merges the work of runs that share a value."""
    x = tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], _RUNS // x.shape[1]))
    return tl.reshape(x, (x.shape[0], _RUNS))


@triton.jit
def _factors(
    words: tl.tensor,
    n: tl.tensor,
    has_output: tl.tensor,
    block: tl.tensor,
    LAYOUT: tl.constexpr,
    OFFSET: tl.constexpr,
    EXACT: tl.constexpr,
) -> tl.tensor:
    """The scale or the offset, as float32 [outputs, runs, 1]."""
    FIRST: tl.constexpr = LAYOUT.offset if OFFSET else LAYOUT.scale
    SECOND: tl.constexpr = LAYOUT.second_offset if OFFSET else LAYOUT.second_scale
    x = _by_run(load_factor(words, n, has_output, block, LAYOUT.outputs, FIRST))
    if SECOND is not None:
        y = _by_run(load_factor(words, n, has_output, block, LAYOUT.outputs, SECOND))
        if not SECOND.divides:
            x *= y
        elif EXACT:
            x = tl.div_rn(x, y)
        else:
            x *= 1 / y
    return x[:, :, None]


@triton.jit
def decode(
    words: tl.tensor,
    n: tl.tensor,
    has_output: tl.tensor,
    block: tl.tensor,
    LAYOUT: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """A block of the weights of outputs `n` [outputs, 1], as [outputs, BLOCK].

    The scale and the offset are rounded to TYPE before they are applied.
    """
    EXACT: tl.constexpr = TYPE.is_fp32()
    HALF: tl.constexpr = tl.float16 if EXACT else TYPE
    # FP8's scales are small enough to be subnormal in float16.
    GAIN: tl.constexpr = 256.0 if LAYOUT.kind == "fp8" and TYPE.is_fp16() else 1.0
    values = _values(words, n, has_output, block, LAYOUT, HALF, GAIN).to(TYPE)
    if LAYOUT.unit != 1:
        values *= LAYOUT.unit
    values *= (_factors(words, n, has_output, block, LAYOUT, False, EXACT) * GAIN).to(TYPE)
    if LAYOUT.offset is not None:
        values -= _factors(words, n, has_output, block, LAYOUT, True, EXACT).to(TYPE)
    return tl.reshape(values, (n.shape[0], BLOCK))


@triton.jit
def multiply_blocks(
    inputs: tl.tensor,
    has_row: tl.tensor,
    words: tl.tensor,
    n: tl.tensor,
    has_output: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Like `multiply_tile`, over the blocks from `first` to `end`."""
    k, n, has_output = tl.arange(0, BLOCK)[None, :], tl.trans(n), tl.trans(has_output)
    total = tl.zeros((n.shape[0], inputs.shape[0]), tl.float32)
    for block in range(first, end):
        i = k + block * BLOCK
        inside = has_row if LAYOUT.blocks * BLOCK == INPUTS else has_row & (i < INPUTS)
        x = tl.load(inputs + k + block * BLOCK, inside, 0.0)
        total = product(decode(words, n, has_output, block, LAYOUT, x.dtype), tl.trans(x), total)
    return tl.trans(total)
