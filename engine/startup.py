"""From settings and a checkpoint to a runner and a scheduler."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.limits import Limits, Memory, fit_limits
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.decoder import Decoder, block_bytes
from tailrace.engine.models.spec import ModelSpec
from tailrace.engine.models.tensors import RandomTensors, Tensors
from tailrace.engine.models.weights import WeightLoader
from tailrace.engine.runner.runner import Runner
from tailrace.engine.scheduler import Scheduler
from tailrace.engine.settings import EngineSettings, Resolved
from tailrace.engine.speculation.loading import NO_PREDICTOR, DraftModel, speculator
from tailrace.engine.targets import Target, choose_target
from tailrace.kernels.interface import BLOCK_SIZE
from tailrace.telemetry.records import EngineCounts


@dataclass(frozen=True, slots=True)
class Loaded:
    runner: Runner
    scheduler: Scheduler
    kernels: str
    processor: str
    vocab: int  # Only ids below it are sampled.
    limits: Limits
    memory: Memory
    resolved: dict[str, Resolved]  # Only the settings that were left to the engine.

    def counts(self) -> EngineCounts:
        """Read while the engine runs, so they may be a step apart."""
        scheduler, runner, use = self.scheduler, self.runner, self.scheduler.blocks.use
        return EngineCounts(
            {
                "running": scheduler.running,
                "waiting": scheduler.waiting,
                "paused": scheduler.paused,
            },
            {
                "active": use.active,
                "cached": use.cached,
                "free": use.total - use.active - use.cached,
            },
            dict(scheduler.meter.tokens),
            {"replayed": runner.replayed_steps, "eager": runner.eager_steps},
            scheduler.preemptions,
            runner.busy_seconds,
        )


def load(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    vocab: int,
    target: Target | None = None,
    draft: Checkpoint | None = None,
) -> Loaded:
    """Ids from `vocab` on are never sampled. `target` overrides the one that the settings name.

    `draft` is the draft model, which must share the checkpoint's tokenizer.
    """
    try:
        target = target or choose_target(settings)
        with contextlib.nullcontext() if target.gpu else _torch_pool_idle():
            return _load(checkpoint, settings, vocab, target, draft)
    except StartupError:
        raise
    except Exception as error:  # Memory, files, the driver and the compiler each have their own.
        raise StartupError(f"could not load {checkpoint.folder}: {one_line(error)}") from error


def _load(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    vocab: int,
    target: Target,
    second: Checkpoint | None,
) -> Loaded:
    spec, int8 = checkpoint.spec, settings.weights == "int8"
    vocab, resolved = min(vocab, spec.vocab), dict(target.resolved)
    phases, drafting = (
        checkpoint.phases,
        DraftModel.choose(settings.speculate, checkpoint, second, vocab),
    )
    parameters = spec.matrix_parameters + (drafting.parameters if drafting else 0)
    if target.gpu and settings.trace_detail == "kernel":
        settings = replace(settings, graphs="off")
        resolved["graphs"] = Resolved("off", "a GPU's kernels can't be timed within a graph")

    def estimate(dtype: torch.dtype) -> Memory:
        kernels = target.kernels(dtype)
        weights = int(parameters * (kernels.int8_bytes if int8 else dtype.itemsize))
        block = block_bytes(kernels, spec) + (drafting.block_bytes(kernels) if drafting else 0)
        return Memory(target.available_memory(), weights, block)

    def fit(memory: Memory) -> tuple[Limits, dict[str, Resolved]]:
        return fit_limits(
            settings, spec, memory, target.threads, vocab, drafting.spec if drafting else None
        )

    def read(source: Checkpoint) -> Tensors:
        if settings.load_format != "random":
            return source.tensors()
        return RandomTensors(source.spec.names, source.dtype, target.kernels(source.dtype).device)

    # First with the narrowest precision, to refuse a hopeless model before it is downloaded.
    fit(estimate(torch.bfloat16))
    _check_sizes(spec, target)
    with _in_draft_model():
        if second:
            _check_sizes(second.spec, target)
        draft_tensors = read(second) if second else None
    tensors = read(checkpoint)
    kernels, memory = target.kernels(tensors.dtype), estimate(tensors.dtype)
    limits, why = fit(memory)
    loader = WeightLoader(tensors, spec, kernels, int8, limits.context)
    predicts = settings.speculate == "mtp"
    if predicts and not (loader.has_predictor or settings.load_format == "random"):
        raise StartupError(f"the checkpoint in {checkpoint.folder} {NO_PREDICTOR}")

    free = target.gpu.free_memory() if target.gpu else 0
    precision = "int8" if int8 else str(tensors.dtype).removeprefix("torch.")
    with phases("weights.load", format=precision, parameters=parameters, bytes=memory.weights):
        model = loader.load()
        draft = loader.load_predictor(model) if predicts else None
        if second and draft_tensors:
            with _in_draft_model():
                loader = WeightLoader(draft_tensors, second.spec, kernels, int8, limits.context)
                draft = loader.load()
    if target.gpu:
        with (
            phases("kernels.compile") as noted,
            _rehearsal(model, draft, limits, vocab, settings) as blocks,
        ):
            measured = free - target.gpu.free_memory() - blocks * memory.block
            noted["variants"] = getattr(kernels, "variants", None)
        target.gpu.free_memory()  # The rehearsal's buffers go back to the driver.
        memory = replace(memory, measured=measured)
        limits, why = fit(memory)

    with phases(
        "buffers.allocate", kv_blocks=limits.blocks, kv_bytes=limits.blocks * memory.block
    ) as noted:
        runner = Runner(model, limits, vocab, draft)
        noted["buffer_bytes"] = runner.buffer_bytes
    if settings.graphs == "auto":
        runner.capture(phases)
        resolved["graphs"] = Resolved("on", "steps replay what was captured at start")
    if target.gpu:
        from tailrace.engine.runner.selfcheck import self_check

        with phases("self_check"):
            self_check(runner, model, limits)
    if settings.trace_detail == "kernel":
        kernels.profile()

    if not int8:
        resolved["weights"] = Resolved(precision, "the checkpoint's precision")
    pool = BlockPool(limits.blocks, BLOCK_SIZE, settings.prefix_cache)
    speculating = speculator(model, draft, runner, pool, limits) if limits.drafts else None
    scheduler = Scheduler(pool, limits.rows, limits.step_tokens, speculating)
    return Loaded(
        runner, scheduler, kernels.name, target.description, vocab, limits, memory, resolved | why
    )


def _check_sizes(spec: ModelSpec, target: Target) -> None:
    kernels = target.kernels(torch.bfloat16)
    for name, most in kernels.largest.items():
        if (size := spec.sizes.get(name, 0)) > most:
            raise StartupError(
                f"config.json has {name} of {size}, but {kernels.name} kernels take up to {most}"
            )


@contextlib.contextmanager
def _in_draft_model() -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"--draft-model: {error}") from None


@contextlib.contextmanager
def _rehearsal(
    model: Decoder, draft: Decoder | None, limits: Limits, vocab: int, settings: EngineSettings
) -> Iterator[int]:
    """Compiles and captures everything over a small cache, and holds it while it is measured.

    Graphs hold the cache's address, so the real ones come after its size has been chosen.
    """
    blocks = min(limits.blocks, limits.rows)
    runner = Runner(model, replace(limits, blocks=blocks), vocab, draft)
    runner.warm_up()
    model.kernels.freeze()
    if settings.graphs == "auto":
        runner.capture()
    yield blocks


@contextlib.contextmanager
def _torch_pool_idle() -> Iterator[None]:
    """torch's threads spin after each op, against ours. Only loading gives them anything to do."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
