"""transformers as the oracle for models that choose experts and positions.

Rounding the cache to fp16 can turn a near-tie, and a token's logits then jump. So the oracle breaks
near-ties our way, and only those: a choice that is clearly wrong still shows in the logits.
"""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, DynamicCache

from tailrace.kernels.reference.backend import ReferenceKernels
from tests.support.checkpoints import model_class

NEAR = 0.01
"""A near-tie, in standard deviations of the candidates' scores."""


def load_oracle(folder):
    """Only transformers' eager attention applies a soft cap."""
    oracle = model_class(AutoConfig.from_pretrained(folder))
    return oracle.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


class HalfPrecisionCache(DynamicCache):
    def __init__(self, config):
        super().__init__(config=config)

    def update(self, keys, values, *args, **kwargs):
        return super().update(keys.half().float(), values.half().float(), *args, **kwargs)

    def update_compressed_states(self, keys, *args, **kwargs):
        return super().update_compressed_states(keys.half().float(), *args, **kwargs)


class FullPrecisionKernels(ReferenceKernels):
    cache_type = torch.float32


class Choices:
    """Records what the kernels choose for one sequence."""

    def __init__(self, kernels):
        self._made = {}  # For each router and indexer, in order: each token's choices.
        mix, mix_coded, index = kernels.mix, kernels.mix_coded, kernels.index
        route, index_entries, self._by_table = kernels.route, kernels.index_entries, False

        def routed(choices, weights, logits, rule, ids=None):
            route(choices, weights, logits, rule, ids)
            self._by_table = rule.table is not None  # Then there is nothing to choose.

        def mixed(out, x, experts, choices, weights, add):
            mix(out, x, experts, choices, weights, add)
            if not self._by_table:
                self._made.setdefault(id(experts), []).extend(choices.tolist())

        def coded(out, x, experts, call):
            mix_coded(out, x, experts, call)
            if call.choices is not None:
                self._made.setdefault(id(experts), []).extend(call.choices.tolist())

        def indexed(out, queries, gains, keys, batch):
            index(out, queries, gains, keys, batch)
            rows = zip(out.tolist(), batch.positions.tolist(), strict=True)
            self._made.setdefault(id(keys), []).extend(row[: at + 1] for row, at in rows)

        def indexed_entries(out, queries, gains, keys, batch):
            index_entries(out, queries, gains, keys, batch)
            rows = zip(out.tolist(), ((batch.positions + 1) // keys.stride).tolist(), strict=True)
            self._made.setdefault(id(keys), []).extend(row[:count] for row, count in rows)

        kernels.mix, kernels.mix_coded, kernels.index = mixed, coded, indexed
        kernels.route, kernels.index_entries = routed, indexed_entries

    @contextlib.contextmanager
    def favoured(self, near=NEAR):
        """Around one forward pass of the oracle over that sequence."""
        with torch.no_grad(), _Favouring(left := list(self._made.values()), near):
            yield
        assert not left, "the oracle made fewer choices"


class _Favouring(TorchFunctionMode):
    def __init__(self, made, near):
        super().__init__()
        self._left, self._near, self._group_size = made, near, None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function not in (torch.topk, torch.Tensor.topk):
            return function(*args, **kwargs)
        scores, made = args[0], self._left[0]
        if scores.shape[-2] != len(made):  # The best two within each group of experts.
            self._group_size = scores.shape[-1]
            return function(*args, **kwargs)
        if size := self._group_size:
            made, self._group_size = [[expert // size for expert in row] for row in made], None
        else:
            del self._left[0]
        ours = torch.zeros(scores.shape[-2:])
        for row, chosen in zip(ours, made, strict=True):
            row[chosen] = 1
        offered = scores.masked_fill(scores.isinf(), torch.nan)
        spread = (offered - offered.nanmean(-1, True)).square().nanmean(-1, True).sqrt()
        spread = spread.nan_to_num()  # A token may have no candidates yet.
        best = function(scores + self._near * spread * ours, *args[1:], **kwargs).indices
        return torch.return_types.topk((scores.gather(-1, best), best))


def divergences(expected, ours):
    """KL at each position, from two sets of logits."""
    expected = expected.log_softmax(1)
    return (expected.exp() * (expected - ours.log_softmax(1))).sum(1)
