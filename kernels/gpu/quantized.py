"""Products with `Packed` matrices, and the lookup of their rows.

A small batch has too few tiles to fill the GPU, so several programs share a tile's inputs, and the
last one to finish adds their sums in a fixed order. With `deterministic` there is one tile shape
and no such split, so a row's result is bit for bit independent of the batch.
"""

from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.gpu.decoding import BLOCK, decode, multiply_blocks
from tailrace.kernels.gpu.launcher import Launcher, tiles
from tailrace.kernels.gpu.linear import Tile, place_tile
from tailrace.kernels.gpu.packed import Packed
from tailrace.kernels.interface import CaptureError

_SHORT = Tile(16, 64, BLOCK.value, warps=4, stages=4)
_MEDIUM = Tile(64, 64, BLOCK.value, warps=4, stages=3)
_TALL = Tile(128, 128, BLOCK.value, warps=8, stages=2)
_FLOAT32 = Tile(32, 32, BLOCK.value, warps=4, stages=2)
# Programs for each multiprocessor that a split aims for. A taller tile has more sums to pass on.
_OCCUPANCY = {_SHORT: 4, _MEDIUM: 2}
_MOST_SPLITS = tl.constexpr(8)
_FEWEST_BLOCKS = 4  # For each program of a split, so that its loads still overlap its work.
_EMBEDDED = 16  # Tokens that a program looks up.
_GATHERED = 1024


@dataclass(frozen=True, slots=True)
class PackedScratch:
    """The scratch of products with `Packed` matrices."""

    gathered: Tensor  # Inputs, in the order of a matrix's columns.
    sums: Tensor  # float32: a tile for each program of a split
    arrivals: Tensor  # The finished programs of each tile. It is zero between launches.

    @classmethod
    def allocate(cls, gathered: int, multiprocessors: int, like: Tensor) -> Self:
        sums = max(count * tile.rows * tile.outputs for tile, count in _OCCUPANCY.items())
        return cls(
            like.new_zeros(gathered),
            like.new_zeros(sums * multiprocessors, dtype=torch.float32),
            like.new_zeros(max(_OCCUPANCY.values()) * multiprocessors, dtype=torch.int32),
        )


