"""From settings and a checkpoint to a runner and a scheduler."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tailrace.engine import host
from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.limits import Limits, Memory, fit_limits
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.weights import WeightLoader
from tailrace.engine.runner.runner import Runner
from tailrace.engine.scheduler import Scheduler
from tailrace.engine.settings import EngineSettings, Resolved
from tailrace.kernels.cpu.backend import CpuKernels, runnable_sets
from tailrace.kernels.interface import BLOCK_SIZE, Kernels

_INT8_BYTES = 34 / 32  # With the scale of each group.


@dataclass(frozen=True, slots=True)
class Loaded:
    runner: Runner
    scheduler: Scheduler
    kernels: str
    limits: Limits
    memory: Memory
    resolved: dict[str, Resolved]  # Only the settings that were left to the engine.


def load(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    vocab: int,
    kernels: Kernels[Any, Any] | None = None,
) -> Loaded:
    """Ids from `vocab` on are never sampled. `kernels` overrides the best for this machine."""
    spec, int8 = checkpoint.spec, settings.weights == "int8"
    resolved = {}
    if settings.device == "cuda":
        raise StartupError("--device cuda: this release has no GPU kernels; use --device cpu")
    if settings.device == "auto":
        resolved["device"] = Resolved("cpu", "this release has no GPU kernels")
    threads = settings.threads or host.usable_cores()
    if settings.threads is None:
        resolved["threads"] = Resolved(threads, "physical cores within the affinity and CPU quota")
    backend = kernels or CpuKernels(runnable_sets()[0], threads)

    def measure(dtype: torch.dtype) -> Memory:
        weights = int(spec.matrix_parameters * (_INT8_BYTES if int8 else dtype.itemsize))
        return Memory(host.available_memory(), weights, backend.block_bytes(spec.cache_shape))

    # First with the narrowest precision, to refuse a hopeless model before it is downloaded.
    fit_limits(settings, spec, measure(torch.bfloat16), threads)
    files = checkpoint.tensors()
    memory = measure(files.dtype)
    limits, why = fit_limits(settings, spec, memory, threads)
    resolved |= why
    if not int8:
        precision = str(files.dtype).removeprefix("torch.")
        resolved["weights"] = Resolved(precision, "the checkpoint's precision")

    try:
        with _torch_pool_idle():
            model = WeightLoader(files, spec, backend, int8).load(limits.context)
            runner = Runner(model, limits, min(vocab, spec.vocab))
            if settings.graphs == "auto":
                runner.capture()
                resolved["graphs"] = Resolved("on", "decode steps replay a captured tape")
    except (MemoryError, OSError, ValueError) as error:
        raise StartupError(f"could not load {checkpoint.folder}: {one_line(error)}") from error
    blocks = BlockPool(limits.blocks, BLOCK_SIZE, settings.prefix_cache)
    scheduler = Scheduler(blocks, limits.rows, limits.step_tokens)
    return Loaded(runner, scheduler, backend.name, limits, memory, resolved)


@contextlib.contextmanager
def _torch_pool_idle() -> Iterator[None]:
    """torch's threads spin after each op, against ours. Only loading gives them anything to do."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
