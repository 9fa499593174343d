"""A GGUF file wherever a model is taken, against a checkpoint of its decoded weights."""

import gc
import json
import tempfile
from types import SimpleNamespace

import pytest

from tailrace import Engine, StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.service.settings import build_settings, from_file
from tests.support.engines import Driver, request
from tests.support.gguf_files import random_blocks, save_llama, write_gguf
from tests.support.packages import run
from tests.support.ranks import ranked

SMALL = {"max_model_len": 128, "max_num_seqs": 2, "threads": 1}
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`exact` is in float32 and in parts. All have padding, which only GGUF gives tokens."""
    root = tmp_path_factory.mktemp("gguf")
    return SimpleNamespace(
        twin=root / "twin",
        exact=save_llama(root / "exact.gguf", "F32", root / "twin", 5, split_max_tensors=8)[1],
        q8=save_llama(root / "tiny-Q8_0.gguf", padding=5)[0],
        q4=save_llama(root / "tiny-Q4_0.gguf", "Q4_0", padding=5)[0],
    )


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The folder in which temporary ones are made."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


async def reply(model, **settings):
    async with Engine(model, **SMALL, **settings) as engine:
        chunks = engine.chat(CHAT, temperature=0, max_tokens=16)
        return [(chunk.token_ids, chunk.text) async for chunk in chunks]


async def test_an_engine_chats_as_it_does_with_the_original(models, temporary):
    assert await reply(models.exact) == await reply(models.twin)
    assert not list(temporary.glob("tailrace-*"))


async def test_a_gguf_file_drafts_for_its_original(models):
    drafted = await reply(models.twin, speculate="draft", draft_model=models.q4, draft_tokens=2)
    assert drafted == await reply(models.twin)


def test_ranks_share_a_gguf_file_without_converting_its_tokenizer(models, temporary):
    with ranked(models.exact, tensor=2) as driver:
        shared = driver.run(request(0))["r0"][0]
        assert not list(temporary.glob("tailrace-*"))
    assert shared == Driver(models.twin).run(request(0))["r0"][0]


def test_fidelity_compares_a_gguf_file_with_its_original(models, tmp_path):
    (text := tmp_path / "text.txt").write_text("A naïve text. " * 9, encoding="utf-8")
    exact, q4 = (
        json.loads(run("fidelity", models.twin, model, "--text", text, "--json").stdout)
        for model in (models.exact, f"{models.q4.parent}:Q4_0")
    )
    assert exact["mean_kl"] < 1e-6 < q4["mean_kl"]
    assert q4["candidate"]["weights"] == "Q4_0"
    assert q4["candidate"]["stored_bytes"] == models.q4.stat().st_size


def test_doctor_names_the_format_or_the_fault(models, tmp_path):
    result = run("doctor", models.q8, "--port", 0)
    assert f"ok    model      llama as Q8_0, in {models.q8}\nok    memory" in result.stdout
    (cut := tmp_path / "cut.gguf").write_bytes(models.q8.read_bytes()[:-99])
    result = run("doctor", cut, "--port", 0)
    assert f"FAIL  model      {cut} is not a whole GGUF file" in result.stdout


def test_doctor_says_that_the_draft_model_is_at_fault(models, tmp_path):
    (bad := tmp_path / "nan.gguf").write_bytes(models.q8.read_bytes()[:-34] + b"\xff" * 34)
    result = run("doctor", models.q8, "--speculate", "draft", "--draft-model", bad, "--port", 0)
    assert f"--draft-model: blk.1.ffn_down.weight in {bad} holds NaN" in result.stdout


def test_a_file_of_full_size_whose_download_stopped_is_refused(models, tmp_path):
    content = models.q8.read_bytes()
    (path := tmp_path / "model.gguf").write_bytes(content[:60_000].ljust(len(content), b"\0"))
    with pytest.raises(StartupError, match=r"blk.1.attn_norm.weight is all zeros; its download"):
        Engine(path)


def test_an_unknown_architecture_is_refused_before_its_tokenizer_is_sought(tmp_path):
    tensors = {"w": ("F32", random_blocks("F32", 2, 2))}
    (path,) = write_gguf(tmp_path / "image.gguf", tensors, architecture="flux")
    with pytest.raises(StartupError, match=rf"'flux' \(general.architecture in {path}\)"):
        Engine(path)


def test_a_file_without_a_tokenizer_is_refused_by_its_own_name(models, tmp_path, temporary):
    content = models.q8.read_bytes().replace(b"tokenizer.ggml.", b"tokenizer.gone.")
    (path := tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(StartupError, match=r"model.gguf: tokenizer.ggml.model is missing"):
        Engine(path)
    assert not list(temporary.glob("tailrace-*"))


def test_an_error_names_the_gguf_file_and_not_what_was_made_from_it(models, tmp_path, temporary):
    content = models.q8.read_bytes().replace(b"{% endfor %}", b"{% endfur %}")
    (path := tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(StartupError, match=rf"{path}\b.*endfur") as raised:
        Engine(path)
    assert str(temporary) not in str(raised.value)
    assert not list(temporary.glob("tailrace-*"))


def test_the_temporary_folder_goes_with_a_checkpoint_that_was_never_entered(models, temporary):
    checkpoint = Checkpoint(str(models.q8))
    assert checkpoint.end_tokens() == {1}
    assert list(temporary.iterdir()) == [checkpoint.folder]
    del checkpoint
    gc.collect()
    assert not list(temporary.iterdir())


@pytest.mark.parametrize("model", ["tiny-Q8_0.gguf", ".:Q8_0"])
def test_a_config_file_names_a_gguf_file_beside_itself(models, model):
    (config := models.q8.with_name("serve.toml")).write_text(f'model = "{model}"')
    settings = build_settings(from_file(config))
    assert (settings.name, Checkpoint(settings.model).location) == (model, models.q8)
