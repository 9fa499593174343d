"""Checks, on the host, the experts that `route` chose and the positions that `index` chose.

Two scores that differ only by rounding may be ranked either way, and later results then differ by
far more than rounding. So a choice passes unless an unchosen candidate is better by more than a
margin.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.compressed import Entries
from tailrace.kernels.interface import BLOCK_SIZE, Batch, Routing
from tailrace.kernels.reference import routing

# Relative to the magnitude of a score's terms. The kernel and this check both work in float32, from
# the same inputs.
_ROUTING_MARGIN, _INDEX_MARGIN = 1e-5, 1e-4
_FLUSHED = 1e-36  # A GPU may flush a smaller score to zero.


def routing_is_valid(
    choices: Tensor, logits: Tensor, rule: Routing, ids: Tensor | None = None
) -> bool:
    if rule.table is not None:
        return choices.long().equal(routing.route(logits, choices.shape[1], rule, ids)[0])
    choices, (tokens, experts) = choices.long(), logits.shape
    if choices.min() < 0 or choices.max() >= experts:
        return False
    if rule.sqrt_softplus:
        scores, flushed = functional.softplus(logits).sqrt(), _FLUSHED**0.5
    else:
        scores, flushed = logits.sigmoid() if rule.sigmoid else logits.softmax(1), _FLUSHED
    bias = torch.zeros(experts) if rule.bias is None else rule.bias
    margin = _ROUTING_MARGIN * (scores + bias.abs()) + flushed
    low, high = scores + bias - margin, scores + bias + margin

    if rule.kept_groups < rule.groups:
        members = experts // rule.groups
        least, most = (x.view(tokens, -1, members).topk(2).values.sum(2) for x in (low, high))
        surely_kept = (most[:, None] >= least[..., None]).sum(2) <= rule.kept_groups
        surely_dropped = (least[:, None] > most[..., None]).sum(2) >= rule.kept_groups
        kept = surely_kept.scatter(1, choices // members, True)
        if (kept & surely_dropped).any() or (kept.sum(1) > rule.kept_groups).any():
            return False
        low = low.masked_fill(~kept.repeat_interleave(members, 1), -torch.inf)

    for choice in choices.T[..., None]:
        if not (high.gather(1, choice) >= low.amax(1, keepdim=True)).all():
            return False
        low, high = low.scatter(1, choice, -torch.inf), high.scatter(1, choice, torch.nan)
    return True


def weights_for(choices: Tensor, logits: Tensor, rule: Routing) -> Tensor:
    """The reference's routing weights for `choices`, which it is given as a table."""
    fixed = replace(rule, table=choices)
    return routing.route(logits, choices.shape[1], fixed, torch.arange(len(choices)))[1]


def indexing_is_valid(
    out: Tensor, queries: Tensor, gains: Tensor, keys: Tensor | Entries, batch: Batch
) -> bool:
    if isinstance(keys, Tensor):
        keys = Entries(keys.view(-1, BLOCK_SIZE, keys.shape[1]), 1)
    for t, count in enumerate(((batch.positions + 1) // keys.stride).tolist()):
        past, listed = torch.arange(count), out[t, :count]
        kept = torch.isin(past, listed)
        if not past[kept].equal(listed.long()):  # Positions must be visible, distinct and sorted.
            return False
        if kept.all():
            continue
        last = (past + 1) * keys.stride - 1
        blocks = batch.state.block_table[batch.rows[t], last // BLOCK_SIZE]
        seen = keys.memory[blocks, last % BLOCK_SIZE // keys.stride].float()
        products = queries[t].view(gains.shape[1], -1) @ seen.T
        scores, margin = gains[t] @ products.relu(), (gains[t].abs() @ products.abs()).max()
        if not scores[kept].min() >= scores[~kept].max() - _INDEX_MARGIN * margin:
            return False
    return True
