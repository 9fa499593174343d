"""Per-token kernels: batch preparation, norms, activations and row selection."""

import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels import interface
from tailrace.kernels.gpu.launcher import Launcher, padded, tiles
from tailrace.kernels.interface import Activation, Batch, Norm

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


@triton.jit
def norm_kernel(
    out: tl.tensor,
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    delta_scale: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    CENTERED: tl.constexpr,
) -> None:
    i = tl.arange(0, PADDED)
    inside = i < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + i
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + i, inside, 0.0)
    if delta is not None:
        x += delta_scale * tl.load(delta + at, inside, 0.0).to(tl.float32)
        tl.store(residual + at, x, inside)
    if CENTERED:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain
    if bias is not None:
        y += tl.load(bias + i, inside, 0.0)
    tl.store(out + at, y, inside)


def norm(launch: Launcher, out: Tensor, residual: Tensor, delta: Tensor | None, by: Norm) -> None:
    rows, width = residual.shape
    launch(
        norm_kernel,
        (rows,),
        *(out, residual, delta, by.weight, by.bias, by.eps, float(by.delta_scale)),
        WIDTH=width,
        PADDED=padded(width),
        CENTERED=by.centered,
        num_warps=min(16, max(1, padded(width) // 256)),
    )


@triton.jit
def activation(x: tl.tensor, LINEAR: tl.constexpr, CUBIC: tl.constexpr) -> tl.tensor:
    return x / (1 + tl.exp(tl.minimum(-x * (LINEAR + CUBIC * x * x), 80.0)))


@triton.jit
def activate_kernel(
    out: tl.tensor,
    x: tl.tensor,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = i < WIDTH
    source = x + row * (2 * WIDTH if GATED else WIDTH) + i
    y = activation(tl.load(source, inside, 0.0).to(tl.float32), LINEAR, CUBIC)
    if GATED:
        y *= tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + i, y, inside)


def activate(launch: Launcher, out: Tensor, x: Tensor, kind: Activation) -> None:
    rows, width = out.shape
    linear, cubic = interface.SIGMOID_TERMS[kind]
    launch(
        activate_kernel,
        (rows, tiles(width, _TILE)),
        *(out, x),
        WIDTH=width,
        GATED=x.shape[1] != width,
        LINEAR=linear,
        CUBIC=cubic,
        TILE=_TILE,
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
