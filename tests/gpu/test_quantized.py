"""Quantized matrices in every layout: their lookup, products and experts, and whole models."""

from dataclasses import replace

import pytest
import torch

from tailrace import StartupError
from tailrace.kernels.gpu import packed
from tailrace.kernels.gpu import quantized as products
from tailrace.kernels.gpu.checked import CheckedKernels
from tailrace.kernels.interface import CaptureError, Clamp, ExpertShape
from tailrace.kernels.quantized import FP8, Factor, Quantized
from tailrace.kernels.reference.backend import ReferenceKernels
from tailrace.kernels.weights import Mixed, decode
from tests.conftest import ON_GPU
from tests.gpu.conftest import open_device
from tests.gpu.test_coded import logit_errors
from tests.gpu.test_engine import shorten_the_self_check
from tests.gpu.test_experts import inputs_of, mix
from tests.gpu.test_parity import REFERENCE, assert_close, get, multiply, put
from tests.support.batches import randn, same_bits
from tests.support.checkpoints import save_tiny
from tests.support.engines import Driver, request
from tests.support.quantized import layouts, quantized

pytestmark = pytest.mark.timeout(900)

# Unlike the other kernels, these decode differently in each 16-bit type.
halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
in_bfloat16 = pytest.mark.parametrize("dtype", [torch.bfloat16], ids=str)


def embed(kernels, table, ids, inputs):
    out = put(kernels, torch.full((len(ids) + 1, inputs), torch.nan), torch.float32)
    kernels.embed(out[:-1], table, put(kernels, ids, torch.int32))
    assert get(kernels, out)[-1].isnan().all()
    return get(kernels, out)[:-1]


def product(kernels, weight, bias, x):
    matrix = kernels.pack(weight, bias, int8=False)
    kernels.reserve(len(x), 1, 1)
    return multiply(kernels, matrix, x, torch.float32)


def assert_product_matches(kernels, weight, rows):
    x = randn(rows, weight.shape[1], seed=2).to(kernels.dtype)
    expected = x.new_empty(rows, len(weight), dtype=torch.float32)
    REFERENCE.linear(expected, x.float(), REFERENCE.pack(weight, None, int8=False))
    bias = (randn(len(weight), seed=1) * expected.std()).to(kernels.dtype)
    assert_close(product(kernels, weight, bias, x), expected + bias, kernels.dtype, roundings=2)


@layouts
@in_bfloat16
@pytest.mark.parametrize("width", [23, 405])
def test_rows_are_read_back_exactly(kernels, layout, width, monkeypatch):
    monkeypatch.setattr(packed, "_SLICE", 8 * width)
    weight, ids = quantized(layout, 19, width), torch.arange(19).flip(0)
    table = kernels.pack(weight, None, int8=True)
    assert torch.equal(embed(kernels, table, ids, width), weight.decode()[ids])
    assert torch.equal(table.rows(put(kernels, ids, torch.int32)).cpu(), weight.decode()[ids])


@in_bfloat16
@pytest.mark.parametrize(("encoding", "nan"), [("e8m0", 255), ("e4m3", 127)])
def test_every_8_bit_scale_is_read_exactly(kernels, encoding, nan):
    scales = torch.arange(256).byte().view(16, 16)
    scales[scales & nan == nan] = 0
    ones = torch.ones(16, 256).to(torch.float8_e4m3fn).view(torch.uint8)
    weight = Quantized(ones, FP8, (Factor(scales, 16, encoding),))
    table = kernels.pack(weight, None, int8=False)
    assert torch.equal(embed(kernels, table, torch.arange(16), 256), weight.decode())


@layouts
@in_bfloat16
def test_a_matrix_takes_about_its_published_bits(kernels, layout):
    weight = quantized(layout, 4, 3072)
    bits = 8 * kernels.pack(weight, None, int8=False).words.nbytes / weight.codes.numel()
    assert bits < weight.packed_bits + 0.2


@layouts
@halves
def test_products(kernels, layout):
    assert_product_matches(kernels, quantized(layout, 70, 277), rows=3)


@halves
def test_small_fp8_weights_keep_their_precision(kernels):
    weight = quantized("fp8", 8, 128)
    scales = (replace(weight.scales[0], values=torch.full((8, 1), 1e-6)),)
    assert_product_matches(kernels, replace(weight, scales=scales), rows=3)


