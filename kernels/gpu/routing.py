"""Chooses each token's experts. A program holds one token's scores, as [groups, members]."""

import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.gpu.elementwise import softplus
from tailrace.kernels.gpu.launcher import Launcher, padded
from tailrace.kernels.gpu.logits import INFINITY
from tailrace.kernels.interface import Routing


@triton.jit
def _comparable(x: tl.tensor) -> tl.tensor:
    return tl.where(x == x, x, -INFINITY)


@triton.jit
def _kept(ranked: tl.tensor, KEPT: tl.constexpr) -> tl.tensor:
    """Whether each group is among the KEPT best. Padding groups come last, so they lose ties."""
    group, member = tl.arange(0, ranked.shape[0]), tl.arange(0, ranked.shape[1])[None, :]
    best = tl.max(ranked, 1)
    leader = tl.min(tl.where(ranked == best[:, None], member, ranked.shape[1]), 1)
    worth = _comparable(best + tl.max(tl.where(member == leader[:, None], -INFINITY, ranked), 1))
    own, other = worth[:, None], worth[None, :]
    ahead = (other > own) | (other == own) & (group[None, :] < group[:, None])
    return tl.sum(ahead.to(tl.int32), 1) < KEPT


@triton.jit(do_not_specialize=["ids"])
def route_kernel(
    choices: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    table: tl.tensor,
    ids: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    SIGMOID: tl.constexpr,
    SQRT_SOFTPLUS: tl.constexpr,
    NORMALIZED: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE_MEMBERS: tl.constexpr,
    TILE_ACTIVE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, TILE_GROUPS)[:, None], tl.arange(0, TILE_MEMBERS)[None, :]
    free = (group < GROUPS) & (member < EXPERTS // GROUPS)
    expert = tl.where(free, group * (EXPERTS // GROUPS) + member, EXPERTS)
    x = tl.load(logits + token * EXPERTS + expert, free, -INFINITY)
    if SQRT_SOFTPLUS:
        scores = tl.sqrt(softplus(x))
    elif SIGMOID:
        scores = 1 / (1 + tl.exp(-x))
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    ranked = scores if bias is None else scores + tl.load(bias + expert, free, 0.0)
    ranked = tl.where(free, _comparable(ranked), -INFINITY)
    if KEPT < GROUPS:
        ranked = tl.where(_kept(ranked, KEPT)[:, None], ranked, -INFINITY)

    place, chosen = tl.arange(0, TILE_ACTIVE), tl.zeros((TILE_ACTIVE,), tl.float32)
    listed = tl.zeros((TILE_ACTIVE,), tl.int32)
    if table is not None:
        table += tl.minimum(tl.maximum(tl.load(ids + token), 0), VOCAB - 1) * ACTIVE
    for i in range(ACTIVE):
        if table is None:
            best = tl.max(tl.where(free, ranked, -INFINITY))
            choice = tl.min(tl.where(free & (ranked == best), expert, EXPERTS))
        else:
            choice = tl.load(table + i)
        listed = tl.where(place == i, choice, listed)
        chosen = tl.where(place == i, tl.sum(tl.where(expert == choice, scores, 0.0)), chosen)
        free &= expert != choice
    if NORMALIZED:
        chosen /= tl.sum(chosen) + 1e-20
    chosen *= scale
    if gains is not None:
        chosen *= tl.load(gains + listed)
    tl.store(choices + token * ACTIVE + place, listed, place < ACTIVE)
    tl.store(weights + token * ACTIVE + place, chosen, place < ACTIVE)


def route(
    launch: Launcher,
    choices: Tensor,
    weights: Tensor,
    logits: Tensor,
    rule: Routing,
    ids: Tensor | None,
) -> None:
    (tokens, experts), active = logits.shape, choices.shape[1]
    launch(
        route_kernel,
        (tokens,),
        *(choices, weights, logits, rule.bias, rule.gains, rule.table, ids, float(rule.scale)),
        VOCAB=None if rule.table is None else len(rule.table),
        EXPERTS=experts,
        ACTIVE=active,
        GROUPS=rule.groups,
        KEPT=rule.kept_groups,
        SIGMOID=rule.sigmoid,
        SQRT_SOFTPLUS=rule.sqrt_softplus,
        NORMALIZED=rule.normalized,
        TILE_GROUPS=triton.next_power_of_2(rule.groups),
        TILE_MEMBERS=padded(experts // rule.groups),
        TILE_ACTIVE=padded(active),
        num_warps=1,
        enable_fp_fusion=False,  # Threads that hold the same score must round it alike.
    )
