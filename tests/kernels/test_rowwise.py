from dataclasses import astuple, replace

import pytest
import torch

from tailrace.kernels.interface import Norm
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.support.batches import Sequences, randn


@pytest.mark.parametrize("width", [5, 64, 75])
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("added", [False, True])
def test_norm_matches_the_reference(kernels, width, centered, added):
    norm = Norm(randn(width, seed=1), 1e-3, randn(width, seed=2) if centered else None, centered)
    norm = replace(norm, delta_scale=0.22 if width % 2 else 1)
    results = []
    for backend in (kernels, ReferenceKernels()):
        out, residual = torch.zeros(11, width), randn(11, width) + 3
        backend.norm(out, residual, randn(11, width, seed=3) if added else None, norm)
        results.append((out, residual))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("gated", [False, True])
def test_activations_match_the_reference_out_to_extreme_inputs(kernels, kind, gated):
    x = randn(9, 74 if gated else 37) * 4
    x[0, :6] = torch.tensor([0, 1e-20, 90, -90, 1e4, -1e4])
    ours, theirs = torch.zeros(2, 9, 37)
    kernels.activate(ours, x, kind)
    ReferenceKernels().activate(theirs, x, kind)
    torch.testing.assert_close(ours, theirs)


def test_select_copies_the_named_rows(kernels):
    x, out = randn(50, 9), torch.zeros(40, 9)
    indices = torch.arange(49, 9, -1).int()
    kernels.select(out, x, indices)
    assert torch.equal(out, x[indices])


@pytest.mark.parametrize("width", [5, 40, 64])
def test_a_cache_of_slots_rounds_and_saturates_as_the_reference_does(kernels, width):
    x, slots = randn(70, width) * torch.logspace(-9, 6, 70)[:, None], torch.randperm(96).int()
    x[3, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    results = []
    for backend in (kernels, ReferenceKernels()):
        cache, out = backend.allocate_slots(3, width), torch.ones(96, width)
        backend.scatter(cache, x, slots[:70])
        backend.select(out, cache, slots)
        results.append((cache, out))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("heads", "dim"), [(1, 8), (6, 64), (3, 38)])
def test_rotation_matches_the_reference(kernels, heads, dim):
    rope, positions = randn(50, dim, seed=1), torch.arange(49, 0, -5).int()
    ours, theirs = randn(10, heads * dim), randn(10, heads * dim)
    kernels.rotate(ours, rope, positions)
    ReferenceKernels().rotate(theirs, rope, positions)
    torch.testing.assert_close(ours, theirs)


def test_prepare_reads_lengths_and_last_tokens_from_the_rows(kernels):
    results = []
    for backend in (kernels, ReferenceKernels()):
        sequences = Sequences(backend, 6, 100)
        sequences.step({2: [5] * 32, 1: [6] * 3}).state.last_tokens[2] = 77
        batch = sequences.step({1: [8] * 40, 2: None, 3: [9]}, padding=2)
        assert batch.tokens[39:].tolist() == [8, 77, 9, 0, 0]
        assert batch.positions[39:].tolist() == [42, 32, 0, 0, 0]
        assert batch.slots[-2:].tolist() == [0, 0]
        assert batch.state.lengths[:4].tolist() == [0, 43, 33, 1]
        results.append(astuple(replace(batch, tables=None)))  # Those start uninitialized.
    torch.testing.assert_close(*results, rtol=0, atol=0)
