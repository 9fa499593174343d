"""W8A8: FP8 weights times inputs that are rounded to FP8."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from tailrace.kernels.gpu import fp8
from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.gpu.checked import CheckedKernels, MismatchError, row_error
from tailrace.kernels.interface import CaptureError, ExpertShape
from tailrace.kernels.quantized import Factor
from tests.conftest import ON_GPU
from tests.gpu.conftest import open_device
from tests.gpu.test_engine import shorten_the_self_check
from tests.gpu.test_experts import inputs_of, mix
from tests.gpu.test_parity import assert_close, get, multiply, put
from tests.gpu.test_quantized import experts_of, halves, in_bfloat16, product
from tests.support.batches import randn, same_bits
from tests.support.checkpoints import save_tiny
from tests.support.engines import Driver, request
from tests.support.quantized import ROW, quantized

pytestmark = pytest.mark.timeout(900)

EXPERTS = ExpertShape(3, 2, 140, 130, "silu")


@pytest.fixture
def device():
    device = open_device()
    if not ON_GPU:
        device.capability = 90
    elif device.capability < 89:
        pytest.skip("this GPU has no FP8 tensor cores")
    return device


def w8a8(outputs, inputs, group=128, seed=0):
    weight = quantized("fp8", outputs, inputs, seed)
    scale = Factor(weight.scales[0].values[:, : -(-inputs // group)], group)
    return replace(weight, scales=(scale,), fp8_inputs=True)


def w8a8_experts(kernels):
    pairs = experts_of(EXPERTS, ("fp8", "fp8"))
    weights = [tuple(replace(weight, fp8_inputs=True) for weight in pair) for pair in pairs]
    return weights, kernels.pack_experts(EXPERTS, weights, int8=False)


def kernels_run(kernels, work):
    kernels.profile()
    work()
    return [name for name, _ in kernels.laps()()]


def test_the_rounding_is_that_of_compressed_tensors():
    library = pytest.importorskip("compressed_tensors.quantization")  # A GPU host may lack it.
    x = randn(9, 384) * 10 ** randn(9, 1, seed=1)
    how = library.QuantizationArgs(num_bits=8, type="float", strategy="group", group_size=128)
    scales = x.view(9, 3, 128).abs().amax(2) / 448
    theirs = library.fake_quantize(x, scales, torch.zeros_like(scales), how)
    torch.testing.assert_close(fp8.round_trip(x), theirs, rtol=1e-6, atol=0)


@halves
@pytest.mark.parametrize(
    ("rows", "inputs", "group"),
    [(1, 277, 128), (65, 277, ROW), (3, 600, 256), (260, 100, 128)],
    ids=["blocks", "channels", "wide blocks", "tall"],
)
def test_products_are_those_of_the_rounded_inputs(invariant_kernels, dtype, rows, inputs, group):
    weight, x = w8a8(70, inputs, group), (randn(rows, inputs) * 9).to(dtype)
    x[0, :128], bias = 0, randn(70).to(dtype)
    ours = product(invariant_kernels, weight, bias, x)
    expected, unrounded = (
        each @ weight.decode().T + bias for each in (fp8.round_trip(x), x.float())
    )
    # Within a block, Hopper's FP8 tensor cores keep about 14 bits of a sum.
    assert row_error(ours, expected) < (2e-3 if ON_GPU else 1e-5)
    assert row_error(ours, unrounded) > 0.01


@in_bfloat16
def test_a_split_product_for_each_head_passes_the_self_check(kernels, dtype):
    matrices = kernels.pack_heads([w8a8(20, 1024, seed=seed) for seed in range(2)], int8=False)
    kernels.reserve(65, 1, 1)
    out, x = put(kernels, torch.zeros(65, 40)), put(kernels, randn(65, 2048))
    checked = CheckedKernels(kernels, {}, 1, captured=False)
    assert "round_inputs_kernel" in kernels_run(
        kernels, lambda: checked.linear_heads(out, x, matrices)
    )


@pytest.mark.parametrize(
    ("capability", "dtype", "rows", "weight", "rounded"),
    [
        (89, torch.bfloat16, 65, w8a8(4, 128), True),
        (89, torch.bfloat16, 64, w8a8(4, 128), False),
        (86, torch.bfloat16, 65, w8a8(4, 128), False),
        (89, torch.float32, 65, w8a8(4, 128), False),
        (89, torch.bfloat16, 65, quantized("fp8", 4, 128), False),
        (89, torch.bfloat16, 65, replace(quantized("mxfp8", 4, 128), fp8_inputs=True), False),
    ],
    ids=["Ada", "few rows", "Ampere", "float32", "weight-only", "MXFP8"],
)
def test_when_inputs_are_rounded(kernels, device, capability, dtype, rows, weight, rounded):
    device.capability = capability
    names = kernels_run(kernels, lambda: product(kernels, weight, None, randn(rows, 128)))
    assert names == ["round_inputs_kernel"] * rounded + ["packed_linear_kernel"]


@in_bfloat16
def test_a_tokens_bits_ignore_its_batch(invariant_kernels, dtype):
    k, weight, x = invariant_kernels, w8a8(20, 300), randn(70, 300).to(dtype)
    x[:-1] *= 1000
    assert same_bits(product(k, weight, None, x[-1:]), product(k, weight, None, x)[-1:])
    (_, experts), inputs = w8a8_experts(k), inputs_of(EXPERTS, 20, dtype)
    assert same_bits(mix(k, experts, *(x[-1:] for x in inputs)), mix(k, experts, *inputs)[-1:])


@in_bfloat16
def test_a_product_without_room_for_its_codes_is_refused(kernels):
    matrix = kernels.pack(w8a8(4, 128), None, int8=False)
    kernels.reserve(65, 1, 1)
    with pytest.raises(CaptureError, match="no scratch was reserved to round 66 rows of 128"):
        multiply(kernels, matrix, randn(66, 128))


@in_bfloat16
@pytest.mark.parametrize(("deterministic", "tokens"), [(True, 2), (False, 100)])
def test_experts_round_the_inputs_of_both_projections(device, dtype, deterministic, tokens):
    kernels = GpuKernels(device, dtype, deterministic)
    (weights, experts), (x, choices, gains) = (
        w8a8_experts(kernels),
        inputs_of(EXPERTS, tokens, dtype),
    )
    ours, expected = mix(kernels, experts, x, choices, gains), torch.zeros(tokens, EXPERTS.hidden)
    activated = get(kernels, kernels.activated(2 * tokens, EXPERTS)).view(tokens, 2, -1)
    for expert in (0, 2):
        token, place = torch.where(choices == expert)
        expand, reduce = (weight.decode().T for weight in weights[expert])
        gate, up = (fp8.round_trip(x[token]) @ expand).chunk(2, 1)
        assert_close(own := activated[token, place], functional.silu(gate) * up, dtype)
        expected[token] += gains[token, place, None] * (fp8.round_trip(own) @ reduce)
    assert row_error(ours, expected) < 0.005


@in_bfloat16
@pytest.mark.parametrize("op", ["linear", "mix"])
def test_the_self_check_allows_for_the_rounding_and_no_more(invariant_kernels, op, monkeypatch):
    """A third of the usual tolerance is far below the cost of the rounding."""
    monkeypatch.setattr("tailrace.kernels.gpu.comparison._TOLERANCE", 0.01)
    k, (x, choices, gains) = invariant_kernels, inputs_of(EXPERTS, 3, torch.bfloat16)
    routed = w8a8_experts(k)[1], put(k, choices, torch.int32), put(k, gains, torch.float32), False
    given = routed if op == "mix" else [k.pack(w8a8(140, 140), None, int8=False)]
    k.reserve(3, 1, 1)
    check = getattr(CheckedKernels(k, {}, 1, captured=False), op)
    check(put(k, x), put(k, x), *given)
    monkeypatch.setattr(k, "rounds_inputs", lambda *_: False)
    with pytest.raises(MismatchError, match=f"the {op} kernel differs"):
        check(put(k, x), put(k, x), *given)


def test_a_model_with_fp8_weights_starts_and_rounds_inside_its_graphs(
    device, tmp_path, monkeypatch
):
    if not ON_GPU:
        shorten_the_self_check(monkeypatch)
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 4, "max_model_len": 32}
    folder = save_tiny(tmp_path, "mixtral", torch.float16)
    driver = Driver(folder, gpu=device, weights="fp8", deterministic=True, **sizes)
    driver.run(request(1, prompt=3, max_tokens=1))
    assert driver.runner.eager_steps == 0
    for nodes in (graph.nodes for graph in driver.runner.graphs.values()):
        products = nodes["packed_linear_kernel"] + nodes["expert_kernel"]
        assert nodes["round_inputs_kernel"] == products > 0
