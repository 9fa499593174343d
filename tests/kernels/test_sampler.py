import random

import pytest
import torch
from transformers import generation

from tailrace.engine.sampling.params import Sampling, noise_stream
from tailrace.kernels.interface import NO_TOKEN
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.support.batches import randn
from tests.support.sampling import adjusted_rows, draw, draw_adjusted, intended


@pytest.mark.parametrize("vocab", [3, 259, 20011])
def test_tokens_match_the_reference_for_every_mix_of_filters(kernels, vocab):
    rng = random.Random(vocab)
    samplings = [
        Sampling(
            rng.choice([0, 0.3, 1, 1, 5]),
            rng.choice([0, 0, 1, 2, 50, 3000, vocab, 2**31 - 1]),
            rng.choice([1, 1, 0.95, 0.5, 0]),
            rng.choice([0, 0, 0.05, 1]),
            noise_stream(seed),
        )
        for seed in range(120)
    ]
    logits = randn(len(samplings), vocab) * 3 - 20
    logits[::3] = logits[::3].round()  # Many ties.
    expected = draw(ReferenceKernels(), logits, samplings, positions=2)
    assert torch.equal(draw(kernels, logits, samplings, positions=2), expected)


@pytest.mark.parametrize(
    "given",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_k": 7},
        {"temperature": 1.5, "top_p": 0.7},
        {"temperature": 0.9, "min_p": 0.1},
        {"temperature": 2.0, "top_k": 20, "top_p": 0.8, "min_p": 0.4},
    ],
    ids=str,
)
def test_frequencies_fit_the_distribution_that_transformers_intends(kernels, given):
    logits = randn(1, 40)
    scores = logits / given["temperature"]
    for name, warper in (("top_k", "TopK"), ("top_p", "TopP"), ("min_p", "MinP")):
        if name in given:
            scores = getattr(generation, f"{warper}LogitsWarper")(given[name])(None, scores)
    samplings = [Sampling(**given, stream=noise_stream(seed)) for seed in range(200)]
    tokens = draw(kernels, logits.repeat(200, 1), samplings, positions=200)

    counts = tokens.flatten().bincount(minlength=40)
    expected = scores[0].softmax(0) * tokens.numel()
    kept = expected > 0
    assert counts[~kept].sum() == 0
    chi_square = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert torch.special.gammaincc((kept.sum() - 1) / 2, chi_square / 2) > 1e-3
    # Successive positions, and neighbouring seeds, agree no more often than chance.
    chance = float((scores.softmax(1) ** 2).sum())
    for repeats in (tokens[1:] == tokens[:-1], tokens[:, 1:] == tokens[:, :-1]):
        assert repeats.float().mean() == pytest.approx(chance, abs=0.01)


@pytest.mark.parametrize("temperature", [0, 1e-4, 1e-30, 1e-44])
def test_a_tiny_temperature_is_greedy(kernels, temperature):
    logits = randn(4, 1000) * 30
    samplings = [Sampling(temperature, top_p=0.9, min_p=0.1, stream=seed) for seed in range(4)]
    assert draw(kernels, logits, samplings)[0].tolist() == logits.argmax(1).tolist()


@pytest.mark.parametrize("greedy", [False, True])
def test_greedy_ties_go_to_the_lowest_id(kernels, greedy):
    logits = torch.zeros(1, 5000)
    logits[0, [4900, 21, 22, 40]] = 1
    assert draw(kernels, logits, [Sampling()], greedy=greedy).item() == 21


def test_ids_beyond_the_tokenizer_are_never_drawn(kernels):
    logits = randn(3, 64)
    logits[:, 21:] = 100
    samplings = [Sampling(), Sampling(1.0), Sampling(1.0, top_k=5)]
    assert draw(kernels, logits, samplings, vocab=21, positions=20).max() < 21


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_token(kernels, temperature):
    logits = torch.tensor([[torch.nan] * 20, [-torch.inf] * 20, [0] * 19 + [torch.inf]])
    assert draw(kernels, logits, [Sampling(temperature, 3, 0.5)] * 3).tolist() == [[NO_TOKEN] * 3]


@pytest.mark.parametrize("vocab", [3, 64, 259, 1003])
@pytest.mark.parametrize("greedy", [False, True])
def test_penalties_biases_and_masks_match_the_reference(kernels, vocab, greedy):
    warm = [{"temperature": 0.7}, {"temperature": 2, "top_k": 4}, {"temperature": 1, "top_p": 0.6}]
    case = *adjusted_rows(vocab, [{}] * 3 if greedy else [{}, *warm]), vocab, greedy
    expected = draw_adjusted(ReferenceKernels(), *case, positions=5)
    assert torch.equal(draw_adjusted(kernels, *case, positions=5), expected)


def test_the_reference_adjusts_as_transformers_and_openai_intend():
    logits, admissions, masks = adjusted_rows(70, [{}] * 10)
    tokens = draw_adjusted(ReferenceKernels(), logits, admissions, masks, 70, positions=6)
    masks = {mask.row: mask for mask in masks}
    for own, asked, drawn in zip(logits[:, :70], admissions, tokens.T.tolist(), strict=True):
        for position, token in enumerate(drawn):
            reply, allowed = [*asked.reply, *drawn[:position]], None
            if (mask := masks.get(asked.row)) and position < mask.until:
                allowed = [t for t in range(70) if int.from_bytes(mask.allowed, "little") >> t & 1]
            assert token == intended(own, asked.sampling, asked.prompt, reply, allowed).argmax()
