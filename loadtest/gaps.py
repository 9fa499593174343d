"""Measures the longest inter-token gap in other streams during one heavy request."""

import argparse
import itertools
import json
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from loadtest.client import listen, sent, verdict
from loadtest.servers import running, tailrace

_LIMIT_SECONDS = 0.25
_STREAMS = 4
_STREAMED = {"prompt": [500], "max_tokens": 1000, "ignore_eos": True, "stream": True}
_BYTES = 5_000_000


def _heavy_requests() -> dict[str, tuple[str, dict[str, Any], int]]:
    """Maps each request's name to its route, its body and the expected HTTP status."""
    rng = random.Random(0)
    text = "".join(rng.choices("etaoin shrdlu,é", k=_BYTES))
    fields = {
        f"field_{i}": {"type": "string", "pattern": f"^[a-z]{{1,{1 + i % 40}}}-{i}$"}
        if i % 2
        else {"enum": [f"value {i} {j}" for j in range(8)]}
        for i in range(500)
    }
    parts = {
        f"part_{i}": {"type": "object", "properties": {f"{i}_{k}": v for k, v in fields.items()}}
        for i in range(10)
    }
    schema = {"type": "object", "properties": parts}
    chat, completions = "/v1/chat/completions", "/v1/completions"
    return {
        "5 MB of text": (completions, {"prompt": text}, 400),
        "5 MB of one letter": (completions, {"prompt": "a" * _BYTES}, 400),
        "5 MB of token ids": (completions, {"prompt": [500] * (_BYTES // 5)}, 400),
        "5 MB in a chat": (
            chat,
            {"messages": [{"role": "user", "content": text[:500]}] * 10_000},
            400,
        ),
        "5 MB of empty lists": (completions, {"prompt": [[]] * (_BYTES // 4)}, 400),
        "a schema of 5,000 properties": (completions, {"prompt": "a", "guided_json": schema}, 200),
    }


def _longest_gap(port: int, path: str, body: bytes, status: int) -> tuple[float, float]:
    """Returns the longest gap and the duration of the heavy request, in seconds."""
    done = threading.Event()
    streams: list[list[float]] = [[] for _ in range(_STREAMS)]
    with ThreadPoolExecutor(_STREAMS) as pool:
        listeners = [pool.submit(listen, port, _STREAMED, times, done) for times in streams]
        try:
            time.sleep(1)
            started = time.perf_counter()
            with sent(port, path, body) as connection, connection.getresponse() as response:
                if (answer := response.read()) and response.status != status:
                    raise RuntimeError(f"expected {status}, not {response.status}: {answer!r}")
            seconds = time.perf_counter() - started
            time.sleep(0.5)
        finally:
            done.set()
    for listener in listeners:
        listener.result()
    pairs = (pair for times in streams for pair in itertools.pairwise(times))
    return max(later - earlier for earlier, later in pairs if later > started), seconds


def main() -> int:
    """Exits with 1 if a gap is too long."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    checks = []
    with running(tailrace(parser.parse_args().model, "--weights", "int8")) as server:
        for name, (path, body, status) in _heavy_requests().items():
            gap, seconds = _longest_gap(server.port, path, json.dumps(body).encode(), status)
            line = f"{name}: {status} after {seconds:.2f} s, longest gap {1000 * gap:.0f} ms"
            checks.append(
                verdict(f"{line}, limit {1000 * _LIMIT_SECONDS:.0f}", gap < _LIMIT_SECONDS)
            )
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
