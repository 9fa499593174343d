"""QSRT's code, and products straight from it."""

import functools
import hashlib
from dataclasses import replace

import pytest
import torch

from tailrace.kernels import qsrt
from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.interface import ExpertShape
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.kernels.test_coded import mixer, paths
from tests.kernels.test_experts import inputs
from tests.support.batches import randn, same_bits
from tests.support.products import relative_error
from tests.support.qsrt_weights import weights_for

SMALL = ExpertShape(5, 3, 128, 256, "silu")
# The format's description publishes these.
DIGESTS = {
    None: "cca11fe5744c9c93a34f4217f342fbc0f74ecc8a007c076582424a505fc9da5e",
    2: "62027916386245a84c86156a0a08b6cf07e41548871af0e56fb40780558f6293",
    3: "afe7b3633e7d243b00b379b18ec4dca573722b3727cafef47fcb6470d7e7e6c9",
    4: "5a9620f0c4d8f0a60d0b6fbea921dcecbd193e6febf31043aaa6403c20389c2f",
}


@pytest.mark.parametrize(("bits", "digest"), DIGESTS.items(), ids=map(str, DIGESTS))
def test_the_tables_have_their_published_digests(bits, digest):
    table = qsrt.values(bits) if bits else qsrt.codebook()
    assert hashlib.sha256(table.view(torch.uint8).numpy()).hexdigest() == digest


@pytest.mark.parametrize(
    "shape", [SMALL, ExpertShape(4, 2, 384, 768, "silu")], ids=["small", "wide"]
)
def test_mixtures_match_the_reference(kernels, shape):
    ours, theirs = (mixer(k, shape, weights_for(shape)) for k in (kernels, ReferenceKernels()))
    for tokens, add in ((1, False), (2, True), (150 if shape is SMALL else 13, False)):
        for a8 in (False, True):
            case = a8, *inputs(shape, tokens), add
            # With int8, a value on a rounding boundary may land on either side.
            assert relative_error(ours(*case), theirs(*case)) < (2e-3 if a8 else 2e-6)


def test_int8_activations_differ_from_floats_by_their_rounding(kernels):
    mix, case = mixer(kernels, SMALL, weights_for(SMALL)), inputs(SMALL, 9)
    assert 1e-3 < relative_error(mix(True, *case), mix(False, *case)) < 0.02


@functools.cache
def every_window():
    """So many small experts that each width's windows are each among the codes about 24 times."""
    shape = replace(SMALL, count=64, active=1)
    choices = torch.arange(128, dtype=torch.int32)[:, None] // 2
    case = False, randn(128, shape.hidden), choices, torch.ones(128, 1)
    return (
        shape,
        weights_for(shape),
        case,
        mixer(ReferenceKernels(), shape, weights_for(shape))(*case),
    )


def test_every_window_decodes_to_its_exact_value(kernels):
    """One weight that is off by the smallest step would put its expert above the limit."""
    shape, weights, case, expected = every_window()
    errors = (mixer(kernels, shape, weights)(*case) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 1.5e-6


@paths
def test_a_tokens_bits_ignore_the_batch_and_the_threads(kernels, kernel_set, a8):
    shape = replace(SMALL, count=4, active=4)  # So that an expert has more rows than one run.
    weights, case = weights_for(shape), inputs(shape, 150)
    mix = mixer(CpuKernels(kernel_set, 1), shape, weights)
    alone = torch.cat([mix(a8, *(b[t : t + 1] for b in case)) for t in range(137, 150)])
    mix = mixer(kernels, shape, weights)
    for tokens in (*range(2, 14), 150):
        assert same_bits(mix(a8, *(b[-tokens:] for b in case))[-13:], alone[-tokens:])


def test_packed_experts_take_their_stored_size(kernels):
    weights = weights_for(shape := ExpertShape(4, 1, 1024, 512, "silu"))
    stored = weights.codes.nbytes + weights.channel_scales.nbytes + weights.hidden_scales.nbytes
    assert sum(part.nbytes for part in kernels.pack_coded(shape, weights).memory) < 1.01 * stored
