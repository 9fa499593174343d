"""`tailrace pack --calibration`: the samples that it takes, what they gain, and bad input."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.functional import silu
from transformers import AutoModelForCausalLM

from tailrace.engine.calibration import MOST_CHUNKS, Calibration, spread
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.models.sources import Linear, MlpSource
from tailrace.engine.pack import pack
from tailrace.engine.packages import moments
from tailrace.engine.packages.encoder import CODES, DEVIATIONS, encode_mlp
from tailrace.kernels.cpu.backend import CpuKernels, runnable_sets
from tailrace.kernels.interface import ExpertShape
from tailrace.kernels.trellis import STREAMS, WINDOW, as_streams
from tests.packages.test_pack import Stopped, stop_at
from tests.support.batches import randn
from tests.support.checkpoints import VOCAB
from tests.support.codes import dense, levels_of
from tests.support.packages import digest_of, files_of, refusal, run
from tests.support.products import relative_error

CHUNKS = [[(7 * i * i + first) % VOCAB for i in range(size)] for first, size in ((3, 90), (5, 33))]


def numbers(path, first, count):
    path.write_text(" ".join(str(i**3 % 9973) for i in range(first, first + count)))
    return path


@pytest.fixture
def text(tmp_path):
    return numbers(tmp_path / "text.txt", 0, 300)


@pytest.mark.parametrize("bits", [4, 3])
def test_a_search_continues_a_stream_from_its_state(kernels, bits):
    code, values = CODES[bits], randn(32, STREAMS) * DEVIATIONS[bits]
    whole = kernels.encode(found := values.clone(), code)
    last = whole[1, -2].int() | whole[1, -1].int() << 8
    rest = kernels.encode(continued := values[16:].clone(), code, last >> 16 - (WINDOW - bits))
    levels = as_streams(levels_of(torch.cat([whole[:2], rest]), bits, code.coarse, code.fine))
    assert levels[16:].float().equal(continued)
    assert continued.equal(found[16:])


@pytest.mark.parametrize(
    "kind", ["gpt2", "granitemoe", "glm5", "qwen3.5", "gemma4", "gemma4-moe", "lfm2"]
)
def test_the_samples_are_the_inputs_that_transformers_computes(tiny, kind):
    checkpoint = Checkpoint(str(tiny(kind)))
    calibration = Calibration(checkpoint.files(), checkpoint.spec, CHUNKS, 1)
    last = len(checkpoint.spec.layers) - 1
    assert not calibration.samples("tables")
    samples = calibration.samples(f"layer-{last}")
    name = next((name for name in samples if name.endswith(".experts")), next(iter(samples)))

    oracle, expected = AutoModelForCausalLM.from_pretrained(tiny(kind)), []
    ending = "." + name.rpartition(".")[2]
    (mlp,) = (m for at, m in oracle.named_modules() if f".{last}." in at and at.endswith(ending))
    mlp.register_forward_pre_hook(lambda _, given: expected.append(given[0].flatten(0, -2)))
    with torch.no_grad():
        for chunk in CHUNKS:
            oracle(torch.tensor([chunk]), use_cache=True)
    expected = torch.cat(expected)
    # The layers run in int8, which gives a few tokens other experts.
    errors = (samples[name].inputs - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 0.06


def output_errors(bits, tokens, count=1, hidden=200, width=72):
    """Each expert's error on new inputs, without and with feedback. The last of several is idle."""
    mixing = randn(hidden, hidden, seed=1) / torch.arange(1, hidden + 1)[:, None]
    seen, unseen = torch.split(randn(tokens + 500, hidden, seed=2) @ mixing, [tokens, 500])
    ups = randn(count, 2 * width, hidden, seed=3) / hidden**0.5
    downs = randn(count, hidden, width, seed=4)
    shape, kernels = ExpertShape(count, 1, hidden, width, "silu"), CpuKernels(runnable_sets()[0], 1)
    pairs = [(Linear(up), Linear(down)) for up, down in zip(ups, downs, strict=True)]
    source = MlpSource("mlp", shape, True, False, lambda: iter(pairs), range(count), range(width))
    choices = torch.arange(tokens)[:, None] % max(1, count - 1)
    samples = moments.Samples(seen, choices, *torch.ones(2, tokens, 1))

    def outputs(gate, up, down):
        return (silu(unseen @ gate[:width].T) * (unseen @ up[:width].T)) @ down[:, :width].T

    def errors(given):
        expand, reduce = dense(encode_mlp(source, bits, kernels, moments=given), hidden)
        exact = (outputs(*up.chunk(2), down) for up, down in zip(ups, downs, strict=True))
        found = (outputs(*up, down) for up, down in zip(expand, reduce, strict=True))
        return torch.tensor([relative_error(*pair) for pair in zip(found, exact, strict=True)])

    with ThreadPoolExecutor(1) as pool:
        return errors(None), errors(moments.Moments(samples, shape, kernels, pool))


