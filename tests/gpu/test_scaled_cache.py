"""The Triton kernels over int8 and fp8 KV caches."""

from dataclasses import replace

import pytest
import torch

from tailrace import StartupError
from tailrace.engine.models.rope import Rope
from tailrace.kernels.gpu import cache as gpu_cache
from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.interface import CacheShape, Heads
from tests.gpu.test_engine import shorten_the_self_check, start
from tests.gpu.test_parity import REFERENCE, get, norm_of, put, sliced
from tests.support.batches import Sequences, randn, same_bits
from tests.support.engines import request

LENGTH = 80
STEPS = [{1: 67, 2: 1}, {2: 3, 1: 1}, {1: 1, 2: 1}]

pytestmark = pytest.mark.parametrize("stored", ["int8", "fp8"])


def attend(kernels, stored, geometry, steps, qkv, options=False):
    """Runs steps of {row: token count} over a cache of NaN. Returns the outputs and the cache.

    With `options`, the outputs are those of a second layer that shares the cache.
    """
    count, kv_heads, head_dim = geometry
    heads, shape = Heads(count, head_dim**-0.5), CacheShape(kv_heads, head_dim, stored)
    if options:
        norm, sinks = norm_of(kernels, head_dim), put(kernels, randn(count), torch.float32)
        rope = Rope(100 ** -torch.linspace(0, 1, head_dim // 2)).table(LENGTH, head_dim)
        heads = Heads(count, heads.scale, 20, rope.to(kernels.device), norm, norm, norm, sinks, 4.0)
    sequences, size = Sequences(kernels, 2, LENGTH), kernels.cache_bytes(shape)
    memory = kernels.allocate_blocks(sequences.blocks, kernels.block_bytes(2 * size)).fill_(255)
    cache, outputs = kernels.cache_in(memory, size, shape), torch.zeros(3, LENGTH, count * head_dim)
    kernels.reserve(LENGTH, 1, 1)
    for step in steps:
        batch = sequences.step({row: [0] * tokens for row, tokens in step.items()})
        at = get(kernels, batch.rows), get(kernels, batch.positions)
        mixed, out = sliced(kernels, qkv[at].flatten(1)), put(kernels, outputs[at])
        kernels.store_kv(mixed, cache, layer := heads, batch)
        if options:
            mixed = put(kernels, -qkv[at][:, :count].flatten(1))
            kernels.store_kv(mixed, cache, layer := replace(heads, shares_cache=True), batch)
        kernels.attend(out, mixed, cache, layer, batch)
        outputs[at] = get(kernels, out).float()
    return outputs, cache.to("cpu", copy=True)


def inputs(geometry, dtype):
    count, kv_heads, head_dim = geometry
    return randn(3, LENGTH, count + 2 * kv_heads, head_dim).to(dtype)


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("dtype", "geometry", "options"),
    [
        (torch.bfloat16, (4, 2, 64), False),
        (torch.float16, (3, 1, 80), True),
        (torch.float32, (2, 2, 13), False),
        (torch.float16, (1, 1, 512), False),
    ],
    ids=str,
)
def test_prefill_and_split_decode_match_the_reference(device, stored, dtype, geometry, options):
    arguments = geometry, STEPS, inputs(geometry, dtype), options
    ours, cache = attend(GpuKernels(device, dtype, False), stored, *arguments)
    theirs, expected = attend(REFERENCE, stored, *arguments)
    # An element on a rounding boundary may land on either side.
    assert error(cache.float().nan_to_num(0), expected.float().nan_to_num(0)) < 1e-3
    assert error(ours, theirs) < max(torch.finfo(dtype).eps, 1e-3)
    exact = attend(REFERENCE, "auto", *arguments)[0]
    assert error(ours, exact) < {"int8": 0.015, "fp8": 0.06}[stored]


def test_values_round_exactly_as_torch_does_and_small_ones_survive_float16(device, stored):
    geometry, top = (1, 1, 512), {"int8": 127, "fp8": 448}[stored]
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    codes = codes if stored == "fp8" else torch.arange(1.0, 128)
    edges = torch.cat([codes, (codes[1:] + codes[:-1]) / 2])  # Every code, and every tie.
    qkv = inputs(geometry, torch.float16)
    qkv[1, 0, 2, : 2 * len(edges)] = torch.cat([edges, -edges])
    qkv[1, 1, 2], qkv[1, 2, 2, :3] = 0, torch.tensor([torch.inf, -torch.inf, torch.nan])
    qkv[2, :, 2] *= 1e-3
    arguments = stored, geometry, [{1: 4, 2: 20}], qkv
    ours, cache = attend(GpuKernels(device, torch.float16, False), *arguments)
    theirs, expected = attend(REFERENCE, *arguments)
    values = cache.float()[:, :, 1].nan_to_num(0)
    assert values.equal(expected.float()[:, :, 1].nan_to_num(0))
    assert (values.amax((2, 3)) == top).sum() == 1
    assert error(ours[1], theirs[1]) < 1e-3
    assert error(ours[2], theirs[2]) < 1e-3


def test_deterministic_bits_ignore_chunks_and_neighbours(device, stored):
    kernels, geometry = GpuKernels(device, torch.float16, True), (2, 1, 16)
    qkv = inputs(geometry, torch.float16)
    whole = attend(kernels, stored, geometry, [{1: 69}], qkv)[0]
    assert same_bits(attend(kernels, stored, geometry, STEPS, qkv)[0][1], whole[1])


def test_an_engine_passes_its_self_check_and_a_wrong_scale_fails_it(tiny, stored, monkeypatch):
    shorten_the_self_check(monkeypatch)
    settings = {"kv_cache_dtype": stored, "graphs": "off", "max_num_seqs": 1}
    settings |= {"max_num_batched_tokens": 4}
    driver = start(tiny(), **settings)
    assert {item.cache.dtype.itemsize for item in driver.runner.caches} == {1}
    assert len(driver.run(request(1, 3, 2))["r1"][0]) == 2

    def misplaced(cache, right=gpu_cache.operands):
        *rest, scales = right(cache)
        return *rest, scales.new_zeros(len(scales) * scales.stride(0))

    monkeypatch.setattr(gpu_cache, "operands", misplaced)
    with pytest.raises(StartupError, match="the store_kv kernel differs from the reference"):
        start(tiny(), **settings)
