"""The soak tests. Each part starts a server of its own."""

import argparse
import subprocess
import sys
import time

from loadtest import endurance, greedy_clients, mixed

_PARTS = {
    "gaps": "other streams keep flowing during one heavy request",
    "mixed": "mixed requests on an undersized KV cache",
    "greedy": "no client harms the rest",
    "endurance": "many requests on a tiny model, and clients that stop sending or reading",
}


def main() -> int:
    """Exits with 1 if any part misses a target."""
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--requests", type=int, default=2000, help="for the mixed part")
    parser.add_argument("--tiny-requests", type=int, default=100_000, help="for the endurance part")
    given = parser.parse_args()
    gaps = [sys.executable, "-m", "loadtest.gaps", "--model", given.model]
    runs = {
        "gaps": lambda: subprocess.call(gaps) == 0,
        "mixed": lambda: mixed.run(given.model, given.requests),
        "greedy": lambda: greedy_clients.run(given.model),
        "endurance": lambda: endurance.run(given.tiny_requests),
    }
    missed = []
    for part in given.parts:
        print(f"{part}: {_PARTS[part]}", flush=True)
        started = time.perf_counter()
        if not runs[part]():
            missed.append(part)
        print(f"{part} took {time.perf_counter() - started:.0f} s\n", flush=True)
    print(f"MISSED in: {', '.join(missed)}" if missed else "Every target was met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
