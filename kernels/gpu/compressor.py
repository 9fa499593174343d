"""Pools groups of tokens into entries, in one launch with a program for each token.

A group that needs no state is pooled by the program of its last token. The program of a run's first
token pools the one or two groups that continue from the row's state, and then writes the new state.
No other program touches the state, so there is no race.

A row's state is [top, total, sum] by [next group if they overlap, own group] by channel. An empty
group is all zeros, so the state stays finite.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.compressed import Compressor, Entries
from tailrace.kernels.gpu.cache import finite
from tailrace.kernels.gpu.launcher import Launcher, padded
from tailrace.kernels.gpu.recent import rotate_pairs
from tailrace.kernels.gpu.recurrence import end_of_run
from tailrace.kernels.gpu.rowwise import BLOCK_SIZE, PADDING_ROW
from tailrace.kernels.interface import Batch


@triton.jit
def find_entries(
    blocks: tl.tensor,
    block_stride: tl.tensor,
    entries: tl.tensor,
    present: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Where entries start in `Entries.memory`. `blocks` is their row of the block table."""
    last = entries * STRIDE + (STRIDE - 1)
    block = tl.load(blocks + last // BLOCK_SIZE, present, 0).to(tl.int64)
    return block * block_stride + last % BLOCK_SIZE // STRIDE * WIDTH


@triton.jit
def _pool(
    sources: tl.tuple,
    group: tl.tensor,
    end: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A group's top, total and sum over the positions below `end`.

    `x` is indexed by position, from `start` on. The state stands for the positions before that.
    """
    x, x_stride, biases, state, start = sources
    SPAN: tl.constexpr = (1 + OVERLAP) * WIDTH
    i, first = tl.arange(0, TILE), tl.maximum(group - OVERLAP, 0) * STRIDE
    saved = (i < WIDTH) & (start > 0) & (group - OVERLAP <= start // STRIDE)
    state += (start // STRIDE + OVERLAP - group) * WIDTH + i
    total, weighted = tl.load(state + SPAN, saved, 0.0), tl.load(state + 2 * SPAN, saved, 0.0)
    top = tl.where(total == 0, float("-inf"), tl.load(state, saved, 0.0))
    for p in tl.range(tl.maximum(first, start), end, num_stages=4):
        column = tl.where(p >= group * STRIDE, OVERLAP * WIDTH, 0) + i
        own_input = x + tl.cast(p, tl.int64) * x_stride + column
        value, score = tl.load(own_input, i < WIDTH, 0.0), tl.load(own_input + SPAN, i < WIDTH, 0.0)
        score += tl.load(biases + p % STRIDE * SPAN + column, i < WIDTH, 0.0)
        new = tl.maximum(top, score)
        old, own = tl.exp(top - new), tl.exp(score - new)
        top, total, weighted = new, total * old + own, weighted * old + own * value
    return tl.where(total == 0, 0.0, top), total, weighted


@triton.jit
def _keep(state: tl.tensor, sums: tl.tuple, WIDTH: tl.constexpr, SPAN: tl.constexpr) -> None:
    for part in tl.static_range(3):
        i = tl.arange(0, sums[part].shape[0])
        tl.store(state + part * SPAN + i, sums[part], i < WIDTH)


@triton.jit(do_not_specialize=["table_width", "rows", "positions", "tokens", "keeps"])
def compress_kernel(
    memory: tl.tensor,
    block_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    state: tl.tensor,
    state_stride: tl.tensor,
    biases: tl.tensor,
    gain: tl.tensor,
    rope: tl.tensor,
    eps: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.tensor,
    lengths: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    keeps: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
    ROTATED: tl.constexpr,
    LARGEST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    REACH: tl.constexpr = (1 + OVERLAP) * STRIDE
    token = tl.program_id(0)
    row, position = tl.load(rows + token), tl.load(positions + token)
    leads = tl.load(rows + token - 1, token > 0, -1) != row
    needs_no_state = tl.load(rows + token - REACH, token >= REACH, -1) == row
    if (row == PADDING_ROW) | ~(leads | needs_no_state & (position % STRIDE == STRIDE - 1)):
        return
    start, end = position - REACH, position + 1
    if leads:
        start, end = position, position + end_of_run(rows, token, row, tokens) - token
    state += row.to(tl.int64) * state_stride
    sources = x + (token - position).to(tl.int64) * x_stride, x_stride, biases, state, start

    if memory is not None:
        i, pair = tl.arange(0, TILE), tl.arange(0, TILE // 2)[None, :] - (WIDTH - ROTATED) // 2
        turns = (pair >= 0) & (pair < ROTATED // 2)
        blocks, first = block_table + row.to(tl.int64) * table_width, position // STRIDE
        for group in range(first, tl.minimum(first + 1 + OVERLAP, end // STRIDE)):
            _, total, weighted = _pool(
                sources, group, (group + 1) * STRIDE, STRIDE, WIDTH, OVERLAP, TILE
            )
            entry = tl.where(i < WIDTH, weighted / total, 0.0)
            entry *= tl.rsqrt(tl.sum(entry * entry) / WIDTH + eps)
            entry *= tl.load(gain + i, i < WIDTH, 0.0)
            angles = rope + tl.cast(group, tl.int64) * (STRIDE * ROTATED) + pair
            cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + ROTATED // 2, turns, 0.0)
            rotated = finite(rotate_pairs(entry[None, :], cos, sin), LARGEST)
            at = find_entries(blocks, block_stride, group, row != PADDING_ROW, STRIDE, WIDTH)
            tl.store(memory + at + i[None, :], rotated, i[None, :] < WIDTH)

    end = tl.minimum(end, tl.load(lengths + row))
    if leads & (keeps != 0) & (end > start):
        own = _pool(sources, end // STRIDE, end, STRIDE, WIDTH, OVERLAP, TILE)
        if OVERLAP:
            following = _pool(sources, end // STRIDE + 1, end, STRIDE, WIDTH, OVERLAP, TILE)
        tl.debug_barrier()  # Every thread must have read the old state.
        _keep(state + OVERLAP * WIDTH, own, WIDTH, (1 + OVERLAP) * WIDTH)
        if OVERLAP:
            _keep(state, following, WIDTH, 2 * WIDTH)


def compress(
    launch: Launcher,
    cache: Entries | None,
    x: Tensor,
    state: Tensor,
    rule: Compressor,
    batch: Batch,
    keep: bool,
) -> None:
    table, width = batch.state.block_table, len(rule.gain)
    launch(
        compress_kernel,
        (len(x),),
        *((cache.memory, cache.memory.stride(0)) if cache else (None, 0)),
        *(x, x.stride(0), state, state.stride(0), rule.biases, rule.gain, rule.rope),
        *(float(rule.eps), table, table.shape[1], batch.state.lengths),
        *(batch.rows, batch.positions, len(x), int(keep)),
        STRIDE=rule.stride,
        WIDTH=width,
        OVERLAP=int(rule.overlaps),
        ROTATED=rule.rope.shape[1],
        LARGEST=torch.finfo(cache.memory.dtype).max if cache else None,
        TILE=padded(width),
        num_warps=max(1, min(8, padded(width) // 128)),
        enable_fp_fusion=False,  # Each copy of the recurrence must round alike.
    )
