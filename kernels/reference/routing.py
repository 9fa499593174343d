"""The reference for MoE routing, which chooses experts by sorting."""

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface import Routing


def best(scores: Tensor, count: int) -> Tensor:
    """The indices of the top `count` along the last dimension, best first, with ties in order."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def route(
    logits: Tensor, active: int, rule: Routing, ids: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if rule.sqrt_softplus:
        scores = functional.softplus(logits).sqrt()
    else:
        scores = logits.sigmoid() if rule.sigmoid else logits.softmax(1)
    ranked = scores if rule.bias is None else scores + rule.bias
    if rule.kept_groups < rule.groups:
        groups = ranked.view(len(logits), rule.groups, -1)
        group_scores = groups.topk(2).values.sum(2)
        dropped = torch.ones_like(group_scores, dtype=torch.bool)
        dropped.scatter_(1, best(group_scores, rule.kept_groups), False)
        ranked = groups.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    choices = best(ranked, active)
    if rule.table is not None:
        assert ids is not None
        choices = rule.table[ids.clamp(0, len(rule.table) - 1)].long()
    weights = scores.gather(1, choices)
    if rule.normalized:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return choices, weights * rule.scale * (1 if rule.gains is None else rule.gains[choices])
