"""Quantized weights, divided among ranks: published ones, and those that `--weights` rounds."""

import numpy
import pytest
import torch

from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.weights import WeightLoader
from tailrace.kernels.quantized import FP8, Quantized
from tailrace.kernels.reference.backend import ReferenceKernels
from tailrace.kernels.weights import Mixed, identical
from tests.ranks.test_sharding import SIZES, assert_near, traffic
from tests.support.engines import Driver, request
from tests.support.oracles import FullPrecisionKernels
from tests.support.quantized_checkpoints import (
    FORMATS,
    checkpoints,
    in_layers,
    save_quantized,
    unquantized,
)
from tests.support.ranks import ranked

# With three ranks, most shards of columns start within a group, and not at a multiple of 16.
DIVISIONS = [
    ("moe", "gptq-actorder", 3, 1),
    ("moe", "gptq-actorder", 1, 2),
    ("moe", "awq", 3, 3),
    ("moe", "awq", 2, 1),
    ("moe", "ct-w4a16-zeros", 3, 1),
    ("moe", "ct-w8a8", 4, 1),
    ("moe", "ct-nvfp4", 3, 1),
    ("fused", "fp8-block", 3, 1),
    ("latent", "fp8-block", 2, 2),
    ("gpt-oss", "gpt-oss", 3, 1),
    ("gpt-oss", "gpt-oss", 1, 2),
]


def first_logits(driver):
    """[requests, vocabulary]"""
    served = driver.run(*(request(seed, 9, 1) for seed in range(24)))
    return numpy.stack([numpy.frombuffer(logits[0], "f4") for _, logits in served.values()])


def distance(a, b):
    """The median over requests, since noise may change a request's choice of experts."""
    return numpy.median((a - b).std(1))


@pytest.mark.parametrize(("model", "name", "tensor", "expert"), DIVISIONS)
def test_with_float_activations_logits_are_those_of_one_rank(
    shared_folders, model, name, tensor, expert
):
    folder, plain = checkpoints(shared_folders, model, name)
    settings, asked = SIZES | {"graphs": "off"}, [request(1, 9, 2), request(2, 4, 2)]

    def own_kernels(rank):
        return {"kernels": FullPrecisionKernels()}

    expected = Driver(plain, FullPrecisionKernels(), **settings).run(*asked)
    with ranked(folder, tensor, expert, differs=own_kernels, **settings) as driver:
        assert_near(driver.run(*asked), expected, 2e-4)


@pytest.mark.parametrize(("model", "name", "tensor", "expert"), DIVISIONS)
def test_on_the_cpu_kernels_ranks_add_no_noise(shared_folders, model, name, tensor, expert):
    folder, plain = checkpoints(shared_folders, model, name)
    one = Driver(folder, threads=1, **SIZES)
    with ranked(folder, tensor, expert, **SIZES) as driver:
        if "fp8" in name:
            assert_near(driver.run(*traffic()), one.run(*traffic()))
            return
        divided = first_logits(driver)
    # Each rank rounds its own activations to int8, so the noise differs, but not its size.
    exact = first_logits(Driver(plain, threads=1, **SIZES))
    assert distance(divided, exact) < 1.3 * distance(first_logits(one), exact) < 0.1


@pytest.mark.parametrize(("weights", "most"), [("int4", 0.6), ("fp8", 0.25)])
@pytest.mark.parametrize(
    ("kind", "tensor", "expert"), [("llama", 3, 1), ("mixtral", 1, 2), ("mimo", 2, 1)]
)
def test_rounding_at_load_stays_near_the_model(tiny, kind, tensor, expert, weights, most):
    """The logits spread by about 1.3, and random weights pass on all of their errors."""
    folder, subject = tiny(kind), request(7, 30, 8, temperature=1.0)
    exact, int8, rounded = (
        first_logits(Driver(folder, weights=each, threads=1, **SIZES))
        for each in ("auto", "int8", weights)
    )
    assert distance(int8, exact) < distance(rounded, exact) < most
    with ranked(folder, tensor, expert, weights=weights, **SIZES) as driver:
        assert distance(first_logits(driver), exact) < 1.3 * distance(rounded, exact)
        crowded = driver.run(*traffic(), subject)["r7"]
    with ranked(folder, tensor, expert, weights=weights, graphs="off", max_num_seqs=1) as driver:
        assert driver.run(subject)["r7"] == crowded


class Recording(ReferenceKernels):
    """Keeps every matrix that it packs, the experts' included."""

    def __init__(self):
        super().__init__()
        self.given = []

    def pack(self, weight, *more, **options):
        self.given += weight.parts if isinstance(weight, Mixed) else [weight]
        return super().pack(weight, *more, **options)


@pytest.mark.parametrize("weights", ["int8", "int4", "fp8"])
def test_only_the_matrices_that_a_checkpoint_left_plain_are_rounded(
    shared_folders, tmp_path, weights
):
    def packed(setting):
        checkpoint, kernels = Checkpoint(str(tmp_path / "quantized")), Recording()
        WeightLoader(checkpoint.tensors(), checkpoint.spec, kernels, setting, 64).load()
        return kernels.given

    def chosen(name):
        return name == "lm_head.weight" or (in_layers(name) and "k_proj" not in name)

    save_quantized(unquantized(shared_folders, "moe"), tmp_path, FORMATS["gptq-3"], chosen)
    published, rounded = 0, []
    for before, after in zip(packed("auto"), packed(weights), strict=True):
        if isinstance(before, Quantized):
            published += 1
            assert identical(before, after)
        elif not isinstance(after, torch.Tensor):
            rounded.append("fp8" if after.codebook == FP8 else f"int{after.codebook.bits}")
    assert published == 2 * 3 + 2 + 3 * 2 + 1  # Attention, the MLP, the experts and the head.
    assert rounded == ([] if weights == "int8" else [weights] * 2)  # Kernels round to int8.
