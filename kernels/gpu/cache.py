"""Applies RoPE and writes the caches. A layer's KV cache is [slots, 2, kv_heads, head_dim]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.gpu.launcher import Launcher, padded, tiles
from tailrace.kernels.interface import Batch, Heads

_HEADS_PER_PROGRAM = 8
_TILE = 1024


@triton.jit
def _finite(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """A masked value is still multiplied by a weight of zero, so cached values must be finite."""
    return tl.where(x > -LARGEST, tl.minimum(x, LARGEST), -LARGEST)


@triton.jit(do_not_specialize=["positions", "slots"])
def store_kv_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rope: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LARGEST: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_HALF: tl.constexpr,
) -> None:
    # Queries, keys and values are one run of heads, and each head is two halves, `a` and `b`.
    HALF: tl.constexpr = (DIM + 1) // 2
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    i = tl.arange(0, TILE_HALF)[None, :]
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    has_a = (head < HEADS + 2 * KV_HEADS) & (i < HALF)
    has_b = (head < HEADS + 2 * KV_HEADS) & (i < DIM - HALF)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM + i
    raw_a = tl.load(source, has_a, 0.0).to(tl.float32)
    raw_b = tl.load(source + HALF, has_b, 0.0).to(tl.float32)

    a, b = raw_a, raw_b
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / DIM + eps)
        for_query, for_key = query_norm + i, key_norm + i
        a *= scale * tl.where(is_query, tl.load(for_query, i < HALF), tl.load(for_key, i < HALF))
        rest = i < DIM - HALF
        b *= scale * tl.where(
            is_query, tl.load(for_query + HALF, rest), tl.load(for_key + HALF, rest)
        )
    if rope is not None:
        angles = rope + tl.load(positions + token).to(tl.int64) * DIM + i
        cos, sin = tl.load(angles, i < HALF, 0.0), tl.load(angles + HALF, i < HALF, 0.0)
        a, b = a * cos - b * sin, b * cos + a * sin
    a, b = tl.where(is_value, raw_a, a), tl.where(is_value, raw_b, b)

    tl.debug_barrier()  # Two threads may hold the same element, and both must read it first.
    tl.store(source, a, has_a)
    tl.store(source + HALF, b, has_b)
    slot = tl.load(slots + token).to(tl.int64)
    target = cache + (slot * 2 * KV_HEADS + head - HEADS) * DIM + i
    tl.store(target, _finite(a, LARGEST), has_a & (head >= HEADS))
    tl.store(target + HALF, _finite(b, LARGEST), has_b & (head >= HEADS))


def store_kv(launch: Launcher, qkv: Tensor, cache: Tensor, heads: Heads, batch: Batch) -> None:
    kv_heads, dim = cache.shape[2:]
    query, key = heads.query_norm, heads.key_norm
    launch(
        store_kv_kernel,
        (len(qkv), tiles(heads.count + 2 * kv_heads, _HEADS_PER_PROGRAM)),
        *(qkv, cache, batch.positions, batch.slots, heads.rope),
        *((query.weight, key.weight, query.eps) if query and key else (None, None, 0.0)),
        HEADS=heads.count,
        KV_HEADS=kv_heads,
        DIM=dim,
        LARGEST=torch.finfo(cache.dtype).max,
        TILE_HEADS=_HEADS_PER_PROGRAM,
        TILE_HALF=padded(tiles(dim, 2)),
        num_warps=2,
    )


@triton.jit(do_not_specialize=["positions"])
def rotate_kernel(
    x: tl.tensor,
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
    source, inside = x + (token * HEADS + head) * 2 * HALF + i, (head < HEADS) & (i < HALF)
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
        *(x, rope, positions),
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
    tl.store(target, _finite(values, LARGEST), i < WIDTH)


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
