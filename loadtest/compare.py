"""Runs the workloads on Tailrace and its peers, in alternating turns."""

import argparse
import contextlib
import itertools
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from loadtest import peers
from loadtest.client import get, verdict
from loadtest.machine import Machine
from loadtest.servers import Server, running, tailrace
from loadtest.targets import Targets, speed_targets
from loadtest.workloads import WORKLOADS, Engine, Workload, over_http

Rates = dict[tuple[str, str], list[float]]  # Tokens/s in each turn, by (workload, engine).

_MB = 10**6
_REST_SECONDS = 0.5  # Lets the previous engine finish any work that follows its reply.
_FAR_BEHIND = 0.85  # Of the fastest peer's speed.
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GGUF_RESIDENT, _GGUF_READY_SECONDS = 1.15, 10  # Of the file's size, and for each GB.
_READY_SECONDS = 20  # For the default model. Reading a larger one takes longer.
_OVERHEAD_BYTES = 600 * _MB


def parse_with_turns(parser: argparse.ArgumentParser, default: int) -> argparse.Namespace:
    parser.add_argument("--turns", type=int, default=default)
    arguments = parser.parse_args()
    if arguments.turns < 3:
        parser.error("a median needs at least 3 turns")
    return arguments


def _is_gguf(model: str) -> bool:
    return model.endswith(".gguf")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--model", default=_MODEL, help="if a GGUF file, the peers get it too")
    parser.add_argument("--weights", choices=["auto", "int8"], help="int8, or auto for a GGUF file")
    parser.add_argument("--ik-llama-server", type=Path, help="a native build")
    parser.add_argument("--llama-server", type=Path, help="a native build")
    parser.add_argument("--openvino-python", type=Path, help="a Python that has openvino-genai")
    parser.add_argument("--gguf", type=Path, help="the same model at the same weight width")
    names = [workload.name for workload in WORKLOADS]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--screen", action="store_true", help="only one turn for a peer that is far behind another"
    )
    parser.add_argument("--threads", default="2")
    parser.add_argument("--avx2", action="store_true", help="no more; build llama.cpp to match")
    arguments = parse_with_turns(parser, 5)
    arguments.weights = arguments.weights or ("auto" if _is_gguf(arguments.model) else "int8")
    compared = arguments.llama_server or arguments.ik_llama_server or arguments.openvino_python
    if compared and _is_gguf(arguments.model):
        arguments.gguf = arguments.gguf or Path(arguments.model)
    if bool(compared) != bool(arguments.gguf):
        parser.error("--gguf goes with --llama-server, --ik-llama-server or --openvino-python")
    return arguments


def _peak_resident(status: str) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024


def measure(
    engines: Mapping[str, Engine],
    turns: int,
    workloads: Sequence[Workload] = WORKLOADS,
    screened: Collection[str] = (),
) -> Rates:
    """Runs each workload on each engine in turns, after a warm-up with short prompts and replies.

    One of the `screened` engines gets only one turn of a workload, if it is far behind another of
    them in that turn.
    """
    rates: Rates = {}
    for engine, workload in itertools.product(engines.values(), workloads):
        short = replace(workload, prompt=min(workload.prompt, 32), output=min(workload.output, 8))
        short.run(engine, random.Random(workload.name))
    for turn, workload in itertools.product(range(turns), workloads):
        first = {name: rates[workload.name, name][0] for name in screened if turn}
        behind = {name for name, rate in first.items() if rate < _FAR_BEHIND * max(first.values())}
        for name in sorted(engines.keys() - behind, reverse=bool(turn % 2)):
            time.sleep(_REST_SECONDS)
            rate = workload.run(engines[name], random.Random(f"{workload.name} {turn}"))
            print(f"turn {turn} {workload.name:8} {name:10} {rate:8.1f}", file=sys.stderr)
            rates.setdefault((workload.name, name), []).append(rate)
    return rates


def report_rates(rates: Rates) -> None:
    for (workload, name), values in sorted(rates.items()):
        spread = f"{min(values):.1f} to {max(values):.1f}" if values[1:] else "one turn"
        print(f"{workload:8} {name:10} {statistics.median(values):8.1f} tokens/s ({spread})")


