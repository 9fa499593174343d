"""Hyper-connections, which read and write a residual of several streams.

A connection's weight has few rows and very many inputs. So `project_streams_kernel` divides the
inputs into segments, each with its own programs, and `read_streams_kernel` adds their sums. The
segments are the same in every step, so a token's result is bit for bit independent of the batch.
The scratch is bounded, so a large step is processed a slice of tokens at a time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.gpu.elementwise import sigmoid
from tailrace.kernels.gpu.launcher import Launcher, padded, tiles
from tailrace.kernels.gpu.linear import product
from tailrace.kernels.streams import Connection

MAX_STREAMS = 8
_MOST_SEGMENTS, _SHORTEST_SEGMENT = 32, 512
_MOST_SUMS = 1 << 21  # Enough for 2,048 tokens of four streams.
_TILE_TOKENS, _TILE_INPUTS, _TILE_COLUMNS = 32, 32, 512


@triton.jit(do_not_specialize=["first_token", "tokens"])
def project_streams_kernel(
    sums: tl.tensor,
    streams: tl.tensor,
    weight: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    SEGMENT: tl.constexpr,
    TILE_T: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """`sums` is [tokens, segments, OUTPUTS + 1]: the products, and then the sum of squares."""
    t, segment = (tl.program_id(0) * TILE_T + tl.arange(0, TILE_T))[:, None], tl.program_id(1)
    n = tl.arange(0, TILE_N)[None, :]
    streams += (first_token + t).to(tl.int64) * WIDTH
    total, squares = tl.zeros((TILE_T, TILE_N), tl.float32), tl.zeros((TILE_T, TILE_K), tl.float32)
    for tile in range(tl.cdiv(SEGMENT if SEGMENT < WIDTH else WIDTH, TILE_K)):
        k = segment * SEGMENT + tile * TILE_K + tl.arange(0, TILE_K)
        x = tl.load(streams + k[None, :], (t < tokens) & (k[None, :] < WIDTH), 0.0)
        w = tl.load(weight + n * WIDTH + k[:, None], (n < OUTPUTS) & (k[:, None] < WIDTH), 0.0)
        total, squares = product(x, w, total), tl.fma(x, x, squares)
    sums += (t * tl.num_programs(1) + segment) * (OUTPUTS + 1)
    tl.store(sums + n, total, (t < tokens) & (n < OUTPUTS))
    tl.store(sums + OUTPUTS, tl.sum(squares, 1)[:, None], t < tokens)


@triton.jit
def _logits(sources: tl.tuple, n: tl.tensor, present: tl.tensor) -> tl.tensor:
    """z[n], for any two-dimensional `n`."""
    sums, has_segment, inverse_rms, scales, biases = sources
    wanted = has_segment[:, None, None] & present[None, :, :]
    total = tl.sum(tl.load(sums[:, None, None] + n[None, :, :], wanted, 0.0), 0) * inverse_rms
    return total * tl.load(scales + n, present, 0.0) + tl.load(biases + n, present, 0.0)


@triton.jit
def _sinkhorn(
    z: tl.tensor, inside: tl.tensor, eps: tl.tensor, ITERATIONS: tl.constexpr
) -> tl.tensor:
    z = tl.where(inside, z, float("-inf"))
    comb = tl.exp(z - tl.max(z, 1)[:, None])
    comb = tl.where(inside, comb / tl.sum(comb, 1)[:, None] + eps, 0.0)
    comb = tl.where(inside, comb / (tl.sum(comb, 0)[None, :] + eps), 0.0)
    for _ in range(ITERATIONS - 1):
        comb = tl.where(inside, comb / (tl.sum(comb, 1)[:, None] + eps), 0.0)
        comb = tl.where(inside, comb / (tl.sum(comb, 0)[None, :] + eps), 0.0)
    return comb


@triton.jit(do_not_specialize=["first_token"])
def read_streams_kernel(
    out: tl.tensor,
    gates: tl.tensor,
    streams: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    norm_eps: tl.tensor,
    eps: tl.tensor,
    first_token: tl.tensor,
    N: tl.constexpr,
    HIDDEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ITERATIONS: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_S: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A token has a program for each tile of `out`, and one more for its gates."""
    token, segment = first_token + tl.program_id(0).to(tl.int64), tl.arange(0, TILE_S)
    own = sums + (tl.program_id(0) * SEGMENTS + segment) * (OUTPUTS + 1)
    squares = tl.sum(tl.load(own + OUTPUTS, segment < SEGMENTS, 0.0))
    inverse_rms = tl.rsqrt(squares / (N * HIDDEN) + norm_eps)
    if tl.program_id(1) * TILE < HIDDEN:
        column, total = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.zeros((TILE,), tl.float32)
        # With a tensor of all of `pre`, the compiler loads the sums again for every column.
        for n in tl.static_range(N):
            z = tl.sum(tl.load(own + n, segment < SEGMENTS, 0.0)) * inverse_rms
            pre = sigmoid(z * tl.load(scales + n) + tl.load(biases + n)) + eps
            total += pre * tl.load(
                streams + (token * N + n) * HIDDEN + column, column < HIDDEN, 0.0
            )
        tl.store(out + token * HIDDEN + column, total, column < HIDDEN)
    elif gates is not None:
        sources = own, segment < SEGMENTS, inverse_rms, scales, biases
        i, j = tl.arange(0, TILE_N)[:, None], tl.arange(0, TILE_N)[None, :]
        target, square = gates + token * (N + N * N), (i < N) & (j < N)
        tl.store(target + j, 2 * sigmoid(_logits(sources, N + j, j < N)), j < N)
        comb = _sinkhorn(_logits(sources, 2 * N + i * N + j, square), square, eps, ITERATIONS)
        tl.store(target + N + i * N + j, comb, square)


