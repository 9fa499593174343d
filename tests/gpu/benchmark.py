"""Speed on a GPU, with random weights: `python -m tests.gpu.benchmark [WORD...]`.

Words choose the parts whose names contain one of them. `12-` chooses the 12th and all after it.
"""

import faulthandler
import itertools
import re
import sys
import tempfile
import time
import traceback
from functools import cache, partial
from pathlib import Path

import torch

from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.models.rounding import ROUNDED_BYTES
from tailrace.engine.sampling.params import Sampling
from tailrace.engine.settings import EngineSettings
from tailrace.engine.startup import load
from tests.gpu import benchmark_encoder, benchmark_formats, benchmark_qsrt
from tests.gpu.measuring import (
    GREEDY,
    Plan,
    arithmetic,
    bandwidth,
    measure_tailrace,
    measure_transformers,
    release,
)
from tests.gpu.shapes import SHALLOW_SHAPES, SHAPES, save_shape

BANDWIDTH_SHARES = {"Llama-3.2-1B": 0.7, "Llama-3.1-8B": 0.85}  # Other shapes have no target.
LONGEST_RUN = 590  # Seconds, after which even a part that hangs is ended, with its traceback.
MOST_IDLE = MOST_SAMPLING_COST = 0.05
LEAST_PREFILL_SHARE, MOST_DETERMINISTIC_COST = 0.6, 0.25
GENERAL = {
    "temperature 0.7, top-k 50, top-p 0.9": Sampling(0.7, top_k=50, top_p=0.9),
    "top-p 0.9 alone": Sampling(1.0, top_p=0.9),  # Keeps most ids when weights are random.
}


def memory_share(folder):
    """Whether a start with the default sizes takes the share of GPU memory that it may."""
    checkpoint, settings = Checkpoint(str(folder)), EngineSettings(load_format="random")
    free = torch.cuda.mem_get_info()[0]
    engine = load(checkpoint, settings, checkpoint.spec.vocab)
    share, allowed = 1 - torch.cuda.mem_get_info()[0] / free, settings.gpu_memory_utilization
    line = f"{len(engine.runner.graphs)} graphs, {share:.1%} of free memory, target {allowed:.0%}"
    return verdict(f"default sizes: {line}", allowed - 0.05 < share <= allowed)


def verdict(line, met):
    print(f"  {line}: {'met' if met else 'MISSED'}", flush=True)
    return met


def describe(ours, plan, peaks):
    """Lines about one stream, many and prefill, and the shares of the two peaks."""
    single, batch, crowd = (ours.rates[n, GREEDY] for n in (1, plan.streams, plan.crowd))
    shares = single * ours.step_bytes / peaks[0], ours.prefill * ours.token_operations / peaks[1]
    lines = (
        f"1 stream: {single:,.0f} tokens/s, {shares[0]:.0%} of bandwidth",
        f"{plan.crowd} streams: {crowd:,.0f} tokens/s; "
        f"{plan.streams} streams: {batch:,.0f} tokens/s, idle {ours.idle:.1%}",
        f"prefill: {ours.prefill:,.0f} tokens/s, {shares[1]:.0%} of cuBLAS's peak",
    )
    return lines, shares


def report(ours, plan, peaks, least_share=None):
    """Whether every target is met. Without `least_share`, there are none."""
    (alone, together, prompts), shares = describe(ours, plan, peaks)
    if least_share is None:
        print(f"  {alone}\n  {together}\n  {prompts}", flush=True)
        return True
    checks = [
        verdict(f"{alone}, target {least_share:.0%}", shares[0] >= least_share),
        verdict(f"{together}, target under 5%", ours.idle < MOST_IDLE),
        verdict(f"{prompts}, target 60%", shares[1] >= LEAST_PREFILL_SHARE),
    ]
    for streams, (style, sampling) in itertools.product((1, plan.streams), GENERAL.items()):
        cost = ours.rates[streams, GREEDY] / ours.rates[streams, sampling] - 1
        line = f"{style} at {streams}: {cost:+.1%} over greedy, target under 5%"
        checks.append(verdict(line, cost < MOST_SAMPLING_COST))
    return all(checks)


def report_deterministic(ours, default, has_target):
    for name, by_cublas in (("cuBLASLt", True), ("other tiles", False)):
        verdicts = [same for key, same in ours.trials.items() if (key[0] == "cublas") == by_cublas]
        print(f"  {name}: the fixed tile's bits in {sum(verdicts)} of {len(verdicts)} trials")
    costs = {f"decode at {n}": default.rates[n, s] / x - 1 for (n, s), x in ours.rates.items()}
    costs["prefill"] = default.prefill / ours.prefill - 1
    if not has_target:
        print(f"  {'; '.join(f'{name}: {cost:+.1%}' for name, cost in costs.items())}", flush=True)
        return True
    checks = [
        verdict(f"{name}: {cost:+.1%}, target under 25%", cost < MOST_DETERMINISTIC_COST)
        for name, cost in costs.items()
    ]
    return all(checks)


