"""Measures each drafter's gain when drafts succeed and its cost when they fail, on one stream."""

import argparse
import contextlib
import json
import math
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
# How often each pair of servers is started. Identical servers differ by a few percent for as long
# as they run.
_STARTS = 4
_SUBJECTS = ("tides", "bread", "bicycles", "volcanoes", "compilers", "vaccines", "chess", "rain")
# A DeepSeek-V3 of about 250M parameters. None is published, so its weights are random.
_MTP_CONFIG = {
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


def _chat_body(text: str, **fields: object) -> Body:
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, **fields}


def _copy(turn: int) -> Body:
    """Asks the model to repeat a passage of Python's language reference."""
    names = sorted(name for name, text in topics.items() if len(text) > 3000)
    passage = " ".join(topics[names[turn % len(names)]].split()[20:160])
    return _chat_body(f"Repeat this text word for word.\n\n{passage}")


def _explain(turn: int) -> Body:
    subject = _SUBJECTS[turn % len(_SUBJECTS)]
    return _chat_body(
        f"Write a page for a school book about {subject}.", temperature=0.7, top_p=0.9
    )


def _random_tokens(turn: int) -> Body:
    """Samples at random from the prompt's 100 tokens, so n-grams match but seldom predict."""
    allowed = random.Random(turn).sample(range(1000, 30000), 100)
    return {"prompt": allowed, "temperature": 5, "logit_bias": dict.fromkeys(allowed, 100)}


def _for_random_weights(turn: int) -> Body:
    """A request for models with random weights, where drafter and target have nothing in common."""
    return _explain(turn) | {"top_k": 50}


@dataclass(frozen=True)
class Task:
    name: str
    body: Callable[[int], Body]
    least: float | None = None  # The minimum speed ratio to plain decoding.
    tokens: int = 128
    turns: int = 2  # Turns for each start of the servers.


def _failing(body: Callable[[int], Body]) -> Task:
    """A task whose drafts fail. It takes many short turns, since machine speed drifts quickly."""
    return Task("fail", body, 0.95, tokens=32, turns=32)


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

    tasks = [Task("copy", _copy, 1.8), Task("explain", _explain), _failing(_random_tokens)]
    yield Pair("ngram", serve(_LARGE), ["--speculate", "ngram"], tasks)
    draft, failing = (
        ["--speculate", "draft", "--draft-model", _SMALL],
        _failing(_for_random_weights),
    )
    yield Pair("draft", serve(_LARGE), draft, [Task("explain", _explain), Task("copy", _copy)])
    yield Pair("draft", serve(_LARGE, "--load-format", "random"), draft, [failing])
    (folder / "config.json").write_text(json.dumps(_MTP_CONFIG))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(_SMALL, name), folder)
    yield Pair(
        "mtp", serve(str(folder), "--load-format", "random"), ["--speculate", "mtp"], [failing]
    )


@dataclass(frozen=True)
class Reply:
    choices: str
    rate: float  # Tokens per second, after the first.
    accepted: int
    rejected: int


def _ask(port: int, body: Body, count: int) -> Reply:
    body = body | {"max_tokens": count, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    route = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    with sent(port, route, body) as asked, asked.getresponse() as response:
        if response.status != 200:
            raise RuntimeError(f"HTTP {response.status}: {response.read().decode()}")
        lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    *tokens, (_, last) = [(at, json.loads(line.removeprefix(b"data:"))) for at, line in lines]
    del tokens[: "messages" in body]  # A chat's first chunk holds only the role.
    if len(tokens) != count:
        raise RuntimeError(f"asked for {count} tokens, but {len(tokens)} came")
    drafts = last["usage"].get("completion_tokens_details", {})
    return Reply(
        json.dumps([event["choices"] for _, event in tokens]),
        (count - 1) / (tokens[-1][0] - tokens[0][0]),
        drafts.get("accepted_prediction_tokens", 0),
        drafts.get("rejected_prediction_tokens", 0),
    )


def _measure(pair: Pair, start: int) -> Iterator[tuple[Task, Reply, Reply]]:
    """Yields plain and drafted replies. None is dropped as warm-up, so the time to adapt counts."""
    commands = {"plain": pair.command, "drafted": pair.command + pair.flags}
    with contextlib.ExitStack() as stack:
        order = sorted(commands, reverse=bool(start % 2))
        ports = {name: stack.enter_context(running(commands[name])).port for name in order}
        for task in pair.tasks:
            for turn in range(start * task.turns, (start + 1) * task.turns):
                body, order = task.body(turn) | {"seed": turn}, order[::-1]
                replies = {name: _ask(ports[name], body, task.tokens) for name in order}
                yield task, replies["plain"], replies["drafted"]


def _report(name: str, task: Task, turns: list[tuple[Reply, Reply]]) -> bool:
    logs = [math.log(drafted.rate / plain.rate) for plain, drafted in turns]
    mean, reach = statistics.mean(logs), 2 * statistics.stdev(logs) / math.sqrt(len(logs))
    low, ratio, high = (math.exp(mean + side * reach) for side in (-1, 0, 1))
    same = all(plain.choices == drafted.choices for plain, drafted in turns)
    accepted = sum(drafted.accepted for _, drafted in turns)
    line = (
        f"{name}, {task.name}: {ratio:.2f}x (two standard errors: {low:.2f} to {high:.2f}) of "
        f"{statistics.median(plain.rate for plain, _ in turns):.1f} tokens/s, {accepted} of "
        f"{accepted + sum(drafted.rejected for _, drafted in turns)} drafts accepted, "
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
    arguments, checks = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for pair in _pairs(Path(folder), arguments.weights):
            if arguments.drafter in (None, pair.name):
                turns = [turn for start in range(_STARTS) for turn in _measure(pair, start)]
                for task in pair.tasks:
                    own = [(plain, drafted) for of, plain, drafted in turns if of is task]
                    checks.append(_report(pair.name, task, own))
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