def allocate_sums(tokens: int, device: torch.device) -> Tensor:
    each = _MOST_SEGMENTS * ((2 + MAX_STREAMS) * MAX_STREAMS + 1)
    return torch.zeros(min(tokens * each, _MOST_SUMS), dtype=torch.float32, device=device)


def read(
    launch: Launcher,
    out: Tensor,
    gates: Tensor | None,
    streams: Tensor,
    rule: Connection,
    sums: Tensor,
) -> None:
    (outputs, width), hidden = rule.weight.shape, out.shape[1]
    segment = tiles(width, _MOST_SEGMENTS * _SHORTEST_SEGMENT) * _SHORTEST_SEGMENT
    segments = tiles(width, segment)
    step = len(sums) // (segments * (outputs + 1))
    for first in range(0, len(out), step):
        tokens = min(step, len(out) - first)
        launch(
            project_streams_kernel,
            (tiles(tokens, _TILE_TOKENS), segments),
            *(sums, streams, rule.weight, first, tokens),
            OUTPUTS=outputs,
            WIDTH=width,
            SEGMENT=segment,
            TILE_T=_TILE_TOKENS,
            TILE_N=padded(outputs),
            TILE_K=_TILE_INPUTS,
            num_stages=5,
        )
        launch(
            read_streams_kernel,
            (tokens, tiles(hidden, _TILE_COLUMNS) + (gates is not None)),
            *(out, gates, streams, sums, rule.scales, rule.biases),
            *(float(rule.norm_eps), float(rule.eps), first),
            N=width // hidden,
            HIDDEN=hidden,
            OUTPUTS=outputs,
            SEGMENTS=segments,
            ITERATIONS=rule.iterations,
            TILE_N=triton.next_power_of_2(width // hidden),
            TILE_S=triton.next_power_of_2(segments),
            TILE=_TILE_COLUMNS,
            num_warps=1,  # Sinkhorn's many small sums then need no shared memory and no barrier.
            enable_fp_fusion=False,  # Threads that hold the same sum must round it alike.
        )


@triton.jit
def write_streams_kernel(
    streams: tl.tensor,
    delta: tl.tensor,
    gates: tl.tensor,
    N: tl.constexpr,
    HIDDEN: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, j = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_N)[:, None]
    column = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    streams += token * N * HIDDEN + column
    gates += token * (N + N * N) + j
    added = tl.load(delta + token * HIDDEN + column, column < HIDDEN, 0.0).to(tl.float32)
    total = tl.load(gates, j < N, 0.0) * added
    for i in tl.static_range(N):
        stream = tl.load(streams + i * HIDDEN, column < HIDDEN, 0.0)
        total += tl.load(gates + N + i * N, j < N, 0.0) * stream
    tl.debug_barrier()  # Every thread must have read the old streams.
    tl.store(streams + j * HIDDEN, total, (j < N) & (column < HIDDEN))


def write(launch: Launcher, streams: Tensor, delta: Tensor, gates: Tensor) -> None:
    tokens, hidden = delta.shape
    launch(
        write_streams_kernel,
        (tokens, tiles(hidden, _TILE_COLUMNS)),
        *(streams, delta, gates),
        N=streams.shape[1] // hidden,
        HIDDEN=hidden,
        TILE_N=triton.next_power_of_2(streams.shape[1] // hidden),
        TILE=_TILE_COLUMNS,
    )
