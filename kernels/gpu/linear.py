"""Matrix products: out = x @ weight.T + bias, for dense and int8 weights.

Each output sums along its inputs in order, in one program. So with one tile shape, a row's bits
don't depend on the batch.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.gpu.launcher import Launcher, tiles
from tailrace.kernels.gpu.matrix import GROUP, Matrix

_BAND = tl.constexpr(8)


class Tile(NamedTuple):
    rows: int
    outputs: int
    depth: int  # With int8, one group instead.
    warps: int
    stages: int


# A short batch is bound by memory, and needs many programs with many loads in flight.
_SHORT = Tile(16, 32, 256, warps=2, stages=4)
_MEDIUM = Tile(64, 64, 64, warps=4, stages=4)
_TALL = Tile(128, 128, 64, warps=8, stages=3)
_FLOAT32 = Tile(32, 32, 32, warps=4, stages=2)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b. Plain tf32 would leave a float32 model with ten bits."""
    if a.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="tf32x3")
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit(do_not_specialize=["rows"])
def linear_kernel(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    damping: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    # Programs walk down bands of a few row tiles, so that neighbours share both operands in L2.
    band_size = _BAND * tl.cdiv(OUTPUTS, TILE_N)
    band, within = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    height = tl.minimum(_BAND, tl.cdiv(rows, TILE_M) - band * _BAND)
    m = ((band * _BAND + within % height) * TILE_M + tl.arange(0, TILE_M)).to(tl.int64)
    n = (within // height * TILE_N + tl.arange(0, TILE_N)).to(tl.int64)
    k = tl.arange(0, TILE_K)
    has_row, has_output = m[:, None] < rows, n[None, :] < OUTPUTS

    inputs = x + m[:, None] * INPUTS + k[None, :]
    weights = weight + n[None, :] * (INPUTS if scales is None else TILE_K) + k[:, None]
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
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
            scale = tl.load(scales + group * OUTPUTS + n[None, :], has_output, 0.0)
            total += product(a, codes, tl.zeros_like(total)) * scale
            weights += OUTPUTS * TILE_K
    if bias is not None:
        total += tl.load(bias + n[None, :], has_output, 0.0).to(tl.float32)
    tl.store(out + m[:, None] * OUTPUTS + n[None, :], total, has_row & has_output)


def _tile(x: Tensor, matrix: Matrix, invariant: bool) -> Tile:
    if x.itemsize == 4:
        return _FLOAT32
    if invariant or _SHORT.rows < len(x) <= 2 * _TALL.rows:
        return _MEDIUM if matrix.scales is None else _MEDIUM._replace(stages=3)
    if len(x) <= _SHORT.rows:
        return _SHORT if matrix.scales is None else _SHORT._replace(stages=8)
    return _TALL if matrix.scales is None else _TALL._replace(outputs=64, stages=2)


def linear(launch: Launcher, out: Tensor, x: Tensor, matrix: Matrix, invariant: bool) -> None:
    if not invariant and matrix.scales is None and out.dtype == x.dtype:
        name = f"cublas {matrix.outputs}x{matrix.inputs}"
        launch.timed(name, lambda: launch.device.multiply(out, x, matrix.weight, matrix.bias))
        return
    tile = _tile(x, matrix, invariant)
    launch(
        linear_kernel,
        (tiles(len(x), tile.rows) * tiles(matrix.outputs, tile.outputs),),
        *(out, x, matrix.weight, matrix.bias, matrix.scales, matrix.damping, len(x)),
        OUTPUTS=matrix.outputs,
        INPUTS=matrix.inputs,
        TILE_M=tile.rows,
        TILE_N=tile.outputs,
        TILE_K=tile.depth if matrix.scales is None else GROUP,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
