"""Matrix products: out = x @ weight.T + bias, for dense and int8 weights.

One program sums each output over its inputs, in order. So with a fixed tile shape, a row's result
is bit for bit independent of the batch.
"""

import contextlib
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.gpu.invariance import Trials
from tailrace.kernels.gpu.launcher import Launcher, padded, tiles
from tailrace.kernels.gpu.matrix import GROUP, Matrix
from tailrace.kernels.gpu.packed import Packed

FIXED_ROWS = 64
"""The tile for this many rows is the fixed one, which defines the bits under `--deterministic`."""
WARMED_ROWS = 2048
"""A decoder's warm-up runs no larger step."""
_BAND = tl.constexpr(8)


class Tile(NamedTuple):
    rows: int
    outputs: int
    depth: int  # With int8, the depth is GROUP instead.
    warps: int
    stages: int


# A small batch is memory-bound, and needs many programs with many loads in flight.
_SHORT = Tile(16, 32, 256, warps=2, stages=4)
_MEDIUM = Tile(64, 64, 64, warps=4, stages=4)
_TALL = Tile(128, 128, 64, warps=8, stages=3)
_FLOAT32 = Tile(32, 32, 32, warps=4, stages=2)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b. Float32 uses tf32x3, since plain tf32 keeps only ten mantissa bits."""
    if a.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="tf32x3")
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def multiply_tile(
    inputs: tl.tensor,
    has_row: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    damping: tl.tensor,
    n: tl.tensor,
    has_output: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """Multiplies the rows at pointers `inputs` [rows, 1] by a matrix's outputs `n` [1, outputs]."""
    k = tl.arange(0, TILE_K)
    inputs += k[None, :]
    weights = weight + n * (INPUTS if scales is None else TILE_K) + k[:, None]
    total = tl.zeros((inputs.shape[0], n.shape[1]), tl.float32)
    for group in range(tl.cdiv(INPUTS, TILE_K)):
        has_input = group * TILE_K + k < INPUTS
        a = tl.load(inputs, has_row & has_input[None, :], 0.0)
        inputs += TILE_K
        if scales is None:
            total = product(a, tl.load(weights, has_output & has_input[:, None], 0.0), total)
            weights += TILE_K
        else:
            if damping is not None:
                a *= tl.load(damping + group * TILE_K + k, has_input, 0.0)[None, :]
            codes = tl.load(weights, has_output, 0).to(a.dtype)
            scale = tl.load(scales + group * OUTPUTS + n, has_output, 0.0)
            total += product(a, codes, tl.zeros_like(total)) * scale
            weights += OUTPUTS * TILE_K
    return total