@triton.jit
def gather_kernel(
    out: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    choices: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    SHARING: tl.constexpr,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, j = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if choices is not None:
        order += tl.minimum(tl.load(choices + row), PARTS - 1) * WIDTH  # Any, for another rank's.
    else:
        order += row % PARTS * WIDTH
    i = tl.load(order + j, j < WIDTH, -1)
    tl.store(out + row * WIDTH + j, tl.load(x + row // SHARING * INPUTS + i, i >= 0, 0), j < WIDTH)


def gather(
    launch: Launcher,
    x: Tensor,
    matrix: Packed,
    scratch: PackedScratch | None,
    choices: Tensor | None = None,
    sharing: int = 1,
) -> Tensor:
    """Copies inputs into the order of a matrix's columns, so that its product loads whole vectors.

    With `choices`, each has a row in its own expert's order, and `sharing` read one row of `x`.
    Without them, each row of `x` has inputs for all of the matrix's parts.
    """
    assert matrix.order is not None
    rows, width = (
        len(x) * matrix.parts if choices is None else choices.numel(),
        matrix.order.shape[1],
    )
    if scratch is None or rows * width > len(scratch.gathered):
        raise CaptureError(f"no scratch was reserved to reorder {rows} rows of {width} inputs")
    out = scratch.gathered[: rows * width].view(rows, width)
    launch(
        gather_kernel,
        (rows, tiles(width, _GATHERED)),
        *(out, x, matrix.order, choices),
        INPUTS=matrix.inputs,
        WIDTH=width,
        SHARING=sharing,
        PARTS=matrix.parts,
        TILE=_GATHERED,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def packed_linear_kernel(
    out: tl.tensor,
    x: tl.tensor,
    words: tl.tensor,
    bias: tl.tensor,
    sums: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
) -> None:
    m, n = place_tile(rows, LAYOUT.outputs, TILE_M, TILE_N)
    has_row, has_output = m < rows, n < LAYOUT.outputs
    split, splits = tl.program_id(1), tl.num_programs(1)
    first, end = split * LAYOUT.blocks // splits, (split + 1) * LAYOUT.blocks // splits
    inputs, tile = x + m * (PARTS * INPUTS), tl.program_id(0)
    if PARTS > 1:
        part = tl.program_id(2).to(tl.int64)
        inputs, words = inputs + part * INPUTS, words + part * LAYOUT.size
        out, tile = out + part * LAYOUT.outputs, tile * PARTS + tl.program_id(2)
    total = multiply_blocks(inputs, has_row, words, n, has_output, first, end, INPUTS, LAYOUT)
    if sums is not None:  # noqa: SIM102 (Only this condition is known at compile time.)
        if splits > 1:
            SIZE: tl.constexpr = TILE_M * TILE_N
            at = sums + tile * splits * SIZE
            at += tl.arange(0, TILE_M)[:, None] * TILE_N + tl.arange(0, TILE_N)[None, :]
            tl.store(at + split * SIZE, total, has_row)
            tl.debug_barrier()  # One thread counts the arrival, and publishes all threads' sums.
            if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") < splits - 1:
                return
            tl.store(arrivals + tile, 0)
            total = tl.zeros_like(total)
            for other in tl.static_range(_MOST_SPLITS):
                exists = has_row & (other < splits)
                total += tl.load(at + other * SIZE, exists, 0.0, cache_modifier=".cg")
    if bias is not None:
        total += tl.load(bias + n, has_output, 0.0).to(tl.float32)
    tl.store(out + m * STRIDE + n, total, has_row & has_output)


def choose_tile(rows: int, x: Tensor, deterministic: bool) -> Tile:
    if x.itemsize == 4:
        return _FLOAT32
    if deterministic or _SHORT.rows < rows <= 2 * _TALL.rows:
        return _MEDIUM
    return _SHORT if rows <= _SHORT.rows else _TALL


def linear(
    launch: Launcher,
    out: Tensor,
    x: Tensor,
    matrix: Packed,
    scratch: PackedScratch,
    deterministic: bool,
) -> None:
    """`out` may be a column slice. Each of a matrix's parts multiplies its own slice of `x`."""
    if matrix.order is not None:
        x = gather(launch, x, matrix, scratch).view(len(x), -1)
    tile = choose_tile(len(x), x, deterministic)
    programs = tiles(len(x), tile.rows) * tiles(matrix.layout.outputs, tile.outputs)
    wanted = 0 if deterministic else _OCCUPANCY.get(tile, 0) * launch.device.multiprocessors
    most = min(_MOST_SPLITS.value, matrix.layout.blocks // _FEWEST_BLOCKS)
    shared = (scratch.sums, scratch.arrivals) if wanted else (None, None)
    launch(
        packed_linear_kernel,
        (programs, max(1, min(most, wanted // (programs * matrix.parts))), matrix.parts),
        *(out, x, matrix.words, matrix.bias, *shared, len(x)),
        STRIDE=out.stride(0),
        INPUTS=x.shape[1] // matrix.parts,
        PARTS=matrix.parts,
        LAYOUT=matrix.layout,
        TILE_M=tile.rows,
        TILE_N=tile.outputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit(do_not_specialize=["ids", "tokens"])
def packed_embed_kernel(
    out: tl.tensor,
    words: tl.tensor,
    order: tl.tensor,
    ids: tl.tensor,
    tokens: tl.tensor,
    FIRST: tl.constexpr,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    n = tl.load(ids + token, token < tokens, -1) - FIRST
    own, k = (n >= 0) & (n < LAYOUT.outputs), tl.arange(0, BLOCK)[None, :]
    out += token.to(tl.int64) * INPUTS
    if order is not None:  # An input may have no column.
        for first in range(0, INPUTS, BLOCK):
            tl.store(out + first + k, 0.0, own & (first + k < INPUTS))
        tl.debug_barrier()
    for block in range(tl.program_id(1), LAYOUT.blocks, tl.num_programs(1)):
        i = k + block * BLOCK if order is None else tl.load(order + block * BLOCK + k)
        weights = decode(words, n, own, block, LAYOUT, tl.float32)
        tl.store(out + i, weights, own & (i >= 0) & (i < INPUTS))


def embed(launch: Launcher, out: Tensor, table: Packed, ids: Tensor, first: int) -> None:
    """The table holds the ids from `first` on. The other tokens' rows are left as they are."""
    launch(
        packed_embed_kernel,
        (tiles(len(ids), _EMBEDDED), table.layout.blocks if table.order is None else 1),
        *(out, table.words, table.order, ids, len(ids)),
        FIRST=first,
        INPUTS=table.inputs,
        LAYOUT=table.layout,
        TILE=_EMBEDDED,
        enable_fp_fusion=False,  # The formats round the scaled value before they offset it.
    )
