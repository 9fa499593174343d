"""Rope types whose frequencies depend on the length of the sequence, and tables that grow."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tailrace import StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.models import rope
from tailrace.kernels.interface import BLOCK_SIZE
from tests.support.checkpoints import copy_of
from tests.support.engines import Driver, request

TRAINED = 64
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "factor": 4.0,
    "original_max_position_embeddings": TRAINED,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
}


@pytest.fixture(scope="module")
def longrope(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("longrope")
    return copy_of(tiny(), folder, max_position_embeddings=256, rope_parameters=LONGROPE)


def first_logits(folder, asked, **settings):
    _, logits = Driver(folder, **settings).run(asked)[asked.id]
    return torch.frombuffer(bytearray(logits[0]), dtype=torch.float32)


@pytest.mark.parametrize(("prompt", "max_model_len"), [(50, TRAINED), (200, None)])
def test_longrope_matches_transformers_with_each_set_of_factors(longrope, prompt, max_model_len):
    asked = request(1, prompt=prompt, max_tokens=1)
    with torch.no_grad():
        oracle = AutoModelForCausalLM.from_pretrained(longrope)
        expected = oracle(torch.tensor([asked.prompt])).logits[0, -1]
    ours = first_logits(longrope, asked, max_model_len=max_model_len)
    torch.testing.assert_close(ours, expected, atol=0.01, rtol=0)


def test_longrope_does_not_depend_on_where_a_prompt_is_cut(longrope):
    whole, chunked = (
        first_logits(longrope, request(1, prompt=200, max_tokens=1), max_num_batched_tokens=size)
        for size in (256, 16)
    )
    assert torch.equal(whole, chunked)


def test_dynamic_scaling_is_served_only_where_its_frequencies_are_fixed(tiny, tmp_path):
    folder = copy_of(tiny("rope-dynamic"), tmp_path, max_position_embeddings=64)
    assert Checkpoint(str(folder)).spec.context == 64
    with pytest.raises(StartupError, match="64"):
        Driver(folder, max_model_len=65)


def test_a_null_head_size_is_taken_from_the_other_sizes(tiny, tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    folder = copy_of(tiny("mixtral"), tmp_path, rope_parameters=scaling | {"rope_theta": 500.0})
    assert len(Checkpoint(str(folder)).spec.rope.frequencies) == 72 // 6 // 2


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen3.5", "deepseek-v4"])
def test_tables_that_are_filled_as_requests_grow_give_the_same_bits(tiny, monkeypatch, kind):
    def served():
        driver = Driver(tiny(kind), max_num_batched_tokens=32)
        for table in driver.loaded.weights.model.ropes.tables:
            table[rope._ROWS :] = torch.nan  # Memory that is reused might hold the right angles.
        return driver.run(request(1, prompt=50, max_tokens=50))

    whole = served()
    monkeypatch.setattr(rope, "_ROWS", BLOCK_SIZE)
    assert served() == whole


def test_a_draft_models_tables_are_filled_too(tiny, monkeypatch):
    monkeypatch.setattr(rope, "_ROWS", BLOCK_SIZE)
    driver = Driver(tiny(), speculate="draft", draft_model=str(tiny()))
    loaded = driver.loaded.weights
    [own], [drafts] = loaded.model.ropes.tables, loaded._draft.ropes.tables
    drafts[BLOCK_SIZE:] = torch.nan
    driver.run(request(1, prompt=50, max_tokens=14))
    assert torch.equal(drafts[:63], own[:63])
    assert drafts[128:].isnan().all()