@pytest.mark.parametrize("rows", [1, 40, 270])
def test_each_tile_with_and_without_a_split(kernels, rows):
    weight = quantized("int4 offset", 70, 1700 if rows < 64 else 200)
    assert_product_matches(kernels, weight, rows)


@in_bfloat16
def test_a_split_product_can_be_replayed(kernels, device, monkeypatch):
    grids, launch = [], device.launch
    monkeypatch.setattr(device, "launch", lambda *call: grids.append(call[1]) or launch(*call))
    weight, x = quantized("fp8", 20, 1024), put(kernels, randn(2, 1024))
    matrix, out = kernels.pack(weight, None, int8=False), x.new_zeros(2, 20)
    kernels.reserve(2, 1, 1)
    kernels.linear(out, x, matrix)
    kernels.freeze()
    graph, first = kernels.capture(lambda: kernels.linear(out, x, matrix)), out.clone()
    for _ in range(2):
        x *= 2
        first *= 2
        graph.replay()
        assert same_bits(get(kernels, out), first.cpu())
    assert grids[0] == (1, 2, 1)


@in_bfloat16
def test_columns_in_another_order_with_unused_columns_and_inputs(kernels):
    chosen = torch.cat([torch.arange(20, 160), torch.tensor([-1, 3, -1])])
    weight = quantized("int4 zeros", 18, 200, shuffled=True).columns(chosen)
    table, ids = kernels.pack(weight, None, int8=False), torch.arange(18)
    assert torch.equal(embed(kernels, table, ids, len(chosen)), weight.decode())
    assert torch.equal(table.rows(put(kernels, ids, torch.int32)).cpu(), weight.decode())
    assert_product_matches(kernels, weight, rows=3)


@in_bfloat16
def test_rows_in_several_formats_match_and_pass_the_self_check(kernels, dtype):
    plain = randn(5, 150).to(dtype)
    weight = Mixed((quantized("int5", 7, 150), plain, quantized("int4", 9, 150, shuffled=True)))
    matrix, ids = kernels.pack(weight, randn(21), int8=False), torch.arange(21).flip(0)
    assert torch.equal(embed(kernels, matrix, ids, 150), decode(weight)[ids])
    assert_product_matches(kernels, weight, rows=3)
    checked, x = CheckedKernels(kernels, {}, 1, captured=False), put(kernels, randn(3, 150))
    checked.embed(x.float(), matrix, put(kernels, torch.tensor([20, 0, 8]), torch.int32))
    checked.linear(x.new_zeros(3, 21), x, matrix)


@in_bfloat16
def test_deterministic_products_ignore_the_batch(invariant_kernels, dtype):
    k, weight, x = invariant_kernels, quantized("int6", 20, 1100), randn(70, 1100).to(dtype)
    whole = product(k, weight, None, x)
    assert same_bits(product(k, weight, None, x[-1:]), whole[-1:])


@in_bfloat16
def test_a_product_without_its_scratch_is_refused(kernels):
    matrix = kernels.pack(quantized("int4", 4, 32, shuffled=True), None, int8=False)
    x = put(kernels, randn(2, 32))
    with pytest.raises(CaptureError, match="no scratch was reserved for quantized matrices"):
        multiply(kernels, matrix, x)
    kernels.reserve(1, 1, 1)
    with pytest.raises(CaptureError, match="no scratch was reserved to reorder 2 rows"):
        multiply(kernels, matrix, x)


def experts_of(shape, names, shuffled=False):
    """Weights that keep activations near 1. A projection without a layout's name is plain."""

    def projection(name, rows, width, seed):
        if not name:
            return (randn(rows, width, seed=seed) * width**-0.5).bfloat16()
        weight = quantized(name, rows, width, seed, shuffled)
        *rest, last = weight.scales
        gain = float(weight.decode().square().mean() * width) ** -0.5
        scales = *rest, replace(last, values=last.values * (1 / gain if last.divides else gain))
        return replace(weight, scales=scales)

    expanded = (1 + shape.gated) * shape.intermediate
    sizes = (expanded, shape.hidden), (shape.hidden, shape.intermediate)
    return [
        tuple(projection(name, *size, expert) for name, size in zip(names, sizes, strict=True))
        for expert in range(shape.count)
    ]


