"""Kernels for trellis-coded weights against the reference, and whole packages under graphs."""

import statistics
from unittest import mock

import pytest
import torch

from tailrace import StartupError
from tailrace.engine.runner import selfcheck
from tailrace.kernels.gpu import coded_layout
from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.interface import CaptureError, CodedCall, ExpertShape
from tailrace.kernels.trellis import Code
from tests.conftest import ON_GPU
from tests.gpu.conftest import open_device
from tests.gpu.test_experts import inputs_of
from tests.gpu.test_parity import REFERENCE, get, put
from tests.support.batches import randn, same_bits
from tests.support.codes import random_code
from tests.support.engines import Driver, crowd, request
from tests.support.packages import RELEASED
from tests.support.products import relative_error

pytestmark = pytest.mark.timeout(900)

SMALL = ExpertShape(3, 2, 44, 21, "silu")
paths = pytest.mark.parametrize("a8", [False, True], ids=["a16", "a8"])


def mix(kernels, shape, code, a8, x, choices=None, weights=None, add=False, in_prompt=None):
    experts = kernels.pack_coded(shape, code)
    kernels.reserve(len(x), 1, 1)
    out = put(kernels, torch.full((len(x) + 1, x.shape[1]), 0.5))
    routed = put(kernels, choices, torch.int32), put(kernels, weights, torch.float32)
    call = CodedCall(a8, *routed, add, put(kernels, in_prompt, torch.int32))
    kernels.mix_coded(out[:-1], put(kernels, x), experts, call)
    assert (get(kernels, out)[-1] == 0.5).all()
    return get(kernels, out)[:-1]


@paths
@pytest.mark.parametrize(
    ("shape", "bits", "tokens", "gated", "biased"),
    [
        (ExpertShape(5, 3, 70, 40, "silu"), 4, 2, True, False),
        (ExpertShape(3, 2, 128, 21, "silu"), 3, 30, True, True),
        (ExpertShape(1, 1, 1024, 32, "gelu_tanh"), 3, 1, False, True),
        (ExpertShape(1, 1, 160, 1040, "relu2"), 4, 2, False, True),
    ],
    ids=["padded", "tall", "dense", "split"],
)
def test_mixtures(kernels, dtype, shape, bits, tokens, gated, biased, a8):
    code = random_code(shape, bits, gated, biased)
    x, *routed = inputs_of(
        ExpertShape(max(shape.count, 2), shape.active, shape.hidden, 1, ""), tokens, dtype
    )
    case = (x, *routed, True) if shape.count > 1 else (x,)
    expected = mix(REFERENCE, shape, code, False, *case)
    error = relative_error(mix(kernels, shape, code, a8, *case), expected)
    assert 1e-3 < error < 0.025 if a8 else error < 8 * torch.finfo(dtype).eps + 1e-6


@pytest.mark.parametrize("bits", [3, 4])
def test_the_widest_codebook_is_decoded_in_bf16(device, bits):
    """Its levels span all that a manifest may hold, and bf16 has no bit to spare for them."""
    widest = Code(bits, (-45, 40, *range(-35, 35, 5)), (0, 5, *[1, 4, 2, 0, 3, 5, 2] * 2))
    shape, x = ExpertShape(1, 1, 160, 140, "silu"), randn(2, 160).bfloat16()
    code = random_code(shape, bits, code=widest)
    ours = mix(GpuKernels(device, torch.bfloat16, False), shape, code, False, x)
    assert relative_error(ours, mix(REFERENCE, shape, code, False, x)) < 0.01


@pytest.mark.parametrize(("bits", "gated"), [(3, True), (4, False)])
def test_the_layout_on_the_device_keeps_every_bit_and_adds_none(device, bits, gated, monkeypatch):
    monkeypatch.setattr(coded_layout, "_SLICE", 1)
    codes = random_code(ExpertShape(2, 1, 160, 224, "silu"), bits, gated).codes
    packed = coded_layout.DeviceCodes.pack(codes, device.place)
    for atoms in (slice(0, 8), slice(3, 6)):
        assert packed[1, atoms].cpu().equal(codes[1, atoms])
    codes = random_code(ExpertShape(2, 1, 128, 256, "silu"), bits, gated).codes
    packed = coded_layout.DeviceCodes.pack(codes, device.place)
    assert packed.expand.nbytes + packed.reduce.nbytes == codes.nbytes


@paths
def test_deterministic_mixtures_ignore_the_batch(invariant_kernels, dtype, a8):
    case, code = inputs_of(SMALL, 50, dtype), random_code(SMALL, 4)
    alone = mix(invariant_kernels, SMALL, code, a8, *(x[-1:] for x in case))
    assert same_bits(alone, mix(invariant_kernels, SMALL, code, a8, *case)[-1:])


