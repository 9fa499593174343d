"""Under `--deterministic`, a faster product runs only where it gives the fixed tile's bits."""

import pytest
import torch

from tailrace.engine.runner.graphs import LARGEST_MIXED
from tailrace.kernels.gpu import invariance, linear
from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.gpu.matrix import Matrix
from tailrace.kernels.interface import ExpertShape
from tests.conftest import ON_GPU
from tests.gpu.test_experts import inputs_of, mix
from tests.gpu.test_parity import multiply, put
from tests.gpu.test_quantized import experts_of
from tests.support.batches import randn, same_bits
from tests.support.devices import InterpretedDevice
from tests.support.quantized import quantized

INPUTS = 400
simulated = pytest.mark.skipif(ON_GPU, reason="stands in for cuBLAS and the compiler")


class Simulated(InterpretedDevice):
    """Its cuBLASLt sums as the fixed tile does, but in another order for the rows in `splits`."""

    def __init__(self, splits=lambda rows: slice(0), faulty_tiles=False):
        super().__init__()
        self.ways, self._splits, self._faulty_tiles = [], splits, faulty_tiles

    def multiply_unsplit(self, out, x, weight, bias):
        other, matrix = self._splits(len(x)), Matrix(*weight.shape, weight, bias)
        launch = GpuKernels(self, x.dtype, False)._launch
        tile, ways = linear._dense_tile(launch, linear.FIXED_ROWS, x, matrix), len(self.ways)
        linear._multiply(launch, tile, out, x, matrix)
        if len(x[other]):
            linear._multiply(launch, tile._replace(depth=64), out[other], x[other], matrix)
        self.ways[ways:] = [f"cublas {len(x)}"]

    def launch(self, kernel, grid, arguments, constants):
        variant = super().launch(kernel, grid, arguments, constants)
        if rows := constants.get("TILE_M"):
            self.ways.append(f"tile {rows}")
            if self._faulty_tiles and rows != linear.FIXED_ROWS:
                self._sink.append(("fault", lambda: arguments[0][-1].mul_(1.01)))
        return variant


def ways_after_a_warm_up(device, run, warmed, served):
    """How each number of rows is multiplied once the kernels are frozen."""
    for rows in warmed:
        run(rows)
    run.kernels.freeze()
    device.ways.clear()
    for rows in served:
        run(rows)
    return device.ways


def dense(device, weight=None, int8=False, bias=None):
    """A function that multiplies so many rows, and checks that the last one's bits never change."""
    kernels, first = GpuKernels(device, torch.bfloat16, True), []
    matrix = kernels.pack(randn(24, INPUTS) if weight is None else weight, bias, int8=int8)
    kernels.reserve(300, 1, 1)
    x = randn(2100, INPUTS, seed=1)

    def run(rows):
        first.append(multiply(kernels, matrix, x[-rows:])[-1])
        assert same_bits(first[0], first[-1])

    run.kernels = kernels
    return run


@simulated
def test_cublas_runs_only_for_the_batch_sizes_that_passed_a_trial():
    """The short tile is deeper, which in the interpreter is another order of sums."""
    device = Simulated(splits=lambda rows: {1: slice(1), 20: slice(17, 18)}.get(rows, slice(0)))
    ways = ways_after_a_warm_up(device, dense(device, bias=randn(24)), [1, 2, 20, 30], [1, 2, 3])
    assert ways == ["tile 64", "cublas 2", "tile 64"]
    device = Simulated(device._splits)
    assert ways_after_a_warm_up(device, dense(device), [20, 30], [20, 30]) == [
        "tile 64",
        "cublas 30",
    ]


@simulated
def test_ordinary_inputs_would_not_show_that_order():
    device, weight, x = Simulated(), randn(24, INPUTS).bfloat16(), randn(1, INPUTS).bfloat16()
    outs = x.new_zeros(2, 1, 24)
    device.multiply_unsplit(outs[0], x, weight, None)
    device._splits = slice
    device.multiply_unsplit(outs[1], x, weight, None)
    device.wait(device.event())
    assert outs.all()
    assert same_bits(*outs)


