from dataclasses import replace

import pytest
import torch

from tailrace.engine.models.rope import Rope
from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.interface import BLOCK_SIZE, CacheShape, Heads, Norm
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.support.batches import Sequences, randn, same_bits, second_cache, spans

LENGTH = 300
LONG = 1600  # Four segments of keys.
# (query heads, KV heads, head size)
GEOMETRIES = [(9, 3, 64), (2, 2, 12), (7, 1, 80), (52, 1, 8), (2, 1, 256), (2, 1, 512)]


def attend(kernels, geometry, steps, window=None, qkv=None, length=LENGTH, **options):
    """Runs steps of {row: token count}, and returns each row's outputs."""
    count, kv_heads, head_dim = geometry
    norm = Norm(randn(head_dim, seed=5) * 0.2 + 1.5, 1e-6) if window else None
    rope = Rope(100 ** -torch.linspace(0, 1, head_dim // 2)).table(length, head_dim)
    heads = Heads(count, head_dim**-0.5, window, rope, norm, norm, **options)
    sequences = Sequences(kernels, 4, length)
    cache = second_cache(kernels, CacheShape(kv_heads, head_dim), sequences.blocks)
    if qkv is None:
        qkv = randn(5, length, (count + 2 * kv_heads) * head_dim) * 1.5
    outputs = torch.zeros(5, length, count * head_dim)
    for step in steps:
        batch = sequences.step({row: [0] * tokens for row, tokens in step.items()})
        mixed = qkv[batch.rows, batch.positions]
        out = torch.zeros(len(mixed), count * head_dim)
        kernels.store_kv(mixed, cache, heads, batch)
        kernels.attend(out, mixed, cache, heads, batch)
        outputs[batch.rows, batch.positions] = out
    return outputs


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.parametrize("window", [None, 1, 45, 150])
def test_ragged_steps_match_the_reference(kernels, geometry, window):
    steps = [{1: 127, 2: 1, 3: 33}, {3: 1, 1: 1, 2: 200}, {1: 1, 2: 1, 3: 1, 4: 1}, {1: 171}]
    expected = attend(ReferenceKernels(), geometry, steps, window)
    # A key on a float16 rounding boundary may land on either side.
    torch.testing.assert_close(
        attend(kernels, geometry, steps, window), expected, atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("rotated", [2, 20, 64])
def test_a_table_needs_only_the_dimensions_that_turn(kernels, rotated):
    rope, outputs = Rope(100 ** -torch.linspace(0, 1, rotated // 2)), []
    for width in (rotated, 80):
        sequences, qkv = Sequences(kernels, 1, 40), randn(40, 4 * 80)
        cache = second_cache(kernels, CacheShape(1, 80), sequences.blocks)
        heads = Heads(2, 0.1, rope=rope.table(40, width))
        kernels.store_kv(qkv, cache, heads, sequences.step({1: [0] * 40}))
        outputs.append(qkv)
    assert torch.equal(*outputs)


@pytest.mark.parametrize("geometry", GEOMETRIES[:3], ids=str)
@pytest.mark.parametrize("window", [None, 45])
def test_a_querys_bits_ignore_chunks_neighbours_and_threads(kernels, kernel_set, geometry, window):
    whole = attend(CpuKernels(kernel_set, 1), geometry, [{1: LENGTH}], window)[1]
    by_token = [{1: 1}] * LENGTH
    crowded = [{2: 5, 1: size, 3: 1} for size in (7, 24, 2, 96, 1, 170)]
    assert same_bits(attend(kernels, geometry, by_token, window)[1], whole)
    assert same_bits(attend(kernels, geometry, crowded, window)[1], whole)


@pytest.mark.parametrize("geometry", GEOMETRIES[:2], ids=str)
@pytest.mark.parametrize("window", [None, 3, 600])
def test_threads_that_share_a_long_context_change_no_bit(kernel_set, geometry, window):
    def run(kernels, steps):
        return attend(kernels, geometry, steps, window, length=LONG)[1]

    whole = run(CpuKernels(kernel_set, 1), [{1: LONG}])
    torch.testing.assert_close(whole, run(ReferenceKernels(), [{1: LONG}]), atol=2e-3, rtol=0)
    sizes = [510, 1, 1, 1, 1, 509, 2, 1, 507, 1, 1, 1, 1, 61, 1, 1]
    assert same_bits(run(CpuKernels(kernel_set, 3), [{2: 1, 1: size} for size in sizes]), whole)


def options_for(geometry):
    """The sinks range from negligible to far above every score."""
    count, _, head_dim = geometry
    sinks = randn(count) * 3
    sinks[0], sinks[-1] = -200, 200 if count > 2 else 2
    value_norm = Norm(randn(head_dim, seed=6) * 0.2 + 1, 1e-6)
    return {"value_norm": value_norm, "sinks": sinks, "soft_cap": 4.0}


@pytest.mark.parametrize("geometry", GEOMETRIES[:2] + GEOMETRIES[-1:], ids=str)
@pytest.mark.parametrize("window", [None, 45])
def test_sinks_caps_and_value_norms_match_the_reference_however_split(kernels, geometry, window):
    def run(kernels, sizes):
        steps = [{1: size} for size in sizes]
        return attend(kernels, geometry, steps, window, length=600, **options_for(geometry))[1]

    whole = run(kernels, [600])
    torch.testing.assert_close(whole, run(ReferenceKernels(), [600]), atol=2e-3, rtol=0)
    assert same_bits(run(kernels, [1, 2, 508, 1, 1, 1, 85, 1]), whole)


def test_a_layer_that_shares_a_cache_reads_it_and_stores_nothing(kernels):
    norm, rope = Norm(randn(24) * 0.2 + 1, 1e-6), randn(50, 24).tanh()
    owner = Heads(4, 0.2, None, rope, norm, norm)
    sharer, results = replace(owner, shares_cache=True), []
    for backend in (kernels, ReferenceKernels()):
        sequences = Sequences(backend, 2, 50)
        cache = second_cache(backend, CacheShape(2, 24), sequences.blocks)
        batch = sequences.step({1: [0] * 40, 2: [0] * 3})
        backend.store_kv(randn(43, 8 * 24), cache, owner, batch)
        queries, out = randn(43, 4 * 24, seed=1), torch.zeros(43, 4 * 24)
        backend.store_kv(queries, cache, sharer, batch)
        backend.attend(out, queries, cache, sharer, batch)
        results.append((queries, out))
    torch.testing.assert_close(*results, atol=2e-3, rtol=0)


@pytest.mark.parametrize("geometry", GEOMETRIES[:3], ids=str)
@pytest.mark.parametrize("window", [None, 1, 45, 150])
def test_unwritten_slots_and_blocks_behind_the_window_may_hold_nan(kernels, geometry, window):
    count, kv_heads, head_dim = geometry
    shape, length = CacheShape(kv_heads, head_dim), 700
    heads = Heads(count, head_dim**-0.5, window, **options_for(geometry))
    qkv, results = randn(length, (count + 2 * kv_heads) * head_dim), []
    for poisoned in (False, True):
        sequences, out = Sequences(kernels, 1, length), torch.zeros(length, count * head_dim)
        memory = kernels.allocate_blocks(sequences.blocks, kernels.cache_bytes(shape))
        cache = kernels.cache_in(memory.fill_(255 * poisoned), 0, shape)
        for start, end in spans([1, 30, 1, 1, 170, 1, 307, 1, 1, 3, 60, 1, 123]):
            batch = sequences.step({1: [0] * (end - start)})
            if poisoned:
                # Block 0 is never written here. The first table, and so `slots`, is not this one.
                table = batch.state.block_table.clone()
                table[1] = table[1].flip(0)
                behind = max(0, start + 1 - (window or length)) // BLOCK_SIZE
                memory[table[1, :behind]] = 255
                table[1, :behind:2], table[1, -(-end // BLOCK_SIZE) :] = 0, 0
                batch = replace(batch, state=replace(batch.state, block_table=table))
            kernels.store_kv(mixed := qkv[start:end].clone(), cache, heads, batch)
            kernels.attend(out[start:end], mixed, cache, heads, batch)
        results.append(out)
    assert results[0].isfinite().all()
    assert same_bits(*results)


def test_values_round_to_float16_and_saturate(kernels):
    qkv = torch.zeros(5, LENGTH, 3 * 64)
    values = randn(LENGTH, 64) * torch.logspace(-9, 6, LENGTH)[:, None]
    qkv[1, :, 128:] = values
    out = attend(kernels, (1, 1, 64), [{1: LENGTH}], window=1, qkv=qkv)[1]
    assert torch.equal(out, values.clamp(-65504, 65504).half().float())


def test_a_later_nan_in_the_same_block_reaches_no_earlier_query(kernels):
    qkv = randn(5, LENGTH, 3 * 16)
    qkv[1, 9] = torch.nan
    assert attend(kernels, (1, 1, 16), [{1: 10}], qkv=qkv)[1, :9].isfinite().all()


def attend_to_images(kernels, steps, window, dtype, images=((3, 60), (500, 530), (531, 533))):
    """One sequence, in which each image's tokens see all of it, and share a few rows of rope."""
    length, shape = sum(steps), CacheShape(1, 32, dtype)
    horizons, rope_rows = torch.arange(length).int(), torch.arange(length).int()
    for start, end in images:
        horizons[start:end], rope_rows[start:end] = end - 1, length - rope_rows[start:end] % 7 - 1
    heads = Heads(2, 0.2, window, Rope(100 ** -torch.linspace(0, 1, 16)).table(length, 32))
    sequences = Sequences(kernels, 1, length)
    cache = second_cache(kernels, shape, sequences.blocks)
    qkv, out = randn(length, 4 * 32), torch.zeros(length, 2 * 32)
    for start, end in spans(steps):
        batch = sequences.step({1: [0] * (end - start)})
        batch = replace(batch, horizons=horizons[start:end], rope_rows=rope_rows[start:end])
        kernels.store_kv(qkv[start:end], cache, heads, batch)
        kernels.attend(out[start:end], qkv[start:end], cache, heads, batch)
    return out


@pytest.mark.parametrize(("window", "dtype"), [(None, "auto"), (20, "auto"), (None, "int8")])
def test_horizons_and_rope_rows_match_the_reference_however_split(kernels, window, dtype):
    whole = attend_to_images(kernels, [540], window, dtype)
    expected = attend_to_images(ReferenceKernels(), [540], window, dtype)
    torch.testing.assert_close(whole, expected, atol=2e-3 if dtype == "auto" else 2e-2, rtol=0)
    assert same_bits(attend_to_images(kernels, [3, 57, 440, 30, 1, 2, 7], window, dtype), whole)


def test_threads_that_share_the_keys_reach_a_horizon_in_the_next_segment(kernels):
    whole = attend_to_images(kernels, [520], None, "auto", [(509, 514)])
    assert same_bits(attend_to_images(kernels, [509, 5, 6], None, "auto", [(509, 514)]), whole)