@paths
def test_only_the_tokens_that_are_marked_for_a_path_are_written(device, a8):
    kernels, code = GpuKernels(device, torch.float16, True), random_code(SMALL, 4)
    case, in_prompt = inputs_of(SMALL, 4, torch.float16), torch.tensor([1, 0, 0, 1])
    expected = torch.where((in_prompt != a8)[:, None], mix(kernels, SMALL, code, a8, *case), 0.5)
    assert same_bits(mix(kernels, SMALL, code, a8, *case, False, in_prompt), expected)


@paths
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
def test_a_token_that_is_not_finite_stays_so_and_harms_no_other(device, a8):
    kernels, code = GpuKernels(device, torch.float16, True), random_code(SMALL, 4)
    x, *routed = inputs_of(SMALL, 3, torch.float16)
    clean = mix(kernels, SMALL, code, a8, x, *routed)
    x[0, 3] = torch.nan
    out = mix(kernels, SMALL, code, a8, x, *routed)
    assert out[0].isnan().all()
    assert same_bits(out[1:], clean[1:])


def test_experts_that_were_packed_after_reserving_are_refused(device):
    kernels, x = GpuKernels(device, torch.float16, False), torch.zeros(1, 44)
    kernels.reserve(1, 1, 1)
    with pytest.raises(CaptureError, match="no scratch was reserved for 1 tokens"):
        kernels.mix_coded(x, x, kernels.pack_coded(SMALL, random_code(SMALL, 4)), CodedCall(True))


def start(name, path, **settings):
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "max_model_len": 32}
    requests = selfcheck._REQUESTS if ON_GPU else [(3, 2, selfcheck._REQUESTS[1][2])]
    with mock.patch.object(selfcheck, "_REQUESTS", requests):
        settings = sizes | {"package_activations": path, "prefix_cache": False} | settings
        return Driver(RELEASED / name, gpu=open_device(), **settings)


def traffic():
    return crowd(12, 15) if ON_GPU else [request(1, 5, 3, temperature=1.3), request(2, 1, 3)]


def logit_errors(ours, theirs):
    """The relative error of each row of logits, up to a request's first token that differs."""
    for name, (tokens, rows) in ours.items():
        for token, row, their_token, their_row in zip(tokens, rows, *theirs[name], strict=True):
            pair = (torch.frombuffer(bytearray(x), dtype=torch.float32) for x in (row, their_row))
            yield relative_error(*pair)
            if token != their_token:
                break


@pytest.mark.parametrize("invariant", [False, True], ids=["default kernels", "invariant kernels"])
@pytest.mark.parametrize(
    ("name", "path", "mixed", "decode"),
    [("v1-dense", "auto", ["a16"], ["a16"]), ("v1-experts", "split", ["a16", "a8"], ["a8"])],
)
def test_a_package_passes_the_self_check_and_replays_the_bits_of_eager_steps(
    name, path, mixed, decode, invariant, monkeypatch
):
    """A graph pads its step, and on a GPU the default kernels choose their tiles by a step's size.

    So only the batch-invariant kernels must give the same bits there. They are chosen directly,
    because `split` refuses `--deterministic`.
    """
    build = GpuKernels.__init__

    def build_as_chosen(kernels, device, dtype, deterministic):
        build(kernels, device, dtype, invariant)

    monkeypatch.setattr(GpuKernels, "__init__", build_as_chosen)
    replayed, eager = start(name, path), start(name, path, graphs="off")
    ours, theirs = (driver.run(*traffic()) for driver in (replayed, eager))
    # The median, since a rounding may send the odd token to another expert.
    assert statistics.median(logit_errors(ours, theirs)) < 0.025
    if invariant or not ON_GPU:
        assert ours == theirs
    assert {name: len(own[0]) for name, own in ours.items()} == {
        r.id: r.max_tokens for r in traffic()
    }
    used = {key.phase: c.paths for key, c in replayed.runner.graphs.items() if c.replays}
    assert (used, replayed.runner.eager_steps) == ({"mixed": mixed, "decode": decode}, 0)


def spoil_mix_coded(monkeypatch):
    right = GpuKernels.mix_coded

    def from_the_wrong_column(kernels, out, *arguments):
        right(kernels, out, *arguments)
        kernels._queue.copy(out[:, :8], out[:, 8:16])

    monkeypatch.setattr(GpuKernels, "mix_coded", from_the_wrong_column)


def test_a_wrong_product_is_named_with_its_layer(monkeypatch):
    spoil_mix_coded(monkeypatch)
    with pytest.raises(StartupError, match=r"in layer 0's MLP, the mix_coded kernel"):
        start("v1-dense", "a8", graphs="off")
