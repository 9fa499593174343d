"""From settings and a checkpoint to a runner and a scheduler."""

import contextlib
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

from tailrace.engine import host
from tailrace.engine.devices import ComputeDevice, choose_device, torch_pool_idle
from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.image_scheduler import ImageScheduler
from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.limits import Limits, Memory
from tailrace.engine.loading.adapters import LoadedAdapter, install_adapters, open_adapters
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.reader import ModelReader
from tailrace.engine.loading.sizing import Sizing
from tailrace.engine.loading.updates import LoadedWeights
from tailrace.engine.loading.vision import TowerLoader
from tailrace.engine.models.decoder import Decoder
from tailrace.engine.models.vision.tower import Tower
from tailrace.engine.parallel.group import Group
from tailrace.engine.parallel.handshake import compare_adapters, compare_weights, describe_ranks
from tailrace.engine.parallel.lockstep import Leader
from tailrace.engine.parallel.mapped_layers import parallelism
from tailrace.engine.request import Vision
from tailrace.engine.runner.runner import Runner
from tailrace.engine.scheduler import Scheduler
from tailrace.engine.settings import EngineSettings, Resolved
from tailrace.engine.speculation.factory import speculator
from tailrace.engine.transfer.buffers import TransferBuffers
from tailrace.kernels.gpu.device import Device
from tailrace.kernels.interface import BLOCK_SIZE
from tailrace.telemetry.records import EngineCounts


@dataclass(frozen=True, slots=True)
class LoadedEngine:
    """Everything that `load` built, ready for an `EngineCore` to drive."""

    runner: Runner
    scheduler: Scheduler
    kernels: str
    processor: str
    vocab: int  # Only ids below it are sampled.
    limits: Limits
    memory: Memory
    resolved: dict[str, Resolved]  # Only the settings that were left to the engine.
    ranks: list[dict[str, Any]]  # A description of each rank, if there are several.
    leader: Leader | None  # On rank 0 of several, it takes the runner's place.
    weights: LoadedWeights
    adapters: list[LoadedAdapter]  # Those that it started with.
    gpu: Device | None
    vision: Vision | None = None  # If it is None, `resolved["images"]` may say why.

    @property
    def transfer_buffers(self) -> TransferBuffers:
        pages, sizes = self.runner.pages, [rank["block_bytes"] for rank in self.ranks]
        if self.leader:
            return TransferBuffers(pages, sum(sizes), partial(self.leader.copy, sizes))
        return TransferBuffers(pages, pages.block_bytes, pages.copy)

    def counts(self) -> EngineCounts:
        """The counters are read while the engine runs, so they may be a step apart."""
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
            dict(scheduler.stats.tokens),
            {"replayed": runner.replayed_steps, "eager": runner.eager_steps},
            scheduler.preemptions,
            runner.busy_seconds,
        )


def load(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    vocab: int,
    device: ComputeDevice | None = None,
    draft: Checkpoint | None = None,
    group: Group | None = None,
) -> LoadedEngine:
    """Reads the weights, allocates the KV cache and captures the graphs.

    Token ids from `vocab` on are never sampled. `device` overrides the one in the settings.
    `draft` is the draft model, which must share the checkpoint's tokenizer. Every rank of a
    `group` must make this call.
    """
    try:
        device = device or choose_device(settings)
        with contextlib.nullcontext() if device.gpu else torch_pool_idle():
            return _load(checkpoint, settings, vocab, device, draft, group)
    except StartupError:
        raise
    except Exception as error:  # Allocators, files, the driver and Triton all raise their own.
        raise StartupError(f"could not load {checkpoint.location}: {one_line(error)}") from error


