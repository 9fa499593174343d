"""Applies RoPE, writes the caches, and copies their blocks.

A layer's KV cache is a view [blocks, BLOCK_SIZE, 2, kv_heads, head_dim] of blocks that it shares
with other layers, so its first stride is the size of a whole block. An 8-bit one has its scales
beside it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.gpu.launcher import Launcher, padded, tiles
from tailrace.kernels.gpu.rowwise import BLOCK_SIZE
from tailrace.kernels.gpu.scaled_cache import encode, operands, scale_of, spread_outliers
from tailrace.kernels.interface import Batch, Heads
from tailrace.kernels.scaled_cache import LARGEST_VALUE, ScaledCache, rotation_stages

_HEADS_PER_PROGRAM = 8
_TILE = 1024
_TILE_BYTES = 8192


@triton.jit
def finite(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """A masked value is still multiplied by a weight of zero, so cached values must be finite."""
    return tl.where(x > -LARGEST, tl.minimum(x, LARGEST), -LARGEST)


@triton.jit
def _normalize(
    halves: tl.tuple, scale: tl.tensor, applies: tl.tensor, weight: tl.tensor, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Normalizes the heads that `applies` marks, if there is a `weight`."""
    a, b = halves
    if weight is not None:
        HALF: tl.constexpr = (DIM + 1) // 2
        i = tl.arange(0, a.shape[1])[None, :]
        a = tl.where(applies, a * (scale * tl.load(weight + i, i < HALF, 0.0)), a)
        b = tl.where(applies, b * (scale * tl.load(weight + HALF + i, i < DIM - HALF, 0.0)), b)
    return a, b


