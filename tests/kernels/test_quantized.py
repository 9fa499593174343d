"""Products, embeddings and experts on a checkpoint's quantized weights."""

from dataclasses import replace

import pytest
import torch

from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.interface import ExpertShape
from tailrace.kernels.quantized import FP4, FP8, INT8, Codebook, Factor, Quantized
from tailrace.kernels.reference.backend import ReferenceKernels
from tailrace.kernels.reference.int8 import round_inputs
from tailrace.kernels.weights import Mixed, concatenate, decode
from tests.support.batches import randn, same_bits
from tests.support.kernel_sets import WIDE_SUMS
from tests.support.products import relative_error
from tests.support.quantized import UNEVEN, layouts, quantized

pytestmark = pytest.mark.extended_sets


def multiplier(kernels, weight, bias=None, int8=False):
    matrix = kernels.pack(weight, bias, int8=int8)
    kernels.reserve(300, 1, 1)

    def multiply(x):
        out = torch.full(
            (len(x) + 1, len(weight)), 7.0
        )  # The spare row shows a write past the end.
        kernels.linear(out[:-1], x, matrix)
        assert (out[-1] == 7).all()
        return out[:-1]

    return multiply


def read_back(kernels, weight):
    out = torch.full(weight.shape, torch.nan)
    kernels.embed(out, kernels.pack(weight, None, int8=True), torch.arange(len(weight)).int())
    return out


@layouts
@pytest.mark.parametrize("shuffled", [False, True])
def test_packing_changes_no_weight(kernels, layout, shuffled):
    for rows, width in [(1, 7), (35, 256), (17, 600)]:
        weight = quantized(layout, rows, width, shuffled=shuffled)
        assert torch.equal(read_back(kernels, weight), weight.decode())


def test_every_fp8_code_and_byte_scale_is_exact(kernels):
    every = torch.arange(256).byte()
    finite = every[every & 127 != 127]
    ones = Factor(torch.ones(1, 1), len(finite))
    weight = Quantized(finite[None], FP8, (ones,))
    assert torch.equal(read_back(kernels, weight)[0], finite.view(torch.float8_e4m3fn).float())
    for encoding, values in {"e4m3": finite, "e8m0": every[:-1]}.items():
        scale = Factor(values[:, None], 16, encoding)
        weight = Quantized(torch.full((len(values), 16), 129).byte(), INT8, (scale,))
        assert torch.equal(read_back(kernels, weight)[:, :1], scale.floats())


@layouts
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 7), (45, 96), (17, 512), (33, 1100)])
def test_products_match_the_decoded_weights(kernels, kernel_set, layout, outputs, inputs):
    weight, bias = quantized(layout, outputs, inputs), randn(outputs, seed=1)
    ours, theirs = (multiplier(k, weight, bias) for k in (kernels, ReferenceKernels()))
    for rows in (1, 2, 5, 140):
        x = randn(rows, inputs, seed=rows)
        if weight.codebook.fp8:
            assert relative_error(ours(x), theirs(x)) < 2e-6
        else:  # A value on a rounding boundary may land on either side.
            rounded = round_inputs(x, weight, vnni=kernel_set in WIDE_SUMS)
            assert relative_error(ours(x), theirs(rounded)) < 1e-3


@layouts
def test_a_rows_bits_ignore_the_batch_and_the_threads(kernels, kernel_set, layout):
    weight, x = quantized(layout, 40, 600), randn(140, 600, seed=1)
    one_thread = multiplier(CpuKernels(kernel_set, 1), weight)
    alone = torch.cat([one_thread(row) for row in x.split(1)])
    together = multiplier(kernels, weight)
    for rows in (*range(2, 14), 140):
        assert same_bits(together(x[-rows:]), alone[-rows:])


@pytest.mark.parametrize("layout", ["int4 zeros", "fp8"])
def test_columns_in_any_order_multiply_their_own_inputs(kernels, layout):
    weight = quantized(layout, 40, 600, shuffled=True).columns(slice(100, 433))
    x = randn(9, 333)
    assert relative_error(multiplier(kernels, weight)(x), x @ weight.decode().T) < 0.01


@pytest.mark.parametrize("book", [INT8, UNEVEN, Codebook(6), Codebook(5), Codebook(5, 16), FP4])
def test_sixteen_bit_sums_never_overflow(kernels, book):
    """They are largest where extreme codes line up with the inputs' signs."""
    patterns = [torch.ones(32, 32).tril(), torch.eye(32), randn(32, 32).sign(), randn(32, 32)]
    x = torch.cat([*patterns, *(-rows for rows in patterns)])
    codes = torch.where(x > 0, book.values.argmax(), book.values.argmin()).byte()
    weight = Quantized(codes, book, (Factor(torch.ones(len(x), 1), 32),))
    error = multiplier(kernels, weight)(x) - x @ weight.decode().T
    assert (error.abs() / x.abs().sum(1, keepdim=True)).max() < book.largest / 32


