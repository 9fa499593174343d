from dataclasses import replace

import pytest
import torch

from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.interface import CaptureError, Clamp, ExpertShape, Routing
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.support.batches import randn, same_bits
from tests.support.products import formats, reference_for, relative_error, rounds_to_bfloat16

SHAPES = [ExpertShape(5, 3, 44, 21, "silu"), ExpertShape(3, 1, 600, 64, "gelu_tanh")]
BIASED = {
    "clamped": ExpertShape(5, 3, 44, 21, "silu", clamp=Clamp(0.9, 1.702, 1)),
    "ungated": ExpertShape(5, 3, 44, 45, "relu2", gated=False),
    "ungated and narrow": ExpertShape(3, 2, 40, 16, "gelu_tanh", gated=False),
}
# (experts, active, rule)
RULES = {
    "softmax": (32, 8, Routing()),
    "unnormalized": (7, 7, Routing(normalized=False, scale=1.5)),
    "biased": (21, 4, Routing(True, bias=randn(21) * 0.3)),
    "gains": (9, 2, Routing(scale=2, gains=randn(9))),
    "groups": (256, 8, Routing(True, True, 2.5, randn(256).round() / 4 - 1, 8, 4)),
    "sqrt softplus": (37, 6, Routing(scale=1.5, bias=randn(37) * 0.3, sqrt_softplus=True)),
    "small groups": (6, 3, Routing(True, groups=3, kept_groups=1)),
}
rules = pytest.mark.parametrize(("experts", "active", "rule"), RULES.values(), ids=RULES)


def route(kernels, logits, active, rule, ids=None):
    choices, weights = torch.full((len(logits), active), -1).int(), torch.zeros(len(logits), active)
    kernels.route(choices, weights, logits, rule, ids)
    return choices, weights


def pack(kernels, shape, dtype=torch.float32, int8=False, biased=False):
    expanded = (1 + shape.gated) * shape.intermediate
    first = randn(shape.count, expanded, shape.hidden) / shape.hidden**0.5
    second = randn(shape.count, shape.hidden, shape.intermediate, seed=1)
    weights = zip(first.to(dtype), second.to(dtype), strict=True)
    biases = tuple(randn(shape.count, n, seed=2).to(dtype) for n in (expanded, shape.hidden))
    experts = kernels.pack_experts(shape, weights, int8=int8, biases=biases if biased else None)
    kernels.reserve(290, 1, 1)
    return experts


def inputs(shape, tokens, seed=0):
    """Most tokens choose expert 0, so that its rows need several runs."""
    logits = randn(tokens, shape.count, seed=seed + 1)
    logits[:, 0] += 2
    x = randn(tokens, shape.hidden, seed=seed)
    return x, *route(ReferenceKernels(), logits, shape.active, Routing())


def mix(kernels, experts, x, choices, weights, add=False):
    out = torch.full((len(x) + 1, x.shape[1]), 0.5)  # The spare row shows a write past the end.
    kernels.mix(out[:-1], x, experts, choices, weights, add)
    assert (out[-1] == 0.5).all()
    return out[:-1]


def tolerance(kernel_set, dtype, int8):
    """Where activations are rounded, one on a rounding boundary may land on either side."""
    return 1e-3 if int8 else 3e-4 if rounds_to_bfloat16(kernel_set, dtype, int8) else 2e-6


@rules
def test_routes_match_the_reference_ties_included(kernels, experts, active, rule):
    logits = randn(70, experts) * 2
    logits[::2], logits[1] = logits[::2].round(), 0
    # torch's own sigmoid may round equal logits differently at the end of a buffer.
    logits[-8:] = randn(8, experts, seed=1)
    ours = route(kernels, logits, active, rule)
    torch.testing.assert_close(ours, route(ReferenceKernels(), logits, active, rule))
    assert same_bits(route(kernels, logits[33:34], active, rule)[1], ours[1][33:34])


@rules
def test_choices_are_distinct_experts_whatever_the_logits(kernels, experts, active, rule):
    logits = randn(6, experts)
    logits[0], logits[1], logits[2] = torch.nan, -torch.inf, torch.inf
    logits[3, ::2], logits[4, 1:], logits[5, 3] = torch.nan, -torch.inf, torch.inf
    for bias in (rule.bias, torch.full((experts,), torch.nan), logits[2] * logits[5].sign()):
        for choices in route(kernels, logits, active, replace(rule, bias=bias))[0].tolist():
            assert len(set(choices) & set(range(experts))) == active


