"""Compares a QSRT package's memory, speed and profile with those of the same model in bf16."""

import argparse
import contextlib
import json
import random
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from loadtest.client import verdict
from loadtest.collector import collecting
from loadtest.compare import measure, parse_with_turns, report_rates
from loadtest.machine import Machine
from loadtest.servers import Server, resident, running, tailrace
from loadtest.workloads import WORKLOADS, over_http

_LEAST_SPEED, _MOST_RESIDENT = 0.6, 1.05
_MB = 10**6


def _memory(package: Path, servers: dict[str, Server]) -> bool:
    """The servers differ only in their experts, so memory left over from loading counts too."""
    config = json.loads((package / "config.json").read_text())
    layers = json.loads((package / "qsrt-manifest.json").read_text())["layers"]
    # The MTP layer is not loaded.
    sizes = [own["bytes"] for n, own in layers.items() if int(n) < config["num_hidden_layers"]]
    weights = config["n_routed_experts"] * config["hidden_size"] * config["moe_intermediate_size"]
    dense = len(sizes) * 3 * weights * 2
    held = dense - (resident(servers["bf16"].pid) - resident(servers["qsrt"].pid))
    for name, server in servers.items():
        print(f"{name}: ready in {server.ready_seconds:.1f} s, {resident(server.pid) // _MB} MB")
    line = f"resident experts: {held // _MB} MB, {held / sum(sizes):.3f}x their {sum(sizes) // _MB}"
    return verdict(f"{line} on disk, limit {_MOST_RESIDENT}x", held <= _MOST_RESIDENT * sum(sizes))


def _speed(servers: dict[str, Server], turns: int) -> bool:
    rates = measure({name: over_http(server.port) for name, server in servers.items()}, turns)
    report_rates(rates)
    ratios = {
        w.name: statistics.median(rates[w.name, "qsrt"]) / statistics.median(rates[w.name, "bf16"])
        for w in WORKLOADS
    }
    line = ", ".join(f"{name} {ratio:.2f}x" for name, ratio in ratios.items())
    return verdict(f"{line}; target for single {_LEAST_SPEED}x", ratios["single"] >= _LEAST_SPEED)


def _profile(command: list[str]) -> str:
    """One stream's decode step, by kind of kernel."""
    with (
        collecting() as collector,
        running([*command, "--trace-detail", "kernel"], variables=collector.variables) as server,
    ):
        for turn in range(3):
            WORKLOADS[0].run(over_http(server.port), random.Random(turn))
    kinds: defaultdict[str, float] = defaultdict(float)
    for name, seconds in collector.decode_step().items():
        kinds[re.sub(r" \d.*", "", name)] += seconds  # Without its sizes.
    ranked = sorted(kinds.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {seconds * 1e3:.2f}" for name, seconds in ranked)


def main() -> int:
    """Exits with 1 if a target is missed."""
    parser = argparse.ArgumentParser(prog="make bench-qsrt", description=__doc__)
    parser.add_argument("package", type=Path)
    parser.add_argument("bf16", type=Path)
    parser.add_argument("--threads", default="2")
    parser.add_argument("--avx2", action="store_true", help="no more")
    given = parse_with_turns(parser, 5)
    flags = ["--threads", given.threads, "--device", "cpu", "--max-model-len", "2048"]
    flags += ["--kv-cache-tokens", "8192", *["--cpu-kernels", "avx2"] * given.avx2]
    models = {"qsrt": given.package, "bf16": given.bf16}
    commands = {name: tailrace(str(model), *flags) for name, model in models.items()}
    print(f"machine: {Machine.measure(given.threads, given.avx2)}", flush=True)
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(running(line)) for name, line in commands.items()}
        met = [_memory(given.package, servers), _speed(servers, given.turns)]
    for name, command in commands.items():
        print(f"{name}, ms in a decode step: {_profile(command)}", flush=True)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
