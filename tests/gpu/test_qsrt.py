"""Kernels for QSRT's experts against the reference, and a whole package under graphs."""

import statistics
from dataclasses import fields, replace

import pytest
import torch
import triton
import triton.language as tl

from tailrace import StartupError
from tailrace.kernels import qsrt
from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.gpu.qsrt_decoding import CUBIC, EDGE, GAIN, columns, decode
from tailrace.kernels.interface import CaptureError, CodedCall, ExpertShape
from tests.gpu.conftest import open_device
from tests.gpu.test_coded import logit_errors, mix, paths, spoil_mix_coded, start, traffic
from tests.gpu.test_engine import shorten_the_self_check
from tests.gpu.test_experts import inputs_of
from tests.gpu.test_parity import REFERENCE, get, put
from tests.support.batches import same_bits
from tests.support.drafts import Drafting
from tests.support.engines import Driver, request
from tests.support.products import relative_error
from tests.support.qsrt_packages import Geometry, write_package
from tests.support.qsrt_weights import weights_for

pytestmark = pytest.mark.timeout(900)

SMALL = ExpertShape(3, 2, 128, 256, "silu")


@triton.jit
def decode_blocks(out, words, BITS: tl.constexpr):
    """Decodes [blocks, 4, 8] tiles to [blocks, 64 outputs, 128 inputs]."""
    block, inputs = tl.program_id(0), columns(tl.arange(0, 128))  # It is its own inverse.
    values = decode(words + block * 256 * BITS, 64 * BITS, 8 * BITS, 64, BITS)
    tl.store(out + (block * 64 + tl.arange(0, 64)[:, None]) * 128 + inputs[None, :], values)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_every_window_decodes_to_its_exact_value(device, bits):
    kernels, random = GpuKernels(device, torch.float16, False), torch.Generator().manual_seed(0)
    halves = torch.randint(1 << 16, (4096, 16 * bits), generator=random)
    # A symbol ends where each of these halves of a word does. A word starts with its second half.
    ends = torch.arange(bits - 1, 16 * bits, bits) ^ 1
    halves[:, ends] = torch.arange(1 << 16).view(-1, 16)
    tiles = halves.short().view(torch.uint8).view(-1, 4, 8, 32 * bits)
    words = put(kernels, tiles, torch.uint8).view(torch.uint32)
    out = put(kernels, torch.zeros(len(tiles), 64, 128))
    device.launch(decode_blocks, (len(tiles),), (out, words), {"BITS": bits})
    expected = qsrt.decode_tiles(tiles).permute(0, 1, 4, 2, 3).reshape(out.shape)
    assert torch.equal(get(kernels, out).float() * GAIN.value, expected)


@pytest.mark.parametrize("error", [-1e-5, 1e-5])
def test_the_codebooks_formula_has_room_for_a_gpus_approximate_logarithm(error):
    u = (torch.arange(4096).double() + 0.5) / 2048 - 1
    log = torch.log2(EDGE - u * u)
    entries = u * sum(term * log**power for power, term in enumerate(CUBIC)) * (1 + error)
    assert torch.equal(entries.to(torch.float8_e4m3fn).float(), qsrt.codebook().float())


@paths
@pytest.mark.parametrize(
    ("shape", "tokens", "add"),
    [(ExpertShape(5, 3, 256, 768, "silu"), 3, True), (SMALL, 70, False)],
    ids=["every mix of rates", "tall"],
)
def test_mixtures(kernels, dtype, shape, tokens, add, a8):
    case = shape, weights_for(shape), a8, *inputs_of(shape, tokens, dtype), add
    error = relative_error(mix(kernels, *case), mix(REFERENCE, *case))
    # With int8, a value on a rounding boundary may land on either side.
    assert error < torch.finfo(dtype).eps + (2e-3 if a8 else 3e-6)


@paths
@pytest.mark.parametrize("size", [1e-5, 1e4])
def test_bf16_activations_may_lie_outside_the_range_of_float16(device, size, a8):
    x, *routed = inputs_of(SMALL, 2, torch.float32)
    case = SMALL, weights_for(SMALL), a8, (x * size).bfloat16(), *routed
    ours = mix(GpuKernels(device, torch.bfloat16, False), *case)
    assert relative_error(ours, mix(REFERENCE, *case)) < 5e-3


@paths
def test_deterministic_mixtures_ignore_the_batch(invariant_kernels, dtype, a8):
    case, weights = inputs_of(SMALL, 30, dtype), weights_for(SMALL)
    alone = mix(invariant_kernels, SMALL, weights, a8, *(x[-1:] for x in case))
    assert same_bits(alone, mix(invariant_kernels, SMALL, weights, a8, *case)[-1:])


