"""Calls a back end's sampler and ranker directly, and says what they should give."""

import random
from collections import Counter

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from tailrace.engine.plan import Admission, Mask
from tailrace.engine.sampling.params import Sampling, noise_stream
from tests.support.batches import Sequences, randn

UNTOUCHED = 7.5


def draw(kernels, logits, samplings, vocab=None, greedy=False, positions=1):
    """[positions, rows] tokens."""
    admissions = [Admission(row, 0, sampling) for row, sampling in enumerate(samplings, 1)]
    return draw_adjusted(kernels, logits, admissions, [], vocab, greedy, positions)


def draw_adjusted(kernels, logits, admissions, masks, vocab=None, greedy=False, positions=1):
    vocab, logits, rows = vocab or logits.shape[1], logits.to(kernels.device), len(admissions)
    kernels.reserve(1, rows, vocab)
    sequences, raw = Sequences(kernels, rows, positions, vocab=vocab), logits.clone()
    sequences.admit(admissions, masks)
    tokens = torch.zeros(positions, rows, dtype=torch.int32, device=kernels.device)
    for out in tokens:
        batch = sequences.step({row + 1: [0] for row in range(rows)})
        kernels.sample(out, logits, vocab, batch, greedy)
        kernels.synchronize()
        assert torch.equal(batch.state.last_tokens[1:], out.clamp_min(0))
    torch.testing.assert_close(logits, raw, rtol=0, atol=0, equal_nan=True)
    return tokens.cpu()


def bits(tokens):
    return sum(1 << token for token in set(tokens)).to_bytes(max(tokens) // 8 + 1, "little")


def adjusted_rows(vocab, styles):
    """Logits, admissions and masks: each style with every mix of penalties, biases and a mask.

    Histories, biases and masks aim at a row's likeliest tokens, where they change the result.
    """
    rng, admissions, masks = random.Random(vocab), [], []
    logits = randn(8 * len(styles), vocab + 9) * 2
    logits[::3] -= 20  # The repetition penalty multiplies these, and divides the others.
    for row, own in enumerate(logits[:, :vocab], 1):
        likely = own.topk(min(vocab, 8)).indices.tolist()
        given = {"stream": noise_stream(row), **styles[(row - 1) // 8]}
        if row & 1:
            given["repetition_penalty"] = rng.choice([1, 0.8, 1.3])
            given["frequency_penalty"] = rng.choice([-0.3, 0.4, 0.9])
            given["presence_penalty"] = rng.choice([0, -0.5, 1.1])
        if row & 2:
            given["logit_bias"] = ((likely[0], rng.choice([-100, -1])), (likely[-1], 1.5))
        if row & 4:
            allowed = {*likely[1::2], *rng.choices(range(vocab), k=vocab // 2)} - {likely[0]}
            masks.append(Mask(row, rng.choice([1, 2, 99]), bits(allowed), frozenset()))
        prompt, reply = (tuple(rng.choices(likely, k=4)) for _ in range(2))
        admissions.append(Admission(row, 0, Sampling(**given), prompt, reply))
    logits[:, vocab:] = 100  # Ids that the tokenizer lacks.
    return logits, admissions, masks


def intended(logits, sampling, prompt, reply, allowed=None):
    """By transformers' repetition penalty, then the formula in OpenAI's reference."""
    repel = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
    scores = repel(torch.tensor([[*prompt, *reply]]), logits[None].clone())[0]
    for token, count in Counter(reply).items():
        scores[token] -= count * sampling.frequency_penalty + sampling.presence_penalty
    for token, bias in sampling.logit_bias:
        scores[token] += bias
    if allowed is not None:
        scores[[token not in allowed for token in range(len(scores))]] = -torch.inf
    return scores


def rank(kernels, logits, vocab, targets, tops):
    """[rows, 2 + 2 * the largest top]"""
    out = torch.full((len(logits), 2 + 2 * max(tops)), UNTOUCHED, device=kernels.device)
    targets, tops = torch.tensor([targets, tops], dtype=torch.int32, device=kernels.device)
    kernels.reserve(1, *logits.shape)
    kernels.rank(out, logits.to(kernels.device), vocab, targets, tops)
    kernels.synchronize()
    return out.cpu()


def assert_ranks_match_torch(kernels, vocab, width):
    tops = [min(top, vocab - 1) for top in (20, 20, 20, 20, 5, 1, 0, -1)]
    logits = randn(len(tops), width) * 4 - 20
    logits[1], logits[2] = (logits[1] / 4).round(), 3  # Many ties, and nothing else.
    logits[3, :vocab] = logits[3, :vocab].sort().values  # The likeliest are neighbours, at the end.
    logits[4, vocab:] = 5  # Ids that the tokenizer lacks take their share, but have no rank.
    targets = [vocab - 1, 0, *random.Random(vocab).choices(range(vocab), k=len(tops) - 2)]
    lines = rank(kernels, logits, vocab, targets, tops)
    for line, row, target, top in zip(lines.tolist(), logits, targets, tops, strict=True):
        logprobs, expected = row.double().log_softmax(0)[:vocab].tolist(), []
        if top >= 0:
            expected = [logprobs[target], 1 + sum(x > logprobs[target] for x in logprobs)]
            for token in sorted(range(vocab), key=lambda token: -logprobs[token])[:top]:
                expected += [token, logprobs[token]]
        expected += [UNTOUCHED] * (len(line) - len(expected))
        assert line == pytest.approx(expected, abs=2e-5)


def assert_broken_rows_list_real_ids(kernels):
    logits = randn(4, 40)
    logits[0], logits[1], logits[2, 9], logits[3, 2:] = torch.nan, -torch.inf, torch.inf, -torch.inf
    lines = rank(kernels, logits, 40, [-1, -1, -1, 1], [5] * 4)
    assert lines[:, 0].isfinite().tolist() == [False, False, False, True]
    assert set(lines[:, 2::2].flatten().tolist()) <= set(range(40))
    assert lines[3, 7::2].tolist() == [-torch.inf] * 3
