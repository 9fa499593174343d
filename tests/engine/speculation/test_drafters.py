"""A wrong draft changes no reply, so the drafts themselves are checked here."""

from dataclasses import replace

import pytest
import torch

from tailrace.engine.errors import StartupError
from tailrace.engine.sequence import Sequence
from tailrace.engine.speculation.ngrams import NgramDrafter
from tests.support.checkpoints import copy_of
from tests.support.drafts import Drafting
from tests.support.engines import Driver, crowd, request
from tests.support.predictors import PREDICTING, predict, save_pair, tiny_pair


@pytest.mark.parametrize(
    ("text", "matched", "drafts"),
    [
        ("abcdef", None, None),
        ("a", None, None),
        ("abcdefa", 1, "bcde"),
        ("ab12 ab34 ab", 2, "34 a"),
        ("wxyz12345 yz6789 wxyz", 4, "1234"),
        ("123456789ab 5678. 12345678", 8, "9ab "),
        ("-ababa", 2, "baba"),
        ("aa", 1, "aaaa"),
    ],
)
def test_ngrams_continue_the_longest_match_and_then_the_latest(text, matched, drafts):
    drafter, sequence = NgramDrafter(4), Sequence(request(1), [])
    for character in text:
        sequence.tokens.append(ord(character) + 0xD800)
        offer = drafter.offer(sequence)
    assert (offer and offer.kind) == matched
    if offer:
        (tokens,) = drafter.draft(None, {sequence: 4}).tokens
        assert "".join(chr(token - 0xD800) for token in tokens) == drafts


@pytest.mark.parametrize("kind", ["mistral", "gpt2", "deepseek-v32"])
@pytest.mark.parametrize("kv_cache_tokens", [None, 256], ids=["roomy", "preempting"])
def test_a_model_drafts_its_own_samples_without_a_miss(tiny, kind, kv_cache_tokens):
    """So the noise and the parameters are the request's, and the draft cache is right."""
    sizes = {"kv_cache_tokens": kv_cache_tokens, "max_num_batched_tokens": 70}
    driver = Drafting(tiny(kind), speculate="draft", draft_model=tiny(kind), **sizes)
    for _ in range(2):
        driver.run(*crowd(12, longest=120))
    assert driver.accepted > 500
    assert driver.rejected == 0
    assert ("draft_prompt", None) in driver.replayed
    assert bool(driver.scheduler.preemptions) == bool(kv_cache_tokens)


def test_a_prefix_hit_brings_only_what_the_draft_model_has_computed(tiny):
    driver = Drafting(tiny(), depth=3, speculate="draft", draft_model=tiny())
    asked = request(1, 200, 10, temperature=1.0)
    driver.run(replace(asked, max_tokens=1))
    assert driver.caught_up == 0
    driver.run(asked)
    assert driver.caught_up == 192
    driver.run(asked)
    assert driver.caught_up == 192
    assert (driver.accepted, driver.rejected) == (12, 0)


def test_drafts_stop_at_the_end_of_the_draft_models_context(tiny, tmp_path):
    short = copy_of(tiny(), tmp_path, max_position_embeddings=40)
    driver = Drafting(tiny(), depth=7, speculate="draft", draft_model=short)
    driver.run(request(1, 20, 60))
    assert max(length + len(drafts) for (_, length), drafts in driver.drafts.items()) == 41


@pytest.mark.parametrize("kind", PREDICTING)
def test_mtp_drafts_are_those_of_transformers(tmp_path, kind):
    model, predictor = tiny_pair(kind)
    driver = Drafting(save_pair(tmp_path, model, predictor), depth=3, speculate="mtp")
    # With these seeds, no two experts are so close that the fp16 cache could swap them.
    requests = [request(1, 1, 8), request(2, 90, 8), request(4, 30, 8)]
    replies = driver.run(*requests)
    texts = {asked.id: [*asked.prompt, *replies[asked.id][0]] for asked in requests}
    assert sum(map(len, driver.drafts.values())) > 40
    for (name, length), drafts in driver.drafts.items():
        tokens = texts[name][:length]
        with torch.no_grad():
            states = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
            for _ in drafts:
                guessed = predict(predictor, states, torch.tensor([tokens[1:]]))[:, -1:]
                tokens.append(int(model.lm_head(guessed).argmax()))
                states = torch.cat([states, guessed], 1)
        assert drafts == tokens[length:]


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("llama", {"speculate": "mtp"}, "this llama model has no multi-token-prediction layer"),
        ("glm4-moe", {"speculate": "mtp"}, "the checkpoint in .* has no multi-token-prediction"),
        (
            "llama",
            {"speculate": "ngram", "draft_tokens": 16, "max_num_batched_tokens": 16},
            "--draft-tokens 16 must be below --max-num-batched-tokens 16",
        ),
    ],
)
def test_speculation_that_cannot_work_is_refused(tiny, kind, settings, message):
    with pytest.raises(StartupError, match=message):
        Driver(tiny(kind), **settings)


def test_a_draft_model_needs_every_token_that_may_be_sampled(tiny):
    with pytest.raises(
        StartupError, match="--draft-model has 259 token ids, but the model has 300"
    ):
        Driver(tiny("llama-wide-head"), vocab=300, speculate="draft", draft_model=tiny())


def test_a_draft_models_weights_and_cache_are_counted(tiny):
    alone = Driver(tiny()).loaded.memory
    both = Driver(tiny(), speculate="draft", draft_model=tiny()).loaded.memory
    assert (both.weights, both.block) == (2 * alone.weights, 2 * alone.block)