@triton.jit
def place_tile(
    rows: tl.tensor, WIDTH: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows [rows, 1] and outputs [1, outputs]."""
    # Programs walk down bands of a few row tiles, so that neighbours share both operands in L2.
    band_size = _BAND * tl.cdiv(WIDTH, TILE_N)
    band, within = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    height = tl.minimum(_BAND, tl.cdiv(rows, TILE_M) - band * _BAND)
    # Widened first, so that a thread's addresses differ by constants and need no registers.
    m, n = (band * _BAND + within % height).to(tl.int64), (within // height).to(tl.int64)
    return m * TILE_M + tl.arange(0, TILE_M)[:, None], n * TILE_N + tl.arange(0, TILE_N)[None, :]


@triton.jit(do_not_specialize=["rows"])
def linear_kernel(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    damping: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = OUTPUTS // PARTS
    part = tl.program_id(1) if PARTS > 1 else 0
    m, n = place_tile(rows, WIDTH, TILE_M, TILE_N)
    has_row, has_output = m < rows, n < WIDTH
    inputs, n = x + (m * PARTS + part) * INPUTS, part * WIDTH + n
    total = multiply_tile(
        inputs, has_row, weight, scales, damping, n, has_output, OUTPUTS, INPUTS, TILE_K
    )
    if bias is not None:
        total += tl.load(bias + n, has_output, 0.0).to(tl.float32)
    tl.store(out + m * STRIDE + n, total, has_row & has_output)


def choose_tile(rows: int, x: Tensor, matrix: Matrix) -> Tile:
    if x.itemsize == 4:
        tile = _FLOAT32
    elif rows <= _SHORT.rows:
        tile = _SHORT if matrix.scales is None else _SHORT._replace(stages=8)
    elif rows <= 2 * _TALL.rows:
        tile = _MEDIUM if matrix.scales is None else _MEDIUM._replace(stages=3)
    else:
        tile = _TALL if matrix.scales is None else _TALL._replace(outputs=64, stages=2)
    depth = min(tile.depth, padded(matrix.inputs)) if matrix.scales is None else GROUP
    return tile._replace(depth=depth)


def _dense_tile(launch: Launcher, rows: int, x: Tensor, matrix: Matrix) -> Tile:
    tile = choose_tile(rows, x, matrix)
    # With a multiprocessor to itself, a program must keep twice as many loads in flight.
    alone = matrix.outputs <= tile.outputs * launch.device.multiprocessors
    deepens = tile == _MEDIUM and alone and matrix.inputs > tile.depth
    return tile._replace(depth=2 * tile.depth) if deepens else tile


def _multiply(
    launch: Launcher, tile: Tile, out: Tensor, x: Tensor, matrix: Matrix | Packed
) -> None:
    assert isinstance(matrix, Matrix)
    deepened = matrix.scales is None and tile.depth > _MEDIUM.depth
    programs = tiles(len(x), tile.rows) * tiles(matrix.outputs // matrix.parts, tile.outputs)
    launch(
        linear_kernel,
        (programs, matrix.parts),
        *(out, x, matrix.weight, matrix.bias, matrix.scales, matrix.damping, len(x)),
        STRIDE=out.stride(0),
        OUTPUTS=matrix.outputs,
        INPUTS=matrix.inputs,
        PARTS=matrix.parts,
        TILE_M=tile.rows,
        TILE_N=tile.outputs,
        TILE_K=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
        # Without a stated limit, the assembler may spill to fit more programs than memory allows.
        maxnreg=255 if tile.rows == _SHORT.rows or deepened else None,
    )


def _suits_cublas(out: Tensor, x: Tensor, matrix: Matrix) -> bool:
    plain = matrix.scales is None and matrix.parts == 1 and out.stride(0) == matrix.outputs
    # Float32 results, of the head and routers. cuBLAS's fast kernels need rows aligned to 16 bytes,
    # and torch's releases differ in the type of bias that they take for these.
    widens = out.dtype == torch.float32 and matrix.outputs % 4 == 0 and matrix.bias is None
    return plain and (out.dtype == x.dtype or widens)


def _try_cublas(launch: Launcher, out: Tensor, x: Tensor, matrix: Matrix | Packed) -> None:
    """If cuBLASLt has no kernel for the shape, nothing is written, and so the trial fails."""
    assert isinstance(matrix, Matrix)
    with contextlib.suppress(RuntimeError):
        launch.device.multiply_unsplit(out, x, matrix.weight, matrix.bias)


def _invariant(launch: Launcher, out: Tensor, x: Tensor, matrix: Matrix, trials: Trials) -> None:
    fixed, tile = (_dense_tile(launch, rows, x, matrix) for rows in (FIXED_ROWS, len(x)))
    by_fixed, operands = partial(_multiply, launch, fixed), (out, x, matrix)
    ways = by_fixed, partial(_multiply, launch, tile)
    if tile != fixed and not trials.agree(tile, ways, operands, tile.rows):
        tile = fixed
    # cuBLASLt chooses a kernel for each number of rows, so each has its own trial.
    rows, ways = min(len(x), WARMED_ROWS), (by_fixed, partial(_try_cublas, launch))
    suits = x.itemsize == 2 and _suits_cublas(*operands)
    if not (suits and trials.agree("cublas", ways, operands, rows)):
        _multiply(launch, tile, *operands)
        return
    multiply = partial(launch.device.multiply_unsplit, out[:rows], x[:rows], matrix.weight)
    launch.timed(f"cublas {matrix.outputs}x{matrix.inputs}", lambda: multiply(matrix.bias))
    if rows < len(x):
        _invariant(launch, out[rows:], x[rows:], matrix, trials)


def linear(launch: Launcher, out: Tensor, x: Tensor, matrix: Matrix, trials: Trials | None) -> None:
    """`out` may be a column slice. Each of a matrix's parts multiplies its own slice of `x`.

    With `trials`, a row's bits are those of the fixed tile.
    """
    if trials:
        _invariant(launch, out, x, matrix, trials)
    elif _suits_cublas(out, x, matrix):
        name = f"cublas {matrix.outputs}x{matrix.inputs}"
        launch.timed(name, lambda: launch.device.multiply(out, x, matrix.weight, matrix.bias))
    else:
        _multiply(launch, _dense_tile(launch, len(x), x, matrix), out, x, matrix)
