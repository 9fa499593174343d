"""Latent attention in the expanded form. kernels/expanded.py says when it is used.

A chunk's context is taken in passes of a fixed number of keys, so the scratch doesn't grow with the
context. A pass expands its keys for every head, and adds them to each query's running sums.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.expanded import Expansion
from tailrace.kernels.gpu.attention import LOG2_E, NO_SCORE, Tile, absorb
from tailrace.kernels.gpu.latent import find_slots, read_rows
from tailrace.kernels.gpu.launcher import Launcher, padded, tiles
from tailrace.kernels.gpu.linear import product
from tailrace.kernels.gpu.matrix import GROUP
from tailrace.kernels.interface import Chunk, Latents

TILE_KEYS = 128
"""The keys that one program expands. A pass has a multiple of it, and it is one of attention's."""
_PASS_KEYS = 4096
_GROUP = tl.constexpr(GROUP)


def _widths(expansion: Expansion) -> tuple[int, int, int]:
    """The heads, and the widths of a key's plain part and of a value."""
    heads = expansion.values.parts
    return heads, expansion.keys.inputs, expansion.values.outputs // heads


def _sizes(tokens: int, expansion: Expansion) -> tuple[int, ...]:
    heads, plain, value = _widths(expansion)
    vectors = (_PASS_KEYS * width for width in (heads * plain, expansion.rotary_dim, heads * value))
    return *vectors, tokens * heads * (value + 4)


@dataclass(frozen=True, slots=True)
class ExpandedScratch:
    """One pass's keys and values, and the sums that the next pass starts from."""

    plain: Tensor  # [heads, keys, plain_dim]
    rotary: Tensor  # [keys, rotary_dim]
    values: Tensor  # [heads, keys, value_dim]
    sums: Tensor  # [tokens, heads, value_dim + 4] float32, like attention.py's partial results
    tokens: int
    keys: int  # In a pass.

    @classmethod
    def allocate(cls, tokens: int, expansions: Collection[Expansion], like: Tensor) -> Self:
        *vectors, sums = map(max, zip(*(_sizes(tokens, each) for each in expansions), strict=True))
        plain, rotary, values = map(like.new_zeros, vectors)
        floats = like.new_zeros(sums, dtype=torch.float32)
        return cls(plain, rotary, values, floats, tokens, _PASS_KEYS)


