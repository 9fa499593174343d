"""Cutting and joining quantized matrices agrees with doing so to their decoded weights."""

import pytest
import torch

from tailrace.kernels.quantized import Quantized
from tailrace.kernels.weights import Mixed, concatenate, decode, identical, take_columns, uniform
from tests.support.batches import randn
from tests.support.quantized import layouts, quantized


@layouts
@pytest.mark.parametrize("shuffled", [False, True])
def test_any_columns_can_be_taken(layout, shuffled):
    weight = quantized(layout, 3, 600, shuffled=shuffled)
    ranges = [(0, 600), (0, 5), (256, 600), (240, 272), (288, 301), (32, 577), (7, 300)]
    for chosen in [*(slice(*ends) for ends in ranges), torch.tensor([599, -1, 3, -1, 256])]:
        taken = take_columns(weight, chosen)
        assert torch.equal(decode(taken), take_columns(weight.decode(), chosen))


def test_a_ranks_range_of_columns_holds_only_its_own_codes():
    assert quantized("int4 offset", 3, 768).columns(slice(384, 768)).codes.shape == (3, 384)


def test_rows_of_a_mixed_matrix_keep_their_formats():
    parts = [quantized("int4", 4, 64), quantized("int4", 4, 64, 1), quantized("int6", 4, 64)]
    weight = concatenate([*parts, randn(2, 64)])
    assert [len(part) for part in weight.parts] == [8, 4, 2]
    for rows in (slice(3, 13), torch.tensor([13, 1, 0, 9, 2, -1])):
        assert torch.equal(decode(weight[rows]), decode(weight)[rows])
    assert identical(weight[4:8], parts[1])
    assert not identical(weight[:4], parts[1])


def test_matrices_with_different_orders_are_not_merged():
    parts = [quantized("int4", 2, 64, seed, shuffled=True) for seed in (0, 1)]
    assert isinstance(weight := concatenate(parts), Mixed)
    assert torch.equal(decode(weight), torch.cat([part.decode() for part in parts]))


@layouts
def test_two_formats_become_one_with_no_weight_changed(layout):
    weight = concatenate([quantized("int3", 2, 300), quantized(layout, 2, 300, 1)])
    assert isinstance(uniform(weight), torch.Tensor if layout.endswith("fp8") else Quantized)
    assert torch.equal(decode(uniform(weight)), decode(weight))