@triton.jit(do_not_specialize=["block_table", "table_width", "rows", "positions", "rope_rows"])
def store_kv_kernel(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    cache: tl.tensor,
    block_stride: tl.tensor,
    scales: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    rope_rows: tl.tensor,
    rope: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    LARGEST: tl.constexpr,
    FP8: tl.constexpr,
    STAGES: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_HALF: tl.constexpr,
) -> None:
    # Queries, keys and values are one run of heads, and each head is two halves, `a` and `b`.
    HALF: tl.constexpr = (DIM + 1) // 2
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    i = tl.arange(0, TILE_HALF)[None, :]
    is_cached, is_value = head >= HEADS, head >= HEADS + KV_HEADS
    has_a = (head < HEADS + 2 * KV_HEADS) & (i < HALF)
    has_b = (head < HEADS + 2 * KV_HEADS) & (i < DIM - HALF)
    source, position = qkv + token * qkv_stride + head * DIM + i, tl.load(positions + token)
    a = tl.load(source, has_a, 0.0).to(tl.float32)
    b = tl.load(source + HALF, has_b, 0.0).to(tl.float32)

    scale = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / DIM + eps)
    a, b = _normalize((a, b), scale, ~is_cached, query_norm, DIM)
    a, b = _normalize((a, b), scale, is_cached & ~is_value, key_norm, DIM)
    a, b = _normalize((a, b), scale, is_value, value_norm, DIM)
    if rope is not None:
        angles = rope + tl.load(rope_rows + token).to(tl.int64) * 2 * PAIRS + i
        cos, sin = tl.load(angles, i < PAIRS, 1.0), tl.load(angles + PAIRS, i < PAIRS, 0.0)
        a, b = tl.where(is_value, a, a * cos - b * sin), tl.where(is_value, b, b * cos + a * sin)
    if STAGES > 0:
        spread_a, spread_b = spread_outliers(a, b, STAGES)
        a, b = tl.where(is_value, a, spread_a), tl.where(is_value, b, spread_b)

    tl.debug_barrier()  # Two threads may hold the same element, and both must read it first.
    tl.store(source, a, has_a & ~is_value)
    tl.store(source + HALF, b, has_b & ~is_value)
    if KV_HEADS > 0:
        blocks = block_table + tl.load(rows + token).to(tl.int64) * table_width
        block = tl.load(blocks + position // BLOCK_SIZE).to(tl.int64) * block_stride
        target = cache + block + (position % BLOCK_SIZE * 2 * KV_HEADS + head - HEADS) * DIM + i
        a, b = finite(a, LARGEST), finite(b, LARGEST)
        if scales is not None:
            unit = scale_of(tl.maximum(tl.abs(a), tl.abs(b)), FP8)
            own = scales + block // 4 + (head - HEADS) * BLOCK_SIZE + position % BLOCK_SIZE
            tl.store(own, unit, is_cached & (head < HEADS + 2 * KV_HEADS))
            a, b = encode(a, unit, FP8), encode(b, unit, FP8)
        tl.store(target, a, has_a & is_cached)
        tl.store(target + HALF, b, has_b & is_cached)


def store_kv(
    launch: Launcher, qkv: Tensor, cache: Tensor | ScaledCache, heads: Heads, batch: Batch
) -> None:
    kv_heads, dim = 0 if heads.shares_cache else cache.shape[3], cache.shape[4]
    norms, table = (heads.query_norm, heads.key_norm, heads.value_norm), batch.state.block_table
    rope_rows = batch.positions if batch.rope_rows is None else batch.rope_rows
    launch(
        store_kv_kernel,
        (len(qkv), tiles(heads.count + 2 * kv_heads, _HEADS_PER_PROGRAM)),
        *(qkv, qkv.stride(0), *operands(cache), table, table.stride(0)),
        *(batch.rows, batch.positions, rope_rows, heads.rope),
        *(norm and norm.weight for norm in norms),
        next((float(norm.eps) for norm in norms if norm), 0.0),
        HEADS=heads.count,
        KV_HEADS=kv_heads,
        DIM=dim,
        PAIRS=0 if heads.rope is None else heads.rope.shape[1] // 2,
        LARGEST=torch.finfo(cache.dtype).max if isinstance(cache, Tensor) else LARGEST_VALUE,
        FP8=cache.dtype == torch.float8_e4m3fn,
        STAGES=rotation_stages(dim) if cache.dtype == torch.int8 else 0,
        TILE_HEADS=_HEADS_PER_PROGRAM,
        TILE_HALF=padded(tiles(dim, 2)),
        num_warps=max(2, padded(dim) // 64),
    )


@triton.jit(do_not_specialize=["positions"])
def rotate_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    i = tl.arange(0, TILE_HALF)[None, :]
    source, inside = x + token * x_stride + head * 2 * HALF + i, (head < HEADS) & (i < HALF)
    a = tl.load(source, inside, 0.0).to(tl.float32)
    b = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    angles = rope + tl.load(positions + token).to(tl.int64) * 2 * HALF + i
    cos, sin = tl.load(angles, i < HALF, 0.0), tl.load(angles + HALF, i < HALF, 0.0)
    tl.debug_barrier()  # As in `store_kv_kernel`.
    tl.store(source, a * cos - b * sin, inside)
    tl.store(source + HALF, b * cos + a * sin, inside)


def rotate(launch: Launcher, x: Tensor, rope: Tensor, positions: Tensor) -> None:
    heads, half = x.shape[1] // rope.shape[1], rope.shape[1] // 2
    launch(
        rotate_kernel,
        (len(x), tiles(heads, _HEADS_PER_PROGRAM)),
        *(x, x.stride(0), rope, positions),
        HEADS=heads,
        HALF=half,
        TILE_HEADS=_HEADS_PER_PROGRAM,
        TILE_HALF=padded(half),
        num_warps=2,
    )


@triton.jit(do_not_specialize=["slots"])
def scatter_kernel(
    cache: tl.tensor,
    x: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
    LARGEST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = tl.load(x + token * WIDTH + i, i < WIDTH, 0.0).to(tl.float32)
    target = cache + tl.load(slots + token).to(tl.int64) * WIDTH + i
    tl.store(target, finite(values, LARGEST), i < WIDTH)


def scatter(launch: Launcher, cache: Tensor, x: Tensor, slots: Tensor) -> None:
    rows, width = x.shape
    launch(
        scatter_kernel,
        (rows, tiles(width, _TILE)),
        *(cache, x, slots),
        WIDTH=width,
        LARGEST=torch.finfo(cache.dtype).max,
        TILE=_TILE,
    )


@triton.jit(do_not_specialize=["blocks", "to_blocks"])
def copy_blocks_kernel(
    memory: tl.tensor,
    memory_stride: tl.tensor,
    flat: tl.tensor,
    flat_stride: tl.tensor,
    blocks: tl.tensor,
    size: tl.tensor,
    to_blocks: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """The direction is not a constant, so that one launch in the warm-up compiles both."""
    index = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * TILE + tl.arange(0, TILE)
    memory += tl.load(blocks + index).to(tl.int64) * memory_stride
    flat += index * flat_stride
    if to_blocks != 0:
        tl.store(memory + i, tl.load(flat + i, i < size), i < size)
    else:
        tl.store(flat + i, tl.load(memory + i, i < size), i < size)


def copy_blocks(
    launch: Launcher, memory: Tensor, blocks: Tensor, flat: Tensor, to_blocks: bool
) -> None:
    if len(blocks):
        size = memory.shape[1]
        launch(
            copy_blocks_kernel,
            (len(blocks), tiles(size, _TILE_BYTES)),
            *(memory, memory.stride(0), flat, flat.stride(0), blocks, size, int(to_blocks)),
            TILE=_TILE_BYTES,
        )
