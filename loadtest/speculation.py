"""What each drafter gains where drafts succeed and costs where they fail, for one stream."""

import argparse
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import hf_hub_download

from loadtest.client import sent, verdict
from loadtest.servers import running, tailrace

_SMALL, _LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
_OUTPUT = 128
_SUBJECTS = ("tides", "bread", "bicycles", "volcanoes", "compilers", "vaccines", "chess", "rain")
# A DeepSeek-V3 of about 250M parameters. None is published, so its weights are random.
_PREDICTING = {
    "model_type": "deepseek_v3",
    "vocab_size": 49152,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "moe_intermediate_size": 256,
    "n_routed_experts": 16,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "kv_lora_rank": 256,
    "q_lora_rank": 384,
}

Body = dict[str, object]


def _asking(text: str, **fields: object) -> Body:
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, **fields}


def _copy(turn: int) -> Body:
    """A passage of Python's language reference."""
    names = sorted(name for name, text in topics.items() if len(text) > 3000)
    passage = " ".join(topics[names[turn % len(names)]].split()[20:160])
    return _asking(f"Repeat this text word for word.\n\n{passage}")


def _explain(turn: int) -> Body:
    subject = _SUBJECTS[turn % len(_SUBJECTS)]
    return _asking(f"Write a page for a school book about {subject}.", temperature=0.7, top_p=0.9)


def _babble(turn: int) -> Body:
    """Random draws from 100 tokens, so that matches are common and seldom right."""
    allowed = random.Random(turn).sample(range(1000, 30000), 100)
    return _explain(turn) | {"temperature": 5, "logit_bias": dict.fromkeys(allowed, 100)}


def _ramble(turn: int) -> Body:
    """For random weights, on which a drafter and its target have nothing in common."""
    return _explain(turn) | {"top_k": 50}


@dataclass(frozen=True)
class Task:
    name: str
    body: Callable[[int], Body]
    least: float | None = None  # Of the ratio to plain decoding.


@dataclass(frozen=True)
class Pair:
    """A server without speculation, and one with these flags."""

    name: str
    command: list[str]
    flags: list[str]
    tasks: list[Task]


def _pairs(folder: Path, weights: str) -> Iterator[Pair]:
    def serve(model: str, *flags: str) -> list[str]:
        sizes = ("--max-model-len", "2048", "--kv-cache-tokens", "4096", "--no-prefix-cache")
        return tailrace(model, "--weights", weights, *sizes, *flags)

    tasks = [Task("copy", _copy, 1.8), Task("explain", _explain), Task("fail", _babble, 0.95)]
    yield Pair("ngram", serve(_LARGE), ["--speculate", "ngram"], tasks)
    draft, failing = ["--speculate", "draft", "--draft-model", _SMALL], Task("fail", _ramble, 0.95)
    yield Pair("draft", serve(_LARGE), draft, [Task("explain", _explain), Task("copy", _copy)])
    yield Pair("draft", serve(_LARGE, "--load-format", "random"), draft, [failing])
    (folder / "config.json").write_text(json.dumps(_PREDICTING))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(_SMALL, name), folder)
    yield Pair(
        "mtp", serve(str(folder), "--load-format", "random"), ["--speculate", "mtp"], [failing]
    )


@dataclass(frozen=True)
class Reply:
    text: str
    rate: float  # Tokens per second, after the first.
    accepted: int
    rejected: int


def _ask(port: int, body: Body) -> Reply:
    body = body | {"max_tokens": _OUTPUT, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    with sent(port, "/v1/chat/completions", body) as asked, asked.getresponse() as response:
        if response.status != 200:
            raise RuntimeError(f"HTTP {response.status}: {response.read().decode()}")
        lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    _, *tokens, (_, last) = [(at, json.loads(line.removeprefix(b"data:"))) for at, line in lines]
    if len(tokens) != _OUTPUT:
        raise RuntimeError(f"asked for {_OUTPUT} tokens, but {len(tokens)} came")
    drafts = last["usage"].get("completion_tokens_details", {})
    return Reply(
        "".join(event["choices"][0]["delta"].get("content") or "" for _, event in tokens),
        (_OUTPUT - 1) / (tokens[-1][0] - tokens[0][0]),
        drafts.get("accepted_prediction_tokens", 0),
        drafts.get("rejected_prediction_tokens", 0),
    )


def _measure(name: str, task: Task, ports: tuple[int, int], turns: int) -> bool:
    """No turn is thrown away, so the time that a drafter takes to adapt counts."""
    plain, drafted = [], []
    for turn in range(turns):
        body = task.body(turn) | {"seed": turn}
        replies = {port: _ask(port, body) for port in (ports if turn % 2 else ports[::-1])}
        plain.append(replies[ports[0]])
        drafted.append(replies[ports[1]])
    ratios = [ours.rate / theirs.rate for ours, theirs in zip(drafted, plain, strict=True)]
    ratio, same = statistics.median(ratios), [r.text for r in drafted] == [r.text for r in plain]
    accepted = sum(reply.accepted for reply in drafted)
    line = (
        f"{name}, {task.name}: {ratio:.2f}x (from {min(ratios):.2f} to {max(ratios):.2f}) of "
        f"{statistics.median(reply.rate for reply in plain):.1f} tokens/s, {accepted} of "
        f"{accepted + sum(reply.rejected for reply in drafted)} drafts accepted, "
        f"{'the same' if same else 'OTHER'} replies"
    )
    if task.least:
        line += f", least {task.least}x"
    return verdict(line, same and ratio >= (task.least or 0))


def main() -> int:
    """Exits with 1 if a ratio falls short, or a reply differs."""
    parser = argparse.ArgumentParser(prog="make speculation", description=__doc__)
    parser.add_argument("--weights", choices=("auto", "int8"), default="auto")
    parser.add_argument("--drafter", choices=("ngram", "draft", "mtp"), help="only this one")
    parser.add_argument("--turns", type=int, default=7)
    arguments, checks = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for pair in _pairs(Path(folder), arguments.weights):
            if arguments.drafter in (None, pair.name):
                with running(pair.command) as plain, running(pair.command + pair.flags) as ours:
                    ports = plain.port, ours.port
                    checks += [_measure(pair.name, t, ports, arguments.turns) for t in pair.tasks]
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
