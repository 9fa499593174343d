"""Log-probabilities and ranks from raw logits.

`weigh_kernel` reduces each chunk of a row. `rank_kernel` then holds the maxima of the row's
stretches, and reads one stretch for each of the likeliest tokens. logits.py defines chunks and
stretches.
"""

import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.gpu.launcher import Launcher, padded, tiles
from tailrace.kernels.gpu.logits import (
    CHUNK,
    INFINITY,
    LOWEST,
    STRETCH,
    STRETCHES,
    Scratch,
    best_of,
    read_chunk,
)


@triton.jit(do_not_specialize=["targets", "tops"])
def weigh_kernel(
    bests: tl.tensor,
    masses: tl.tensor,
    aboves: tl.tensor,
    maxima: tl.tensor,
    logits: tl.tensor,
    targets: tl.tensor,
    tops: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
) -> None:
    i = tl.program_id(0)
    if tl.load(tops + i) >= 0:
        at, row = i * tl.num_programs(1) + tl.program_id(1), logits + i.to(tl.int64) * WIDTH
        tokens, x = read_chunk(row, WIDTH)
        best, ranked = tl.max(x), tl.where(tokens < VOCAB, x, -INFINITY)
        target = tl.load(row + tl.maximum(tl.load(targets + i), 0))
        tl.store(bests + at, best)
        tl.store(masses + at, tl.sum(tl.exp(x - tl.maximum(best, LOWEST))))
        tl.store(aboves + at, tl.sum((ranked > target).to(tl.int32)))
        tl.store(maxima + at * STRETCHES + tl.arange(0, STRETCHES), tl.max(ranked, 1))


@triton.jit(do_not_specialize=["out", "stride", "targets", "tops"])
def rank_kernel(
    out: tl.tensor,
    stride: tl.tensor,
    bests: tl.tensor,
    masses: tl.tensor,
    aboves: tl.tensor,
    maxima: tl.tensor,
    logits: tl.tensor,
    targets: tl.tensor,
    tops: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    i = tl.program_id(0)
    wanted = tl.load(tops + i)
    if wanted >= 0:
        row, own = logits + i.to(tl.int64) * WIDTH, out + i.to(tl.int64) * stride
        chunk, stretch = tl.arange(0, TILE), tl.arange(0, TILE * STRETCHES)
        best = tl.load(bests + i * CHUNKS + chunk, chunk < CHUNKS, -INFINITY)
        mass = tl.load(masses + i * CHUNKS + chunk, chunk < CHUNKS, 0.0)
        top = tl.max(best)
        log_total = tl.log(tl.sum(mass * tl.exp(best - top)))
        tl.store(own, tl.load(row + tl.maximum(tl.load(targets + i), 0)) - top - log_total)
        tl.store(own + 1, 1.0 + tl.sum(tl.load(aboves + i * CHUNKS + chunk, chunk < CHUNKS, 0)))

        # For each stretch, its best logit that has not been listed yet.
        left = tl.load(
            maxima + i * CHUNKS * STRETCHES + stretch, stretch < CHUNKS * STRETCHES, -INFINITY
        )
        value, token = top, tl.full((), -1, tl.int32)
        for place in range(wanted):
            _, found = best_of(left, stretch)
            tokens = found * STRETCH + tl.arange(0, STRETCH)
            x = tl.load(row + tokens, tokens < VOCAB, -INFINITY)
            x = tl.where((x < value) | (x == value) & (tokens > token), x, -INFINITY)
            value, token = best_of(x, tokens)
            left = tl.where(stretch == found, tl.max(tl.where(tokens == token, -INFINITY, x)), left)
            tl.store(own + 2 + 2 * place, token.to(tl.float32))
            tl.store(own + 3 + 2 * place, value - top - log_total)


def rank(
    launch: Launcher,
    out: Tensor,
    logits: Tensor,
    vocab: int,
    targets: Tensor,
    tops: Tensor,
    scratch: Scratch,
) -> None:
    count, width = logits.shape
    chunks = tiles(width, CHUNK.value)
    shared = (scratch.bests, scratch.masses, scratch.winners, scratch.maxima, logits, targets, tops)
    launch(weigh_kernel, (count, chunks), *shared, WIDTH=width, VOCAB=vocab)
    launch(
        rank_kernel,
        (count,),
        *(out, out.shape[1], *shared),
        WIDTH=width,
        VOCAB=vocab,
        CHUNKS=chunks,
        TILE=padded(chunks),
        num_warps=8,
    )
