"""The self-check accepts other experts or indexed positions only where scores nearly tie."""

from dataclasses import replace

import pytest
import torch

from tailrace.kernels.gpu import indexer
from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.gpu.checked import CheckedKernels, MismatchError
from tailrace.kernels.gpu.choices import indexing_is_valid, routing_is_valid, weights_for
from tailrace.kernels.interface import Routing
from tailrace.kernels.reference.routing import route
from tests.gpu.test_experts import RULES
from tests.gpu.test_parity import REFERENCE, put
from tests.support.batches import Sequences, randn

NEAR, CLEAR = 1e-6, 1e-3


@pytest.mark.parametrize(("count", "active", "rule"), RULES)
def test_the_references_routing_passes_and_no_change_to_it_does(count, active, rule):
    logits = randn(50, count, seed=1)
    choices, weights = route(logits, active, rule)
    assert routing_is_valid(choices, logits, rule)
    assert torch.equal(weights_for(choices, logits, rule), weights)
    for place in (0, active - 1):
        for expert in {*range(-1, count + 1)} - {int(choices[7, place])}:
            changed = choices.clone()
            changed[7, place] = expert
            assert not routing_is_valid(changed, logits, rule)


@pytest.mark.parametrize("gap", [NEAR, CLEAR])
@pytest.mark.parametrize("rule", [Routing(), Routing(sigmoid=True)], ids=["softmax", "sigmoid"])
@pytest.mark.parametrize("level", [0, -9], ids=["large scores", "tiny scores"])
def test_experts_may_swap_only_if_they_nearly_tie(rule, gap, level):
    logits = torch.tensor([[level + gap, level, 4, -20]])
    assert routing_is_valid(torch.tensor([[2, 1]]), logits, rule) == (gap == NEAR)
    assert routing_is_valid(torch.tensor([[2, 1, 0]]), logits, rule) == (gap == NEAR)


@pytest.mark.parametrize("gap", [NEAR, CLEAR])
def test_groups_may_swap_only_if_they_nearly_tie(gap):
    bias, logits = torch.tensor([[3 + gap, 1, 2, 2, 0, 0], [0.0] * 6])
    rule = Routing(sigmoid=True, bias=bias, groups=3, kept_groups=1)
    assert routing_is_valid(torch.tensor([[0, 1]]), logits[None], rule)
    assert routing_is_valid(torch.tensor([[2, 3]]), logits[None], rule) == (gap == NEAR)
    assert not routing_is_valid(torch.tensor([[0, 2]]), logits[None], rule)
    assert routing_is_valid(torch.tensor([[0, 2]]), logits[None], replace(rule, kept_groups=2))


@pytest.mark.parametrize(
    ("last", "gap", "right"),
    [
        ([0, 3], NEAR, True),
        ([1, 3], NEAR, True),
        ([1, 3], CLEAR, False),
        ([0, 2], NEAR, False),
        ([3, 0], NEAR, False),
        ([3, 3], NEAR, False),
        ([3, 4], NEAR, False),
    ],
    ids=str,
)
def test_positions_may_swap_only_if_they_nearly_tie(last, gap, right):
    sequences = Sequences(REFERENCE, 1, 4)
    batch, keys = sequences.step({1: [0] * 4}), torch.zeros(1024, 1)
    keys[batch.slots, 0] = torch.tensor([2 + gap, 2, 1, 3])
    out, ones = torch.tensor([[0, -7], [0, 1], [0, 1], last]), torch.ones(4, 1)
    assert indexing_is_valid(out, ones, ones, keys, batch) == right


def test_an_indexer_is_made_to_rank_even_if_the_whole_context_fits(device, monkeypatch):
    kernels = GpuKernels(device, torch.bfloat16, False)
    sequences, checked = Sequences(kernels, 1, 64), CheckedKernels(kernels, {}, 2, captured=False)
    sequences.step({1: [0] * 40})
    batch, keys = sequences.step({1: [0]}), kernels.allocate_slots(3, 16).copy_(randn(96, 16))
    kernels.reserve(1, 1, 1, 64)
    out, gains = put(kernels, torch.zeros(1, 2048), torch.int32), randn(1, 8).to(kernels.device)
    arguments = out, put(kernels, randn(1, 8 * 16)), gains, keys, batch
    checked.index(*arguments)

    index = indexer.index
    monkeypatch.setattr(indexer, "index", lambda *given: index(*given[:3], -gains, *given[4:]))
    with pytest.raises(MismatchError, match="the index kernel lists other positions"):
        checked.index(*arguments)
