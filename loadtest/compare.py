"""Runs the workloads on Tailrace and on a llama.cpp server, in alternating turns."""

import argparse
import contextlib
import random
import re
import statistics
import subprocess
import sys
from pathlib import Path

from loadtest.client import get, verdict
from loadtest.servers import Server, running, tailrace
from loadtest.workloads import WORKLOADS

_MB = 10**6
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The least ratio to llama.cpp's Q8_0 with int8 weights, and the limits on start-up and memory.
_INT8_RATIOS = {"single": 1.2, "batch": 2.0, "prefill": 2.0}
_OWN_INT8_RATIOS = {"granite-3.1-1b-a400m-instruct": {"single": 1.3, "batch": 2.0, "prefill": 3.0}}
_READY_SECONDS = 20  # For the default model. Reading a larger one takes longer.
_OVERHEAD_BYTES = 600 * _MB
_PROBES = {"tailrace": "/ready", "llama.cpp": "/health"}


def parse_with_turns(parser: argparse.ArgumentParser, default: int) -> argparse.Namespace:
    parser.add_argument("--turns", type=int, default=default)
    arguments = parser.parse_args()
    if arguments.turns < 3:
        parser.error("a median needs at least 3 turns")
    return arguments


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--model", default=_MODEL)
    parser.add_argument("--weights", default="int8", choices=["auto", "int8"])
    parser.add_argument("--llama-server", type=Path, help="a native build; omit to run alone")
    parser.add_argument("--gguf", type=Path, help="the same model at the same weight width")
    parser.add_argument("--threads", default="2")
    arguments = parse_with_turns(parser, 5)
    if bool(arguments.llama_server) != bool(arguments.gguf):
        parser.error("--llama-server and --gguf go together")
    return arguments


def speed_targets(model: str, weights: str) -> dict[str, float]:
    """A model is known by its name, whether in a repository's id or in a folder's path."""
    if weights != "int8":
        return {}
    return next((own for name, own in _OWN_INT8_RATIOS.items() if name in model), _INT8_RATIOS)


def _peak_resident(status: str) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024


def llama_server(program: Path, gguf: Path, threads: str) -> list[str]:
    options = f"-t {threads} -np 16 -c 32768 -fa on --cache-ram 0".split()
    return [str(program), "-m", str(gguf), *options]


def measure(servers: dict[str, Server], turns: int) -> dict[tuple[str, str], list[float]]:
    """The first turn warms the servers up, and is not counted."""
    rates: dict[tuple[str, str], list[float]] = {}
    for turn in range(turns + 1):
        for workload in WORKLOADS:
            for name in sorted(servers, reverse=bool(turn % 2)):
                rate = workload.run(servers[name].port, random.Random(f"{workload.name} {turn}"))
                print(f"turn {turn} {workload.name:8} {name:10} {rate:8.1f}", file=sys.stderr)
                if turn:
                    rates.setdefault((workload.name, name), []).append(rate)
    return rates


def report_rates(rates: dict[tuple[str, str], list[float]]) -> None:
    for (workload, name), values in sorted(rates.items()):
        spread = f"{min(values):.1f} to {max(values):.1f}"
        print(f"{workload:8} {name:10} {statistics.median(values):8.1f} tokens/s ({spread})")


def _report_speed(rates: dict[tuple[str, str], list[float]], targets: dict[str, float]) -> bool:
    report_rates(rates)
    met = True
    for workload in (w.name for w in WORKLOADS if (w.name, "llama.cpp") in rates):
        ours, theirs = (statistics.median(rates[workload, n]) for n in ("tailrace", "llama.cpp"))
        line = f"{workload}: {ours / theirs:.2f}x llama.cpp"
        if target := targets.get(workload):
            met &= verdict(f"{line}, target {target}x", ours / theirs >= target)
        else:
            print(line)
    return met


def _report_footprint(server: Server, model: str) -> bool:
    runtime = get(server.port, "/v1/runtime")
    kv = runtime["kv_cache"]
    in_use = (kv["active_blocks"] + kv["cached_blocks"]) * kv["block_bytes"]
    bare = [sys.executable, "-c", "import torch; print(open('/proc/self/status').read())"]
    torch = _peak_resident(subprocess.check_output(bare, text=True, timeout=300))
    peak = _peak_resident(Path(f"/proc/{server.pid}/status").read_text())
    overhead = peak - torch - runtime["weight_bytes"] - in_use
    print(f"kernels: {runtime['kernels']}")
    memory = (
        f"peak resident {peak // _MB} MB = import torch {torch // _MB} + weights "
        f"{runtime['weight_bytes'] // _MB} + KV in use {in_use // _MB} + {overhead // _MB}, "
        f"limit {_OVERHEAD_BYTES // _MB}"
    )
    ready = f"ready in {server.ready_seconds:.1f} s"
    small = verdict(memory, overhead < _OVERHEAD_BYTES)
    if Path(_MODEL).name not in model:
        print(ready)
        return small
    quick = verdict(f"{ready}, limit {_READY_SECONDS}", server.ready_seconds < _READY_SECONDS)
    return quick and small


def main() -> int:
    """Exits with 1 if a target is missed."""
    given = _arguments()
    flags = ["--weights", given.weights, "--threads", given.threads]
    commands = {"tailrace": tailrace(given.model, *flags)}
    if given.llama_server:
        commands["llama.cpp"] = llama_server(given.llama_server, given.gguf, given.threads)
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(running(command, _PROBES[name]))
            for name, command in commands.items()
        }
        rates = measure(servers, given.turns)
        fast = _report_speed(rates, speed_targets(given.model, given.weights))
        return 0 if _report_footprint(servers["tailrace"], given.model) and fast else 1


if __name__ == "__main__":
    sys.exit(main())
