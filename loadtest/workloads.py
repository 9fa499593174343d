"""The three workloads, against any server with a streaming /v1/completions."""

import json
import random
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from loadtest.client import sent

_TOKEN_IDS = range(1000, 30000)  # Ordinary tokens in any common vocabulary.
SAMPLING: dict[str, object] = {
    "ignore_eos": True,
    "temperature": 0.7,
    "top_k": 50,
    "top_p": 0.9,
    "min_p": 0,
    "stream": True,
    "stream_options": {"include_usage": True},
}


def random_prompt(rng: random.Random, tokens: int) -> list[int]:
    """Random token ids, so that the prompt never hits the prefix cache."""
    return rng.choices(_TOKEN_IDS, k=tokens)


@dataclass(frozen=True)
class Timing:
    """When a request was sent, and when its first and last tokens came, in seconds."""

    sent: float
    first_token: float
    last_token: float


def stream(
    port: int, prompt: list[int], output: int, headers: Mapping[str, str] | None = None
) -> Timing:
    """The client shares the server's cores, so it parses nothing until the stream has ended."""
    body = SAMPLING | {"prompt": prompt, "max_tokens": output}
    began = time.perf_counter()
    with (
        sent(port, "/v1/completions", body, headers) as connection,
        connection.getresponse() as response,
    ):
        if response.status != 200:
            raise RuntimeError(f"HTTP {response.status}: {response.read().decode()}")
        lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data:")]

    if not lines or lines[-1][1].split() != [b"data:", b"[DONE]"]:
        raise RuntimeError(f"the stream ended without [DONE], after {lines[-1:]}")
    events = [(at, json.loads(line.removeprefix(b"data:"))) for at, line in lines[:-1]]
    usage = events[-1][1].get("usage") or {}
    counted = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if counted != (len(prompt), output):
        raise RuntimeError(f"asked for {len(prompt)} + {output} tokens, but usage says {counted}")
    times = [at for at, event in events if event["choices"]]
    return Timing(began, times[0], times[-1])


Engine = Callable[[list[list[int]], int], list[Timing]]
"""Runs all the given prompts at once, and generates the given number of tokens for each."""


def over_http(port: int, headers: Mapping[str, str] | None = None) -> Engine:
    def run(prompts: list[list[int]], output: int) -> list[Timing]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: stream(port, prompt, output, headers), prompts))

    return run


@dataclass(frozen=True)
class Workload:
    """A benchmark shape: concurrent streams, and the prompt and output tokens of each."""

    name: str
    streams: int
    prompt: int
    output: int

    def run(self, engine: Engine, rng: random.Random) -> float:
        """Tokens per second."""
        prompts = [random_prompt(rng, self.prompt) for _ in range(self.streams)]
        return self.rate(engine(prompts, self.output))

    def rate(self, timings: list[Timing]) -> float:
        if self.streams > 1:
            wall = max(t.last_token for t in timings) - min(t.sent for t in timings)
            return self.streams * self.output / wall
        (timing,) = timings
        if self.output == 1:
            return self.prompt / (timing.first_token - timing.sent)
        return (self.output - 1) / (timing.last_token - timing.first_token)


WORKLOADS = (
    Workload("single", streams=1, prompt=64, output=128),
    Workload("batch", streams=16, prompt=128, output=128),
    Workload("prefill", streams=1, prompt=1024, output=1),
)
