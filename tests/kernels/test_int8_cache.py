"""The CPU kernels over an int8 KV cache."""

from dataclasses import replace

import pytest
import torch

from tailrace.engine.models.rope import Rope
from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.interface import BLOCK_SIZE, CacheShape, Heads, Norm
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.support.batches import Sequences, randn, same_bits

# (query heads, KV heads, head size)
GEOMETRIES = [(9, 3, 64), (2, 2, 12), (7, 1, 80), (13, 1, 13), (2, 1, 128), (2, 1, 512)]
RAGGED = [{1: 127, 2: 1, 3: 33}, {3: 1, 1: 1, 2: 70}, {1: 1, 2: 1, 3: 1}, {1: 71}]


def inputs(geometry, length=200):
    count, kv_heads, head_dim = geometry
    return randn(4, length, count + 2 * kv_heads, head_dim)


def attend(kernels, geometry, steps, qkv, dtype="int8", junk=255, shared=False, **options):
    """Runs steps of {row: token count} over a cache full of `junk`. Returns each row's outputs.

    Blocks behind a window become junk again. If `shared`, a second layer computes the outputs.
    """
    count, kv_heads, head_dim = geometry
    length, shape = qkv.shape[1], CacheShape(kv_heads, head_dim, dtype)
    heads, sequences = Heads(count, head_dim**-0.5, **options), Sequences(kernels, 3, length)
    size = kernels.cache_bytes(shape)
    memory = kernels.allocate_blocks(sequences.blocks, kernels.block_bytes(2 * size)).fill_(junk)
    cache, outputs = kernels.cache_in(memory, size, shape), torch.zeros(4, length, count * head_dim)
    for step in steps:
        batch = sequences.step({row: [0] * tokens for row, tokens in step.items()})
        at = batch.rows, batch.positions
        for row in step if heads.window else ():
            behind = int(batch.positions[batch.rows == row].min()) + 1 - heads.window
            memory[batch.state.block_table[row, : max(0, behind) // BLOCK_SIZE]] = junk
        kernels.store_kv(mixed := qkv[at].flatten(1), cache, layer := heads, batch)
        if shared:
            mixed, layer = -qkv[at][:, :count].flatten(1), replace(heads, shares_cache=True)
            kernels.store_kv(mixed, cache, layer, batch)
        kernels.attend(out := outputs[at], mixed, cache, layer, batch)
        outputs[at] = out
    assert (memory[:, :size] == junk).all(), "it wrote into another layer's cache"
    return outputs


def every_option(geometry, length=200):
    count, _, head_dim = geometry
    norm = Norm(randn(head_dim, seed=5) * 0.2 + 1.2, 1e-6)
    rope = Rope(100 ** -torch.linspace(0, 1, head_dim // 2))
    return {
        "window": 45,
        "rope": None if head_dim % 2 else rope.table(length, head_dim),
        "sinks": randn(count) * 3,
        "soft_cap": 4.0,
        **dict.fromkeys(("query_norm", "key_norm", "value_norm"), norm),
    }


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.parametrize("case", ["plain", "every option", "shared"])
def test_it_matches_the_reference_and_is_near_float16(kernels, geometry, case):
    options = {} if case == "plain" else every_option(geometry) | {"shared": case == "shared"}
    arguments = geometry, RAGGED, inputs(geometry)
    ours = attend(kernels, *arguments, **options)
    expected = attend(ReferenceKernels(), *arguments, **options)
    assert error(ours, expected) < 3e-4
    # An element on a rounding boundary may land on either side.
    torch.testing.assert_close(ours, expected, atol=0.02, rtol=0)
    assert 0.002 < error(ours, attend(kernels, *arguments, "auto", **options)) < 0.015


@pytest.mark.parametrize("geometry", GEOMETRIES[:4], ids=str)
@pytest.mark.parametrize("window", [None, 45, 600])
def test_bits_ignore_chunks_neighbours_threads_and_unwritten_slots(kernel_set, geometry, window):
    qkv = inputs(geometry, 1100)  # Three segments of keys.
    whole = attend(CpuKernels(kernel_set, 1), geometry, [{1: 1100}], qkv, junk=0, window=window)[1]
    steps = [{2: 1, 1: size} for size in (1, 2, 3, 4, 5, 495, 1, 1, 1, 1, 509, 2, 1, 72, 1, 1)]
    for junk in (255, 127):  # Scales of NaN, and scales near the largest float.
        pieces = attend(CpuKernels(kernel_set, 3), geometry, steps, qkv, junk=junk, window=window)
        assert same_bits(pieces[1], whole)
    assert whole.isfinite().all()


def test_an_outlier_channel_costs_the_other_channels_little(kernels):
    geometry = 2, 1, 128
    qkv = inputs(geometry)
    qkv[:, :, 2, 5] += 100  # It adds the same to all of a query's scores.
    ours, exact = (attend(kernels, geometry, RAGGED, qkv, dtype) for dtype in ("int8", "auto"))
    assert error(ours, exact) < 0.04  # Without the rotation, it is 0.2.


def test_values_of_any_size_come_back_within_half_a_step_and_saturate(kernels):
    qkv = torch.zeros(4, 200, 3, 64)
    qkv[1, 1:, 2] = randn(199, 64) * torch.logspace(-12, 6, 199)[:, None]
    out = attend(kernels, (1, 1, 64), [{1: 200}], qkv, window=1)[1]
    values = qkv[1, :, 2].clamp(-65504, 65504)
    assert ((out - values).abs() <= values.abs().amax(1, keepdim=True) / 127 * 0.501).all()


def test_the_largest_products_do_not_overflow(kernels):
    qkv = torch.zeros(4, 200, 3, 512)
    qkv[..., :2, 0] = 1  # Rotated, every element of a query or a key has the largest code.
    qkv[:, ::2, 1, 0], qkv[:, ::2, 2], qkv[:, 1::2, 2] = -1, 1, 2
    ours, exact = (attend(kernels, (1, 1, 512), RAGGED, qkv, dtype) for dtype in ("int8", "auto"))
    assert error(ours, exact) < 1e-4


def test_a_later_nan_in_the_same_block_reaches_no_earlier_query(kernels):
    geometry = 1, 1, 16
    clean = attend(kernels, geometry, [{1: 10}], qkv := inputs(geometry))
    qkv[1, 9] = torch.nan
    assert same_bits(attend(kernels, geometry, [{1: 10}], qkv)[1, :9], clean[1, :9])
