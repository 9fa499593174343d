"""Compares inter-token gaps under long prompts, with and without prefill/decode disaggregation.

One combined server on two cores runs against a prefill worker and a decode worker on one core each.
"""

import argparse
import contextlib
import itertools
import os
import random
import secrets
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from loadtest.client import get, listen, verdict
from loadtest.compare import parse_with_turns
from loadtest.servers import TAILRACE, running, tailrace
from loadtest.workloads import SAMPLING, random_prompt, stream

_STREAMS, _PROMPTS, _PROMPT_TOKENS, _REPLY_TOKENS = 4, 4, 2000, 16
_MAX_GAP_RATIO = 0.5  # The limit on the p99 gap, as a fraction of the combined server's.


def _turn(port: int, rng: random.Random, interval: float) -> dict[str, float]:
    """Measures one turn. Prompts arrive on a fixed schedule, so every set-up gets the same load."""
    done, streams = threading.Event(), [list[float]() for _ in range(_STREAMS)]
    with ThreadPoolExecutor(_STREAMS + _PROMPTS) as pool:
        bodies = [
            SAMPLING | {"prompt": random_prompt(rng, 64), "max_tokens": 4000} for _ in streams
        ]
        listeners = [
            pool.submit(listen, port, body, times, done)
            for body, times in zip(bodies, streams, strict=True)
        ]
        try:
            while not (all(streams) or any(listener.done() for listener in listeners)):
                time.sleep(0.1)
            began, asked = time.perf_counter(), []
            for _ in range(_PROMPTS):
                prompt = random_prompt(rng, _PROMPT_TOKENS)
                asked.append(pool.submit(stream, port, prompt, _REPLY_TOKENS))
                time.sleep(interval)
            timings = [future.result() for future in asked]
            ended = time.perf_counter()
        finally:
            done.set()
    for listener in listeners:
        listener.result()
    pairs = (pair for times in streams for pair in itertools.pairwise(times))
    gaps = [later - earlier for earlier, later in pairs if began < later <= ended]
    return {
        "p99 gap, ms": 1000 * statistics.quantiles(gaps, n=100)[-1],
        "median gap, ms": 1000 * statistics.median(gaps),
        "longest gap, ms": 1000 * max(gaps),
        "output tokens/s": (len(gaps) + _PROMPTS * _REPLY_TOKENS) / (ended - began),
        "prompt tokens/s": _PROMPTS * _PROMPT_TOKENS / (ended - began),
        "first token, s": statistics.median(t.first_token - t.sent for t in timings),
    }


def _pinned_to(*cores: int) -> list[str]:
    return ["taskset", "--cpu-list", ",".join(map(str, cores))]


def main() -> int:
    """Exits with 1 if the gap is not halved."""
    parser = argparse.ArgumentParser(prog="make bench-cluster", description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--weights", default="int8", choices=["auto", "int8"])
    parser.add_argument("--transceivers", nargs="+", default=["http", "nixl"])
    parser.add_argument("--interval", type=float, default=4, help="seconds between prompts")
    given = parse_with_turns(parser, 3)
    cores = sorted(os.sched_getaffinity(0))[:2]
    serve = tailrace(given.model, "--weights", given.weights, "--device", "cpu")
    variables = {"TAILRACE_CLUSTER_SECRET": secrets.token_hex(16)}
    variables |= {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    with contextlib.ExitStack() as stack:

        def start(*command: str) -> int:
            return stack.enter_context(running(list(command), variables=variables)).port

        ports = {"combined": start(*_pinned_to(*cores), *serve)}
        for name in given.transceivers:
            route = [*_pinned_to(*cores), str(TAILRACE), "route"]
            for role, core in zip(("prefill", "decode"), cores, strict=True):
                port = start(*_pinned_to(core), *serve, "--role", role, "--kv-transceiver", name)
                route += [f"--{role}", f"http://127.0.0.1:{port}"]
            ports[name] = start(*route)
        turns: dict[str, list[dict[str, float]]] = {name: [] for name in ports}
        for turn in range(given.turns):
            for name in sorted(ports, reverse=bool(turn % 2)):
                turns[name].append(_turn(ports[name], random.Random(turn), given.interval))
                print(f"turn {turn} {name:9} {turns[name][-1]}", file=sys.stderr)
        for name in given.transceivers:
            for worker in get(ports[name], "/v1/runtime")["cluster"]["workers"]:
                moved = get(int(worker["url"].rpartition(":")[2]), "/v1/runtime")["cluster"]
                if moved["transfers"]["finished"] != given.turns * (_STREAMS + _PROMPTS):
                    raise RuntimeError(f"not every prompt was transferred: {moved}")

    medians = {
        name: {figure: statistics.median(turn[figure] for turn in own) for figure in own[0]}
        for name, own in turns.items()
    }
    print(f"{'':16}" + "".join(f"{name:>10}" for name in medians))
    for figure in medians["combined"]:
        print(f"{figure:16}" + "".join(f"{own[figure]:10.1f}" for own in medians.values()))
    combined = medians.pop("combined")["p99 gap, ms"]
    shares = {name: own["p99 gap, ms"] / combined for name, own in medians.items()}
    lines = (
        (f"{n}: p99 gap {s:.2f} of combined, limit {_MAX_GAP_RATIO}", s) for n, s in shares.items()
    )
    return sum(not verdict(line, share <= _MAX_GAP_RATIO) for line, share in lines) > 0


if __name__ == "__main__":
    sys.exit(main())
