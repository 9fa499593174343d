"""Rings of each row's recent vectors, and the RoPE that DeepSeek-V4 applies to a head's end."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.gpu.cache import finite
from tailrace.kernels.gpu.launcher import Launcher, padded, tiles
from tailrace.kernels.gpu.rowwise import PADDING_ROW
from tailrace.kernels.interface import Batch

_TILE = 1024
_HEADS_PER_PROGRAM = 16


@triton.jit
def rotate_pairs(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    """Rotates the neighbouring columns of x [rows, columns], by angles [1, columns / 2]."""
    a, b = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(a * cos - b * sin, b * cos + a * sin), (x.shape[0], x.shape[1]))


@triton.jit(do_not_specialize=["positions"])
def rotate_tail_kernel(
    x: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    sign: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    i, pair = tl.arange(0, TILE)[None, :], tl.arange(0, TILE // 2)[None, :]
    x += (token * HEADS + head) * DIM + (DIM - ROTATED) + i
    inside, has_pair = (head < HEADS) & (i < ROTATED), pair < ROTATED // 2
    angles = rope + tl.load(positions + token).to(tl.int64) * ROTATED + pair
    cos, sin = tl.load(angles, has_pair, 0.0), tl.load(angles + ROTATED // 2, has_pair, 0.0)
    rotated = rotate_pairs(tl.load(x, inside, 0.0).to(tl.float32), cos, sin * sign)
    tl.debug_barrier()  # Two threads may hold the same element, and both must read it first.
    tl.store(x, rotated, inside)


def rotate_tail(
    launch: Launcher, x: Tensor, dim: int, rope: Tensor, positions: Tensor, inverse: bool
) -> None:
    heads = x.shape[1] // dim
    launch(
        rotate_tail_kernel,
        (len(x), tiles(heads, _HEADS_PER_PROGRAM)),
        *(x, rope, positions, -1.0 if inverse else 1.0),
        HEADS=heads,
        DIM=dim,
        ROTATED=rope.shape[1],
        TILE_HEADS=_HEADS_PER_PROGRAM,
        TILE=padded(rope.shape[1]),
    )


@triton.jit(do_not_specialize=["rows", "positions"])
def store_recent_kernel(
    ring: tl.tensor,
    ring_stride: tl.tensor,
    x: tl.tensor,
    lengths: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    LARGEST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    row, position = tl.load(rows + token).to(tl.int64), tl.load(positions + token)
    # Of the tokens that share a place, only the last may write, or they would race.
    if (row != PADDING_ROW) & (position >= tl.load(lengths + row) - SIZE):
        values = finite(tl.load(x + token * WIDTH + i, i < WIDTH, 0.0).to(tl.float32), LARGEST)
        tl.store(ring + row * ring_stride + position % SIZE * WIDTH + i, values, i < WIDTH)


def store(launch: Launcher, ring: Tensor, x: Tensor, batch: Batch) -> None:
    size, width = ring.shape[1:]
    launch(
        store_recent_kernel,
        (len(x), tiles(width, _TILE)),
        *(ring, ring.stride(0), x, batch.state.lengths, batch.rows, batch.positions),
        SIZE=size,
        WIDTH=width,
        LARGEST=torch.finfo(ring.dtype).max,
        TILE=_TILE,
    )


@triton.jit(do_not_specialize=["rows", "positions"])
def load_recent_kernel(
    out: tl.tensor,
    ring: tl.tensor,
    ring_stride: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    ring += tl.load(rows + token).to(tl.int64) * ring_stride
    values = tl.load(ring + tl.load(positions + token) % SIZE * WIDTH + i, i < WIDTH)
    tl.store(out + token * WIDTH + i, values, i < WIDTH)


def load(launch: Launcher, out: Tensor, ring: Tensor, batch: Batch) -> None:
    size, width = ring.shape[1:]
    launch(
        load_recent_kernel,
        (len(out), tiles(width, _TILE)),
        *(out, ring, ring.stride(0), batch.rows, batch.positions),
        SIZE=size,
        WIDTH=width,
        TILE=_TILE,
    )