def _load(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    vocab: int,
    device: ComputeDevice,
    draft_checkpoint: Checkpoint | None,
    group: Group | None,
) -> LoadedEngine:
    phases, resolved = checkpoint.phases, dict(device.resolved)
    if device.gpu and settings.trace_detail == "kernel":
        settings = replace(settings, graphs="off")
        resolved["graphs"] = Resolved("off", "a GPU's kernels can't be timed within a graph")
    sizing = Sizing(
        checkpoint, settings, vocab, device, draft_checkpoint, group.rank if group else 0
    )
    parallel = parallelism(group, sizing.spec) if group else None
    shard, vocab = sizing.spec.shard, sizing.vocab
    opened = open_adapters(checkpoint, settings)
    reader = ModelReader(checkpoint, draft_checkpoint, settings, device, shard, parallel)
    resolved |= reader.resolved
    if group:
        compare_weights(group, checkpoint, reader.fingerprint())
        compare_adapters(group, {name: files.digest for name, files in opened.items()})

    def fit(memory: Memory) -> tuple[Limits, dict[str, Resolved]]:
        return _agreed(group, memory, *sizing.fit(memory)) if group else sizing.fit(memory)

    towers = TowerLoader(checkpoint, settings, device, sizing.spec)
    kernels, text = device.kernels(reader.dtype), sizing.memory(reader.dtype, reader.quantized)
    if towers.plan:
        with towers.or_off("the vision tower does not fit"):
            sizing.fit(towers.added_to(text, kernels, reader.dtype))
    _agree_on_tower(group, towers)
    limits, why = fit(memory := towers.added_to(text, kernels, reader.dtype))
    free = device.gpu.free_memory() if device.gpu else 0
    with phases(
        "weights.load", format=reader.precision, parameters=sizing.parameters, bytes=memory.weights
    ):
        if towers.plan:
            towers.read(reader.tensors, kernels)
            _agree_on_tower(group, towers)
            limits, why = fit(memory := towers.added_to(text, kernels, reader.dtype))
        tower = towers.tower
        spare_rope_rows = limits.most_tokens if tower and tower.plan.grid_rope else 0
        model, draft = reader.read(limits.context + spare_rope_rows)
        adapters = install_adapters(opened, model.adapters, checkpoint) if model.adapters else []
        opened.clear()
    if group:  # A barrier: a rank that can't load reports why before a collective waits for it.
        group.rendezvous.all_gather("load its weights", None)
    if device.gpu:
        with (
            phases("kernels.compile") as noted,
            _rehearsal(model, draft, tower, limits, vocab, settings) as blocks,
        ):
            measured = free - device.gpu.free_memory() - blocks * memory.block
            noted["variants"] = getattr(model.kernels, "variants", None)
        device.gpu.free_memory()  # The rehearsal's buffers go back to the driver.
        limits, why = fit(memory := replace(memory, measured=measured))

    with phases(
        "buffers.allocate", kv_blocks=limits.blocks, kv_bytes=limits.blocks * memory.block
    ) as noted:
        runner = Runner(model, limits, vocab, draft, tower)
        noted["buffer_bytes"] = runner.buffer_bytes
    if settings.graphs == "auto":
        runner.capture(phases)
        resolved["graphs"] = Resolved("on", "steps replay what was captured at start")
    if device.gpu:
        from tailrace.engine.runner.selfcheck import self_check

        with phases("self_check"):
            self_check(runner, model, limits)
        device.gpu.free_memory()  # Or torch would keep the check's temporaries, beyond the budget.
    if settings.trace_detail == "kernel":
        model.kernels.profile()
    host.return_freed_memory()

    pool = BlockPool(limits.blocks, BLOCK_SIZE, settings.prefix_cache, runner.paging)
    leader = Leader(runner, group, settings.rank_timeout) if group and not group.rank else None
    speculating = speculator(model, draft, runner, pool, limits, leader) if limits.drafts else None
    images = ImageScheduler(tower.plan) if tower else None
    scheduler = Scheduler(pool, limits.rows, limits.step_tokens, speculating, images)
    ranks = describe_ranks(group, device, memory.weights, runner.pages.block_bytes) if group else []
    return LoadedEngine(
        runner,
        scheduler,
        model.kernels.name,
        device.description,
        vocab,
        limits,
        memory,
        resolved | towers.resolved | why,
        ranks,
        leader,
        LoadedWeights(checkpoint, settings, reader.tensors, model, draft, tower),
        adapters,
        device.gpu,
        tower.plan.vision if tower else None,
    )


def _agree_on_tower(group: Group | None, towers: TowerLoader) -> None:
    """Images are served only if every rank can serve them, and within the same limits."""
    if not (group and towers.wanted):
        return
    own = {"reason": towers.reason, "limits": towers.plan and astuple(towers.plan.vision)}
    ranks = group.rendezvous.all_gather("choose its vision tower", own)
    for rank, other in enumerate(ranks):
        differs = other["limits"] != ranks[0]["limits"]
        if reason := other["reason"] or ("preprocessor_config.json differs" if differs else None):
            towers.turn_off(f"on rank {rank}, {reason}" if rank else reason)
            return


def _agreed(
    group: Group, memory: Memory, own: Limits, why: dict[str, Resolved]
) -> tuple[Limits, dict[str, Resolved]]:
    """Takes the smallest of each limit, since ranks of any size must run the same steps."""
    each = group.rendezvous.all_gather("size its buffers", astuple(own))
    least = Limits(*map(min, zip(*each, strict=True)))
    settings = {
        "max_model_len": least.context,
        "max_num_seqs": least.rows,
        "max_num_batched_tokens": least.step_tokens,
        "kv_cache_tokens": memory.capacity(least.blocks),
    }
    lowered = (name for name in why.keys() & settings if why[name].value != settings[name])
    return least, why | {
        name: Resolved(settings[name], "all that another rank has room for") for name in lowered
    }


@contextlib.contextmanager
def _rehearsal(
    model: Decoder,
    draft: Decoder | None,
    tower: Tower | None,
    limits: Limits,
    vocab: int,
    settings: EngineSettings,
) -> Iterator[int]:
    """Compiles and captures everything over a small cache, and holds it while it is measured.

    Graphs hold the cache's address, so the real ones come after its size has been chosen.
    """
    blocks = min(limits.blocks, limits.rows)
    runner = Runner(model, replace(limits, blocks=blocks), vocab, draft, tower)
    runner.warm_up()
    model.kernels.freeze()
    if settings.graphs == "auto":
        runner.capture()
    yield blocks
