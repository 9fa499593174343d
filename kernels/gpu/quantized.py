"""Products with `Packed` matrices, and the lookup of their rows.

A small batch has too few tiles to fill the GPU, so several programs share a tile's inputs, and the
last one to finish adds their sums in a fixed order. Under `--deterministic` there is no such
split, so a row's result is bit for bit independent of the batch.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.gpu import fp8
from tailrace.kernels.gpu.decoding import BLOCK, decode, multiply_blocks
from tailrace.kernels.gpu.device import Device
from tailrace.kernels.gpu.fp8 import multiply_rounded
from tailrace.kernels.gpu.invariance import Trials
from tailrace.kernels.gpu.launcher import Launcher, tiles
from tailrace.kernels.gpu.linear import FIXED_ROWS, Tile, place_tile
from tailrace.kernels.gpu.matrix import Matrix
from tailrace.kernels.gpu.packed import Packed
from tailrace.kernels.interface import CaptureError

_SHORT = Tile(16, 64, BLOCK.value, warps=4, stages=4)
_MEDIUM = Tile(64, 64, BLOCK.value, warps=4, stages=3)
_TALL = Tile(128, 128, BLOCK.value, warps=8, stages=2)
_FLOAT32 = Tile(32, 32, BLOCK.value, warps=4, stages=2)
_ROUNDED_STAGES = {_SHORT: 4, _MEDIUM: 4, _TALL: 3}  # FP8 inputs leave room for more.
_UNSPLIT_STAGES = 6  # Of the short tile, whose few programs must keep as many loads in flight.
# Programs for each multiprocessor that a split aims for. A taller tile has more sums to pass on.
_OCCUPANCY = {_SHORT: 4, _MEDIUM: 2}
_MOST_SPLITS = tl.constexpr(8)
_FEWEST_BLOCKS = 4  # For each program of a split, so that its loads still overlap its work.
_EMBEDDED = 16  # Tokens that a program looks up.
_GATHERED = 1024


@dataclass(frozen=True, slots=True)
class PackedScratch:
    """The scratch of products with `Packed` matrices."""

    gathered: Tensor  # Inputs, in the order of a matrix's columns or rounded to FP8.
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

    def most_rows(self, each: int, wanted: int) -> int:
        """How many of the `wanted` rows it holds, if each needs so many elements."""
        return max(1, min(wanted, len(self.gathered) // each)) if each else wanted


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
    x_scales: tl.tensor,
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
    STAGES: tl.constexpr,
) -> None:
    """With `x_scales`, `x` holds FP8 codes."""
    m, n = place_tile(rows, LAYOUT.outputs, TILE_M, TILE_N)
    has_row, has_output = m < rows, n < LAYOUT.outputs
    split, splits = tl.program_id(1), tl.num_programs(1)
    first, end = split * LAYOUT.blocks // splits, (split + 1) * LAYOUT.blocks // splits
    row, tile = m * PARTS, tl.program_id(0)
    if PARTS > 1:
        part = tl.program_id(2).to(tl.int64)
        row, words = row + part, words + part * LAYOUT.size
        out, tile = out + part * LAYOUT.outputs, tile * PARTS + tl.program_id(2)
    if x_scales is None:
        inputs = x + row * INPUTS
        total = multiply_blocks(inputs, has_row, words, n, has_output, first, end, INPUTS, LAYOUT)
    else:
        count = rows * PARTS
        total = multiply_rounded(
            x, x_scales, count, row, has_row, words, n, has_output, first, end, LAYOUT, STAGES
        )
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


def choose_tile(rows: int, x: Tensor, rounded: bool) -> Tile:
    if x.itemsize == 4:
        return _FLOAT32
    tile = _SHORT if rows <= _SHORT.rows else _MEDIUM if rows <= 2 * _TALL.rows else _TALL
    return tile._replace(stages=_ROUNDED_STAGES[tile]) if rounded else tile


def describe(matrix: Packed, x: Tensor, rounded: bool) -> str:
    """All that decides a tile's shared memory, as `TunedTiles` needs."""
    layout = matrix.layout
    factors = ", ".join(f"{section.kind} by {section.group}" for section in layout.factors)
    weights = f"{matrix.form.codebook.bits}-bit {layout.kind} with {factors}"
    return f"{'fp8' if rounded else x.dtype} on {weights}"


def scratch_needed(device: Device, matrix: Packed) -> int:
    """The elements of `PackedScratch.gathered` that a product needs for each of its rows."""
    return matrix.parts * max(matrix.gathered, fp8.scratch_needed(device, matrix))


def _multiply(
    launch: Launcher,
    scratch: PackedScratch,
    tile: Tile,
    rounded: bool,
    occupancy: int,
    out: Tensor,
    x: Tensor,
    matrix: Matrix | Packed,
) -> None:
    """An `occupancy` of 0 splits no sums."""
    assert isinstance(matrix, Packed)
    rows, scales = len(x), None
    if matrix.order is not None:
        x = gather(launch, x, matrix, scratch).view(rows, -1)
    inputs = x.shape[1] // matrix.parts
    if rounded:
        x, scales = fp8.round_inputs(launch, x.view(-1, inputs), scratch.gathered)
    programs = tiles(rows, tile.rows) * tiles(matrix.layout.outputs, tile.outputs)
    wanted = occupancy * launch.device.multiprocessors
    most = min(_MOST_SPLITS.value, matrix.layout.blocks // _FEWEST_BLOCKS)
    shared = (scratch.sums, scratch.arrivals) if wanted else (None, None)
    launch(
        packed_linear_kernel,
        (programs, max(1, min(most, wanted // (programs * matrix.parts))), matrix.parts),
        *(out, x, scales, matrix.words, matrix.bias, *shared, rows),
        STRIDE=out.stride(0),
        INPUTS=inputs,
        PARTS=matrix.parts,
        LAYOUT=matrix.layout,
        TILE_M=tile.rows,
        TILE_N=tile.outputs,
        STAGES=tile.stages,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def linear(
    launch: Launcher,
    out: Tensor,
    x: Tensor,
    matrix: Packed,
    scratch: PackedScratch,
    trials: Trials | None,
) -> None:
    """`out` may be a column slice. Each of a matrix's parts multiplies its own slice of `x`.

    With `trials`, a row's bits are those of the fixed tile.
    """
    rounded = fp8.rounds(launch.device, matrix, x, len(x), deterministic=bool(trials))
    tile, occupancy = choose_tile(len(x), x, rounded), 0
    if trials:
        fixed = choose_tile(FIXED_ROWS, x, rounded)
        if tile.rows == _SHORT.rows:
            tile = tile._replace(stages=_UNSPLIT_STAGES)
        by_fixed, by_tile = (
            partial(_multiply, launch, scratch, each, rounded, 0) for each in (fixed, tile)
        )
        rows = scratch.most_rows(scratch_needed(launch.device, matrix), tile.rows)
        if tile != fixed and not trials.agree(tile, (by_fixed, by_tile), (out, x, matrix), rows):
            tile = fixed
    elif tile.rows == _TALL.rows:
        tile = launch.tuned.choose(f"{out.dtype} from {describe(matrix, x, rounded)}", tile)
    else:
        occupancy = _OCCUPANCY.get(choose_tile(len(x), x, rounded=False), 0)
    _multiply(launch, scratch, tile, rounded, occupancy, out, x, matrix)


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