def test_sqrt_softplus_is_precise_at_every_size(kernels):
    logits = torch.cat([torch.linspace(-120, 30, 601), torch.logspace(2, 30, 9)])[:, None]
    scores = route(kernels, logits, 1, Routing(normalized=False, sqrt_softplus=True))[1]
    expected = torch.nn.functional.softplus(logits.double()).sqrt().float()
    torch.testing.assert_close(scores, expected, rtol=5e-6, atol=0)


def test_a_table_routes_by_token_and_may_repeat_an_expert(kernels):
    shape, table = SHAPES[0], torch.tensor([[4, 0, 2], [1, 1, 1], [3, 0, 3]]).int()
    rule, ids = Routing(scale=1.5, sqrt_softplus=True, table=table), torch.arange(70).int() % 6 - 1
    x, logits, reference = randn(70, shape.hidden), randn(70, shape.count), ReferenceKernels()
    routed = route(kernels, logits, 3, rule, ids)
    torch.testing.assert_close(routed, route(reference, logits, 3, rule, ids))
    for int8 in (False, True):
        ours, theirs = (mix(k, pack(k, shape, int8=int8), x, *routed) for k in (kernels, reference))
        assert relative_error(ours, theirs) < (1e-3 if int8 else 2e-6)
    with pytest.raises(ValueError, match="needs the tokens' ids"):
        route(kernels, logits, 3, rule)


@pytest.mark.extended_sets
@formats
@pytest.mark.parametrize("shape", SHAPES, ids=["narrow", "wide"])
def test_mixtures_match_the_reference(kernels, kernel_set, shape, dtype, int8):
    reference = reference_for(kernel_set, dtype, int8)
    ours, theirs = (pack(backend, shape, dtype, int8) for backend in (kernels, reference))
    for tokens, add in ((1, False), (7, True), (290, False)):
        case = *inputs(shape, tokens), add
        error = relative_error(mix(kernels, ours, *case), mix(reference, theirs, *case))
        assert error < tolerance(kernel_set, dtype, int8)


@pytest.mark.extended_sets
@formats
@pytest.mark.parametrize("shape", BIASED.values(), ids=BIASED)
def test_biased_experts_match_the_reference_whatever_the_batch(
    kernels, kernel_set, shape, dtype, int8
):
    reference, case = reference_for(kernel_set, dtype, int8), inputs(shape, 150)
    ours, theirs = (pack(backend, shape, dtype, int8, True) for backend in (kernels, reference))
    out = mix(kernels, ours, *case)
    assert relative_error(out, mix(reference, theirs, *case)) < tolerance(kernel_set, dtype, int8)
    assert same_bits(mix(kernels, ours, *(b[77:78] for b in case)), out[77:78])


@pytest.mark.extended_sets
@formats
def test_a_tokens_bits_ignore_the_batch_and_the_threads(kernels, kernel_set, dtype, int8):
    shape, one_thread = SHAPES[0], CpuKernels(kernel_set, 1)
    case, experts = inputs(shape, 290), pack(one_thread, shape, dtype, int8)
    alone = torch.cat([mix(one_thread, experts, *(b[t : t + 1] for b in case)) for t in range(290)])
    experts = pack(kernels, shape, dtype, int8)
    for tokens in (2, 5, 13, 140, 290):
        assert same_bits(mix(kernels, experts, *(b[-tokens:] for b in case)), alone[-tokens:])


@pytest.mark.parametrize("int8", [False, True])
def test_a_replay_routes_anew(kernels, int8):
    shape = SHAPES[0]
    experts, (x, choices, weights) = pack(kernels, shape, int8=int8), inputs(shape, 9)
    out, logits = torch.zeros_like(x), torch.zeros(9, shape.count)

    def region():
        kernels.route(choices, weights, logits, Routing())
        kernels.mix(out, x, experts, choices, weights, False)

    tape = kernels.capture(region)
    for seed in range(3):
        x[:], logits[:] = randn(*x.shape, seed=seed), randn(*logits.shape, seed=seed)
        tape.replay()
        routed = route(kernels, logits, shape.active, Routing())
        assert same_bits(out, mix(kernels, experts, x, *routed))


def test_more_tokens_than_were_reserved_are_refused(kernels):
    with pytest.raises(CaptureError, match="reserved"):
        mix(kernels, pack(kernels, SHAPES[0]), *inputs(SHAPES[0], 291))
