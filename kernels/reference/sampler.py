"""The reference sampler: Gumbel noise, penalties, and top-k, top-p and min-p by sorting."""

import math
from typing import TypeVar

import torch
from torch import Tensor

from tailrace.kernels.interface import BIASED, NO_TOKEN, PADDING_ROW, PENALIZED, Batch

_WORD = 0xFFFFFFFF
_Bits = TypeVar("_Bits", int, Tensor)


def _mix(x: _Bits) -> _Bits:
    x = (x ^ x >> 16) * 0x7FEB352D & _WORD
    x = (x ^ x >> 15) * 0x846CA68B & _WORD
    return x ^ x >> 16


def gumbel_noise(stream: int, position: int, vocab: int) -> Tensor:
    """The noise of every token id, for the successor of the token at `position`."""
    first = _mix(stream & _WORD ^ _mix(position + 0x9E3779B9 & _WORD))
    second = _mix((stream >> 32) + first & _WORD)
    bits = _mix(_mix(torch.arange(vocab) ^ first) + second & _WORD)
    uniform = (((bits >> 1).double() + 0.5) / 2**31).clamp_max(1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))


def adjusted(logits: Tensor, batch: Batch, pick: int, depth: int) -> Tensor:
    state, tables, ids = batch.state, batch.tables, torch.arange(len(logits))
    row, position = int(batch.rows[pick]), int(batch.positions[pick])
    if state.adjustments[row] & PENALIZED:
        repetition, frequency, presence = state.penalties[row]
        drafts = batch.tokens[pick + 1 - depth : pick + 1]
        counts = tables.counts[row] + 2 * (ids[:, None] == drafts).sum(1)
        seen, count = counts > 0, counts >> 1
        penalized = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(seen, penalized, logits) - (count > 0) * (frequency * count + presence)
    if state.adjustments[row] & BIASED:
        logits = logits + tables.biases[row]
    if position < state.masked_until[row]:
        mask = tables.masks[depth * len(state.lengths) + row]
        logits = logits.masked_fill(mask[ids // 32] >> ids % 32 & 1 == 0, -math.inf)
    return logits


def filtered(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Log-weights, with minus infinity for the tokens that the filters drop."""
    scores = (logits.double() - logits.max()) / temperature
    ranked = scores.sort(descending=True).values
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        probabilities = ranked.softmax(0)
        ranked = ranked[: max(1, int((probabilities.cumsum(0) - probabilities < top_p).sum()))]
    floor = max(float(ranked[-1]), math.log(min_p) if min_p else -math.inf)
    return scores.masked_fill(scores < floor, -math.inf)


def draw(scores: Tensor) -> int:
    return int(scores.argmax()) if scores.max().isfinite() else NO_TOKEN


def keep(token: int, batch: Batch, row: int) -> None:
    if row != PADDING_ROW:
        batch.state.last_tokens[row] = max(token, 0)
    if batch.state.adjustments[row] & PENALIZED:
        batch.tables.counts[row, max(token, 0)] += 2