@pytest.mark.parametrize(
    ("book", "group", "byte"),
    [(Codebook(5), 32, 255), (Codebook(6, 32), 16, 127), (Codebook(6, 32), 16, -128)],
)
def test_the_largest_byte_scales_multiply_the_largest_sums(kernels, book, group, byte):
    x = torch.cat([torch.ones(1, 256), -torch.ones(1, 256), randn(6, 256).sign()])
    codes = torch.where(x > 0, book.values.argmax(), book.values.argmin()).byte()
    fine = torch.full((8, 256 // group), byte, dtype=torch.int8 if book.depth else torch.uint8)
    factors = Factor(fine, group), Factor(torch.full((8, 1), 2**-6).half(), 256)
    weight = Quantized(codes, book, factors, () if book.depth else factors)
    assert relative_error(multiplier(kernels, weight)(x), x @ weight.decode().T) < 0.01


def test_zeros_stay_zero_and_nan_is_passed_on(kernels):
    x = randn(34, 32, seed=1)
    x[32] = 0
    x[:32].fill_diagonal_(torch.nan)
    out = multiplier(kernels, quantized("int4 offset", 8, 32))(x)
    assert out[:32].isnan().all()
    assert (out[32] == 0).all()
    assert out[33].isfinite().all()


def test_each_part_of_a_mixed_matrix_gets_the_bits_of_its_own_product(kernels):
    parts = [quantized("int4", 20, 96), randn(7, 96), quantized("int6", 37, 96)]
    weight, bias, x = concatenate(parts), randn(64), randn(5, 96, seed=1)
    assert isinstance(weight, Mixed)
    each = zip(parts, bias.split([20, 7, 37]), strict=True)
    expected = torch.cat([multiplier(kernels, *part, int8=True)(x) for part in each], 1)
    assert same_bits(multiplier(kernels, weight, bias, int8=True)(x), expected)


@pytest.mark.parametrize(
    ("first", "second", "shuffled"),
    [
        ("int4 offset", "int6", False),
        ("int4 zeros", "int4 zeros", True),
        ("mxfp4", "fp8", False),
        ("fp8", "int8", True),
        ("nvfp4", None, False),
        (None, "int5", False),
    ],
)
@pytest.mark.parametrize("int8", [False, True])
def test_experts_match_the_reference_and_ignore_the_batch(kernels, first, second, shuffled, int8):
    shape = ExpertShape(5, 3, 300, 41, "silu")

    def matrix(layout, rows, width, seed):
        return (
            quantized(layout, rows, width, seed, shuffled)
            if layout
            else randn(rows, width, seed=seed)
        )

    pairs = [(matrix(first, 82, 300, i), matrix(second, 300, 41, 9 + i)) for i in range(5)]
    x = randn(150, 300) / decode(pairs[0][0]).norm(dim=1).mean()
    weights, choices = (randn(150, 5, seed=1) + torch.eye(5)[0] * 3).softmax(1).topk(3)

    def mix(kernels, rows):
        experts = kernels.pack_experts(shape, pairs, int8=int8)
        kernels.reserve(150, 1, 1)
        out = torch.zeros_like(x[rows])
        kernels.mix(out, x[rows], experts, choices[rows].int(), weights[rows], False)
        return out

    together = mix(kernels, slice(None))
    assert relative_error(together, mix(ReferenceKernels(), slice(None))) < 0.025
    assert same_bits(mix(kernels, slice(77, 78)), together[77:78])


def test_experts_in_different_formats_are_refused_before_native_code_sees_them(kernels):
    pairs = [(quantized(layout, 64, 32), randn(32, 32)) for layout in ("int4", "int8")]
    with pytest.raises(ValueError, match="one format"):
        kernels.pack_experts(ExpertShape(2, 1, 32, 32, "silu"), pairs, int8=False)


def test_factors_that_miss_some_columns_are_refused():
    weight = quantized("int8", 4, 64)
    with pytest.raises(ValueError, match="cover"):
        replace(weight, codes=weight.codes.repeat(1, 2))
    with pytest.raises(ValueError, match="groups of"):
        replace(weight, scales=(Factor(torch.ones(4, 8), 8),))


@pytest.mark.parametrize("layout", ["fp8", "int4"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_each_head_gets_the_bits_of_its_own_product(kernels, layout, shuffled):
    weights = [quantized(layout, 45, 300, seed, shuffled) for seed in range(3)]
    matrices = kernels.pack_heads(weights, int8=True)
    singles = [multiplier(kernels, weight) for weight in weights]
    for rows in (1, 7, 140):
        x, out = randn(rows, 3, 300, seed=rows), torch.zeros(rows, 3 * 45)
        kernels.linear_heads(out, x.flatten(1), matrices)
        expected = [multiply(x[:, head].contiguous()) for head, multiply in enumerate(singles)]
        assert same_bits(out, torch.cat(expected, 1))
