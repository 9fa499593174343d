"""Each Triton kernel against the reference, on inputs that both can hold exactly."""

import random
from dataclasses import astuple, replace

import pytest
import torch

from tailrace.engine.models.rope import Rope
from tailrace.engine.sampling.params import Sampling, noise_stream
from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.interface import BLOCK_SIZE, NO_TOKEN, CacheShape, Heads, Norm
from tailrace.kernels.reference.backend import ReferenceKernels
from tailrace.kernels.reference.sampler import filtered
from tests.support.batches import Sequences, randn, same_bits, second_cache
from tests.support.sampling import (
    adjusted_rows,
    assert_broken_rows_list_real_ids,
    assert_ranks_match_torch,
    draw,
    draw_adjusted,
)

REFERENCE = ReferenceKernels()
LENGTH = 200


def put(kernels, x, dtype=None):
    return None if x is None else x.to(kernels.device, dtype or kernels.dtype, copy=True)


def sliced(kernels, x, dtype=None):
    """Like `put`, but as a column slice of a wider buffer of NaN."""
    wider = put(kernels, torch.full((len(x), x.shape[1] + 7), torch.nan), dtype)
    return wider[:, 3:-4].copy_(x)


def get(kernels, x):
    kernels.synchronize()
    return x.cpu()


def assert_close(actual, expected, dtype, roundings=1):
    """The tolerance is `roundings` times the rounding error of the largest value in `dtype`."""
    step = max(torch.finfo(dtype).eps, 3e-6) * float(expected.abs().max())
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=roundings * step)


def norm_of(kernels, width, centered=False):
    weight, bias = randn(width, seed=1) * 0.2 + 1.5, randn(width, seed=2) if centered else None
    return Norm(
        put(kernels, weight, torch.float32), 1e-3, put(kernels, bias, torch.float32), centered
    )


@pytest.mark.parametrize("width", [5, 75, 2048])
@pytest.mark.parametrize(("centered", "added"), [(False, False), (False, True), (True, True)])
def test_residual_and_norm(kernels, dtype, width, centered, added):
    def run(k):
        out, residual = put(k, torch.zeros(3, width)), put(k, randn(3, width) + 3, torch.float32)
        delta = put(k, randn(3, width, seed=3).to(dtype)) if added else None
        k.norm(out, residual, delta, norm_of(k, width, centered))
        return get(k, out), get(k, residual)

    (out, residual), expected = run(kernels), run(REFERENCE)
    assert_close(out, expected[0], dtype)
    assert torch.equal(residual, expected[1])


@pytest.mark.parametrize("added", [False, True], ids=["of activations", "scaled delta"])
def test_other_inputs_of_a_norm(kernels, dtype, added):
    def run(k):
        out, x = put(k, torch.zeros(3, 75)), put(k, (randn(3, 75) * 300).to(dtype))
        residual = put(k, randn(3, 75, seed=3) * 100, torch.float32) if added else x
        k.norm(out, residual, x if added else None, replace(norm_of(k, 75), delta_scale=0.22))
        return get(k, out), get(k, residual)

    for ours, theirs in zip(run(kernels), run(REFERENCE), strict=True):
        assert_close(ours, theirs, dtype)


@pytest.mark.parametrize("normalizes", [False, True])
def test_a_scaled_residual_with_and_without_normalizing(kernels, dtype, normalizes):
    def run(k):
        out, residual = put(k, torch.zeros(3, 75)), put(k, randn(3, 75), torch.float32)
        norm = replace(norm_of(k, 75), delta_scale=3, residual_scale=0.4, normalizes=normalizes)
        k.norm(out, residual, None, norm)  # Without a delta, nothing is scaled.
        k.norm(out, residual, sliced(k, randn(3, 75, seed=3).to(dtype)), norm)
        return get(k, out), get(k, residual)

    for ours, theirs in zip(run(kernels), run(REFERENCE), strict=True):
        assert_close(ours, theirs, dtype)


