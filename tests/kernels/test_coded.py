"""Products straight from a trellis code, and the search for one."""

import functools

import pytest
import torch

from tailrace.engine.packages.encoder import CODES, DEVIATIONS
from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.interface import CaptureError, CodedCall, ExpertShape
from tailrace.kernels.reference.backend import ReferenceKernels
from tailrace.kernels.trellis import LARGEST_LEVEL, Code, as_blocks
from tests.kernels.test_experts import inputs
from tests.support.batches import randn, same_bits
from tests.support.codes import dense, levels_of, random_code
from tests.support.products import relative_error
from tests.support.qsrt_weights import weights_for

# (shape, gated, biased). The wide one has nine rotations, and more blocks than a vector has lanes.
CASES = {
    "narrow": (ExpertShape(5, 3, 44, 21, "silu"), True, False),
    "wide": (ExpertShape(2, 1, 570, 70, "gelu_tanh"), False, True),
    "one run": (ExpertShape(2, 2, 256, 32, "silu"), True, True),
}
NARROW = CASES["narrow"][0]
bits = pytest.mark.parametrize("bits", [4, 3])
paths = pytest.mark.parametrize("a8", [False, True], ids=["a16", "a8"])


def mixer(kernels, shape, weights):
    experts = kernels.pack_coded(shape, weights)
    kernels.reserve(150, 1, 1)

    def mix(a8, x, *call):
        out = torch.full((len(x) + 1, x.shape[1]), 0.5)  # The spare row shows a write past the end.
        kernels.mix_coded(out[:-1], x, experts, CodedCall(a8, *call))
        assert (out[-1] == 0.5).all()
        return out[:-1]

    return mix


@bits
def test_the_reference_multiplies_by_the_matrices_that_the_format_defines(bits):
    reference, weights = ReferenceKernels(), random_code(NARROW, bits)
    expand, reduce = dense(weights, NARROW.hidden)
    padded = ExpertShape(5, 3, 44, 32, "silu")
    plain = reference.pack_experts(
        padded, zip(expand.flatten(1, 2), reduce, strict=True), int8=False
    )
    case = inputs(NARROW, 9)
    reference.mix(expected := torch.zeros(9, 44), case[0], plain, *case[1:], False)
    mix = mixer(reference, NARROW, weights)
    assert relative_error(mix(False, *case), expected) < 2e-6
    assert 1e-3 < relative_error(mix(True, *case), expected) < 0.04


@bits
@pytest.mark.parametrize(("shape", "gated", "biased"), CASES.values(), ids=CASES)
def test_mixtures_match_the_reference(kernels, shape, gated, biased, bits):
    weights = random_code(shape, bits, gated, biased)
    ours, theirs = (mixer(k, shape, weights) for k in (kernels, ReferenceKernels()))
    for tokens, add in ((1, False), (2, True), (150, False)):
        for a8 in (False, True):
            case = a8, *inputs(shape, tokens), add
            # With int8, a value on a rounding boundary may land on either side.
            assert relative_error(ours(*case), theirs(*case)) < (2e-3 if a8 else 2e-6)


def test_the_largest_levels_overflow_no_sum(kernels):
    shape, code = ExpertShape(1, 1, 32, 32, "silu"), Code(4, (LARGEST_LEVEL,) * 16, (0,) * 16)
    weights = random_code(shape, 4, code=code)
    weights.input_scales.fill_(1)
    x = torch.cat([torch.eye(32), -torch.eye(32)])  # Rotated, all of a group are equally large.
    ours, theirs = (mixer(k, shape, weights)(True, x) for k in (kernels, ReferenceKernels()))
    assert relative_error(ours, theirs) < 2e-3


@bits
@paths
def test_a_tokens_bits_ignore_the_batch_and_the_threads(kernels, kernel_set, bits, a8):
    weights, case = random_code(NARROW, bits), inputs(NARROW, 150)
    mix = mixer(CpuKernels(kernel_set, 1), NARROW, weights)
    alone = torch.cat([mix(a8, *(b[t : t + 1] for b in case)) for t in range(150)])
    mix = mixer(kernels, NARROW, weights)
    for tokens in (2, 3, 5, 13, 150):
        assert same_bits(mix(a8, *(b[-tokens:] for b in case)), alone[-tokens:])


@pytest.fixture(params=["ours", "qsrt"])
def coded(request):
    """A shape and its weights, in each code that `mix_coded` takes."""
    if request.param == "ours":
        return NARROW, random_code(NARROW, 4)
    return (shape := ExpertShape(5, 3, 128, 256, "silu")), weights_for(shape)


@paths
def test_a_replay_writes_only_the_tokens_that_are_marked_for_its_path(kernels, coded, a8):
    shape, weights = coded
    x, *routed = inputs(shape, 9)
    experts, whole = kernels.pack_coded(shape, weights), mixer(kernels, shape, weights)
    out, in_prompt = torch.zeros_like(x), torch.zeros(9, dtype=torch.int32)
    call = CodedCall(a8, *routed, in_prompt=in_prompt)
    tape = kernels.capture(functools.partial(kernels.mix_coded, out, x, experts, call))
    for prompts in (0, 4, 9):
        out[:], x[:], in_prompt[:prompts] = 7, randn(*x.shape, seed=prompts), 1
        tape.replay()
        taken = (in_prompt != a8)[:, None]
        assert same_bits(out, torch.where(taken, whole(a8, x, *routed), 7.0))


@paths
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_stays_so_and_harms_no_other(kernels, coded, a8, value):
    shape, weights = coded
    mix, (x, *routed) = mixer(kernels, shape, weights), inputs(shape, 5)
    clean = mix(a8, x, *routed)
    x[0, 3] = value
    out = mix(a8, x, *routed)
    assert out[0].isnan().all()
    assert same_bits(out[1:], clean[1:])


def test_more_tokens_than_were_reserved_are_refused(kernels, coded):
    shape, weights = coded
    with pytest.raises(CaptureError, match="reserved"):
        mixer(kernels, shape, weights)(True, *inputs(shape, 300))


# The best scalar quantizers of a Gaussian reach 20.2 and 14.6 dB. No code passes 24.1 and 18.1.
@pytest.mark.parametrize(("bits", "decibels"), [(4, 22.7), (3, 16.9)])
def test_the_search_beats_any_scalar_code_and_every_set_finds_the_same(kernels, bits, decibels):
    code, values = CODES[bits], randn(1, 256, 128) * DEVIATIONS[bits]
    codes = kernels.encode(found := values.clone(), code)
    assert levels_of(codes, bits, code.coarse, code.fine).equal(as_blocks(found).double())
    assert -20 * torch.tensor(relative_error(found, values)).log10() > decibels
    assert codes.equal(CpuKernels("portable", 1).encode(values, code))


@bits
def test_the_search_finds_a_path_that_fits_exactly(kernels, bits):
    code, codes = CODES[bits], random_code(NARROW, bits).codes[0, 0]
    blocks = levels_of(codes, bits, code.coarse, code.fine).float()
    exact = blocks.unflatten(3, (8, 4)).transpose(2, 3).reshape(3, 16, 128)
    kernels.encode(found := exact.clone(), code)
    assert found.equal(exact)
