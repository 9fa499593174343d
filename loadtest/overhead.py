"""Measures the cost of default tracing, by alternating traced and untraced requests to one server.

Two servers can't be compared: identical ones differ by a few percent for as long as they run.
"""

import argparse
import random
import statistics
import sys

from loadtest.client import get, verdict
from loadtest.collector import collecting
from loadtest.servers import running, tailrace
from loadtest.workloads import WORKLOADS, Workload, over_http

_MOST_COST = 0.02
_TURNS = {"single": 100, "batch": 44}
# An unsampled request takes the same path as any request does when nothing is exported.
_UNSAMPLED = {"traceparent": f"00-{'1' * 32}-{'1' * 16}-00"}


def _costs(port: int, workload: Workload, turns: int) -> list[float]:
    rng, costs = random.Random(workload.name), []
    engines = {True: over_http(port), False: over_http(port, _UNSAMPLED)}
    for turn in range(turns + 1):
        order = (True, False) if turn % 2 else (False, True)
        rates = {traced: workload.run(engines[traced], rng) for traced in order}
        costs.append(1 - rates[True] / rates[False])
    return sorted(costs[1:])


def _report(name: str, costs: list[float]) -> bool:
    reach = round(len(costs) ** 0.5)  # The median's 95% interval, by the sign test.
    low, high = costs[len(costs) // 2 - reach - 1], costs[len(costs) // 2 + reach]
    cost = statistics.median(costs)
    line = f"{name}: tracing costs {cost:+.1%} (95% within {low:+.1%} to {high:+.1%})"
    return verdict(f"{line}, limit {_MOST_COST:.0%}", cost <= _MOST_COST)


def main() -> int:
    """Exits with 1 if tracing costs too much."""
    parser = argparse.ArgumentParser(prog="make overhead", description=__doc__)
    parser.add_argument("--model", required=True)
    command = tailrace(parser.parse_args().model, "--weights", "int8", "--kv-cache-tokens", "8192")
    with collecting() as collector, running(command, variables=collector.variables) as server:
        workloads = (workload for workload in WORKLOADS if workload.name in _TURNS)
        checks = [_report(w.name, _costs(server.port, w, _TURNS[w.name])) for w in workloads]
        spans = get(server.port, "/v1/runtime")["spans"]
    whole = verdict(f"spans: {spans}", spans["exported"] > 0 == spans["dropped"])
    return 0 if whole and all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