def report_speed(rates: Rates, targets: Targets, limits: Mapping[str, float]) -> bool:
    report_rates(rates)
    met = True
    for workload in dict.fromkeys(workload for workload, _ in rates):
        medians = {name: statistics.median(v) for (w, name), v in rates.items() if w == workload}
        ours = medians.pop("tailrace")
        if medians:
            ratios = ", ".join(f"{ours / theirs:.2f}x {name}" for name, theirs in medians.items())
            target = targets.ratios[workload]
            line = f"{workload}: {ratios}; target {target}x"
            met &= verdict(line, ours >= target * max(medians.values()))
        if limit := limits.get(workload):
            line = f"{workload}: {ours / limit:.0%} of the machine's {limit:.0f}"
            if share := targets.shares.get(workload):
                met &= verdict(f"{line}; target {share:.0%}", ours >= share * limit)
            else:
                print(line)
    return met


def _report_footprint(server: Server, model: str) -> bool:
    runtime = get(server.port, "/v1/runtime")
    kv = runtime["kv_cache"]
    in_use = (kv["active_blocks"] + kv["cached_blocks"]) * kv["block_bytes"]
    in_use += kv["row_state_bytes"] * max(workload.streams for workload in WORKLOADS)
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
    if _is_gguf(model):
        size = Path(model).stat().st_size
        ratio, limit = runtime["weight_bytes"] / size, _GGUF_READY_SECONDS * max(1, size / 10**9)
        held = f"weights take {ratio:.2f}x the file, limit {_GGUF_RESIDENT}x"
        small &= verdict(held, ratio <= _GGUF_RESIDENT)
        return verdict(f"{ready}, limit {limit:.1f}", server.ready_seconds < limit) and small
    if Path(_MODEL).name not in model:
        print(ready)
        return small
    quick = verdict(f"{ready}, limit {_READY_SECONDS}", server.ready_seconds < _READY_SECONDS)
    return quick and small


def main() -> int:
    """Exits with 1 if a target is missed."""
    given = _arguments()
    flags = ["--weights", given.weights, "--threads", given.threads, "--device", "cpu"]
    flags += ["--cpu-kernels", "avx2"] * given.avx2
    before = Machine.measure(given.threads, given.avx2)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(running(tailrace(given.model, *flags)))
        engines = {"tailrace": over_http(server.port)}
        if given.llama_server:
            command = peers.llama_server(given.llama_server, given.gguf, given.threads)
            engines["llama.cpp"] = over_http(stack.enter_context(running(command, "/health")).port)
        if given.ik_llama_server:
            fork = peers.ik_llama(given.ik_llama_server, given.gguf, given.threads)
            engines["ik_llama"] = stack.enter_context(fork)
        if given.openvino_python:
            limited = {"ONEDNN_MAX_CPU_ISA": "AVX2"} if given.avx2 else {}
            peer = peers.openvino(given.openvino_python, given.gguf, given.threads, limited)
            engines["openvino"] = stack.enter_context(peer)
        workloads = [workload for workload in WORKLOADS if workload.name in given.workloads]
        screened = engines.keys() - {"tailrace"} if given.screen else ()
        rates = measure(engines, given.turns, workloads, screened)
        print(f"machine: {(machine := before.best(Machine.measure(given.threads, given.avx2)))}")
        weights = get(server.port, "/v1/runtime")["weight_bytes"]
        targets = speed_targets(given.model, given.weights)
        if _is_gguf(given.model):
            # Only a dense model reads all its weights for a token, and only those have a share.
            limits = {"single": machine.read_bytes / weights} if targets.shares else {}
        else:
            int8 = given.weights == "int8"
            limits = machine.limits(given.model, weights, int8, WORKLOADS[-1].prompt)
        fast = report_speed(rates, targets, limits)
        return 0 if _report_footprint(server, given.model) and fast else 1


if __name__ == "__main__":
    sys.exit(main())
