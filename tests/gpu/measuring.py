"""Measures a GPU's peaks, and the engine's and transformers' speed on it.

It drives the engine thread directly, since a GPU host need not have the web stack.
"""

import gc
import itertools
import queue
import random
import signal
import statistics
import time
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
import transformers

from tailrace.engine.core import EngineCore
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.models.rounding import ROUNDED_BYTES
from tailrace.engine.request import Request
from tailrace.engine.sampling.params import Sampling
from tailrace.engine.settings import EngineSettings
from tailrace.engine.startup import load
from tailrace.kernels.gpu.backend import GpuKernels

GREEDY = Sampling()
BASELINE_SECONDS = 120  # The limit for each baseline, whose compilation can be very slow.


@dataclass(frozen=True)
class Plan:
    device: str = "cuda"
    streams: int = 64
    prompt: int = 64
    output: int = 128
    turns: int = 3
    probe_bytes: int = 4 << 30
    compiled_baseline: bool = True
    crowd: int = 256  # The most streams.
    long_prompt: int = 2048
    square: int = 8192  # The side of the matrices that measure cuBLAS's peak.
    seconds: float = 450  # No part starts later than this, so that a run takes about ten minutes.


def seconds_of(work, device):
    def now():
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    work()
    return now() - start


def best_rate(work, amount, plan):
    def repeated():
        return [work() for _ in range(10)]

    return 10 * amount / min(seconds_of(repeated, plan.device) for _ in range(3))


def bandwidth(plan):
    """Bytes per second: the best of reading and of copying buffers far larger than any cache."""
    a, b = torch.ones(2, plan.probe_bytes // 8, device=plan.device)
    return max(best_rate(a.sum, a.nbytes, plan), best_rate(lambda: b.copy_(a), 2 * a.nbytes, plan))


def arithmetic(plan):
    """Operations per second in a large bf16 product."""
    a, b, out = torch.randn(3, plan.square, plan.square, dtype=torch.bfloat16, device=plan.device)
    return best_rate(lambda: torch.mm(a, b.T, out=out), 2 * plan.square**3, plan)


def serve(engine, streams, prompt, output, sampling):
    """The start's time, and each step's (number of outputs, time, the device's busy seconds)."""
    steps, runner = queue.SimpleQueue(), engine.runner
    listener = SimpleNamespace(
        on_step=lambda outputs: steps.put((outputs, time.perf_counter(), runner.busy_seconds)),
        on_exit=steps.put,
    )
    core = EngineCore(engine.scheduler, runner, listener)
    for index in range(streams):
        tokens = tuple(random.choices(range(runner.vocab), k=prompt))
        core.submit(Request(str(index), tokens, output, replace(sampling, stream=index)))
    start, seen, left = time.perf_counter(), [], streams
    core.start()
    try:
        while left:
            if isinstance(step := steps.get(timeout=120), Exception):
                raise step
            outputs, *clocks = step
            left -= sum(output.finish_reason is not None for output in outputs)
            seen.append((len(outputs), *clocks))
    finally:
        core.stop()
    return start, seen


def decode(engine, plan, streams, sampling):
    """(tokens/s, the device's idle share), over the steps in which every stream decodes."""
    _, steps = serve(engine, streams, plan.prompt, plan.output, sampling)
    full = [clocks for outputs, *clocks in steps if outputs == streams]
    wall, busy = (last - first for first, last in zip(full[0], full[-1], strict=True))
    return streams * (len(full) - 1) / wall, 1 - busy / wall


def prefill(engine, plan, prompts=8):
    """Prompt tokens per second."""
    start, steps = serve(engine, prompts, plan.long_prompt, 1, GREEDY)
    return prompts * plan.long_prompt / (steps[-1][1] - start)


def parameters_read(spec):
    """The parameters that one token reads: all but an untied embedding and the unused experts."""
    unread = 0 if spec.tied_head else spec.vocab * spec.hidden
    if shape := spec.experts:
        layers = sum(bool(kind.routed) for kind in spec.kinds)
        unread += layers * (shape.count - shape.active) * 3 * shape.hidden * shape.intermediate
    return spec.parameters(predicts=False).total - unread


def bytes_read(checkpoint, weights):
    """With int4 and fp8 the head is int8."""
    spec, count = checkpoint.spec, parameters_read(checkpoint.spec)
    if weights == "auto":
        return count * checkpoint.dtype.itemsize
    head, int8 = spec.vocab * spec.hidden, GpuKernels.int8_bytes
    return (count - head) * ROUNDED_BYTES.get(weights, int8) + head * int8


@dataclass(frozen=True)
class Measured:
    """One engine's medians."""

    rates: dict  # Tokens/s by (streams, sampling).
    idle: float  # The device's share, at `Plan.streams`.
    prefill: float  # Tokens/s.
    step_bytes: float  # What one decode step must read.
    token_operations: float  # Those of a prompt's token in the layers' matrices.
    trials: dict  # Under `--deterministic` on a GPU, the verdicts on faster products.


def measure_tailrace(folder, plan, samplings=(), **options):
    release()
    checkpoint = Checkpoint(str(folder))
    spec, context = checkpoint.spec, max(plan.prompt + plan.output, plan.long_prompt + 1)
    settings = EngineSettings(
        device=plan.device, load_format="random", max_num_seqs=plan.crowd, max_model_len=context
    )
    settings = replace(settings, **options)
    engine = load(checkpoint, settings, spec.vocab)

    def turns(measure, *case):
        return [measure(engine, plan, *case) for _ in range(plan.turns + 1)][1:]

    cases = [*itertools.product((1, plan.streams), (GREEDY, *samplings)), (plan.crowd, GREEDY)]
    decoded = {case: turns(decode, *case) for case in cases}
    return Measured(
        {case: statistics.median(rate for rate, _ in own) for case, own in decoded.items()},
        statistics.median(idle for _, idle in decoded[plan.streams, GREEDY]),
        statistics.median(turns(prefill)),
        bytes_read(checkpoint, settings.weights),
        2 * (parameters_read(spec) - spec.vocab * spec.hidden),
        engine.runner._kernels._trials.verdicts if engine.gpu and settings.deterministic else {},
    )


def measure_transformers(folder, plan):
    """Tokens/s after the first, with a static cache, which `generate` compiles on a GPU."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device(plan.device):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    prompt = torch.randint(1, config.vocab_size, (1, plan.prompt), device=plan.device)

    def rate():
        marks = []
        model.generate(
            prompt,
            max_new_tokens=plan.output,
            do_sample=False,
            cache_implementation="static",
            disable_compile=not plan.compiled_baseline,
            streamer=SimpleNamespace(put=lambda _: marks.append(time.perf_counter()), end=list),
        )
        return (len(marks) - 5) / (marks[-1] - marks[4])  # Leaves out the prompt and first steps.

    def too_long(*_):
        raise TimeoutError

    handler, timer = signal.signal(signal.SIGALRM, too_long), signal.alarm(BASELINE_SECONDS)
    try:
        return statistics.median([rate() for _ in range(plan.turns + 2)][2:])
    finally:
        signal.signal(signal.SIGALRM, handler)
        signal.alarm(timer)


def release():
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
