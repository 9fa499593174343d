"""The sampler: the argmax of the filtered logits plus Gumbel noise, with no sort.

A row is cut into chunks, one for each program, and `scan` finds each chunk's best logit. A greedy
batch goes straight on to `choose`. Otherwise `cutoff` turns top-k, top-p and min-p into one floor
for each row, and `perturb` finds each chunk's best noisy score above that floor.

`cutoff` has one program for a row, so it can't afford to read the row many times. It works from the
maxima of short stretches of logits, and reads only the stretches that can reach the floor.
"""

from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels import interface
from tailrace.kernels.gpu.launcher import Launcher, padded, tiles
from tailrace.kernels.gpu.rowwise import PADDING_ROW
from tailrace.kernels.interface import Batch

_STRETCH = tl.constexpr(32)
_STRETCHES = tl.constexpr(64)  # In a chunk, and in a tile of candidates.
_CHUNK = tl.constexpr(_STRETCH.value * _STRETCHES.value)
_NO_TOKEN = tl.constexpr(interface.NO_TOKEN)
_INFINITY = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_COLDEST = tl.constexpr(1e-30)  # Above the subnormals, which a GPU may take for zero.


@dataclass(frozen=True, slots=True)
class Scratch:
    bests: Tensor  # [rows, chunks]: the best logit, or later the best noisy score
    winners: Tensor  # [rows, chunks]: its token
    masses: Tensor  # [rows, chunks]: the chunk's weight, where its best logit weighs 1
    maxima: Tensor  # [rows, stretches]
    candidates: Tensor  # [rows, stretches]: the stretches that can reach the floor
    bounds: Tensor  # [rows, 2]: the floor, and the top logit

    @classmethod
    def allocate(cls, rows: int, vocab: int, device: torch.device) -> Self:
        chunks = tiles(vocab, _CHUNK.value)
        stretches = chunks * _STRETCHES.value
        real, index = torch.float32, torch.int32
        columns = [(chunks, real), (chunks, index), (chunks, real)]
        columns += [(stretches, real), (stretches, index), (2, real)]
        return cls(*(torch.zeros(rows, n, dtype=dtype, device=device) for n, dtype in columns))

    def holds(self, rows: int, vocab: int) -> bool:
        return rows <= len(self.bests) and tiles(vocab, _CHUNK.value) <= self.bests.shape[1]


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@triton.jit
def gumbel_noise(stream: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The function of kernels/reference/sampler.py."""
    first = _mix(stream.to(tl.uint32) ^ _mix(position.to(tl.uint32) + 0x9E3779B9))
    second = _mix((stream >> 32).to(tl.uint32) + first)
    bits = _mix(_mix(tokens.to(tl.uint32) ^ first) + second)
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # Small u makes the winners, so -log(1 - u) must not round it away: it is 2 atanh(s).
    s = u / (2 - u)
    t = s * s
    series = s * (2 + t * (2 / 3 + t * (2 / 5 + t * (2 / 7 + t * (2 / 9)))))
    return -tl.log(tl.where(u < 0.25, series, -tl.log(1 - u)))


@triton.jit
def _chunk(logits: tl.tensor, WIDTH: tl.constexpr, VOCAB: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's tokens and logits, [stretches, stretch]. NaN counts as infinity."""
    stretch = tl.program_id(1) * _STRETCHES + tl.arange(0, _STRETCHES)
    tokens = stretch[:, None] * _STRETCH + tl.arange(0, _STRETCH)[None, :]
    x = tl.load(logits + tl.program_id(0).to(tl.int64) * WIDTH + tokens, tokens < VOCAB, -_INFINITY)
    return tokens, tl.where(x == x, x, _INFINITY)


@triton.jit
def _best(scores: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Ties go to the lowest token."""
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, 2**31 - 1))


@triton.jit
def _weight(x: tl.tensor, top: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.exp((x - top) / tl.maximum(temperature, _COLDEST))


@triton.jit(do_not_specialize=["picks", "rows"])
def scan_kernel(
    bests: tl.tensor,
    winners: tl.tensor,
    masses: tl.tensor,
    maxima: tl.tensor,
    logits: tl.tensor,
    picks: tl.tensor,
    rows: tl.tensor,
    temperatures: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
) -> None:
    at = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tokens, x = _chunk(logits, WIDTH, VOCAB)
    best, winner = _best(x, tokens)
    tl.store(bests + at, best)
    tl.store(winners + at, winner)
    if temperatures is not None:
        temperature = tl.load(temperatures + tl.load(rows + tl.load(picks + tl.program_id(0))))
        tl.store(masses + at, tl.sum(_weight(x, tl.maximum(best, _LOWEST), temperature)))
        tl.store(maxima + at * _STRETCHES + tl.arange(0, _STRETCHES), tl.max(x, 1))


@triton.jit
def _rank(x: tl.tensor) -> tl.tensor:
    """Maps floats to integers in the same order."""
    bits = x.to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64)


@triton.jit
def _unrank(rank: tl.tensor) -> tl.tensor:
    bits = rank.to(tl.int32)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _total(
    row: tl.tuple, floor: tl.tensor, WEIGHTED: tl.constexpr, VOCAB: tl.constexpr
) -> tl.tensor:
    """The number, or the weight, of the candidates' logits at or above `floor`."""
    logits, candidates, count, top, temperature = row
    total = tl.zeros((_STRETCHES, _STRETCH), tl.float32)
    for first in range(0, count, _STRETCHES):
        i = first + tl.arange(0, _STRETCHES)
        stretch = tl.load(candidates + i, i < count, 0)
        tokens = stretch[:, None] * _STRETCH + tl.arange(0, _STRETCH)[None, :]
        x = tl.load(logits + tokens, (i < count)[:, None] & (tokens < VOCAB), -_INFINITY)
        total += tl.where(x >= floor, _weight(x, top, temperature) if WEIGHTED else 1.0, 0.0)
    return tl.sum(total)


@triton.jit
def _highest_floor(
    row: tl.tuple,
    low: tl.tensor,
    high: tl.tensor,
    target: tl.tensor,
    WEIGHTED: tl.constexpr,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """The highest floor from `low` to `high` whose `_total` reaches `target`, by bisection."""
    enough, most = _rank(low), _rank(high)
    while enough < most:
        middle = (enough + most + 1) >> 1
        reached = _total(row, _unrank(middle), WEIGHTED, VOCAB) >= target
        enough, most = tl.where(reached, middle, enough), tl.where(reached, most, middle - 1)
    return _unrank(enough)


@triton.jit
def _below_kth_largest(values: tl.tensor, top: tl.tensor, k: tl.tensor) -> tl.tensor:
    """A floor that keeps at least k values, and no more than it must."""
    enough, most = _rank(tl.full((), _LOWEST, tl.float32)), _rank(top)
    while enough < most:
        middle = (enough + most + 1) >> 1
        kept = tl.sum((values >= _unrank(middle)).to(tl.int32))
        enough = tl.where(kept >= k, middle, enough)
        most = tl.where(kept > k, most, tl.where(kept == k, middle, middle - 1))
    return _unrank(enough)


@triton.jit(do_not_specialize=["picks", "rows"])
def cutoff_kernel(
    bounds: tl.tensor,
    candidates: tl.tensor,
    bests: tl.tensor,
    masses: tl.tensor,
    maxima: tl.tensor,
    logits: tl.tensor,
    picks: tl.tensor,
    rows: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    i = tl.program_id(0)
    row = tl.load(rows + tl.load(picks + i))
    temperature, k = tl.load(temperatures + row), tl.load(top_ks + row)
    p, min_p = tl.load(top_ps + row), tl.load(min_ps + row)
    chunk = tl.arange(0, TILE)
    best = tl.load(bests + i * CHUNKS + chunk, chunk < CHUNKS, -_INFINITY)
    top = tl.max(best)
    floor = tl.full((), _LOWEST, tl.float32)
    by_k = (k > 0) & (k < VOCAB)

    if (temperature > 0) & (tl.abs(top) < _INFINITY) & (by_k | (p < 1)):
        stretch, base = tl.arange(0, TILE * _STRETCHES), i * CHUNKS * _STRETCHES
        highest = tl.load(maxima + base + stretch, stretch < CHUNKS * _STRETCHES, -_INFINITY)
        mass = tl.load(masses + i * CHUNKS + chunk, chunk < CHUNKS, 0.0)
        total = tl.sum(mass * _weight(best, top, temperature))
        if by_k:
            # The maxima are distinct logits, so the k-th logit is at least the k-th of them.
            floor = _below_kth_largest(highest, top, k)
        else:
            # All the tokens below this together weigh less than what the nucleus leaves out.
            floor = top + temperature * tl.log((1 - p) * total / (2 * VOCAB))

        reaches = (highest >= floor).to(tl.int32)
        tl.store(candidates + base + tl.cumsum(reaches, 0) - 1, stretch, reaches > 0)
        tl.debug_barrier()  # Each thread goes on to read what the others wrote.
        listed = (
            logits + i.to(tl.int64) * WIDTH,
            candidates + base,
            tl.sum(reaches),
            top,
            temperature,
        )
        if by_k:
            floor = _highest_floor(listed, floor, top, k.to(tl.float32), False, VOCAB)
            total = _total(listed, floor, True, VOCAB)
        if p < 1:
            floor = _highest_floor(listed, floor, top, p * total, True, VOCAB)

    if min_p > 0:
        floor = tl.maximum(floor, top + temperature * tl.log(min_p))
    tl.store(bounds + 2 * i, floor)
    tl.store(bounds + 2 * i + 1, top)


@triton.jit(do_not_specialize=["picks", "rows", "positions"])
def perturb_kernel(
    bests: tl.tensor,
    winners: tl.tensor,
    bounds: tl.tensor,
    logits: tl.tensor,
    picks: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    temperatures: tl.tensor,
    streams: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
) -> None:
    i = tl.program_id(0)
    at, pick = i * tl.num_programs(1) + tl.program_id(1), tl.load(picks + i)
    row = tl.load(rows + pick)
    temperature = tl.load(temperatures + row)
    floor, top = tl.load(bounds + 2 * i), tl.load(bounds + 2 * i + 1)
    if (temperature > 0) & (tl.abs(top) < _INFINITY):
        tokens, x = _chunk(logits, WIDTH, VOCAB)
        if tl.max(x) >= floor:
            noise = gumbel_noise(tl.load(streams + row), tl.load(positions + pick), tokens)
            scores = (x - top) / tl.maximum(temperature, _COLDEST) + noise
            best, winner = _best(tl.where(x >= floor, scores, -_INFINITY), tokens)
            tl.store(bests + at, best)
            tl.store(winners + at, winner)
        else:
            tl.store(bests + at, -_INFINITY)


@triton.jit(do_not_specialize=["picks", "rows"])
def choose_kernel(
    out: tl.tensor,
    last_tokens: tl.tensor,
    bests: tl.tensor,
    winners: tl.tensor,
    picks: tl.tensor,
    rows: tl.tensor,
    CHUNKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    i, chunk = tl.program_id(0), tl.arange(0, TILE)
    row = tl.load(rows + tl.load(picks + i))
    best, token = _best(
        tl.load(bests + i * CHUNKS + chunk, chunk < CHUNKS, -_INFINITY),
        tl.load(winners + i * CHUNKS + chunk, chunk < CHUNKS, 0),
    )
    token = tl.where(tl.abs(best) < _INFINITY, token, _NO_TOKEN)
    tl.store(out + i, token)
    tl.store(last_tokens + row, tl.maximum(token, 0), row != PADDING_ROW)


def sample(
    launch: Launcher,
    out: Tensor,
    logits: Tensor,
    vocab: int,
    batch: Batch,
    greedy: bool,
    scratch: Scratch,
) -> None:
    state, s = batch.state, scratch
    count, chunks = len(logits), tiles(vocab, _CHUNK.value)
    picked = batch.picks, batch.rows
    by_chunk = {"WIDTH": logits.shape[1], "VOCAB": vocab}
    by_row = {"CHUNKS": chunks, "TILE": padded(chunks)}
    launch(
        scan_kernel,
        (count, chunks),
        *(s.bests, s.winners, s.masses, s.maxima, logits, *picked),
        None if greedy else state.temperatures,
        **by_chunk,
    )
    if not greedy:
        launch(
            cutoff_kernel,
            (count,),
            *(s.bounds, s.candidates, s.bests, s.masses, s.maxima, logits, *picked),
            *(state.temperatures, state.top_ks, state.top_ps, state.min_ps),
            **by_chunk,
            **by_row,
            num_warps=8,
        )
        launch(
            perturb_kernel,
            (count, chunks),
            *(s.bests, s.winners, s.bounds, logits, *picked),
            *(batch.positions, state.temperatures, state.streams),
            **by_chunk,
        )
    launch(
        choose_kernel,
        (count,),
        out,
        state.last_tokens,
        s.bests,
        s.winners,
        *picked,
        **by_row,
        num_warps=1,
    )
