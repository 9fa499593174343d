"""What default tracing costs: a server that exports beside one that does not, by turns."""

import argparse
import http.server
import random
import statistics
import sys
import threading
from collections import defaultdict

from loadtest.client import get, verdict
from loadtest.servers import running, tailrace
from loadtest.workloads import WORKLOADS

_MOST_COST = 0.02
_STARTS = 4  # A process is a little faster or slower for its whole life, by where its memory lies.


class _Sink(http.server.BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response_only(200)
        self.end_headers()


def _ratios(command: list[str], sink: int, turns: int) -> dict[str, list[float]]:
    """Traced over plain throughput, for each turn but the first."""
    # A short delay, so that a server exports during its own turn.
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{sink}"}
    variables["OTEL_BSP_SCHEDULE_DELAY"] = "250"
    ratios: dict[str, list[float]] = defaultdict(list)
    with running(command) as plain, running(command, variables=variables) as traced:
        for turn in range(turns + 1):
            for workload in (w for w in WORKLOADS if w.name in ("single", "batch")):
                order = (plain, traced) if turn % 2 else (traced, plain)
                rates = {
                    s: workload.run(s.port, random.Random(f"{workload} {turn}")) for s in order
                }
                ratios[workload.name] += [rates[traced] / rates[plain]] * bool(turn)
        off, on = (get(server.port, "/v1/runtime")["spans"] for server in (plain, traced))
    if off["exported"] or on["dropped"] or not on["exported"]:
        raise RuntimeError(f"the plain server's spans are {off}, and the traced one's {on}")
    return ratios


def main() -> int:
    """Exits with 1 if tracing costs too much."""
    parser = argparse.ArgumentParser(prog="make overhead", description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--turns", type=int, default=8, help=f"after each of {_STARTS} starts")
    given = parser.parse_args()
    command = tailrace(given.model, "--weights", "int8", "--kv-cache-tokens", "8192")
    with http.server.HTTPServer(("127.0.0.1", 0), _Sink) as sink:
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        starts = [_ratios(command, sink.server_port, given.turns) for _ in range(_STARTS)]
        sink.shutdown()
    checks = []
    for name in starts[0]:
        low, cost, high = statistics.quantiles(
            1 - ratio for start in starts for ratio in start[name]
        )
        line = f"{name}: tracing costs {cost:+.1%} (quartiles {low:+.1%} to {high:+.1%})"
        checks.append(verdict(f"{line}, limit {_MOST_COST:.0%}", cost <= _MOST_COST))
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
