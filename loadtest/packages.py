"""Packs a model, and compares its size, fidelity and speed with the original's and llama.cpp's."""

import argparse
import contextlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from loadtest.client import get, verdict
from loadtest.compare import measure, parse_with_turns, report_rates
from loadtest.peers import llama_server
from loadtest.servers import TAILRACE, resident, running, tailrace
from loadtest.workloads import WORKLOADS, over_http

_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_CHARACTERS = 52_400  # Of Python's language reference: 24 chunks of that model's tokens.
_PACK_MINUTES, _LEAST_SAVING, _LEAST_POSITIONS = 30, 0.7, 5870
_MB = 10**6
_HEADER_BYTES = 64 * _MB  # More than any vocabulary takes.


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench-packages", description=__doc__)
    parser.add_argument("--model", default=_MODEL)
    parser.add_argument("--bits", default="4", choices=["4", "3"])
    parser.add_argument(
        "--calibration", type=Path, help="a text to pack with; give llama-imatrix the same one"
    )
    parser.add_argument("--package", type=Path, help="one that was already packed from the model")
    parser.add_argument("--llama-bin", type=Path, help="has llama-server and llama-perplexity")
    parser.add_argument(
        "--gguf", type=Path, help="the peer's quantized model, best made with --imatrix"
    )
    parser.add_argument("--bf16-gguf", type=Path, help="what that was quantized from")
    parser.add_argument("--threads", default="2")
    arguments = parse_with_turns(parser, 3)
    if len({not path for path in (arguments.llama_bin, arguments.gguf, arguments.bf16_gguf)}) > 1:
        parser.error("--llama-bin, --gguf and --bf16-gguf go together")
    return arguments


def _output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True, timeout=3 * 3600)


def _pack(given: argparse.Namespace, package: Path) -> bool:
    """The model must have been downloaded, or the time includes that."""
    start = time.perf_counter()
    flags = ["--bits", given.bits, "--threads", given.threads]
    if given.calibration:
        flags += ["--calibration", given.calibration]
    _output(TAILRACE, "pack", given.model, package, *flags)
    minutes = (time.perf_counter() - start) / 60
    return verdict(
        f"packed in {minutes:.1f} minutes, limit {_PACK_MINUTES}", minutes < _PACK_MINUTES
    )


def _saving(what: str, ours: int, original: int) -> bool:
    saving = 1 - ours / original
    line = f"{what}: {ours / _MB:.0f} MB, {saving:.1%} less than {original / _MB:.0f}"
    return verdict(f"{line}, target {_LEAST_SAVING:.0%}", saving >= _LEAST_SAVING)


def _fidelity(given: argparse.Namespace, package: Path, folder: Path) -> bool:
    """llama-perplexity scores the second half of each chunk of 512 tokens, so both sides do."""
    text = folder / "text.txt"
    text.write_text("\n".join(topics[name] for name in sorted(topics))[:_CHARACTERS], "utf-8")
    flags = "--text", text, "--skip", 256, "--threads", given.threads, "--json"
    ours = json.loads(_output(TAILRACE, "fidelity", given.model, package, *flags))
    print(json.dumps(ours, indent=2))
    size = sum(path.stat().st_size for path in package.iterdir())
    met = _saving("on disk", size, ours["reference"]["stored_bytes"])
    if not given.llama_bin:
        return met
    peer = given.llama_bin / "llama-perplexity", "-t", given.threads, "-c", 512
    base = "--kl-divergence-base", folder / "logits"
    _output(*peer, "-m", given.bf16_gguf, "-f", text, *base)
    report = _output(*peer, "-m", given.gguf, *base, "--kl-divergence")
    kl, agreed = (float(re.findall(rf"{n}:\s*([\d.]+)", report)[0]) for n in ("Mean +KLD", "top p"))
    theirs = given.gguf.stat().st_size
    with given.gguf.open("rb") as file:  # llama-quantize notes the matrix in the file's header.
        matrix = "with" if b"quantize.imatrix." in file.read(_HEADER_BYTES) else "without"
    line = (
        f"mean KL {ours['mean_kl']:.4f} and top token {ours['top_token_agreement']:.1%} in "
        f"{size / _MB:.0f} MB, against llama.cpp's {kl:.4f} and {agreed:.1f}% in {theirs / _MB:.0f}"
        f" MB, {matrix} an importance matrix"
    )
    better = ours["mean_kl"] < kl and size < theirs and ours["positions"] >= _LEAST_POSITIONS
    return verdict(line, better) and met


def _serving(given: argparse.Namespace, package: Path) -> bool:
    models = {"package": str(package), "original": given.model}
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(running(tailrace(model, "--threads", given.threads)))
            for name, model in models.items()
        }
        # The servers differ only in their weights, so memory left over from loading counts as
        # weights too.
        ours, theirs = (resident(server.pid) for server in servers.values())
        weights = get(servers["original"].port, "/v1/runtime")["weight_bytes"]
        for name, server in servers.items():
            megabytes = resident(server.pid) / _MB
            print(f"{name}: ready in {server.ready_seconds:.1f} s, {megabytes:.0f} MB")
        small = _saving("resident", weights - (theirs - ours), weights)
        if given.llama_bin:
            peer = llama_server(given.llama_bin / "llama-server", given.gguf, given.threads)
            servers["llama.cpp"] = stack.enter_context(running(peer, "/health"))
        engines = {name: over_http(server.port) for name, server in servers.items()}
        report_rates(rates := measure(engines, given.turns))
    medians = {cell: statistics.median(values) for cell, values in rates.items()}
    for workload in (w.name for w in WORKLOADS):
        ratios = (
            f"{medians[workload, 'package'] / medians[workload, name]:.2f}x {name}"
            for name in list(servers)[1:]
        )
        print(f"{workload}: {', '.join(ratios)}")
    fast = medians["single", "package"] >= medians["single", "original"]
    return verdict("single is at least as fast as the original", fast) and small


def main() -> int:
    """Exits with 1 if a target is missed."""
    given = _arguments()
    with tempfile.TemporaryDirectory() as folder:
        package = given.package or Path(folder, "package")
        met = [bool(given.package) or _pack(given, package)]
        met += [_serving(given, package), _fidelity(given, package, Path(folder))]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
