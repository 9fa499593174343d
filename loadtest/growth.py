"""Measures the host's overhead per step, at a usual load and at ten times that load."""

import argparse
import contextlib
import random
import resource
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from loadtest.client import get, sent, verdict
from loadtest.compare import parse_with_turns
from loadtest.servers import running, tailrace
from loadtest.workloads import SAMPLING, over_http, random_prompt

Runtime = dict[str, Any]

_STEPS, _CONTEXT, _TIMEOUT_SECONDS = 100, 8192, 600
_NOISE = 1.25  # The ratio that is allowed for noise, since turns of one case differ too.


@dataclass(frozen=True)
class Case:
    name: str
    server: str
    streams: int
    prompt: int = 128
    queue: int = 0
    settling: int = 0  # Measurement windows to skip first, until the burst of arrivals is over.
    base: str | None = None
    most: float = _NOISE  # The limit on this case's host time, as a multiple of its base's.


_CASES = (
    Case("1 stream", "narrow", 1),
    Case("8,000-token context", "narrow", 1, prompt=8000, base="1 stream"),
    Case("16 streams", "narrow", 16, settling=2),
    Case("160 streams", "wide", 160, base="16 streams", most=10),
    Case("queue of 1,000", "narrow", 16, queue=1000, settling=2, base="16 streams"),
    Case("full prefix cache", "full", 16, settling=2, base="16 streams"),
)


def _until(port: int, condition: Callable[[Runtime], bool]) -> Runtime:
    deadline = time.perf_counter() + _TIMEOUT_SECONDS
    while not condition(runtime := get(port, "/v1/runtime")):
        if time.perf_counter() > deadline:
            raise RuntimeError(f"after {_TIMEOUT_SECONDS} s, it still has {runtime['requests']}")
        time.sleep(0.25)
    return dict(runtime)


def _load(runtime: Runtime) -> tuple[int, int]:
    return runtime["requests"]["running"], runtime["requests"]["waiting"]


def _replays(runtime: Runtime) -> int:
    return sum(graph["replays"] for graph in runtime["graphs"])


def _steps_later(port: int, first: Runtime) -> Runtime:
    """Returns /v1/runtime after _STEPS more steps, or as soon as the load changes.

    Each poll stalls the engine, so polls are spaced to be as few for slow steps as for fast ones.
    """
    began, pause = time.perf_counter(), 0.25
    while True:
        time.sleep(pause)
        last: Runtime = get(port, "/v1/runtime")
        if (done := _replays(last) - _replays(first)) >= _STEPS or _load(last) != _load(first):
            return last
        if (waited := time.perf_counter() - began) > _TIMEOUT_SECONDS:
            raise RuntimeError(f"it made only {done} steps in {_TIMEOUT_SECONDS} s")
        pause = (1.1 * _STEPS - done) * waited / done if done else pause


def _turn(port: int, case: Case, rng: random.Random) -> tuple[float, float]:
    """Returns the seconds per decode step, and the host's part of them.

    The replies are never read, and stay in the sockets' buffers.
    """
    idle = _until(port, lambda runtime: _load(runtime) == (0, 0))
    with contextlib.ExitStack() as connections:
        for _ in range(case.streams + case.queue):
            body = {"prompt": random_prompt(rng, case.prompt), "max_tokens": _CONTEXT - case.prompt}
            connections.enter_context(sent(port, "/v1/completions", SAMPLING | body))
        computed = idle["tokens"]["prompt"] + case.streams * case.prompt
        load = case.streams, case.queue
        first = _until(port, lambda r: _load(r) == load and r["tokens"]["prompt"] >= computed)
        for _ in range(case.settling):
            first = _steps_later(port, first)
        last = _steps_later(port, first)
    if _load(last) != load or last["eager_steps"] != first["eager_steps"]:
        raise RuntimeError(f"{case.name}: the load changed while it was being measured")
    steps = _replays(last) - _replays(first)
    whole, device = (
        (last[key] - first[key]) / steps for key in ("working_seconds", "busy_seconds")
    )
    return whole, whole - device


def _fill(port: int, rng: random.Random) -> int:
    """Fills the prefix cache until a new block needs an eviction. Returns the cached tokens."""
    while (kv := get(port, "/v1/runtime")["kv_cache"])["cached_blocks"] < kv["total_blocks"]:
        over_http(port)([random_prompt(rng, 8 * kv["block_tokens"]) for _ in range(16)], 1)
    return int(kv["cached_blocks"] * kv["block_tokens"])


def main() -> int:
    """Exits with 1 if the host's time grows faster than the batch."""
    parser = argparse.ArgumentParser(prog="make bench-growth", description=__doc__)
    parser.add_argument("--model", required=True, help=f"with a context of {_CONTEXT} or more")
    given, rng = parse_with_turns(parser, 5), random.Random(0)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    serve = tailrace(given.model, "--weights", "int8", "--device", "cpu", "--threads", "2")
    turns: dict[Case, list[tuple[float, float]]] = {case: [] for case in _CASES}
    with contextlib.ExitStack() as stack:
        rows = {"narrow": "16", "wide": "160", "full": "16"}
        ports = {
            name: stack.enter_context(running([*serve, "--max-num-seqs", n])).port
            for name, n in rows.items()
        }
        print(f"the full prefix cache holds {_fill(ports['full'], rng):,} tokens", flush=True)
        for turn in range(given.turns):
            for case in _CASES[:: -1 if turn % 2 else 1]:
                turns[case].append(_turn(ports[case.server], case, rng))
                print(f"turn {turn} {case.name:20} {turns[case][-1]}", file=sys.stderr)

    met, hosts = True, {}
    for case, own in turns.items():
        step, host = (statistics.median(values) for values in zip(*own, strict=True))
        hosts[case.name] = host
        line = f"{case.name:20} step {1000 * step:6.1f} ms, host {1000 * host:5.2f} ms"
        if case.base:
            ratio = host / hosts[case.base]
            line += f", {ratio:.2f}x that of {case.base}, limit {case.most}"
            met &= verdict(line, ratio <= case.most)
        else:
            print(line)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
