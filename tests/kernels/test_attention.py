import pytest
import torch

from tailrace.engine.models.rope import Rope
from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.interface import CacheShape, Heads, Norm
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.support.batches import Sequences, randn, same_bits

LENGTH = 300
LONG = 1600  # Four segments of keys.
# (query heads, KV heads, head size)
GEOMETRIES = [(9, 3, 64), (2, 2, 12), (7, 1, 80), (52, 1, 8), (2, 1, 256)]


def attend(kernels, geometry, steps, window=None, qkv=None, length=LENGTH):
    """Runs steps of {row: token count}, and returns each row's outputs."""
    count, kv_heads, head_dim = geometry
    norm = Norm(randn(head_dim, seed=5) * 0.2 + 1.5, 1e-6) if window else None
    rope = Rope(100 ** -torch.linspace(0, 1, head_dim // 2)).table(length, head_dim)
    heads = Heads(count, head_dim**-0.5, window, rope, norm, norm)
    sequences = Sequences(kernels, 4, length)
    cache = kernels.allocate_cache(CacheShape(2, kv_heads, head_dim), sequences.blocks)[1]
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