@paths
def test_a_replay_writes_only_the_tokens_that_are_marked_for_its_path(device, a8):
    kernels, (x, choices, gains) = (
        GpuKernels(device, torch.float16, True),
        inputs_of(SMALL, 4, torch.float16),
    )
    whole = mix(kernels, SMALL, weights_for(SMALL), a8, x, choices, gains)
    experts, out, x = (
        kernels.pack_coded(SMALL, weights_for(SMALL)),
        put(kernels, x),
        put(kernels, x),
    )
    routed = put(kernels, choices, torch.int32), put(kernels, gains, torch.float32)
    call = CodedCall(a8, *routed, in_prompt=put(kernels, torch.zeros(4), torch.int32))
    kernels.mix_coded(out, x, experts, call)
    kernels.freeze()
    graph = kernels.capture(lambda: kernels.mix_coded(out, x, experts, call))
    for in_prompt in torch.tensor([[1, 0, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1]]):
        out[:], call.in_prompt[:] = 7, in_prompt
        graph.replay()
        assert same_bits(get(kernels, out), torch.where((in_prompt != a8)[:, None], whole, 7))


@paths
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_stays_so_and_harms_no_other(device, a8, value):
    kernels, weights = GpuKernels(device, torch.float16, True), weights_for(SMALL)
    x, *routed = inputs_of(SMALL, 3, torch.float16)
    clean = mix(kernels, SMALL, weights, a8, x, *routed)
    x[0, 3] = value
    out = mix(kernels, SMALL, weights, a8, x, *routed)
    assert out[0].isnan().all()
    assert same_bits(out[1:], clean[1:])


def test_more_tokens_than_were_reserved_are_refused(device):
    kernels, x = GpuKernels(device, torch.float16, False), torch.zeros(2, SMALL.hidden)
    experts = kernels.pack_coded(SMALL, weights_for(SMALL))
    kernels.reserve(1, 1, 1)
    with pytest.raises(CaptureError, match="no scratch was reserved for 2 tokens"):
        kernels.mix_coded(x, x, experts, CodedCall(True))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"hidden": 192}, "can't be 192 by 256"), ({"count": 4}, r"\(3, 1, 2\), not \(4, 1, 2\)")],
)
def test_weights_that_do_not_fit_their_shape_are_refused(device, change, message):
    kernels = GpuKernels(device, torch.float16, False)
    with pytest.raises(ValueError, match=message):
        kernels.pack_coded(replace(SMALL, **change), weights_for(SMALL))


def test_packed_experts_take_their_stored_size(device):
    stored = weights_for(shape := ExpertShape(4, 1, 1024, 512, "silu"))
    resident = GpuKernels(device, torch.bfloat16, False).pack_coded(shape, stored).weights
    for name in (field.name for field in fields(stored)):
        assert getattr(resident, name).untyped_storage().nbytes() == getattr(stored, name).nbytes


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    geometry = Geometry(experts=4, layers=1, dense_layers=0, mtp=False)
    return write_package(tmp_path_factory.mktemp("qsrt"), geometry)


def test_a_package_passes_the_self_check_and_replays_what_the_cpu_computes(package):
    replayed = start(package, "split")
    on_cpu = Driver(package, REFERENCE, package_activations="split", graphs="off")
    ours, theirs = (driver.run(*traffic()) for driver in (replayed, on_cpu))
    # The median, since a rounding may send the odd token to another expert.
    assert statistics.median(logit_errors(ours, theirs)) < 0.025
    used = {key.phase: c.paths for key, c in replayed.runner.graphs.items() if c.replays}
    assert (used, replayed.runner.eager_steps) == ({"mixed": ["a16", "a8"], "decode": ["a8"]}, 0)


def test_a_wrong_product_is_named_with_its_layer(package, monkeypatch):
    spoil_mix_coded(monkeypatch)
    with pytest.raises(StartupError, match=r"in layer 0's .*, the mix_coded kernel"):
        start(package, "a8", graphs="off")


def test_the_mtp_layers_experts_draft_inside_graphs_as_on_the_cpu(tmp_path, monkeypatch):
    shorten_the_self_check(monkeypatch)
    geometry = Geometry(intermediate=256, experts=2, layers=1, dense_layers=0)
    package = write_package(tmp_path, geometry, runtime="w4a16")
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 3, "max_model_len": 64}
    replayed, on_cpu = (
        Drafting(package, depth=1, speculate="mtp", **sizes, **where)
        for where in ({"gpu": open_device()}, {"kernels": REFERENCE, "graphs": "off"})
    )
    for driver in (replayed, on_cpu):
        driver.run(request(1, 3, 6))
    assert len({tuple(tokens) for tokens in on_cpu.drafts.values()}) > 2
    assert replayed.drafts == on_cpu.drafts
    used = {key.phase: c.paths for key, c in replayed.runner.graphs.items() if c.replays}
    assert used["draft_first"] == ["a16"]
