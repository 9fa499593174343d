"""The indexer of sparse attention, which selects each token's top-k positions without sorting.

`score_kernel` scores every position, and `shortlist_kernel` keeps the best. Scores are stored as
unsigned integers in the same order, so that even NaN is ordered. The scratch is bounded, so a large
step is processed a slice of tokens at a time.

The keys are `Entries`. A cache with a key for every position is the case of a stride of 1.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.compressed import Entries
from tailrace.kernels.gpu.compressor import find_entries
from tailrace.kernels.gpu.latent import read_rows, read_vectors
from tailrace.kernels.gpu.launcher import Launcher, padded, tiles
from tailrace.kernels.gpu.linear import product
from tailrace.kernels.interface import BLOCK_SIZE, Batch

_MOST_SCORES = 1 << 26
_PROGRAMS_PER_MULTIPROCESSOR = 4
_FEWEST_SPLITS = 16  # One long context among many short ones must not be left to one program.
_TILE_KEYS = 64
_TILE_SCORES = 2048


@triton.jit(do_not_specialize=["rows", "positions", "table_width", "first_token", "most"])
def score_kernel(
    scores: tl.tensor,
    queries: tl.tensor,
    gains: tl.tensor,
    keys: tl.tensor,
    block_stride: tl.tensor,
    block_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    table_width: tl.tensor,
    first_token: tl.tensor,
    most: tl.tensor,
    BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_H: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_D: tl.constexpr,
) -> None:
    token = first_token + tl.program_id(0).to(tl.int64)
    count, start = (tl.load(positions + token) + 1) // STRIDE, tl.program_id(1) * TILE_K
    if (count <= most) | (count <= start):
        return
    head = tl.arange(0, TILE_H)
    q = tl.trans(read_rows(queries, token * HEADS + head, head < HEADS, DIM, TILE_D))
    gain = tl.load(gains + token * HEADS + head, head < HEADS, 0.0)
    blocks = block_table + tl.load(rows + token).to(tl.int64) * table_width
    own = scores + tl.program_id(0) * table_width * BLOCK
    for first in range(start, count, tl.num_programs(1) * TILE_K):
        key = first + tl.arange(0, TILE_K)
        at = find_entries(blocks, block_stride, key, key < count, STRIDE, DIM)
        k = read_vectors(keys, at, key < count, DIM, TILE_D)
        products = product(k.to(q.dtype), q, tl.zeros((TILE_K, TILE_H), tl.float32))
        score = tl.sum(tl.maximum(products, 0.0) * gain[None, :], 1)
        bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))  # +0 and -0 must tie.
        tl.store(own + key, bits ^ (bits >> 31 | -(2**31)), key < count)


@triton.jit
def _read(scores: tl.tensor, key: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(scores + key, key < count, 0).to(tl.uint32, bitcast=True)


@triton.jit
def _threshold(
    scores: tl.tensor, count: tl.tensor, wanted: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Radix select: returns the lowest kept score, and how many scores equal to it are kept."""
    floor, byte = tl.zeros((), tl.uint32), tl.arange(0, 256)
    for shift in tl.static_range(24, -8, -8):
        tally = tl.zeros((256,), tl.int32)
        for first in range(0, count, TILE):
            key = first + tl.arange(0, TILE)
            leading = _read(scores, key, count) >> shift
            undecided = (key < count) & (leading >> 8 == floor)
            tally += tl.histogram((leading & 255).to(tl.int32), 256, undecided)
        # This avoids a reverse scan, which has had bugs in compiled Triton that its interpreter
        # doesn't show.
        at_least = tl.sum(tally) - tl.cumsum(tally, 0) + tally
        found = tl.max(tl.where(at_least >= wanted, byte, 0))
        wanted -= tl.sum(tl.where(byte > found, tally, 0))
        floor = floor << 8 | found.to(tl.uint32)
    return floor, wanted


@triton.jit(do_not_specialize=["positions", "table_width", "first_token", "most"])
def shortlist_kernel(
    out: tl.tensor,
    scores: tl.tensor,
    positions: tl.tensor,
    table_width: tl.tensor,
    first_token: tl.tensor,
    most: tl.tensor,
    BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = first_token + tl.program_id(0).to(tl.int64)
    count, target = (tl.load(positions + token) + 1) // STRIDE, out + token * most
    if count <= most:
        for first in range(0, count, TILE):
            key = first + tl.arange(0, TILE)
            tl.store(target + key, key, key < count)
    else:
        own = scores + tl.program_id(0) * table_width * BLOCK
        floor, ties_left = _threshold(own, count, most, TILE)
        for first in range(0, count, TILE):
            key = first + tl.arange(0, TILE)
            score = _read(own, key, count)
            tied = ((key < count) & (score == floor)).to(tl.int32)
            kept = (score > floor) | (tied > 0) & (tl.cumsum(tied, 0) <= ties_left)
            tl.store(target + tl.cumsum(kept.to(tl.int32), 0) - 1, key, kept)
            target += tl.sum(kept.to(tl.int32))
            ties_left -= tl.sum(tied)


def allocate_scores(tokens: int, context: int, device: torch.device) -> Tensor:
    width = tiles(context, BLOCK_SIZE) * BLOCK_SIZE
    size = max(width, min(tokens * width, _MOST_SCORES))
    return torch.zeros(size, dtype=torch.int32, device=device)


def index(
    launch: Launcher,
    out: Tensor,
    queries: Tensor,
    gains: Tensor,
    keys: Entries,
    batch: Batch,
    scores: Tensor,
) -> None:
    """Each token takes one element of `scores` per key that the block table can address."""
    table, heads, (in_block, dim) = batch.state.block_table, gains.shape[1], keys.memory.shape[1:]
    context = table.shape[1] * in_block
    wanted = _PROGRAMS_PER_MULTIPROCESSOR * launch.device.multiprocessors
    step, is_16_bit = len(scores) // context, queries.itemsize == 2
    tile_k = _TILE_KEYS if is_16_bit else _TILE_KEYS // 2
    for first in range(0, len(out), step):
        tokens = min(step, len(out) - first)
        splits = min(tiles(context, 2 * tile_k), max(_FEWEST_SPLITS, wanted // tokens))
        shared = batch.positions, table.shape[1], first, out.shape[1]
        launch(
            score_kernel,
            (tokens, splits),
            *(
                scores,
                queries,
                gains,
                keys.memory,
                keys.memory.stride(0),
                table,
                batch.rows,
                *shared,
            ),
            BLOCK=in_block,
            STRIDE=keys.stride,
            HEADS=heads,
            DIM=dim,
            TILE_H=padded(heads),
            TILE_K=tile_k,
            TILE_D=padded(dim),
            num_stages=3 if is_16_bit else 1,
        )
        launch(
            shortlist_kernel,
            (tokens,),
            *(out, scores, *shared),
            BLOCK=in_block,
            STRIDE=keys.stride,
            TILE=_TILE_SCORES,
            num_warps=16,
        )
