"""Measures the time that two ranks add to a step, against one rank on the same cores."""

import argparse
import contextlib
import statistics

from loadtest.client import get
from loadtest.compare import measure, parse_with_turns, report_rates
from loadtest.servers import running, tailrace
from loadtest.workloads import WORKLOADS, over_http


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-ranks", description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--parallel", default="tensor", choices=["tensor", "expert", "both"])
    parser.add_argument("--weights", default="int8", choices=["auto", "int8"])
    parser.add_argument("--threads", type=int, default=1, help="for each of the two ranks")
    given = parse_with_turns(parser, 3)
    kinds = ["tensor", "expert"] if given.parallel == "both" else [given.parallel]
    flags = {
        "one rank": ["--threads", str(2 * given.threads)],
        "two ranks": ["--threads", str(given.threads), *(f"--{k}-parallel=2" for k in kinds)],
    }
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(
                running(tailrace(given.model, "--weights", given.weights, *own))
            )
            for name, own in flags.items()
        }
        engines = {name: over_http(server.port) for name, server in servers.items()}
        report_rates(rates := measure(engines, given.turns))
        one, two = (get(server.port, "/v1/runtime") for server in servers.values())
    for workload in WORKLOADS:
        alone, divided = (statistics.median(rates[workload.name, name]) for name in flags)
        print(f"{workload.name}: two ranks run at {divided / alone:.2f}x")
    alone, divided = (1000 / statistics.median(rates["single", name]) for name in flags)
    pieces = next(graph["pieces"] for graph in two["graphs"] if graph["phase"] == "decode")
    print(
        f"a decode step takes {divided:.1f} ms against {alone:.1f}; its graphs: {pieces}; "
        f"collectives: {two['ranks'][0]['collectives']['value']}"
    )
    shares = ", ".join(f"{r['weight_bytes'] / one['weight_bytes']:.1%}" for r in two["ranks"])
    print(f"the ranks hold {shares} of the weights; kernels: {two['kernels']}")


if __name__ == "__main__":
    main()
