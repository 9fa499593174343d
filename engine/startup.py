"""From settings and a checkpoint to a runner and a scheduler."""

import contextlib
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

from tailrace.engine import host
from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.limits import Limits, Memory
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.coded import Paths
from tailrace.engine.models.decoder import Decoder
from tailrace.engine.models.tensors import RandomTensors, Tensors
from tailrace.engine.models.weights import WeightLoader
from tailrace.engine.parallel.group import Group
from tailrace.engine.parallel.joining import roll_call
from tailrace.engine.parallel.layers import Spread
from tailrace.engine.parallel.lockstep import Leader
from tailrace.engine.runner.runner import Runner
from tailrace.engine.scheduler import Scheduler
from tailrace.engine.settings import EngineSettings, Resolved
from tailrace.engine.sizing import Sizing, in_draft_model
from tailrace.engine.speculation.loading import NO_PREDICTOR, speculator
from tailrace.engine.targets import Target, choose_target, torch_pool_idle
from tailrace.engine.transfer.parcels import Parcels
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
    ranks: list[dict[str, Any]]  # A description of each, if there are several.
    leader: Leader | None  # On rank 0 of several, steps go through it.

    @property
    def parcels(self) -> Parcels:
        pages, sizes = self.runner.pages, [rank["block_bytes"] for rank in self.ranks]
        if self.leader:
            return Parcels(pages, sum(sizes), partial(self.leader.copy, sizes))
        return Parcels(pages, pages.block_bytes, pages.copy)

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
    group: Group | None = None,
) -> Loaded:
    """Ids from `vocab` on are never sampled. `target` overrides the one that the settings name.

    `draft` is the draft model, which must share the checkpoint's tokenizer. Every rank of a
    `group` must make this call.
    """
    try:
        target = target or choose_target(settings)
        with contextlib.nullcontext() if target.gpu else torch_pool_idle():
            return _load(checkpoint, settings, vocab, target, draft, group)
    except StartupError:
        raise
    except Exception as error:  # Memory, files, the driver and the compiler each have their own.
        raise StartupError(f"could not load {checkpoint.location}: {one_line(error)}") from error


def _load(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    vocab: int,
    target: Target,
    second: Checkpoint | None,
    group: Group | None,
) -> Loaded:
    phases, resolved = checkpoint.phases, dict(target.resolved)
    if target.gpu and settings.trace_detail == "kernel":
        settings = replace(settings, graphs="off")
        resolved["graphs"] = Resolved("off", "a GPU's kernels can't be timed within a graph")
    sizing = Sizing(checkpoint, settings, vocab, target, second, group.rank if group else 0)
    spread = Spread(group, sizing.share) if group else None
    paths, vocab = Paths(), sizing.vocab
    if checkpoint.package or (second and second.package) or settings.package_activations != "auto":
        paths = _choose_paths(settings, target, resolved)

    def read(source: Checkpoint) -> Tensors:
        if settings.load_format != "random":
            return source.tensors(whole=source is second or not group)
        return RandomTensors(source.spec.names, source.dtype, target.kernels(source.dtype).device)

    def fit(memory: Memory) -> tuple[Limits, dict[str, Resolved]]:
        return _agreed(group, *sizing.fit(memory)) if group else sizing.fit(memory)

    with in_draft_model():
        draft_tensors = read(second) if second else None
    tensors = read(checkpoint)
    kernels, memory = target.kernels(tensors.dtype), sizing.memory(tensors.dtype)
    limits, why = fit(memory)

    def weights(source: Checkpoint, own: Tensors, predicts: bool) -> tuple[Decoder, Decoder | None]:
        package = source.package
        int8, coder = (True, package.coded) if package else (settings.weights == "int8", None)
        ranks = None if source is second else spread
        loader = WeightLoader(own, source.spec, kernels, int8, limits.context, coder, paths, ranks)
        if predicts and not (loader.has_predictor or settings.load_format == "random"):
            raise StartupError(f"the checkpoint in {source.location} {NO_PREDICTOR}")
        model = loader.load()
        predictor = loader.load_predictor(model) if predicts else None
        if package:
            package.check_all_used(int(predicts))
        return model, predictor

    free = target.gpu.free_memory() if target.gpu else 0
    precision = "int8" if settings.weights == "int8" else str(tensors.dtype).removeprefix("torch.")
    if package := checkpoint.package:
        precision = f"trellis{package.code.bits}"
        resolved["weights"] = Resolved(precision, "the package's code, and int8 outside its MLPs")
    elif settings.weights == "auto":
        resolved["weights"] = Resolved(precision, "the checkpoint's precision")
    with phases(
        "weights.load", format=precision, parameters=sizing.parameters, bytes=memory.weights
    ):
        model, draft = weights(checkpoint, tensors, settings.speculate == "mtp")
        if second and draft_tensors:
            with in_draft_model():
                draft, _ = weights(second, draft_tensors, False)
    if group:  # So that a rank which can't load says why, before any of them waits for it.
        group.meeting.share("load its weights", None)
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
    host.return_freed_memory()

    pool = BlockPool(limits.blocks, BLOCK_SIZE, settings.prefix_cache)
    leader = Leader(runner, group, settings.rank_timeout) if group and not group.rank else None
    speculating = speculator(model, draft, runner, pool, limits, leader) if limits.drafts else None
    scheduler = Scheduler(pool, limits.rows, limits.step_tokens, speculating)
    ranks = roll_call(group, target, memory.weights, runner.pages.block_bytes) if group else []
    return Loaded(
        runner,
        scheduler,
        kernels.name,
        target.description,
        vocab,
        limits,
        memory,
        resolved | why,
        ranks,
        leader,
    )


def _agreed(
    group: Group, own: Limits, why: dict[str, Resolved]
) -> tuple[Limits, dict[str, Resolved]]:
    """Ranks differ in memory and in cores, but run the same steps."""
    each = group.meeting.share("size its buffers", astuple(own))
    least = Limits(*map(min, zip(*each, strict=True)))
    settings = {
        "max_model_len": least.context,
        "max_num_seqs": least.rows,
        "max_num_batched_tokens": least.step_tokens,
        "kv_cache_tokens": least.blocks * BLOCK_SIZE,
    }
    lowered = (name for name in why.keys() & settings if why[name].value != settings[name])
    return least, why | {
        name: Resolved(settings[name], "all that another rank has room for") for name in lowered
    }


def _choose_paths(settings: EngineSettings, target: Target, resolved: dict[str, Resolved]) -> Paths:
    """`auto` takes one path for every token, so that a request's tokens stay the same."""
    if settings.package_activations == "split":
        resolved["deterministic"] = Resolved(False, "--package-activations split")
    if settings.package_activations != "auto":
        return Paths(settings.package_activations)
    paths = Paths("a16" if target.gpu else "a8")
    reason = "a GPU's tensor cores take floats" if target.gpu else "the faster one on a CPU"
    resolved["package_activations"] = Resolved(paths.mode, f"one path for all tokens; {reason}")
    return paths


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
