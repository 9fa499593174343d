import pytest
import torch

from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.interface import CaptureError
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.support.batches import randn, same_bits
from tests.support.products import formats, reference_for, relative_error

pytestmark = pytest.mark.extended_sets


def multiplier(kernels, weight, bias, int8, damping=None):
    matrix = kernels.pack(weight, bias, int8=int8, damping=damping)
    kernels.reserve(300, 1, 1)

    def multiply(x):
        # The spare row shows a write past the end.
        out = torch.full((len(x) + 1, len(weight)), 7.0)
        kernels.linear(out[:-1], x, matrix)
        assert (out[-1] == 7).all()
        return out[:-1]

    return multiply


@formats
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (45, 7), (64, 96), (259, 576), (33, 1100)])
def test_products_match_the_reference(kernels, kernel_set, dtype, int8, outputs, inputs):
    weight, bias = randn(outputs, inputs).to(dtype), randn(outputs, seed=1)
    ours = multiplier(kernels, weight, bias, int8)
    theirs = multiplier(reference_for(kernel_set, dtype, int8), weight, bias, int8)
    for rows in (1, 2, 5, 13, 290):
        x = randn(rows, inputs, seed=rows)
        # With int8, a value on a rounding boundary may land on either side.
        assert relative_error(ours(x), theirs(x)) < (1e-3 if int8 else 2e-6)


@formats
def test_a_rows_bits_ignore_the_batch_and_the_threads(kernels, kernel_set, dtype, int8):
    weight, x = randn(83, 600).to(dtype), randn(280, 600, seed=1)
    one_thread = multiplier(CpuKernels(kernel_set, 1), weight, None, int8)
    alone = torch.cat([one_thread(row) for row in x.split(1)])
    together = multiplier(kernels, weight, None, int8)
    for rows in (*range(2, 15), 16, 17, 32, 33, 133, 256, 280):
        assert same_bits(together(x[-rows:]), alone[-rows:])


@formats
@pytest.mark.parametrize(("heads", "outputs", "inputs"), [(6, 40, 12), (3, 70, 520)])
def test_each_head_gets_the_bits_of_its_own_product(kernels, dtype, int8, heads, outputs, inputs):
    weight = randn(heads, outputs, inputs).to(dtype)
    matrices = kernels.pack_heads(weight, int8=int8)
    singles = [multiplier(kernels, head, None, int8) for head in weight]
    for rows in (1, 7, 140):
        x, out = randn(rows, heads, inputs, seed=rows), torch.zeros(rows, heads * outputs)
        kernels.linear_heads(out, x.flatten(1), matrices)
        expected = [multiply(x[:, head].contiguous()) for head, multiply in enumerate(singles)]
        assert same_bits(out, torch.cat(expected, 1))


def test_int8_stays_close_to_the_exact_product_despite_outliers(kernels):
    weight, x = randn(64, 512), randn(9, 512, seed=1)
    x[:, ::97] *= 100
    assert relative_error(multiplier(kernels, weight, None, True)(x), x @ weight.T) < 0.012


def test_damping_large_inputs_makes_int8_finer_and_changes_no_product(kernels):
    weight, x, damping = randn(64, 300) * 0.1, randn(9, 300, seed=1), torch.ones(300)
    x[:, ::37], weight[:, ::37], damping[::37] = x[:, ::37] * 50, weight[:, ::37] / 50, 1 / 50
    damped = multiplier(kernels, weight, None, True, damping)(x)
    assert relative_error(multiplier(kernels, weight, None, True)(x), x @ weight.T) > 0.04
    assert relative_error(damped, x @ weight.T) < 0.012
    assert (
        relative_error(damped, multiplier(ReferenceKernels(), weight, None, True, damping)(x))
        < 1e-3
    )


def test_int8_sums_never_overflow(kernels):
    """Sixteen-bit sums are largest when rotated inputs line up with rotated weights."""
    hadamard = torch.ones(1, 1)
    for _ in range(5):
        hadamard = torch.kron(hadamard, torch.tensor([[1.0, 1], [1, -1]]))
    rotated = torch.cat([torch.ones(32, 32).tril(), torch.eye(32), randn(64, 32).sign()])
    rows = torch.cat([rotated, -rotated]) @ hadamard
    exact = rows @ rows.T
    error = multiplier(kernels, rows, None, True)(rows) - exact
    assert (error.abs() / exact.diagonal().outer(exact.diagonal()).sqrt()).max() < 0.04


def test_int8_handles_zeros_and_passes_on_nan(kernels):
    weight, x = randn(8, 64), randn(3, 64, seed=1)
    weight[0], x[0], x[1, 5] = 0, 0, torch.nan
    out = multiplier(kernels, weight, None, True)(x)
    assert (out[0] == 0).all()
    assert out[1].isnan().all()
    assert out[2, 0] == 0
    assert out[2].isfinite().all()


def test_bfloat16_rounds_ties_to_even_and_passes_on_nan(kernels, kernel_set):
    ties = 1 + torch.arange(64) / 256
    nans = torch.tensor([0x7F800001, -1]).int().view(torch.float32)
    x = torch.cat([ties, -ties, torch.tensor([torch.inf, 3.4e38]), nans])[:, None]
    weight = torch.ones(1, 1).bfloat16()
    expected = multiplier(reference_for(kernel_set, weight.dtype, False), weight, None, False)(x)
    out = multiplier(kernels, weight, None, False)(x)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


def test_every_finite_float16_weight_widens_exactly(kernels):
    weight = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    weight = weight[weight.isfinite()][:, None]
    assert torch.equal(multiplier(kernels, weight, None, False)(torch.ones(1, 1)), weight.float().T)


@formats
@pytest.mark.parametrize("width", [72, 576])
def test_embeddings_are_read_from_the_packed_matrix(kernels, dtype, int8, width):
    table, ids = randn(70, width).to(dtype), torch.tensor([69, 0, 17, 17, 32, 47, 8]).int()
    out = torch.zeros(len(ids), width)
    damping = torch.linspace(0.7, 1, width)
    kernels.embed(out, kernels.pack(table, None, int8=int8, damping=damping), ids)
    assert relative_error(out, table[ids].float()) <= (0.01 if int8 else 0)


def test_a_wrong_buffer_is_refused_before_native_code_sees_it(kernels):
    matrix = kernels.pack(randn(8, 4), None, int8=True)
    kernels.reserve(2, 1, 1)
    with pytest.raises(ValueError, match="shape"):
        kernels.linear(torch.zeros(2, 7), torch.zeros(2, 4), matrix)
    with pytest.raises(ValueError, match="contiguous"):
        kernels.linear(torch.zeros(2, 8), torch.zeros(4, 2).T, matrix)
    with pytest.raises(CaptureError, match="reserved"):
        kernels.linear(torch.zeros(64, 8), torch.zeros(64, 4), matrix)