def test_many_short_rows_are_normalized_in_place_and_independently(kernels, dtype):
    def run(k, first=0):
        x = sliced(k, randn(71, 24)[first:].to(dtype))
        k.norm(x[:-1], x[:-1], None, norm_of(k, 24))
        return get(k, x)

    assert_close(run(kernels), run(REFERENCE), dtype)
    assert same_bits(run(kernels, 67), run(kernels)[67:])


@pytest.mark.parametrize(
    ("kind", "shape", "wide"),
    [
        ("identity", (1, 1100), True),
        ("identity", (3, 1), False),
        ("sigmoid", (3, 1), True),
        ("sigmoid", (3, 1100), False),
        ("silu", (3, 1100), False),
        ("gelu_tanh", (3, 1100), False),
    ],
    ids=str,
)
def test_gates_of_each_shape_apply_in_place_to_a_slice(kernels, dtype, kind, shape, wide):
    def run(k):
        x, gates = sliced(k, randn(3, 1100).to(dtype)), (randn(*shape, seed=1) * 4).to(dtype)
        k.gate(x, x, sliced(k, gates, torch.float32 if wide else None), kind)
        return get(k, x)

    assert_close(run(kernels), run(REFERENCE), dtype)


def test_sums_and_copies_of_slices(kernels, dtype):
    x, y = (sliced(kernels, randn(3, 1100, seed=seed)) for seed in range(2))
    out, expected = put(kernels, torch.zeros(3, 2200)), torch.cat([x, x + y], 1).cpu()
    kernels.add(out[:, :1100], x, None)
    kernels.add(x, x, y)
    kernels.add(out[:, 1100:], x, None)
    assert torch.equal(get(kernels, out), expected)


def test_capped_logits_out_to_extreme_inputs(kernels):
    theirs = randn(2, 1100) * 30
    theirs[0, :6] = torch.tensor([0, 1e-3, 1e30, -torch.inf, torch.inf, torch.nan])
    kernels.cap(ours := sliced(kernels, theirs, torch.float32), 30)
    REFERENCE.cap(theirs, 30)
    torch.testing.assert_close(get(kernels, ours), theirs, rtol=0, atol=2e-5, equal_nan=True)


