"""Latent attention, its indexer and the ops that feed them, against the reference."""

import pytest
import torch

from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.interface import BLOCK_SIZE, Latents
from tests.gpu.test_parity import REFERENCE, assert_close, get, put
from tests.support.batches import Sequences, randn, same_bits

LENGTH = 200


@pytest.mark.parametrize("int8", [False, True], ids=["dense", "int8"])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 40, 12), (20, 70, 140)])
def test_a_product_for_each_head(kernels, dtype, rows, outputs, inputs, int8):
    weight, x = randn(3, outputs, inputs).to(dtype), randn(rows, 3 * inputs, seed=1).to(dtype)
    ours, theirs = put(kernels, torch.zeros(rows, 3 * outputs)), torch.zeros(rows, 3 * outputs)
    kernels.linear_heads(ours, put(kernels, x), kernels.pack_heads(weight, int8=int8))
    REFERENCE.linear_heads(theirs, x.float(), REFERENCE.pack_heads(weight, int8=False))
    assert_close(get(kernels, ours), theirs, torch.bfloat16 if int8 else dtype, roundings=2)


@pytest.mark.parametrize(("heads", "dim"), [(1, 64), (11, 6)])
def test_rotation(kernels, dtype, heads, dim):
    def run(k):
        x, positions = put(k, randn(3, heads * dim).to(dtype)), torch.tensor([8, 0, 3])
        k.rotate(x, put(k, randn(9, dim, seed=1), torch.float32), put(k, positions, torch.int32))
        return get(k, x)

    assert_close(run(kernels), run(REFERENCE), dtype)