def report_baseline(folder, plan, ours):
    try:
        theirs = measure_transformers(folder, plan)
    except Exception as error:  # The compiler wraps the deadline's error in its own.
        print(f"  not measured: {error!r}", flush=True)
        return
    ratio = ours.rates[1, GREEDY] / theirs
    print(f"  {theirs:,.0f} tokens/s; Tailrace is {ratio:.2f}x", flush=True)


def parts_of(plan, folders, peaks, kernels):
    """Each part's name and work, the most telling first. Work returns False for a missed target."""

    @cache
    def default(name):
        samplings = GENERAL.values() if name in BANDWIDTH_SHARES else ()
        return measure_tailrace(folders[name], plan, samplings)

    def plain(name):
        return report(default(name), plan, peaks, BANDWIDTH_SHARES.get(name))

    def deterministic(name):
        ours = measure_tailrace(folders[name], plan, deterministic=True)
        return report_deterministic(ours, default(name), name in BANDWIDTH_SHARES)

    def quantized(name, weights):
        return report(measure_tailrace(folders[name], plan, weights=weights), plan, peaks)

    def formats(name):
        for weights in ("int8", *ROUNDED_BYTES):
            yield f"{name}, --weights {weights}", partial(quantized, name, weights)

    first, *others = folders
    yield first, partial(plain, first)
    yield f"{first}, --deterministic", partial(deterministic, first)
    later = [name for name in others if name in SHAPES and name not in BANDWIDTH_SHARES]
    yield from ((name, partial(plain, name)) for name in others if name not in later)
    yield from formats(first)
    if plan.device != "cpu":
        yield f"{first}, memory", partial(memory_share, folders[first])
    yield from kernels
    yield from ((name, partial(plain, name)) for name in later)
    yield from ((f"{name}, --deterministic", partial(deterministic, name)) for name in others)
    for name in others:
        yield from formats(name) if name in SHAPES else ()
    for name in filter(SHAPES.__contains__, folders):
        yield f"{name}, transformers", lambda n=name: report_baseline(folders[n], plan, default(n))


def is_chosen(name, number, words):
    def matches(word):
        return number >= int(word[:-1]) if re.fullmatch(r"\d+-", word) else word in name

    return not words or any(map(matches, words))


def kernel_parts(open_device):
    """The parts that time kernels alone. A device keeps its graphs' memory, so each has its own."""
    works = {
        f"Each format, {name}": partial(benchmark_formats.report, shape=shape)
        for name, shape in benchmark_formats.LAYERS.items()
    }
    works["QSRT's kernels"], works["Encoders' kernels"] = (
        benchmark_qsrt.report,
        benchmark_encoder.report,
    )
    return [(name, lambda work=work: work(open_device())) for name, work in works.items()]


def main(plan, shapes, words=(), kernels=()):
    """Returns 1 if a part misses a target or fails. `kernels` are further (name, work) parts."""
    deadline, peaks = time.monotonic() + plan.seconds, (bandwidth(plan), arithmetic(plan))
    print(f"measured peaks: {peaks[0] / 1e9:,.0f} GB/s, {peaks[1] / 1e12:,.0f} TFLOP/s in bf16")
    with tempfile.TemporaryDirectory() as root:
        folders = {name: save_shape(Path(root, name), config) for name, config in shapes.items()}
        parts = dict(parts_of(plan, folders, peaks, kernels))
        numbers = {name: number for number, name in enumerate(parts, 1)}
        chosen = [name for name in parts if is_chosen(name, numbers[name], words)]
        if not chosen:
            sys.exit(f"no part's name contains any of {words}; the parts are {list(parts)}")
        failed = False
        for name in chosen:
            if (start := time.monotonic()) > deadline:
                again = f"ARGS={numbers[name]}- goes on from here"
                print(f"{name}: not run, for lack of time; {again}", flush=True)
                continue
            print(name, flush=True)
            release()
            try:
                failed |= parts[name]() is False
            except Exception:  # The other parts may still have something to tell.
                traceback.print_exc()
                failed = True
            print(f"  part {numbers[name]} took {time.monotonic() - start:.0f} s", flush=True)
    return int(failed)


if __name__ == "__main__":
    from tailrace.kernels.gpu.cuda import CudaDevice

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    faulthandler.dump_traceback_later(LONGEST_RUN, exit=True)
    sys.exit(main(Plan(), SHAPES | SHALLOW_SHAPES, sys.argv[1:], kernel_parts(CudaDevice)))
