"""Times a server's start from a warm disk cache, and weighs it once it is idle."""

import argparse
import re
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

from loadtest.client import get, sent, verdict
from loadtest.compare import parse_with_turns
from loadtest.servers import resident, running, tailrace

_MB = 10**6
_MOST_IDLE = 600 * _MB
_PREFAULTED = 64 << 20  # Of the KV cache, by an idle server.
_SETTLING_SECONDS = 0.5
# An installed package has its bytecode, and a checkout gets it from the first start.
_VARIABLES = {"PYTHONDONTWRITEBYTECODE": ""}


class Case(NamedTuple):
    model: str
    weights: str
    most_seconds: float


CASES = {
    "135M": Case("HuggingFaceTB/SmolLM2-135M-Instruct", "auto", 3),
    "1.7B": Case("HuggingFaceTB/SmolLM2-1.7B-Instruct", "int8", 6),
}


class Start(NamedTuple):
    seconds: float
    first_reply: float  # Seconds for a chat's first token, which would show any work put off.
    private: int  # Bytes beyond the weights and the KV cache.
    mapped: int  # Bytes of libraries, which are the disk cache's own pages.


def start(case: Case) -> Start:
    command = tailrace(case.model, "--weights", case.weights)
    with running(command, variables=_VARIABLES) as server:
        time.sleep(_SETTLING_SECONDS)
        weights = get(server.port, "/v1/runtime")["weight_bytes"]
        private = resident(server.pid) - weights - _PREFAULTED
        status = Path(f"/proc/{server.pid}/status").read_text()
        mapped = int(re.findall(r"RssFile:\s*(\d+) kB", status)[0]) * 1024
        chat = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 1}
        began = time.perf_counter()
        with sent(server.port, "/v1/chat/completions", chat) as connection:
            if (answer := connection.getresponse().status) != 200:
                raise RuntimeError(f"the first chat was answered with {answer}")
        return Start(server.ready_seconds, time.perf_counter() - began, private, mapped)


def measure(name: str, turns: int) -> bool:
    case = CASES[name]
    print(f"{name}: the untimed start, which warms the caches, took {start(case).seconds:.2f} s")
    starts = [start(case) for _ in range(turns)]
    seconds, reply, private, mapped = map(statistics.median, zip(*starts, strict=True))
    each = ", ".join(f"{one.seconds:.2f}" for one in starts)
    ready = f"{name}: ready in {seconds:.2f} s ({each}), then a token in {reply:.2f} s"
    idle = (
        f"{name}: {private / _MB:.0f} MB beyond weights and KV, and {mapped / _MB:.0f} MB of "
        "mapped libraries"
    )
    quick = verdict(f"{ready}; target {case.most_seconds} s", seconds <= case.most_seconds)
    return verdict(f"{idle}; target {_MOST_IDLE // _MB} MB", private <= _MOST_IDLE) and quick


def main() -> int:
    """Exits with 1 if a target is missed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    given = parse_with_turns(parser, 5)
    met = [measure(name, given.turns) for name in given.models]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