def test_scattered_vectors_are_finite_and_can_be_selected(kernels, dtype):
    x, cache = randn(3, 1030).to(dtype), kernels.allocate_slots(2, 1030)
    x[0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    slots, out = put(kernels, torch.tensor([63, 0, 7]), torch.int32), put(kernels, x * 0)
    kernels.scatter(cache, put(kernels, x), slots)
    kernels.select(out, cache, slots)
    expected = torch.zeros_like(cache, device="cpu")
    REFERENCE.scatter(expected, x.float(), slots.cpu())
    assert torch.equal(get(kernels, cache), expected)
    assert torch.equal(get(kernels, out), expected[slots.cpu()].to(dtype))


def step(kernels, tokens_by_row, padding=0):
    """A batch of rows 1 to 3, which already have 150, 3 and 62 tokens, and the count of blocks."""
    sequences = Sequences(kernels, 3, LENGTH)
    sequences.step({1: [0] * 150, 2: [0] * 3, 3: [0] * 62})
    batch = sequences.step({row: [0] * n for row, n in tokens_by_row.items()}, padding=padding)
    kernels.reserve(len(batch.tokens), 1, 1, LENGTH)
    return batch, sequences.blocks


def filled(kernels, blocks, values):
    cache = kernels.allocate_slots(blocks, values.shape[1])
    return cache.copy_(values[: blocks * BLOCK_SIZE])


def attend(kernels, dtype, geometry, tokens_by_row, most=None, padding=0):
    """A token's queries and choices depend only on its row and position."""
    (heads, *widths), (batch, blocks) = geometry, step(kernels, tokens_by_row, padding)
    at = get(kernels, batch.rows), get(kernels, batch.positions)
    queries = [put(kernels, randn(4, LENGTH, heads * n, seed=n)[at].to(dtype)) for n in widths]
    cache = Latents(*(filled(kernels, blocks, randn(999, n).bfloat16()) for n in widths))
    chosen = None
    if most:
        chosen = torch.full((len(at[1]), most), 2**30)
        for own, position in zip(chosen, at[1].tolist(), strict=True):
            own[: position + 1] = randn(position + 1).argsort()[:most].sort().values
    out, scale = torch.zeros_like(queries[0]), sum(widths) ** -0.5
    kernels.attend_latent(out, *queries, cache, scale, put(kernels, chosen, torch.int32), batch)
    return get(kernels, out)


@pytest.mark.parametrize("most", [None, 45])
@pytest.mark.parametrize(
    ("geometry", "tokens_by_row", "padding"),
    [
        ((6, 40, 8), {2: 4, 1: 1, 3: 4}, 1),
        ((6, 40, 8), {1: 1, 2: 1}, 0),
        ((35, 512, 64), {1: 1}, 0),
    ],
    ids=["ragged", "split", "wide"],
)
def test_attention(kernels, dtype, geometry, tokens_by_row, padding, most):
    ours, theirs = (
        attend(k, dtype, geometry, tokens_by_row, most, padding) for k in (kernels, REFERENCE)
    )
    assert_close(ours, theirs, dtype, roundings=3)


@pytest.mark.parametrize("most", [None, 45])
def test_deterministic_attention_ignores_the_batch(invariant_kernels, dtype, most):
    alone, crowded = (
        attend(invariant_kernels, dtype, (6, 40, 8), rows, most) for rows in ({1: 1}, {1: 3, 3: 2})
    )
    assert same_bits(alone, crowded[:1])


def test_slots_beyond_the_reach_of_32_bit_offsets(device):
    """Of the cache's 4 GiB, only the pages that are written take any memory on a host."""
    kernels, first = GpuKernels(device, torch.float16, False), 2**31 // 128 // BLOCK_SIZE
    kernels.reserve(5, 1, 1, BLOCK_SIZE)
    large = torch.empty((first + 1) * BLOCK_SIZE, 128, dtype=torch.float16, device=device.place)
    x, gains = put(kernels, randn(5, 128)), put(kernels, torch.ones(5, 1), torch.float32)

    def run(block):
        sequences = Sequences(kernels, 1, 5)
        state = sequences.step({1: [0]}).state
        kernels.upload(state.block_table[1], 0, [block])
        kernels.upload(state.lengths, 1, [0])
        batch, out = sequences.step({1: [0] * 5}), torch.zeros_like(x)
        chosen = put(kernels, torch.zeros(5, 3), torch.int32)
        kernels.scatter(large, x, batch.slots)
        kernels.index(chosen, x, gains, large, batch)
        kernels.attend_latent(out, x, x, Latents(large, large), 0.01, chosen, batch)
        assert get(kernels, batch.slots)[0] == block * BLOCK_SIZE
        return get(kernels, out)

    assert same_bits(run(first), run(1))


def index(kernels, most, levels=9, spoil=lambda queries, gains: None):
    """Inputs are small whole numbers, so that every score is exact and many tie."""

    def whole(*shape, seed):
        return (randn(*shape, seed=seed) * levels / 3).round().clamp(-levels, levels)

    batch, blocks = step(kernels, {2: 2, 1: 2, 3: 3}, padding=1)
    queries, gains = whole(8, 3 * 24, seed=1), whole(8, 3, seed=2)
    gains[2] = -gains[2].abs()  # Its best scores are zeros of either sign.
    spoil(queries, gains)
    out, keys = put(kernels, torch.full((8, most), -7), torch.int32), whole(999, 24, seed=3)
    inputs = put(kernels, queries), put(kernels, gains, torch.float32)
    kernels.index(out, *inputs, filled(kernels, blocks, keys), batch)
    return get(kernels, out), get(kernels, batch.positions)


@pytest.mark.parametrize(("most", "levels"), [(4, 1), (64, 1), (64, 30)])
def test_the_best_positions_with_ties_to_the_lowest(kernels, most, levels):
    assert torch.equal(index(kernels, most, levels)[0], index(REFERENCE, most, levels)[0])


def test_a_step_and_a_context_that_take_several_turns(device, monkeypatch):
    monkeypatch.setattr("tailrace.kernels.gpu.indexer._MOST_SCORES", 4 * LENGTH)
    monkeypatch.setattr("tailrace.kernels.gpu.indexer._TILE_SCORES", 32)
    kernels = GpuKernels(device, torch.float16, False)
    assert torch.equal(index(kernels, 63, 1)[0], index(REFERENCE, 63, 1)[0])
    assert len(kernels._index_scores) == 4 * LENGTH


def test_scores_that_are_not_finite_still_list_visible_positions(device):
    def spoil(queries, gains):
        gains[2], gains[3], queries[4, 0], gains[5, 0] = torch.nan, -torch.inf, torch.nan, torch.inf

    out, positions = index(GpuKernels(device, torch.float16, False), 9, spoil=spoil)
    for own, position in zip(out.tolist(), positions.tolist(), strict=True):
        assert len(set(own) & set(range(position + 1))) == min(9, position + 1)
