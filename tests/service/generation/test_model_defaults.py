"""What a model's own files say about end tokens and sampling."""

import json

import pytest
from transformers import GenerationConfig

from tailrace import Engine, StartupError
from tests.support.apps import hosting
from tests.support.checkpoints import copy_of, edit_json

TEXT, TURN = "/v1/completions", 2
ASK = {"prompt": "a", "seed": 1, "max_tokens": 30, "ignore_eos": True}


@pytest.fixture
def endless(tiny, tmp_path):
    """A model none of whose files declares an end token."""
    folder = copy_of(tiny(), tmp_path / "model", eos_token_id=None)
    edit_json(folder / "generation_config.json", eos_token_id=None)
    edit_json(folder / "tokenizer_config.json", eos_token=None)
    (folder / "chat_template.jinja").unlink()
    return folder


async def finish_reason(folder):
    async with Engine(folder) as engine:
        stream = engine.generate("a", max_tokens=3, logit_bias={TURN: 100})
        return [chunk async for chunk in stream][-1].finish_reason


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("special_tokens_map.json", {"eos_token": "<|turn|>"}),
        ("special_tokens_map.json", {"eos_token": {"content": "<|turn|>", "lstrip": False}}),
        ("tokenizer_config.json", {"eos_token": "<|turn|>"}),
        ("config.json", {"eos_token_id": "2"}),
        ("generation_config.json", {"eos_token_id": ["1", 2.0]}),
    ],
    ids=str,
)
async def test_an_end_token_counts_wherever_it_is_declared(endless, file, content):
    if not (path := endless / file).exists():
        path.write_text("{}")
    edit_json(path, **content)
    assert await finish_reason(endless) == "stop"


async def test_an_end_token_counts_if_only_the_template_shows_it(endless):
    source = "{% for m in messages %}{{ m.content }}<|turn|>{% endfor %}"
    (endless / "chat_template.jinja").write_text(source)
    assert await finish_reason(endless) == "stop"


async def test_a_model_without_an_end_token_gets_a_warning(endless, caplog):
    assert await finish_reason(endless) == "length"
    assert "declares no end token" in caplog.text


@pytest.mark.parametrize(("given", "words"), [("</s>", "must be a token's id"), (999, "id 999")])
def test_an_end_token_that_cannot_work_is_refused_at_start(endless, given, words):
    edit_json(endless / "generation_config.json", eos_token_id=given)
    with pytest.raises(StartupError, match=words):
        Engine(endless)


def test_the_generation_config_gives_the_defaults_unless_it_is_turned_off(tiny, tmp_path, server):
    given = {"temperature": 0.6, "top_k": 3, "top_p": 0.9, "repetition_penalty": 1.3}
    GenerationConfig(do_sample=True, **given).save_pretrained(copy_of(tiny(), tmp_path))

    def text(server, **fields):
        return server.http.post(TEXT, json=ASK | fields).json()["choices"][0]["text"]

    assert text(server) != text(server, **given)
    with hosting(tmp_path) as (_, own):
        assert own.runtime()["defaults"] == given | {"min_p": 0}
        assert text(own) == text(server, **given)
        assert text(own, top_k=0) == text(server, **given | {"top_k": 0})
    with hosting(tmp_path, generation_config="none") as (_, plain):
        assert text(plain) == text(server)


def test_no_sampling_means_greedy_and_a_bad_default_is_named(tiny, tmp_path, caplog):
    given = {"do_sample": False, "temperature": 0.7, "top_p": 7}
    (copy_of(tiny(), tmp_path) / "generation_config.json").write_text(json.dumps(given))
    with hosting(tmp_path) as (_, server):
        assert server.runtime()["defaults"].items() >= {"temperature": 0, "top_p": 1}.items()
    assert "top_p in " in caplog.text
