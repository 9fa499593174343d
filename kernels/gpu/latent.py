"""Multi-head latent attention (MLA): all heads share each key, whose first part is the value.

A program takes a tile of one token's heads, in prefill as in decode. So without split-KV, a token's
result is bit for bit independent of the batch.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.gpu.attention import NO_SCORE, absorb, count_splits, finish, merge
from tailrace.kernels.gpu.launcher import Launcher, padded, tiles
from tailrace.kernels.gpu.linear import product
from tailrace.kernels.gpu.rowwise import BLOCK_SIZE
from tailrace.kernels.interface import Batch, Latents

MAX_RANK = 512


@triton.jit
def read_vectors(
    source: tl.tensor,
    starts: tl.tensor,
    present: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The vectors at offsets `starts`, padded with zeros to TILE columns."""
    i = tl.arange(0, TILE)[None, :]
    return tl.load(source + starts[:, None] + i, present[:, None] & (i < WIDTH), 0.0)


@triton.jit
def read_rows(
    source: tl.tensor, rows: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    return read_vectors(source, rows * WIDTH, present, WIDTH, TILE)


@triton.jit
def find_slots(blocks: tl.tensor, positions: tl.tensor, present: tl.tensor) -> tl.tensor:
    block = tl.load(blocks + positions // BLOCK_SIZE, present, 0).to(tl.int64)
    return block * BLOCK_SIZE + positions % BLOCK_SIZE


@triton.jit(do_not_specialize=["rows", "positions", "table_width", "most"])
def attend_latent_kernel(
    out: tl.tensor,
    partials: tl.tensor,
    plain: tl.tensor,
    rotary: tl.tensor,
    plain_cache: tl.tensor,
    rotary_cache: tl.tensor,
    block_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    table_width: tl.tensor,
    chosen: tl.tensor,
    most: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    TILE_H: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_RANK: tl.constexpr,
    TILE_ROTARY: tl.constexpr,
) -> None:
    # A token's programs are neighbours, so that they share its keys in L2.
    token = (tl.program_id(0) // tl.cdiv(HEADS, TILE_H)).to(tl.int64)
    head = tl.program_id(0) % tl.cdiv(HEADS, TILE_H) * TILE_H + tl.arange(0, TILE_H)
    query = token * HEADS + head
    q_plain = read_rows(plain, query, head < HEADS, RANK, TILE_RANK)
    q_rotary = read_rows(rotary, query, head < HEADS, ROTARY, TILE_ROTARY)
    blocks = block_table + tl.load(rows + token).to(tl.int64) * table_width
    keys = tl.load(positions + token) + 1
    if chosen is not None:
        keys = tl.minimum(keys, most)
    share = tl.cdiv(tl.cdiv(keys, TILE_K), tl.num_programs(2)) * TILE_K
    start = tl.program_id(2) * share

    top = tl.full((TILE_H,), NO_SCORE, tl.float32)
    weight_sum = tl.zeros((TILE_H,), tl.float32)
    total = tl.zeros((TILE_H, TILE_RANK), tl.float32)
    for first in range(start, tl.minimum(start + share, keys), TILE_K):
        key = first + tl.arange(0, TILE_K)
        seen = key < keys
        if chosen is not None:
            key = tl.load(chosen + token * most + key, seen, 0)
        slots = find_slots(blocks, key, seen)
        values = read_rows(plain_cache, slots, seen, RANK, TILE_RANK).to(q_plain.dtype)
        rotated = read_rows(rotary_cache, slots, seen, ROTARY, TILE_ROTARY).to(q_plain.dtype)
        scores = product(q_rotary, tl.trans(rotated), tl.zeros((TILE_H, TILE_K), tl.float32))
        scores = product(q_plain, tl.trans(values), scores) * scale
        scores = tl.where(seen[None, :], scores, float("-inf"))
        top, weight_sum, total = absorb((top, weight_sum, total), scores, values)

    finish(out, partials, query, head < HEADS, (top, weight_sum, total), RANK)


def attend(
    launch: Launcher,
    out: Tensor,
    plain: Tensor,
    rotary: Tensor,
    cache: Latents,
    scale: float,
    chosen: Tensor | None,
    batch: Batch,
    scratch: Tensor | None,
) -> None:
    """Without `scratch`, there is no split-KV."""
    rank, rotary_dim = cache.plain.shape[1], cache.rotary.shape[1]
    if rank > MAX_RANK:
        raise ValueError(f"the latent rank {rank} is above {MAX_RANK}")
    heads, table, is_16_bit = plain.shape[1] // rank, batch.state.block_table, plain.itemsize == 2
    tile_h = 32 if is_16_bit and heads > 16 else 16
    programs = len(out) * tiles(heads, tile_h)
    splits = 1 if scratch is None else count_splits(launch, programs)
    launch(
        attend_latent_kernel,
        (programs, 1, splits),
        *(out, scratch, plain, rotary, cache.plain, cache.rotary),
        *(table, batch.rows, batch.positions, table.shape[1]),
        *(chosen, 0 if chosen is None else chosen.shape[1], scale * math.log2(math.e)),
        HEADS=heads,
        RANK=rank,
        ROTARY=rotary_dim,
        TILE_H=tile_h,
        TILE_K=32 if is_16_bit else 16,
        TILE_RANK=padded(rank),
        TILE_ROTARY=padded(rotary_dim),
        num_warps=8,
        num_stages=2 if is_16_bit else 1,
    )
    merge(launch, out, scratch, splits, rank)
