"""DeepSeek-V4's attention, to a window and to entries. Each key is loaded once, as its value too.

A program takes a tile of one token's heads, in prefill as in decode. Tiles of keys are counted from
the token's oldest key in the window, and then from its first entry. So without split-KV, a token's
result is bit for bit independent of the batch, and of which keys come from the ring.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.compressed import Entries
from tailrace.kernels.gpu.attention import LOG2_E, NO_SCORE, absorb, count_splits, finish, merge
from tailrace.kernels.gpu.cache import finite
from tailrace.kernels.gpu.compressor import find_entries
from tailrace.kernels.gpu.latent import read_rows, read_vectors
from tailrace.kernels.gpu.launcher import Launcher, padded, tiles
from tailrace.kernels.gpu.linear import product
from tailrace.kernels.interface import Batch, Heads

MAX_HEAD_DIM = 512


@triton.jit
def _attend_to(
    sums: tl.tuple, q: tl.tensor, keys: tl.tensor, seen: tl.tensor, scale: tl.tensor
) -> tl.tuple:
    keys = keys.to(q.dtype)
    scores = product(q, tl.trans(keys), tl.zeros((q.shape[0], keys.shape[0]), tl.float32))
    return absorb(sums, tl.where(seen[None, :], scores * scale, float("-inf")), keys)


@triton.jit(do_not_specialize=["table_width", "rows", "positions", "most"])
def attend_compressed_kernel(
    out: tl.tensor,
    partials: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    ring: tl.tensor,
    ring_stride: tl.tensor,
    memory: tl.tensor,
    block_stride: tl.tensor,
    chosen: tl.tensor,
    most: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    LARGEST: tl.constexpr,
    TILE_H: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    # A token's programs are neighbours, so that they share its keys in L2.
    token = (tl.program_id(0) // tl.cdiv(HEADS, TILE_H)).to(tl.int64)
    head = tl.program_id(0) % tl.cdiv(HEADS, TILE_H) * TILE_H + tl.arange(0, TILE_H)
    q = read_rows(queries, token * HEADS + head, head < HEADS, DIM, TILE_D)
    row, position = tl.load(rows + token).to(tl.int64), tl.load(positions + token)
    recent = tl.minimum(position + 1, WINDOW)
    entries = 0 if memory is None else (position + 1) // STRIDE
    if chosen is not None:
        entries = tl.minimum(entries, most)
    window_tiles = tl.cdiv(recent, TILE_K)
    split, all_tiles = tl.program_id(2), window_tiles + (entries + TILE_K - 1) // TILE_K
    share = tl.cdiv(all_tiles, tl.num_programs(2))
    first, end = split * share, tl.minimum(split * share + share, all_tiles)

    # The sink is the first split's first key, with a value of zero.
    sink = tl.load(sinks + head, (head < HEADS) & (split == 0), NO_SCORE)
    top = tl.maximum(sink * LOG2_E, NO_SCORE)
    weight_sum = tl.zeros((TILE_H,), tl.float32) + (split == 0).to(tl.float32)
    sums = top, weight_sum, tl.zeros((TILE_H, TILE_D), tl.float32)

    ring += row * ring_stride
    # Prefetching from two sources would not fit in shared memory.
    for tile in tl.range(first, tl.minimum(end, window_tiles), num_stages=1):
        back = recent - 1 - (tile * TILE_K + tl.arange(0, TILE_K))
        in_step = tl.load(rows + token - back, (back >= 0) & (back <= token), -1) == row
        fresh = read_rows(keys, token - back, in_step, DIM, TILE_D).to(tl.float32)
        fresh = finite(fresh, LARGEST).to(ring.dtype.element_ty)
        stored = read_rows(ring, (position - back) % SIZE, (back >= 0) & ~in_step, DIM, TILE_D)
        sums = _attend_to(sums, q, tl.where(in_step[:, None], fresh, stored), back >= 0, scale)

    if memory is not None:
        blocks = block_table + row * table_width
        for tile in range(tl.maximum(first - window_tiles, 0), end - window_tiles):
            entry = tile * TILE_K + tl.arange(0, TILE_K)
            seen = entry < entries
            if chosen is not None:
                entry = tl.load(chosen + token * most + entry, seen, 0)
            at = find_entries(blocks, block_stride, entry, seen, STRIDE, DIM)
            sums = _attend_to(sums, q, read_vectors(memory, at, seen, DIM, TILE_D), seen, scale)

    finish(out, partials, token * HEADS + head, head < HEADS, sums, DIM)


def attend(
    launch: Launcher,
    out: Tensor,
    queries: Tensor,
    keys: Tensor,
    ring: Tensor,
    cache: Entries | None,
    chosen: Tensor | None,
    heads: Heads,
    batch: Batch,
    scratch: Tensor | None,
) -> None:
    """Without `scratch`, there is no split-KV."""
    assert heads.window
    (size, dim), table, is_16_bit = ring.shape[1:], batch.state.block_table, queries.itemsize == 2
    tile_h, tile_k = 32 if is_16_bit and heads.count > 16 else 16, 32 if is_16_bit else 16
    programs, most = len(out) * tiles(heads.count, tile_h), 0 if chosen is None else chosen.shape[1]
    splits = 1 if scratch is None else count_splits(launch, programs)
    if cache is None or chosen is not None:
        splits = min(splits, tiles(heads.window, tile_k) + tiles(most, tile_k))
    # Two tiles of entries are in flight if each load in the chain to them has two stages.
    stages = 5 if chosen is None else 7
    launch(
        attend_compressed_kernel,
        (programs, 1, splits),
        *(out, scratch, queries, keys, ring, ring.stride(0)),
        *((cache.memory, cache.memory.stride(0)) if cache else (None, 0)),
        *(chosen, most, table, table.shape[1], batch.rows, batch.positions),
        *(heads.sinks, heads.scale * LOG2_E.value),
        HEADS=heads.count,
        DIM=dim,
        WINDOW=heads.window,
        SIZE=size,
        STRIDE=cache.stride if cache else None,
        LARGEST=torch.finfo(ring.dtype).max,
        TILE_H=tile_h,
        TILE_K=tile_k,
        TILE_D=padded(dim),
        num_warps=8,
        num_stages=stages if is_16_bit else 1,
    )
    merge(launch, out, scratch, splits, dim)
