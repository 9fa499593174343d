"""Scores against transformers. test_adjustments.py shows that their bits ignore the schedule."""

import math
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from tailrace.engine.request import Failure
from tailrace.kernels.cpu.backend import CpuKernels
from tests.support.checkpoints import VOCAB
from tests.support.engines import Driver, featured, request

TOLERANCE = 0.02  # Our cache is fp16. Logprobs spread by about 1.3.


def scored(seed, prompt, max_tokens=3, top=4):
    return replace(request(seed, prompt, max_tokens), logprobs=top, prompt_logprobs=top)


@pytest.mark.parametrize("kind", ["llama-wide-head", "gpt2"])
def test_scores_are_transformers_raw_ones_whatever_the_sampling(tiny, kernels, kind):
    requests = [
        replace(asked, logprobs=top, prompt_logprobs=20 - top)
        for asked, top in zip(featured(temperature=1.7, top_k=9), (0, 1, 5, 19, 20), strict=True)
    ]
    served = Driver(tiny(kind), kernels, max_num_batched_tokens=50).serve(*requests)
    oracle = AutoModelForCausalLM.from_pretrained(tiny(kind))
    for asked in requests:
        first, *rest = outputs = served[asked.id]
        assert [output.prompt_scores for output in rest] == [None] * len(rest)
        scores = [*first.prompt_scores, *(output.score for output in outputs)]
        tokens = [*asked.prompt, *(output.token for output in outputs)]
        tops = [asked.prompt_logprobs] * (len(asked.prompt) - 1) + [asked.logprobs] * len(outputs)
        with torch.no_grad():
            rows = oracle(torch.tensor([tokens])).logits[0, :-1].log_softmax(1)[:, :VOCAB]
        for score, token, top, row in zip(scores, tokens[1:], tops, rows, strict=True):
            assert score.logprob == pytest.approx(float(row[token]), abs=TOLERANCE)
            for expected in (row.topk(top).values, row[score.top_tokens]):
                assert score.top_logprobs == pytest.approx(expected.tolist(), abs=TOLERANCE)
            ahead = row - row[token]
            assert (ahead > TOLERANCE).sum() < score.rank <= (ahead > -TOLERANCE).sum()


@pytest.mark.parametrize("weights", ["auto", "int8"])
def test_a_long_prompt_is_scored_in_slices_of_the_batchs_logits(tiny, kernels, weights):
    def serve(rows):
        driver = Driver(tiny(), kernels, max_num_seqs=rows, weights=weights)
        assert len(driver.runner.logits) == rows
        return driver.serve(scored(1, 200), scored(2, 30))

    sliced = serve(rows=3)
    assert len(sliced["r1"][0].prompt_scores) == 199
    assert sliced == serve(rows=256)


def test_a_prompt_of_one_token_has_no_scores(tiny):
    assert Driver(tiny()).serve(scored(1, 1))["r1"][0].prompt_scores == []


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_preemption_in_the_middle_of_a_prompt_changes_no_score(tiny, prefix_cache):
    cramped = {"kv_cache_tokens": 160, "max_model_len": 160, "max_num_batched_tokens": 16}
    driver = Driver(tiny(), prefix_cache=prefix_cache, **cramped)
    asked, preempted = scored(2, 120), []

    def between(_):
        preempted.append(asked.timeline.preemptions and not asked.timeline.first_token)

    served = driver.serve(request(1, 28, 20), asked, between=between)
    assert any(preempted)
    assert served["r2"] == Driver(tiny()).serve(scored(2, 120))["r2"]


def test_nothing_is_ranked_unless_it_is_asked_for(tiny, monkeypatch):
    driver = Driver(tiny())
    mixed = driver.serve(request(1), scored(2, 9))
    assert {(output.score, output.prompt_scores) for output in mixed["r1"]} == {(None, None)}
    monkeypatch.setattr(CpuKernels, "rank", lambda *_: pytest.fail("logits were ranked"))
    assert driver.serve(request(1))["r1"] == mixed["r1"]


def test_a_prompt_whose_logits_are_not_finite_fails_only_its_request(tiny, monkeypatch):
    """The last layer can overflow at one position, and leave the later ones sound."""
    rank = CpuKernels.rank

    def overflowing(kernels, out, logits, vocab, targets, tops):
        if len(logits) == 8:  # The prompt's slice.
            logits[5] = math.nan
        rank(kernels, out, logits, vocab, targets, tops)

    monkeypatch.setattr(CpuKernels, "rank", overflowing)
    served = Driver(tiny()).serve(scored(1, 9), request(2))
    assert served["r1"] == [Failure("r1", "the model's logits at position 6 are not finite")]
    assert len(served["r2"]) == 20