def test_the_products_know_the_warm_ups_largest_step():
    """Or a larger step would take a tile that was never compiled."""
    assert linear.WARMED_ROWS == LARGEST_MIXED


@simulated
def test_a_step_larger_than_the_warm_up_is_cut_into_tried_sizes(monkeypatch):
    monkeypatch.setattr(linear, "WARMED_ROWS", 32)
    device = Simulated()
    ways = ways_after_a_warm_up(device, dense(device), [32], [84])
    assert ways == ["cublas 32", "cublas 32", "tile 64"]


@simulated
@pytest.mark.parametrize("fault", ["no kernel", "no memory", "zero weights"])
def test_a_trial_that_shows_nothing_keeps_the_fixed_tile(fault, monkeypatch):
    def refuse(*_):
        raise RuntimeError if fault == "no kernel" else torch.OutOfMemoryError

    device = Simulated(refuse) if fault == "no kernel" else Simulated()
    if fault == "no memory":
        monkeypatch.setattr(invariance, "_repeating", refuse)
    run = dense(device, torch.zeros(24, INPUTS) if fault == "zero weights" else None)
    assert ways_after_a_warm_up(device, run, [20], [20]) == ["tile 64"]


def experts(device):
    kernels, shape = (
        GpuKernels(device, torch.bfloat16, True),
        ExpertShape(3, 1, INPUTS, INPUTS, "silu"),
    )
    packed = kernels.pack_experts(shape, experts_of(shape, ("int4", "fp8")), int8=False)

    def run(rows):
        mix(kernels, packed, *inputs_of(shape, rows, kernels.dtype))

    run.kernels = kernels
    return run


@simulated
@pytest.mark.parametrize("faulty", [False, True], ids=["same bits", "other bits"])
@pytest.mark.parametrize("form", ["int8", "int4 offset", "experts"])
def test_a_tile_follows_the_batch_only_if_it_gives_the_same_bits(form, faulty):
    device, sizes = Simulated(faulty_tiles=faulty), [1] if form == "experts" else [1, 257]
    if form == "experts":
        run, own = experts(device), ["tile 16"] * 2
    else:
        weight = None if form == "int8" else quantized(form, 24, INPUTS)
        run, own = dense(device, weight, int8=True), ["tile 16", "tile 128"]
    assert ways_after_a_warm_up(device, run, sizes, sizes) == (["tile 64"] * 2 if faulty else own)


@pytest.mark.parametrize("form", ["dense", "int8", "int6"])
def test_a_trials_exact_results_are_zero(device, form):
    kernels = GpuKernels(device, torch.bfloat16, True)
    weight = quantized(form, 5, 700) if form == "int6" else randn(5, 700)
    matrix = invariance._repeating(kernels.pack(weight, None, int8=form == "int8"))
    x = invariance._cancelling(put(kernels, torch.zeros(1, 700)), 9, 700).double()
    weights = matrix.rows(put(kernels, torch.arange(5), torch.int32)).double()
    assert ((x @ weights.T).abs() < 1e-12 * (x.abs() @ weights.abs().T)).all()


@pytest.mark.skipif(not ON_GPU, reason="needs cuBLAS")
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_whatever_passes_keeps_every_rows_bits_on_this_gpu(device, out_dtype):
    kernels = GpuKernels(device, torch.bfloat16, True)
    matrix, x = kernels.pack(randn(2048, 8192), None, int8=False), randn(2100, 8192, seed=1)
    whole = multiply(kernels, matrix, x, out_dtype)
    for rows in (1, 2, 16, 17, 64, 200, 256, 257, 1024):
        assert same_bits(multiply(kernels, matrix, x[-rows:], out_dtype), whole[-rows:])