@triton.jit
def _weights(
    weight: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    present: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """A tile of a dense or int8 `Matrix`, whose columns must lie in one group."""
    if scales is None:
        tile = tl.load(weight + row * INPUTS + column, present, 0.0)
    else:
        group = tl.min(column) // _GROUP * OUTPUTS + row
        codes = tl.load(weight + group * _GROUP + column % _GROUP, present, 0)
        tile = codes.to(tl.float32) * tl.load(scales + group, row < OUTPUTS, 0.0)
    return tile


@triton.jit
def _project(
    out: tl.tensor,
    latents: tl.tensor,
    present: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    head: tl.tensor,
    n: tl.tensor,
    TRANSPOSED: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """Writes a head's outputs `n` [1, outputs], for the latents at pointers [keys, 1]."""
    total = tl.zeros((latents.shape[0], n.shape[1]), tl.float32)
    for first in range(0, RANK, TILE_K):
        k = tl.arange(0, TILE_K) + first
        x = tl.load(latents + k[None, :], present & (k < RANK)[None, :], 0.0)
        i, inside = k[:, None], (k < RANK)[:, None] & (n < WIDTH)
        if TRANSPOSED:
            w = _weights(weight, scales, head * RANK + i, n, inside, HEADS * RANK, WIDTH)
        else:
            w = _weights(weight, scales, head * WIDTH + n, i, inside, HEADS * WIDTH, RANK)
        total = product(x, w.to(x.dtype), total)
    tl.store(out + n, total, n < WIDTH)


@triton.jit(do_not_specialize=["block_table", "rows", "table_width", "first", "start", "count"])
def expand_latents_kernel(
    plain: tl.tensor,
    rotary: tl.tensor,
    values: tl.tensor,
    plain_cache: tl.tensor,
    rotary_cache: tl.tensor,
    key_weight: tl.tensor,
    key_scales: tl.tensor,
    value_weight: tl.tensor,
    value_scales: tl.tensor,
    block_table: tl.tensor,
    rows: tl.tensor,
    table_width: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    RANK: tl.constexpr,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    ROTARY: tl.constexpr,
    VALUE: tl.constexpr,
    TILE_ROTARY: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """Expands `count` keys from position `start` on, and fills their last tile with zeros."""
    key, part, head = tl.arange(0, TILE_M), tl.program_id(1), tl.program_id(2)
    key += tl.program_id(0) * TILE_M
    blocks = block_table + tl.load(rows + first).to(tl.int64) * table_width
    slots = find_slots(blocks, start + key, key < count)
    if (part == 0) & (head == 0):
        d = tl.arange(0, TILE_ROTARY)[None, :]
        rotated = read_rows(rotary_cache, slots, key < count, ROTARY, TILE_ROTARY)
        tl.store(rotary + key[:, None] * ROTARY + d, rotated, d < ROTARY)
    latents, present = plain_cache + slots[:, None] * RANK, (key < count)[:, None]
    own, n = (head * tl.num_programs(0) * TILE_M + key)[:, None], tl.arange(0, TILE_N)[None, :]
    KEY_PARTS: tl.constexpr = (PLAIN + TILE_N - 1) // TILE_N
    if part < KEY_PARTS:
        n += part * TILE_N
        _project(
            plain + own * PLAIN, latents, present, key_weight, key_scales, head, n,
            True, HEADS, RANK, PLAIN, TILE_K,
        )  # fmt: skip
    else:
        n += (part - KEY_PARTS) * TILE_N
        _project(
            values + own * VALUE, latents, present, value_weight, value_scales, head, n,
            False, HEADS, RANK, VALUE, TILE_K,
        )  # fmt: skip


@triton.jit
def _read(source: tl.tensor, key: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    d = tl.arange(0, TILE)[None, :]
    return tl.load(source + key[:, None] * WIDTH + d, d < WIDTH, 0.0)


@triton.jit(do_not_specialize=["first", "tokens", "position", "start", "count", "stride"])
def attend_expanded_kernel(
    out: tl.tensor,
    sums: tl.tensor,
    plain_queries: tl.tensor,
    rotary_queries: tl.tensor,
    plain: tl.tensor,
    rotary: tl.tensor,
    values: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    position: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    ROTARY: tl.constexpr,
    VALUE: tl.constexpr,
    TILE_ROTARY: tl.constexpr,
    TILE_PLAIN: tl.constexpr,
    TILE_VALUE: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """One pass, of `count` keys from position `start` on. Heads are `stride` keys apart."""
    # The last queries see the most keys, so they go first.
    lowest, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE_Q, tl.program_id(1)
    i = lowest + tl.arange(0, TILE_Q)
    query, is_query = (first + i).to(tl.int64) * HEADS + head, i < tokens
    q_plain = read_rows(plain_queries, query, is_query, PLAIN, TILE_PLAIN)
    q_rotary = read_rows(rotary_queries, query, is_query, ROTARY, TILE_ROTARY)
    plain += head * stride * PLAIN
    values += head * stride * VALUE

    d = tl.arange(0, TILE_VALUE)[None, :]
    sums += (i.to(tl.int64) * HEADS + head) * (VALUE + 4)
    resumed = is_query & (start > 0)
    top, weight_sum = (
        tl.load(sums + VALUE, resumed, NO_SCORE),
        tl.load(sums + VALUE + 1, resumed, 0.0),
    )
    total = tl.load(sums[:, None] + d, resumed[:, None] & (d < VALUE), 0.0)

    # Every query sees the keys before `shared`, which therefore need no mask.
    lowest += position - start
    shared = tl.maximum(tl.minimum(lowest + 1, count), 0) // TILE_K
    bounds = shared * 0, shared, tl.cdiv(tl.minimum(lowest + TILE_Q, count), TILE_K)
    for masked in tl.static_range(2):
        for span in range(bounds[masked], bounds[masked + 1]):
            key = tl.arange(0, TILE_K) + span * TILE_K
            scores = tl.zeros((TILE_Q, TILE_K), tl.float32)
            scores = product(q_plain, tl.trans(_read(plain, key, PLAIN, TILE_PLAIN)), scores)
            scores = product(q_rotary, tl.trans(_read(rotary, key, ROTARY, TILE_ROTARY)), scores)
            scores *= scale
            if masked:
                visible = key[None, :] <= (i + position - start)[:, None]
                scores = tl.where(visible, scores, float("-inf"))
            seen = _read(values, key, VALUE, TILE_VALUE)
            top, weight_sum, total = absorb((top, weight_sum, total), scores, seen)

    written = is_query[:, None] & (d < VALUE)
    if start + count == position + tokens:
        tl.store(out + (query * VALUE)[:, None] + d, total / weight_sum[:, None], written)
    else:
        tl.store(sums[:, None] + d, total, written)
        tl.store(sums + VALUE, top, is_query)
        tl.store(sums + VALUE + 1, weight_sum, is_query)


def _choose_tile(widest: int, capability: int) -> Tile:
    """Other chips than Hopper may have only 99 KiB of shared memory."""
    queries, keys = (128, 64) if widest <= 128 else (64, 32)
    return Tile(queries, keys if capability == 90 else keys // 2, warps=8, stages=3)


def attend(
    launch: Launcher,
    out: Tensor,
    plain: Tensor,
    rotary: Tensor,
    cache: Latents,
    scale: float,
    expansion: Expansion,
    chunk: Chunk,
    block_table: Tensor,
    rows: Tensor,
    scratch: ExpandedScratch,
) -> None:
    (heads, plain_dim, value_dim), end = _widths(expansion), chunk.position + chunk.tokens
    keys, values, rotary_dim = expansion.keys, expansion.values, expansion.rotary_dim
    sizes = {"HEADS": heads, "PLAIN": plain_dim, "ROTARY": rotary_dim, "VALUE": value_dim}
    sizes["TILE_ROTARY"] = padded(rotary_dim)
    widest = padded(max(plain_dim, value_dim))
    tile = _choose_tile(widest, launch.device.capability)
    expanded, outputs = (scratch.plain, scratch.rotary, scratch.values), min(widest, GROUP)
    for start in range(0, end, scratch.keys):
        key_tiles = tiles(count := min(scratch.keys, end - start), TILE_KEYS)
        launch(
            expand_latents_kernel,
            (key_tiles, tiles(plain_dim, outputs) + tiles(value_dim, outputs), heads),
            *(*expanded, cache.plain, cache.rotary),
            *(keys.weight, keys.scales, values.weight, values.scales),
            *(block_table, rows, block_table.stride(0), chunk.first, start, count),
            RANK=values.inputs,
            TILE_M=TILE_KEYS,
            TILE_N=outputs,
            TILE_K=min(64, padded(values.inputs)),
            num_warps=8,
            num_stages=3,
            **sizes,
        )
        launch(
            attend_expanded_kernel,
            (tiles(chunk.tokens, tile.queries), heads),
            *(out, scratch.sums, plain, rotary, *expanded),
            *(*chunk, start, count, key_tiles * TILE_KEYS, scale * LOG2_E.value),
            TILE_PLAIN=padded(plain_dim),
            TILE_VALUE=padded(value_dim),
            TILE_Q=tile.queries,
            TILE_K=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **sizes,
        )
