"""Gated delta nets and Mamba-2, as one kernel. A row's state is [heads, key_dim, value_dim].

Both decay a head's state, add the outer product of a key and an update, and read it with a query.
Mamba-2 calls the key B, the query C and the value x.

The columns of a state are independent. A program is one warp, which keeps a few columns in its
registers and walks along a run of tokens. It works only if its token starts a run.

A layer has one compiled variant, whether a call writes outputs, keeps the state or does both, and
wherever its inputs lie. So every token runs the very same instructions.
"""

import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.gpu.elementwise import sigmoid, softplus
from tailrace.kernels.gpu.launcher import Launcher, padded, tiles
from tailrace.kernels.gpu.rowwise import PADDING_ROW
from tailrace.kernels.interface import Batch
from tailrace.kernels.recurrent import DeltaRule, StateSpace

MAX_KEY_DIM = 256
_TILE_STATE = 2048  # 64 registers for each thread.
_TILE_SEARCH = tl.constexpr(256)


@triton.jit
def end_of_run(rows: tl.tensor, start: tl.tensor, row: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    end = start + 1
    while tl.load(rows + end, end < tokens, -1) == row:
        t = end + tl.arange(0, _TILE_SEARCH)
        end = tl.min(tl.where(tl.load(rows + t, t < tokens, -1) == row, end + _TILE_SEARCH, t))
    return end


@triton.jit
def _read_token(
    x: tl.tensor, gates: tl.tensor, columns: tl.tuple, has_key: tl.tensor, has_value: tl.tensor
) -> tuple[tl.tensor, ...]:
    queries, keys, values, strength, step = columns
    return (
        tl.load(x + queries, has_key, 0.0),
        tl.load(x + keys, has_key, 0.0),
        tl.load(x + values, has_value, 0.0),
        tl.load(gates + strength),
        tl.load(gates + step),
    )


@triton.jit(
    do_not_specialize=[
        "out",
        "out_stride",
        "x",
        "x_stride",
        "gates",
        "gates_stride",
        "rows",
        "positions",
        "tokens",
        "writes",
        "keeps",
    ]
)
def recur_kernel(
    out: tl.tensor,
    out_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    state: tl.tensor,
    state_stride: tl.tensor,
    lengths: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    writes: tl.tensor,
    keeps: tl.tensor,
    rates: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor,
    least_step: tl.tensor,
    most_step: tl.tensor,
    DELTA: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_V: tl.constexpr,
) -> None:
    # A token's programs are neighbours, so a long run's all start before the idle ones after it.
    TILES: tl.constexpr = (VALUE_DIM + TILE_V - 1) // TILE_V
    start, head = tl.program_id(0) // (HEADS * TILES), tl.program_id(0) // TILES % HEADS
    i, j = tl.arange(0, TILE_K), tl.program_id(0) % TILES * TILE_V + tl.arange(0, TILE_V)
    has_key, has_value = i < KEY_DIM, j < VALUE_DIM
    out += start.to(tl.int64) * out_stride + head * VALUE_DIM
    row = tl.load(rows + start)
    if row == PADDING_ROW:
        tl.store(out + j, 0.0, has_value & (writes != 0))
        return
    if tl.load(rows + start - 1, start > 0, -1) == row:
        return

    position, end = tl.load(positions + start), end_of_run(rows, start, row, tokens)
    kept_end = tl.where(keeps != 0, tl.minimum(end, start + tl.load(lengths + row) - position), 0)
    end = tl.where(writes != 0, end, kept_end)
    state += row.to(tl.int64) * state_stride + head * KEY_DIM * VALUE_DIM
    cells, has_cell = i[:, None] * VALUE_DIM + j[None, :], has_key[:, None] & has_value[None, :]
    s = tl.load(state + cells, has_cell & (position > 0), 0.0)

    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    key, value = head // (HEADS // KEY_HEADS) * KEY_DIM + i, head * VALUE_DIM + j
    if DELTA:
        columns = key, KEYS + key, 2 * KEYS + value, head, HEADS + head
    else:
        columns = HEADS * VALUE_DIM + KEYS + key, HEADS * VALUE_DIM + key, value, head, head
        skip = tl.load(skips + head)
    rate, step_bias = tl.load(rates + head), tl.load(step_biases + head)
    x += start.to(tl.int64) * x_stride
    gates += start.to(tl.int64) * gates_stride
    upcoming = _read_token(x, gates, columns, has_key, has_value)
    for t in range(start, end):
        q, k, v, strength, step = upcoming
        # The next token's loads are in flight during this one's arithmetic.
        x += tl.where(t + 1 < end, x_stride, 0)
        gates += tl.where(t + 1 < end, gates_stride, 0)
        upcoming = _read_token(x, gates, columns, has_key, has_value)

        q, k, v = q.to(tl.float32), k.to(tl.float32), v.to(tl.float32)
        step = softplus(step + step_bias)
        if DELTA:
            # Scaling the sums costs less than scaling the key and the query to unit length.
            key_scale = tl.rsqrt(tl.sum(k * k) + 1e-6)
            s *= tl.exp(-rate * step)
            recalled = tl.sum(s * k[:, None], 0) * key_scale
            s += k[:, None] * ((v - recalled) * (sigmoid(strength) * key_scale))[None, :]
            y = tl.sum(s * q[:, None], 0) * tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_DIM)
        else:
            step = tl.where(step < least_step, least_step, step)
            step = tl.where(step > most_step, most_step, step)
            s = s * tl.exp(-rate * step) + k[:, None] * (v * step)[None, :]
            y = tl.sum(s * q[:, None], 0) + skip * v
        tl.store(out + j, y, has_value & (writes != 0))
        out += out_stride
        if t + 1 == kept_end:
            tl.store(state + cells, s, has_cell)


def recur(
    launch: Launcher,
    out: Tensor | None,
    x: Tensor,
    gates: Tensor,
    state: Tensor,
    rule: DeltaRule | StateSpace,
    batch: Batch,
    keep: bool,
) -> None:
    """`delta_rule` or `scan`, by the type of `rule`."""
    mamba: tuple[object, ...] = None, None, None
    if isinstance(rule, DeltaRule):
        sizes = rule.key_heads, rule.value_heads, rule.key_dim, rule.value_dim
    else:
        sizes = rule.groups, rule.heads, rule.state_dim, rule.head_dim
        mamba = rule.skips, *map(float, rule.step_limits)
    key_heads, heads, key_dim, value_dim = sizes
    tile_v = min(padded(value_dim), _TILE_STATE // padded(key_dim))
    target = x if out is None else out  # Without `out`, only its type matters.
    launch(
        recur_kernel,
        (len(x) * heads * tiles(value_dim, tile_v),),
        *(target, target.stride(0), x, x.stride(0), gates, gates.stride(0), state, state.stride(0)),
        *(batch.state.lengths, batch.rows, batch.positions, len(x)),
        *(int(out is not None), int(keep), rule.rates, rule.step_biases, *mamba),
        DELTA=isinstance(rule, DeltaRule),
        KEY_HEADS=key_heads,
        HEADS=heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        TILE_K=padded(key_dim),
        TILE_V=tile_v,
        num_warps=1,
    )