@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "relu2"])
@pytest.mark.parametrize("gated", [False, True])
def test_activations_out_to_extreme_inputs(kernels, dtype, kind, gated):
    x = (randn(3, 1100 * (1 + gated)) * 4).to(dtype)
    x[0, :5] = torch.tensor([0, 90, -90, 99 if kind == "relu2" else 3e3, -3e3])
    ours, theirs = put(kernels, torch.zeros(3, 1100)), torch.zeros(3, 1100)
    kernels.activate(ours, put(kernels, x), kind)
    REFERENCE.activate(theirs, x.float(), kind)
    rtol = max(torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(get(kernels, ours).float(), theirs, rtol=rtol, atol=1e-5)


def test_select_copies_the_named_rows(kernels):
    x, out = put(kernels, randn(9, 1030)), put(kernels, torch.zeros(3, 1030))
    kernels.select(out, x, put(kernels, torch.tensor([8, 0, 8]), torch.int32))
    assert torch.equal(get(kernels, out), x[[8, 0, 8]].cpu())


@pytest.mark.parametrize("sampled", [True, False])
def test_inputs_are_built_from_the_rows_state(device, sampled):
    def run(k):
        sequences = Sequences(k, 6, 400)
        first = sequences.step({2: [5] * 32, 1: [6] * 3})
        k.upload(first.state.last_tokens, 2, [77])
        batch = sequences.step({1: [8] * 300, 2: None, 3: [9]}, padding=3, sampled=sampled)
        k.synchronize()
        return astuple(replace(batch, tables=None))  # The tables are uninitialised.

    ours = run(GpuKernels(device, torch.float16, False))
    torch.testing.assert_close(ours, run(REFERENCE), rtol=0, atol=0, check_device=False)


def multiply(kernels, matrix, x, out_dtype=None):
    # The spare row shows a write past the end.
    out = put(kernels, torch.full((len(x) + 1, matrix.outputs), 7.0), out_dtype)
    kernels.linear(out[:-1], put(kernels, x), matrix)
    assert (get(kernels, out)[-1] == 7).all()
    return get(kernels, out)[:-1]


@pytest.mark.parametrize(("outputs", "inputs"), [(45, 7), (150, 300)])
@pytest.mark.parametrize("rows", [1, 17, 270])
@pytest.mark.parametrize("head", [False, True], ids=["layer", "head"])
def test_dense_products(kernels, dtype, outputs, inputs, rows, head):
    weight, bias = randn(outputs, inputs).to(dtype), randn(outputs, seed=1).to(dtype)
    x, out_dtype = randn(rows, inputs, seed=2).to(dtype), torch.float32 if head else dtype
    ours = multiply(kernels, kernels.pack(weight, bias, int8=False), x, out_dtype)
    assert_close(ours, x.float() @ weight.float().T + bias.float(), out_dtype, roundings=2)


@pytest.mark.parametrize(
    ("outputs", "deterministic", "launched"),
    [(44, False, "cublas 44x70"), (45, False, "linear_kernel"), (44, True, "linear_kernel")],
)
def test_an_aligned_head_uses_cublas_and_keeps_float32(device, outputs, deterministic, launched):
    kernels = GpuKernels(device, torch.bfloat16, deterministic)
    weight, x = randn(outputs, 70).bfloat16(), randn(3, 70, seed=2).bfloat16()
    kernels.profile()
    ours = multiply(kernels, kernels.pack(weight, None, int8=False), x, torch.float32)
    assert_close(ours, x.float() @ weight.float().T, torch.float32, roundings=2)
    assert [name for name, _ in kernels.laps()()] == [launched]


@pytest.mark.parametrize("rows", [1, 17, 270])
@pytest.mark.parametrize("damped", [False, True])
def test_int8_products_and_embeddings(kernels, dtype, rows, damped):
    weight, bias = randn(70, 300).to(dtype), randn(70, seed=1).to(dtype)
    x, damping = randn(rows, 300, seed=2).to(dtype), torch.linspace(0.3, 1, 300) if damped else None
    matrix = kernels.pack(weight, bias, int8=True, damping=damping)
    ids = put(kernels, torch.arange(70).flip(0), torch.int32)
    stored = put(kernels, torch.zeros(70, 300), torch.float32)
    kernels.embed(stored, matrix, ids)
    stored = get(kernels, stored).flip(0)
    assert 0.002 < (stored - weight).norm() / weight.float().norm() < 0.01
    assert torch.equal(stored, matrix.rows(ids).cpu().flip(0))
    assert_close(multiply(kernels, matrix, x), x.float() @ stored.T + bias.float(), dtype, 2)


@pytest.mark.parametrize("int8", [False, True])
def test_deterministic_products_ignore_the_batch(invariant_kernels, dtype, int8):
    """Over 512 rows, programs take more than one band of tiles."""
    k, weight, x = invariant_kernels, randn(83, 200).to(dtype), randn(600, 200, seed=1).to(dtype)
    matrix = k.pack(weight, None, int8=int8)
    whole = multiply(k, matrix, x)
    assert_close(whole, x.float() @ weight.float().T, torch.bfloat16 if int8 else dtype, 2)
    for rows in (1, 16, 70):
        assert same_bits(multiply(k, matrix, x[-rows:]), whole[-rows:])


def poisoned_cache(kernels, kv_heads, head_dim, blocks):
    return second_cache(kernels, CacheShape(kv_heads, head_dim), blocks).fill_(torch.nan)


def attend(kernels, dtype, geometry, steps, window=None, qkv=None, shared=False, **options):
    """Runs steps of {row: token count}. Returns each row's outputs, and the cache.

    Unwritten slots hold NaN, and so does block 0, which replaces the blocks behind a window. If
    `shared`, the outputs are those of a second layer, which has only queries.
    """
    count, kv_heads, head_dim = geometry
    norm = norm_of(kernels, head_dim) if window else None
    rope = Rope(100 ** -torch.linspace(0, 1, head_dim // 2))
    table = None if head_dim % 2 else rope.table(LENGTH, head_dim).to(kernels.device)
    key_norm = norm and replace(norm, weight=norm.weight.flip(0))
    heads = Heads(count, head_dim**-0.5, window, table, norm, key_norm, **options)
    sequences = Sequences(kernels, 3, LENGTH)
    kernels.reserve(LENGTH, 1, 1)
    cache = poisoned_cache(kernels, kv_heads, head_dim, sequences.blocks)
    if qkv is None:
        qkv = randn(4, LENGTH, (count + 2 * kv_heads) * head_dim)
    outputs = torch.zeros(4, LENGTH, count * head_dim)
    for step in steps:
        batch = sequences.step({row: [0] * tokens for row, tokens in step.items()})
        at = get(kernels, batch.rows), get(kernels, batch.positions)
        for row in step if window else ():
            behind = int(at[1][at[0] == row].min()) + 1 - window
            batch.state.block_table[row, : max(0, behind) // BLOCK_SIZE] = 0
        batch = replace(batch, slots=None)  # They may belong to another layer's table.
        mixed, out = sliced(kernels, qkv[at].to(dtype)), put(kernels, outputs[at])
        kernels.store_kv(mixed, cache, layer := heads, batch)
        if shared:
            mixed = put(kernels, -qkv[at][:, : count * head_dim].to(dtype))
            kernels.store_kv(mixed, cache, layer := replace(heads, shares_cache=True), batch)
        kernels.attend(out, mixed, cache, layer, batch)
        outputs[at] = get(kernels, out).float()
    return outputs, get(kernels, cache).float().nan_to_num(0)


# (query heads, KV heads, head size), and the window
SHAPES = [
    ((6, 2, 64), None),
    ((2, 2, 13), 1),
    ((7, 1, 80), 45),
    ((19, 1, 8), 100),
    ((2, 1, 256), None),
]


@pytest.mark.parametrize(("geometry", "window"), SHAPES, ids=str)
def test_ragged_prefill_and_split_decode(kernels, dtype, geometry, window):
    steps = [{1: 129, 2: 1, 3: 3}, {3: 1, 1: 2, 2: 62}, {1: 1}, {1: 1, 2: 1, 3: 1}, {2: 1, 1: 1}]
    (ours, cache), theirs = (
        attend(k, dtype, geometry, steps, window) for k in (kernels, REFERENCE)
    )
    rounded = torch.float16 if dtype == torch.float32 else dtype
    assert_close(cache, theirs[1], rounded)
    assert_close(ours, theirs[0], rounded, roundings=3)


def test_a_rope_table_needs_only_the_dimensions_that_turn(kernels, dtype):
    rope, results = Rope(100 ** -torch.linspace(0, 1, 5)), []
    kernels.reserve(LENGTH, 1, 1)
    for width in (rope.rotated, 40):
        sequences, qkv = Sequences(kernels, 1, 5), put(kernels, randn(5, 4 * 40).to(dtype))
        heads = Heads(2, 0.1, rope=rope.table(5, width).to(kernels.device))
        cache = poisoned_cache(kernels, 1, 40, sequences.blocks)
        kernels.store_kv(qkv, cache, heads, sequences.step({1: [0] * 5}))
        results.append(get(kernels, qkv))
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("geometry", "window", "option"),
    [
        ((4, 2, 16), None, "sinks"),
        ((4, 2, 16), 5, "sinks"),
        ((4, 2, 16), None, "soft_cap"),
        ((2, 1, 512), None, "value_norm"),
        ((4, 2, 16), 40, "shared"),
    ],
    ids=str,
)
def test_sinks_soft_caps_value_norms_and_shared_caches(kernels, dtype, geometry, window, option):
    def run(k):
        value = {
            "sinks": put(k, torch.tensor([4, -1, 1, -torch.inf]), torch.float32),
            "soft_cap": 0.7,
            "value_norm": norm_of(k, geometry[2]),
            "shared": True,
        }[option]
        steps = [{1: 35 if option == "value_norm" else 75, 2: 1}, {1: 1}, {2: 1, 1: 1}]
        return attend(k, dtype, geometry, steps, window, **{option: value})

    for ours, theirs in zip(run(kernels), run(REFERENCE), strict=True):
        assert_close(ours, theirs, torch.float16 if dtype == torch.float32 else dtype, roundings=3)


@pytest.mark.parametrize("window", [None, 45])
def test_only_a_step_that_prompts_fill_takes_tall_tiles(device, monkeypatch, window):
    monkeypatch.setattr("tailrace.kernels.gpu.attention._TALL_TOKENS", 64)
    heights, launch = [], device.launch
    monkeypatch.setattr(
        device, "launch", lambda *call: heights.append(call[-1].get("TILE_Q")) or launch(*call)
    )
    steps = [{1: 110, 2: 1}, {1: 70}, {3: 70, 1: 1, 2: 1}]
    ours, theirs = (
        attend(k, torch.float16, (5, 1, 24), steps, window)[0]
        for k in (GpuKernels(device, torch.float16, False), REFERENCE)
    )
    assert [height for height in heights if height] == [128, 128, 64]
    assert_close(ours, theirs, torch.float16, roundings=3)


def test_blocks_beyond_the_reach_of_32_bit_offsets(device):
    """Of the 4 GiB, only the pages that are written take any memory on a host."""
    kernels, size, heads = GpuKernels(device, torch.float16, False), 1 << 14, Heads(1, 0.25)
    memory = torch.empty(2**32 // size + 1, size, dtype=torch.uint8, device=device.place)
    cache, last = kernels.cache_in(memory, size // 2, CacheShape(1, 16)), len(memory) - 1
    batch, qkv = Sequences(kernels, 1, 5).step({1: [0] * 5}), put(kernels, randn(5, 48))
    far, near = put(kernels, torch.zeros(2, 5, 16))
    blocks = put(kernels, torch.tensor([last]), torch.int32)
    kernels.upload(batch.state.block_table[1], 0, [last])
    kernels.store_kv(qkv, cache, heads, batch)
    kernels.attend(far, qkv, cache, heads, batch)
    kernels.copy_blocks(memory, blocks, memory[1:2], to_blocks=False)
    kernels.upload(batch.state.block_table[1], 0, [1])
    kernels.attend(near, qkv, cache, heads, batch)
    assert same_bits(get(kernels, far), get(kernels, near))
    assert torch.equal(far[0], qkv[0, 32:])


def test_blocks_are_copied_both_ways_by_one_variant(device):
    def run(k):
        memory, flat = k.allocate_blocks(5, 8320), (randn(3, 8320) * 30).abs()
        flat = put(k, flat, torch.uint8)
        k.copy_blocks(memory, put(k, torch.tensor([4, 1]), torch.int32), flat[:2], to_blocks=True)
        k.copy_blocks(memory, put(k, torch.tensor([1, 2]), torch.int32), flat[1:], to_blocks=False)
        k.copy_blocks(memory, put(k, torch.tensor([4]), torch.int32), flat[1:2], to_blocks=False)
        return get(k, memory), get(k, flat)

    ours = run(kernels := GpuKernels(device, torch.float16, False))
    assert all(map(torch.equal, ours, run(REFERENCE)))
    assert kernels.variants == 1


def test_an_empty_entry_takes_no_token_and_no_position(device):
    def run(k):
        sequences = Sequences(k, 3, 64)
        batch = sequences.step({1: [5], 2: [6], 3: [7]})
        k.upload(batch.starts, 0, [0, 2, 2, 3])  # As many tokens as entries, like a decode step.
        k.prepare(batch)
        k.reserve(3, 1, 1)
        cache = second_cache(k, CacheShape(1, 16), sequences.blocks)
        qkv, out = put(k, randn(3, 48).half()), put(k, torch.zeros(3, 16))
        k.store_kv(qkv, cache, Heads(1, 0.25), batch)
        if k is REFERENCE:
            batch = replace(batch, entry_rows=batch.rows, starts=torch.arange(4))
        k.attend(out, qkv, cache, Heads(1, 0.25), batch)
        return get(k, out), get(k, batch.state.lengths).tolist()

    (ours, lengths), (theirs, _) = run(GpuKernels(device, torch.float16, False)), run(REFERENCE)
    assert lengths == [0, 3, 1, 2]
    assert_close(ours, theirs, torch.float16, roundings=3)


def test_a_full_decode_batch_needs_no_split(device):
    device.multiprocessors = 1
    steps = [{1: 70, 2: 3}, {1: 1, 2: 1}]
    ours, theirs = (
        attend(k, torch.float16, (4, 2, 16), steps)[0]
        for k in (GpuKernels(device, torch.float16, False), REFERENCE)
    )
    assert_close(ours, theirs, torch.float16, roundings=3)


@pytest.mark.parametrize("window", [None, 45])
def test_deterministic_attention_ignores_chunks_and_neighbours(invariant_kernels, dtype, window):
    def first_row(steps):
        return attend(invariant_kernels, dtype, (3, 1, 32), steps, window)[0][1]

    crowded = [{2: 5, 1: size, 3: 1} for size in (7, 56, 1, 60)]
    assert same_bits(first_row([*crowded, *[{1: 1}] * 6]), first_row([{1: 130}]))


def test_a_later_nan_in_the_same_block_reaches_no_earlier_query(kernels, dtype):
    qkv = randn(4, LENGTH, 3 * 16)
    qkv[1, 9] = torch.nan
    assert attend(kernels, dtype, (1, 1, 16), [{1: 10}], qkv=qkv)[0][1, :9].isfinite().all()


@pytest.fixture
def sampler(device):
    return GpuKernels(device, torch.float16, False)


@pytest.mark.parametrize("vocab", [3, 259, 6011])
def test_tokens_match_the_reference_for_every_mix_of_filters(sampler, vocab):
    rng = random.Random(vocab)
    samplings = [
        Sampling(rng.choice([0.3, 1, 5]), top_k, top_p, rng.choice([0, 0, 0.05]), noise_stream(i))
        for i, (top_k, top_p) in enumerate(
            (k, p) for k in (0, 2, 50, 1000, 2**31 - 1) for p in (1, 0.95, 0.5, 0)
        )
    ]
    samplings += [Sampling(0, 5, 0.5), Sampling(1, min_p=1), Sampling(1, top_k=1)]
    logits = randn(len(samplings), vocab + 9) * 3 - 20
    logits[::3] = logits[::3].round()  # Many ties.
    logits[:, vocab:] = 100  # Ids that the tokenizer lacks.
    expected = draw(REFERENCE, logits, samplings, vocab)
    assert torch.equal(draw(sampler, logits, samplings, vocab), expected)


@pytest.mark.parametrize(
    "given", [{"top_k": 70}, {"top_p": 0.4}, {"top_k": 9, "top_p": 0.6}], ids=str
)
def test_the_floor_keeps_exactly_the_references_tokens(sampler, given):
    """The last token kept is seldom drawn, so comparing draws would miss a cutoff off by one."""
    logits = randn(1, 5000)
    draw(sampler, logits, [Sampling(0.8, **given)])
    floor = get(sampler, sampler._sampler_scratch.bounds)[0, 0]
    expected = filtered(logits[0], 0.8, given.get("top_k", 0), given.get("top_p", 1), 0)
    assert torch.equal(logits[0] >= floor, expected.isfinite())


def test_the_noise_follows_the_seed_and_the_position(sampler):
    logits, samplings = (
        torch.zeros(6, 3000),
        [Sampling(1, stream=noise_stream(i)) for i in range(6)],
    )
    expected = draw(REFERENCE, logits, samplings, positions=4)
    assert len(expected.unique()) > 20
    assert torch.equal(draw(sampler, logits, samplings, positions=4), expected)


@pytest.mark.parametrize("temperature", [1e-4, 1e-44])
def test_a_tiny_temperature_is_greedy(sampler, temperature):
    logits = randn(2, 1000) * 30
    samplings = [Sampling(temperature, top_p=0.9, min_p=0.1), Sampling(temperature)]
    assert draw(sampler, logits, samplings)[0].tolist() == logits.argmax(1).tolist()


@pytest.mark.parametrize("greedy", [False, True])
def test_greedy_ties_go_to_the_lowest_id(sampler, greedy):
    logits = torch.zeros(1, 5000)
    logits[0, [4900, 2100, 2101, 2140]] = 1
    assert draw(sampler, logits, [Sampling()], greedy=greedy).item() == 2100


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_token(sampler, temperature):
    logits = torch.tensor([[0] * 19 + [torch.nan], [-torch.inf] * 20, [0] * 19 + [torch.inf]])
    assert draw(sampler, logits, [Sampling(temperature, 3, 0.5)] * 3).tolist() == [[NO_TOKEN] * 3]


@pytest.mark.parametrize(
    ("vocab", "style"),
    [
        (3, {}),
        (2101, {}),
        (64, {"temperature": 1, "top_p": 0.6}),
        (2101, {"temperature": 2, "top_k": 4}),
    ],
    ids=str,
)
def test_penalties_biases_and_masks_match_the_reference(sampler, vocab, style):
    case = *adjusted_rows(vocab, [style]), vocab, not style
    expected = draw_adjusted(REFERENCE, *case, positions=3)
    assert torch.equal(draw_adjusted(sampler, *case, positions=3), expected)


def drafted(kernels, vocab, admissions, masks, drafts):
    """A batch where each row has one token and then its drafts, and every token is sampled."""
    sequences = Sequences(kernels, len(admissions), 8, vocab=vocab)
    sequences.admit(admissions, masks)
    batch = sequences.step({row: [0, *own] for row, own in enumerate(drafts, 1)}, True, padding=1)
    kernels.reserve(1, len(batch.picks), vocab)
    depths = [*(depth for own in drafts for depth in range(1 + len(own))), 0]
    words = (randn(3 * len(batch.state.lengths), -(-vocab // 32)) * 2**29).int()
    tables = replace(batch.tables, masks=put(kernels, words, torch.int32))
    return replace(batch, tables=tables, depths=put(kernels, torch.tensor(depths), torch.int32))


def state_of(kernels, batch):
    changing = batch.state.lengths, batch.state.last_tokens, batch.tables.counts
    return [get(kernels, x).tolist() for x in changing]


@pytest.mark.parametrize(("style", "lead"), [({}, 0), ({"temperature": 0.6, "top_k": 9}, 2)])
def test_tentative_samples_count_their_drafts_and_write_no_state(sampler, style, lead):
    logits, admissions, masks = adjusted_rows(70, [style])
    drafts = [[own[:70].argmax().item()] * 2 for own in logits]
    logits = torch.cat([logits.repeat_interleave(3, 0), logits[:1]])

    def run(k):
        batch = replace(drafted(k, 70, admissions, masks, drafts), lead=lead)
        before, out = state_of(k, batch), torch.zeros_like(batch.picks)
        k.sample(out, put(k, logits, torch.float32), 70, batch, not style)
        assert state_of(k, batch) == before
        return get(k, out)

    assert torch.equal(run(sampler), run(REFERENCE))


def test_drafts_are_accepted_up_to_the_first_that_differs(sampler):
    _, admissions, _ = adjusted_rows(70, [{}])
    drafts = [[5, 5], [5, 6], [5, 6], [], [9], [4, 4], [0, 3], [2]]
    samples = [5, 5, 5, 5, 7, 8, 4, 6, 1, 0, 9, 0, 4, 4, 0, NO_TOKEN, 3, 3, 1, 1, 6]

    def run(k):
        batch = drafted(k, 70, admissions, [], drafts)
        k.accept(put(k, torch.tensor(samples), torch.int32), batch)
        return state_of(k, batch)

    assert run(sampler) == run(REFERENCE)
    assert run(sampler)[0] == [0, 3, 2, 1, 1, 2, 3, 1, 1]


@pytest.mark.parametrize(("vocab", "width"), [(2, 2), (259, 259), (2040, 4100), (5003, 5120)])
def test_ranks_and_logprobs_match_torch(sampler, vocab, width):
    assert_ranks_match_torch(sampler, vocab, width)


def test_ranking_logits_that_are_not_finite_leaves_no_stale_ids(sampler):
    assert_broken_rows_list_real_ids(sampler)
