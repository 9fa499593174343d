"""lm-eval through the server, against lm-eval on transformers in float32."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

TASKS = Path(__file__).with_name("tasks")
TOLERANCE = 0.03  # Of a choice's log-likelihood. The server's KV cache has 16 bits.


@dataclass
class Samples:
    likelihoods: list[float]
    greedy: list[bool]
    texts: list[str]


@pytest.fixture(scope="module")
def evaluate(run, tmp_path_factory):
    def evaluate(back_end, arguments):
        folder = tmp_path_factory.mktemp("samples")
        flags = [f"--model={back_end}", f"--model_args={arguments}", f"--output_path={folder}"]
        flags += ["--tasks=choose,write", "--include_path=.", "--batch_size=5", "--device=cpu"]
        run("lm-eval", "run", *flags, "--log_samples", cwd=TASKS)

        def responses(task):
            (log,) = folder.rglob(f"samples_{task}_*.jsonl")
            samples = map(json.loads, log.read_text().splitlines())
            ordered = sorted(samples, key=lambda sample: sample["doc_id"])
            return [response for sample in ordered for (response,) in sample["resps"]]

        likelihoods, greedy = zip(*responses("choose"), strict=True)
        return Samples(
            list(map(float, likelihoods)), [flag == "True" for flag in greedy], responses("write")
        )

    return evaluate


@pytest.fixture(scope="module")
def expected(evaluate, real_model):
    samples = evaluate("hf", f"pretrained={real_model},dtype=float32")
    assert set(samples.greedy) == {True, False}
    assert any(samples.texts)
    return samples


@pytest.mark.parametrize("tokenizer", ["huggingface", "remote"])
def test_every_sample_matches_the_transformers_back_end(
    evaluate, expected, real_server, real_model, note, tokenizer
):
    arguments = f"model=real,base_url={real_server.url}/v1/completions,max_retries=1"
    arguments += f",tokenizer_backend={tokenizer}"
    if tokenizer == "huggingface":
        arguments += f",tokenizer={real_model}"
    served = evaluate("local-completions", arguments)

    pairs = zip(served.likelihoods, expected.likelihoods, strict=True)
    largest = max(abs(ours - theirs) for ours, theirs in pairs)
    note(f"lm-eval, {tokenizer} tokenizer: log-likelihoods differ by at most {largest:.1e}")
    assert served.likelihoods == pytest.approx(expected.likelihoods, abs=TOLERANCE)
    assert served.greedy == expected.greedy
    assert served.texts == expected.texts
