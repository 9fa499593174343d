"""Per-token kernels: batch preparation, norms and row selection."""

import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels import interface
from tailrace.kernels.gpu.launcher import Launcher, padded, tiles
from tailrace.kernels.interface import Batch, Norm

BLOCK_SIZE = tl.constexpr(interface.BLOCK_SIZE)
PADDING_ROW = tl.constexpr(interface.PADDING_ROW)
_LAST_TOKEN = tl.constexpr(interface.LAST_TOKEN)
_TILE = 1024


@triton.jit(
    do_not_specialize=[
        "tokens",
        "entry_rows",
        "starts",
        "rows",
        "positions",
        "slots",
        "table_width",
    ]
)
def prepare_kernel(
    tokens: tl.tensor,
    entry_rows: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    last_tokens: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    entry = tl.program_id(0)
    row = tl.load(entry_rows + entry)
    start, end = tl.load(starts + entry), tl.load(starts + entry + 1)
    length, last_token = tl.load(lengths + row), tl.load(last_tokens + row)
    blocks = block_table + row.to(tl.int64) * table_width
    for first in range(start, end, TILE):
        t = first + tl.arange(0, TILE)
        inside = t < end
        position = tl.where(row == PADDING_ROW, 0, length + t - start)
        token = tl.load(tokens + t, inside, 0)
        block = tl.load(blocks + position // BLOCK_SIZE, inside, 0)
        tl.store(tokens + t, tl.where(token == _LAST_TOKEN, last_token, token), inside)
        tl.store(rows + t, row, inside)
        tl.store(positions + t, position, inside)
        tl.store(slots + t, block * BLOCK_SIZE + position % BLOCK_SIZE, inside)
    tl.debug_barrier()  # Every thread must read the old length before it is overwritten.
    tl.store(lengths + row, length + end - start, (row != PADDING_ROW) & (start < end))


def prepare(launch: Launcher, batch: Batch) -> None:
    state = batch.state
    launch(
        prepare_kernel,
        (len(batch.entry_rows),),
        *(batch.tokens, batch.entry_rows, batch.starts, batch.rows, batch.positions, batch.slots),
        *(state.lengths, state.last_tokens, state.block_table, state.block_table.shape[1]),
        TILE=256,
    )


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    out: tl.tensor,
    out_stride: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    delta: tl.tensor,
    delta_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    delta_scale: tl.tensor,
    residual_scale: tl.tensor,
    WIDTH: tl.constexpr,
    CENTERED: tl.constexpr,
    NORMALIZES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """A tile has more elements than the program has threads, so it may be updated in place."""
    row = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    i = tl.arange(0, PADDED)[None, :]
    inside = (row < rows) & (i < WIDTH)
    residual += row * residual_stride + i
    x = tl.load(residual, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + i, i < WIDTH, 0.0)
    if delta is not None:
        x += delta_scale * tl.load(delta + row * delta_stride + i, inside, 0.0).to(tl.float32)
        x *= residual_scale
        tl.store(residual, x, inside)
    if NORMALIZES:
        if CENTERED:
            x = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
        x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps)
    y = x * gain
    if bias is not None:
        y += tl.load(bias + i, i < WIDTH, 0.0)
    tl.store(out + row * out_stride + i, y, inside)


def norm(launch: Launcher, out: Tensor, residual: Tensor, delta: Tensor | None, by: Norm) -> None:
    rows, width = residual.shape
    tile_rows = tiles(_TILE, padded(width))  # Short rows share a program.
    launch(
        norm_kernel,
        (tiles(rows, tile_rows),),
        *(out, out.stride(0), residual, residual.stride(0)),
        *(delta, 0 if delta is None else delta.stride(0)),
        *(by.weight, by.bias if by.normalizes else None, rows),
        *(float(by.eps), float(by.delta_scale), float(by.residual_scale)),
        WIDTH=width,
        CENTERED=by.centered,
        NORMALIZES=by.normalizes,
        TILE_ROWS=tile_rows,
        PADDED=padded(width),
        num_warps=min(16, tile_rows * padded(width) // 256),
    )


@triton.jit(do_not_specialize=["indices"])
def select_kernel(
    out: tl.tensor, x: tl.tensor, indices: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * TILE + tl.arange(0, TILE)
    source = x + tl.load(indices + row).to(tl.int64) * WIDTH
    tl.store(out + row * WIDTH + i, tl.load(source + i, i < WIDTH), i < WIDTH)


def select(launch: Launcher, out: Tensor, x: Tensor, indices: Tensor) -> None:
    rows, width = out.shape
    launch(select_kernel, (rows, tiles(width, _TILE)), out, x, indices, WIDTH=width, TILE=_TILE)
