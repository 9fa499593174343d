"""The recurrent kernels in plain torch, one token at a time."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface import PADDING_ROW, Batch
from tailrace.kernels.recurrent import Convolution, DeltaRule, StateSpace

Step = Callable[[Tensor, int], tuple[Tensor, Tensor]]
"""From the state and a token's index, to the next state and that token's output."""


def _recur(
    out: Tensor | None, state: Tensor, shape: tuple[int, ...], step: Step, batch: Batch, keep: bool
) -> None:
    rows, positions = batch.rows.tolist(), batch.positions.tolist()
    for row, run in itertools.groupby(range(len(rows)), rows.__getitem__):
        tokens, stored = list(run), state[row].view(shape)
        if row == PADDING_ROW:
            if out is not None:
                out[tokens] = 0
            continue
        current = stored.clone() if positions[tokens[0]] else torch.zeros_like(stored)
        for t in tokens:
            current, output = step(current, t)
            if out is not None:
                out[t] = output.flatten()
            if keep and positions[t] < batch.state.lengths[row]:
                stored.copy_(current)


def convolve(
    out: Tensor | None, x: Tensor, state: Tensor, conv: Convolution, batch: Batch, keep: bool
) -> None:
    taps, channels = conv.weight.shape

    def step(earlier: Tensor, t: int) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([earlier, x[t, None].float()])
        y = (inputs * conv.weight).sum(0) + (0 if conv.bias is None else conv.bias)
        return inputs[1:], functional.silu(y) if conv.silu else y

    _recur(out, state, (taps - 1, channels), step, batch, keep)


def delta_rule(
    out: Tensor | None,
    qkv: Tensor,
    gates: Tensor,
    state: Tensor,
    rule: DeltaRule,
    batch: Batch,
    keep: bool,
) -> None:
    heads, keys = rule.value_heads, rule.key_heads * rule.key_dim

    def unit(x: Tensor) -> Tensor:
        x = x.view(rule.key_heads, 1, -1).repeat_interleave(heads // rule.key_heads, 0)
        return x * (x.square().sum(-1, True) + 1e-6).rsqrt()

    def step(s: Tensor, t: int) -> tuple[Tensor, Tensor]:
        q, k, v = torch.split(qkv[t].float(), [keys, keys, heads * rule.value_dim])
        q, k, (b, a) = unit(q) * rule.key_dim**-0.5, unit(k), gates[t].view(2, heads)
        s = s * (-rule.rates * functional.softplus(a + rule.step_biases)).exp()[:, None, None]
        s = s + k.mT * ((v.view(heads, 1, -1) - k @ s) * b.sigmoid()[:, None, None])
        return s, q @ s

    _recur(out, state, (heads, rule.key_dim, rule.value_dim), step, batch, keep)


def scan(
    out: Tensor | None,
    xbc: Tensor,
    steps: Tensor,
    state: Tensor,
    space: StateSpace,
    batch: Batch,
    keep: bool,
) -> None:
    heads, shared = space.heads, space.groups * space.state_dim

    def by_head(x: Tensor) -> Tensor:
        return x.view(space.groups, 1, -1).repeat_interleave(heads // space.groups, 0)

    def step(s: Tensor, t: int) -> tuple[Tensor, Tensor]:
        x, b, c = torch.split(xbc[t].float(), [heads * space.head_dim, shared, shared])
        size = functional.softplus(steps[t] + space.step_biases).clamp(*space.step_limits)
        x, size = x.view(heads, 1, -1), size[:, None, None]
        s = s * (-space.rates[:, None, None] * size).exp() + by_head(b).mT * (x * size)
        return s, by_head(c) @ s + space.skips[:, None, None] * x

    _recur(out, state, (heads, space.state_dim, space.head_dim), step, batch, keep)
