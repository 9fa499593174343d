"""DeepSeek-V4's logits, drafts and bits. `test_layer_state.py` serves it in every other way."""

import random

import pytest
import torch

from tests.engine.models.test_families import assert_matches_transformers
from tests.support.checkpoints import VOCAB
from tests.support.deepseek_v4 import PlainMtp
from tests.support.drafts import Drafting
from tests.support.engines import Driver, crowd, request, scorer
from tests.support.kernel_sets import best_kernels
from tests.support.oracles import FullPrecisionKernels, load_oracle
from tests.support.transfers import transferred

# Four groups of 128, and eight times as many entries as the indexer keeps.
TOKENS = random.Random(1).choices(range(VOCAB), k=550)
LONG = {"max_model_len": 512}


def test_with_a_float32_cache_every_logit_of_a_long_text_matches_transformers(tiny):
    with torch.no_grad():
        exact = load_oracle(tiny("deepseek-v4"))(torch.tensor([TOKENS])).logits[0]
    ours = scorer(tiny("deepseek-v4"), FullPrecisionKernels(), context=1024)(TOKENS)
    torch.testing.assert_close(ours, exact, atol=2e-4, rtol=0)


def test_so_do_those_of_the_native_kernels(tiny):
    assert_matches_transformers(tiny("deepseek-v4"), best_kernels(), tokens=TOKENS)


def test_the_mtp_layer_gives_the_logits_and_drafts_of_deepseeks_code(predicting_v4):
    """The prompt is longer than the rings, and later drafts start from the layer's own streams."""
    settings = {"kernels": FullPrecisionKernels(), "graphs": "off", "speculate": "mtp"}
    engine, asked = Drafting(predicting_v4, depth=3, **settings), request(5, 100, max_tokens=8)
    logits, draft = {}, engine.scheduler.strategy.drafter.draft

    def recorded(step, depths):
        drafts = draft(step, depths)
        logits[len(next(iter(depths)).tokens)] = engine.runner.drafts.logits[0].clone()
        return drafts

    engine.scheduler.strategy.drafter.draft = recorded
    text = [*asked.prompt, *engine.run(asked)[asked.id][0]]
    oracle = PlainMtp(predicting_v4, load_oracle(predicting_v4))
    final = oracle.final_streams(text)
    assert len(engine.drafts) > 4
    assert engine.caught_up == 0, "a window of 40 tokens takes one pass"
    for (_, length), drafts in engine.drafts.items():
        streams, following = final[: length - 1], text[1:length]
        for token in drafts:
            expected, own = oracle(streams, following)
            assert token == expected[-1].argmax()
            streams, following = torch.cat([streams, own[-1:]]), [*following, token]
        torch.testing.assert_close(logits[length], expected[-1], atol=2e-4, rtol=0)


def subject():
    """The reply passes the end of a group of 128.

    Drafts are sampled with the model's noise, so at this temperature even random weights agree.
    """
    return request(7, prompt=230, max_tokens=70, temperature=3.0)


@pytest.fixture(scope="module")
def alone(predicting_v4):
    return Driver(predicting_v4, threads=1, graphs="off", prefix_cache=False, **LONG).run(subject())


def drafting(folder, **settings):
    return Drafting(folder, speculate="mtp", **LONG | settings)


@pytest.mark.parametrize("budget", [3, 126, 200])
def test_chunks_that_cut_a_group_change_no_bit(predicting_v4, alone, budget):
    engine = Driver(predicting_v4, max_num_seqs=1, max_num_batched_tokens=budget, **LONG)
    assert engine.run(subject()) == alone


@pytest.mark.parametrize("graphs", ["auto", "off"])
def test_mtp_changes_no_bit_in_a_crowd(predicting_v4, alone, graphs):
    expected = Driver(predicting_v4).run(*crowd(4)) | alone
    engine = drafting(predicting_v4, graphs=graphs)
    assert engine.run(subject(), *crowd(4)) == expected
    assert min(engine.accepted, engine.rejected) > 20


def test_the_most_drafts_overwrite_nothing_in_a_window(predicting_v4, alone):
    engine = drafting(predicting_v4, depth=31, draft_tokens=31, prefix_cache=False)
    assert engine.run(subject()) == alone
    assert max(map(len, engine.drafts.values())) == 31


def test_drafts_are_the_same_from_a_warm_cache_and_from_another_worker(predicting_v4, alone):
    cold = drafting(predicting_v4, depth=2)
    assert cold.run(subject()) == alone
    expected, again = dict(cold.drafts), subject()
    cold.run(*crowd(3))  # They overwrite the row's rings.
    cold.drafts.clear()
    assert cold.run(again) == alone
    assert (again.timeline.cached_tokens, cold.drafts) == (224, expected)

    prefill, decode = (drafting(predicting_v4, depth=2) for _ in "pd")
    assert transferred(subject(), prefill, decode)[0] == alone["r7"]
    assert decode.drafts == expected
    assert decode.scheduler.stats.tokens["prompt"] == 230 % 32


def test_mtp_changes_no_bit_under_preemption(predicting_v4):
    def requests():
        return [request(seed, 30, 220, temperature=3.0) for seed in range(24)]

    settings = {"max_model_len": 256, "max_num_seqs": 24, "prefix_cache": False}
    engine, pressed = drafting(predicting_v4, kv_cache_tokens=256, **settings), requests()
    assert engine.run(*pressed) == Driver(predicting_v4, **settings).run(*requests())
    assert sum(r.timeline.preemptions > 0 for r in pressed) >= 3
    assert min(engine.accepted, engine.rejected) > 20