@pytest.mark.parametrize(("bits", "count"), [(4, 1), (3, 1), (4, 3)])
def test_feedback_lowers_the_error_on_new_inputs(bits, count):
    plain, calibrated = output_errors(bits, 8000, count)
    assert (calibrated < 0.85 * plain).all()


def test_a_wide_mlp_is_encoded_in_spans_of_channels(monkeypatch):
    monkeypatch.setattr(moments, "_SPAN", 64)
    plain, calibrated = output_errors(4, 8000)
    assert calibrated < 0.85 * plain


def test_a_token_with_a_massive_activation_counts_however_low_its_gain():
    inputs, gains = randn(500, 8), torch.ones(500, 1)
    inputs[:, 0], inputs[0, 0], gains[0] = 0, 1e5, 1e-3
    samples = moments.Samples(inputs, torch.zeros(500, 1), torch.ones(500, 1), gains)
    shape, kernels = ExpertShape(1, 1, 8, 8, "silu"), CpuKernels(runnable_sets()[0], 1)
    with ThreadPoolExecutor(1) as pool:
        (found,) = moments.Moments(samples, shape, kernels, pool).channels(0, Linear(torch.eye(8)))
    assert found.diagonal().argmax() == 0


def test_two_tokens_do_no_harm():
    plain, calibrated = output_errors(4, 2, 3)
    assert (calibrated < 1.1 * plain).all()


@pytest.mark.parametrize("kind", ["llama-tied-biased", "gpt2"])
def test_a_calibrated_package_verifies_and_is_nearer_on_other_text(
    tiny, packed, text, tmp_path, kind
):
    model, out = tiny(kind), tmp_path / "out"
    result = run("pack", model, out, "--calibration", text, "--threads", 1)
    assert run("verify", out).stdout == result.stdout == digest_of(out) + "\n"
    assert "Warning" not in result.stderr
    flags = "--text", numbers(tmp_path / "other.txt", 1000, 200), "--json", "--threads", 1
    calibrated, plain = (
        json.loads(run("fidelity", model, package, *flags).stdout)["mean_kl"]
        for package in (out, packed(model))
    )
    assert calibrated < 0.9 * plain


def test_it_resumes_only_with_the_same_text_and_gives_the_same_bytes(
    trained, packed, text, tmp_path
):
    def pack_with(folder, threads, progress=lambda _: None):
        pack(Checkpoint(str(trained)), tmp_path / folder, 4, threads, progress, CHUNKS)
        return files_of(tmp_path / folder)

    with pytest.raises(Stopped):
        pack_with("half", 1, stop_at(0.6))
    for flags in ([], ["--calibration", text]):
        assert "an unfinished package of" in refusal("pack", trained, tmp_path / "half", *flags)
    whole, plain = pack_with("whole", 2), files_of(packed(trained))
    assert pack_with("half", 1) == whole
    # Layer 0 has no coded MLP, and layer 3 is the MTP layer, which gets no samples.
    changed = [name for name in sorted(whole) if "packed" in name and whole[name] != plain[name]]
    assert changed == ["packed-layer-1.safetensors", "packed-layer-2.safetensors"]


def test_a_long_text_is_sampled_throughout():
    chunks = [[index] for index in range(10 * MOST_CHUNKS)]
    assert spread(chunks) == chunks[::10]
    assert spread(chunks[:5]) == chunks[:5]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "can't be read: No such file"),
        (b"", "is too short: it needs at least 2 tokens"),
        (b"caf\xe9", "is not UTF-8 text"),
        (b"a" * 1_000_001, "has over 1,000,000 characters"),
    ],
    ids=["missing", "empty", "Latin-1", "long"],
)
def test_a_bad_text_is_refused_before_anything_is_written(tiny, tmp_path, content, cause):
    path, out = tmp_path / "bad.txt", tmp_path / "out"
    if content is not None:
        path.write_bytes(content)
    assert f"{path} {cause}" in refusal("pack", tiny(), out, "--calibration", path)
    assert "--calibration is empty" in refusal("pack", tiny(), out, "--calibration", "")
    assert not out.exists()
