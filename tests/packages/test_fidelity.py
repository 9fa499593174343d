"""`tailrace fidelity`, against the same figures from transformers."""

import json
from importlib.metadata import version

import pytest
import torch
from transformers import AutoModelForCausalLM

from tailrace.kernels.cpu.backend import runnable_sets
from tests.support.checkpoints import VOCAB, byte_tokenizer, copy_of
from tests.support.drafts import save_blurred
from tests.support.oracles import divergences
from tests.support.packages import digest_of, refusal, run

TEXT = "".join(f"Line {i} of a naïve text, with {i * i} in it.\n" for i in range(20))


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return path


def report(*arguments):
    return json.loads(run("fidelity", *arguments, "--json").stdout)


@pytest.mark.parametrize(("context", "skip"), [(600, 0), (300, 270), (50, 7)])
def test_its_figures_are_those_of_transformers(tiny, tmp_path, text, context, skip):
    models = tiny(), save_blurred(tiny(), tmp_path / "blurred")
    ours = report(*models, "--text", text, "--context", context, "--skip", skip)

    tokens = byte_tokenizer().encode(TEXT, add_special_tokens=False)
    chunks = [torch.tensor([0, *part]) for part in torch.tensor(tokens).split(context - 1)]
    with torch.no_grad():
        p, q = (
            torch.cat([oracle(chunk[None]).logits[0, skip:-1] for chunk in chunks])
            for oracle in map(AutoModelForCausalLM.from_pretrained, models)
        )
    following = torch.cat([chunk[skip + 1 :] for chunk in chunks])
    assert (ours["positions"], ours["vocabulary"]) == (len(following), VOCAB)
    assert ours["mean_kl"] == pytest.approx(float(divergences(p, q).mean()), rel=1e-3)
    agreed = float((p.argmax(1) == q.argmax(1)).float().mean())
    assert ours["top_token_agreement"] == pytest.approx(agreed, abs=1.5 / len(following))
    perplexity = float(torch.nn.functional.cross_entropy(q, following).exp())
    assert ours["candidate_perplexity"] == pytest.approx(perplexity, rel=1e-3)


def test_narrower_weights_diverge_more(tiny, packed, text):
    model = tiny()
    candidates = [model], [model, "--weights", "int8"], [packed(model)], [packed(model, 3)]
    same, int8, four, three = (report(model, *c, "--text", text) for c in candidates)
    assert 0 == same["mean_kl"] < int8["mean_kl"] < four["mean_kl"] < three["mean_kl"]
    assert [r["candidate"]["weights"] for r in (same, int8, three)] == [
        "float32",
        "int8",
        "trellis3",
    ]


def test_it_says_what_produced_its_figures(tiny, packed, text):
    package = packed(tiny())
    shown = run("fidelity", tiny(), package, "--text", text, "--package-activations", "a16").stdout
    stored = sum(path.stat().st_size for path in package.glob("*.safetensors"))
    for fact in (
        f"digest {digest_of(package)}, activations a16",
        f"(trellis4): {stored:,} bytes stored",
        f"(float32): {(tiny() / 'model.safetensors').stat().st_size:,} bytes stored",
        f"torch {version('torch')}",
        runnable_sets()[0],
    ):
        assert fact in shown


def test_a_text_as_windows_saves_it_gives_the_same_report(tiny, packed, text):
    clean = report(tiny(), packed(tiny()), "--text", text)
    text.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert report(tiny(), packed(tiny()), "--text", text) == clean


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"", [], "is too short: it needs at least 2 tokens"),
        (TEXT.encode("utf-16"), [], "is not UTF-8 text"),
        (b"a" * 1_000_001, [], "has over 1,000,000 characters"),
        (None, [], "can't be read: No such file"),
        (b"abc", ["--context", 10, "--skip", 9], "--skip 9 leaves no position"),
        (b"abc", ["--context", 20000], "--context 20000 is above the models' 16384"),
        (b"abc", ["--package-activations", "a8"], "needs a package"),
    ],
    ids=range(7),
)
def test_bad_input_is_refused(tiny, text, content, flags, message):
    text.unlink() if content is None else text.write_bytes(content)
    assert message in refusal("fidelity", tiny(), tiny(), "--text", text, *flags)


def test_models_with_different_tokenizers_are_refused(tiny, tmp_path, text):
    other = copy_of(tiny(), tmp_path / "other")
    path = other / "tokenizer.json"
    path.write_text(path.read_text().replace('"z":', '"zz":'))
    assert "has another tokenizer than" in refusal("fidelity", tiny(), other, "--text", text)