@halves
@pytest.mark.parametrize(
    ("shape", "tokens", "names", "shuffled"),
    [
        (ExpertShape(5, 3, 140, 37, "silu"), 1, ("int4", "int6"), False),
        (ExpertShape(3, 2, 37, 40, "gelu_tanh"), 30, ("table", "int3"), True),
        (ExpertShape(4, 2, 37, 40, "relu2", gated=False), 3, (None, "fp8"), False),
        (ExpertShape(4, 2, 37, 40, "silu", clamp=Clamp(0.8, 1.702, 1)), 3, ("nvfp4", None), False),
    ],
    ids=["two formats", "own orders", "no gate", "clamped"],
)
def test_mixtures(kernels, dtype, shape, tokens, names, shuffled):
    weights, inputs = experts_of(shape, names, shuffled), inputs_of(shape, tokens, dtype)
    biases = tuple(randn(shape.count, len(x)).to(dtype) for x in weights[0])
    ours, theirs = (
        mix(k, k.pack_experts(shape, iter(weights), int8=False, biases=biases), *inputs)
        for k in (kernels, REFERENCE)
    )
    assert_close(ours, theirs, dtype, roundings=3)


@in_bfloat16
def test_deterministic_mixtures_ignore_the_batch(invariant_kernels, dtype):
    k, shape = invariant_kernels, ExpertShape(3, 2, 60, 24, "silu")
    experts = k.pack_experts(shape, experts_of(shape, ("int4", "fp8"), True), int8=False)
    inputs = inputs_of(shape, 70, dtype)
    assert same_bits(mix(k, experts, *(x[-1:] for x in inputs)), mix(k, experts, *inputs)[-1:])


@in_bfloat16
@pytest.mark.parametrize("other", ["int6", None])
def test_experts_in_different_formats_are_refused(kernels, other):
    shape = ExpertShape(2, 1, 32, 32, "silu")
    weights = [experts_of(shape, ("int4", name))[0] for name in ("int4", other)]
    with pytest.raises(ValueError, match="expert 1 is not in the same format as expert 0"):
        kernels.pack_experts(shape, weights, int8=False)


@pytest.fixture
def start(tmp_path, monkeypatch):
    if not ON_GPU:
        shorten_the_self_check(monkeypatch)

    def start(kind, weights):
        folder = save_tiny(tmp_path, kind, torch.float16)
        sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 4, "max_model_len": 32}
        ours = Driver(folder, gpu=open_device(), weights=weights, **sizes)
        return ours, Driver(folder, ReferenceKernels(), weights=weights, graphs="off")

    return start


@pytest.mark.parametrize(("kind", "weights"), [("qwen3", "int4"), ("mixtral", "fp8")])
def test_a_model_passes_the_self_check_and_replays_the_references_logits(start, kind, weights):
    drivers = start(kind, weights)
    ours, theirs = (driver.run(request(1, prompt=3, max_tokens=2)) for driver in drivers)
    assert max(logit_errors(ours, theirs)) < 0.03  # The reference rounds the int8 head's inputs.
    runner = drivers[0].runner
    assert runner.eager_steps == 0
    assert all(graph.nodes["packed_linear_kernel"] for graph in runner.graphs.values())


def test_a_wrong_product_is_named_with_its_layer(start, monkeypatch):
    right = products.linear

    def from_the_wrong_column(launch, out, *arguments):
        right(launch, out, *arguments)
        launch.device.copy(out[:, :8], out[:, 8:16])

    monkeypatch.setattr(products, "linear", from_the_wrong_column)
    with pytest.raises(StartupError, match="in layer 0's attention, the linear kernel"):
        start("qwen3", "int4")


@in_bfloat16
@pytest.mark.parametrize(
    ("layout", "rows", "inputs", "shuffled"),
    [("fp8", 2, 1024, False), ("mxfp4", 17, 160, False), ("int5", 2, 160, True)],
    ids=["split", "plain", "reordered"],
)
def test_a_product_for_each_head(kernels, dtype, layout, rows, inputs, shuffled):
    weights = [quantized(layout, 70, inputs, seed, shuffled) for seed in range(2)]

    def run(k):
        matrices, x = k.pack_heads(weights, int8=False), put(k, randn(rows, 2 * inputs).to(dtype))
        k.reserve(rows, 1, 1)
        ops = CheckedKernels(k, {}, 1, captured=False) if k is kernels else k
        ops.linear_heads(out := put(k, torch.zeros(rows, 2 * 70)), x, matrices)
        return get(k, out)

    assert_close(run(kernels), run(REFERENCE), dtype, roundings=2)
