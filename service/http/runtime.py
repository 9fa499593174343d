"""What is running and why: the body of /v1/runtime."""

from collections import defaultdict
from dataclasses import asdict
from importlib.metadata import version
from typing import Any, get_args

from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.runner.runner import Runner
from tailrace.engine.settings import Resolved
from tailrace.kernels.interface import BLOCK_SIZE
from tailrace.service.generation.model import LocalModel
from tailrace.service.models import Local, ServedModels
from tailrace.service.pooling.model import LocalPooler
from tailrace.service.settings import SECRETS, TYPES
from tailrace.telemetry.records import Outcome


def settings_in_effect(model: Local) -> dict[str, Resolved]:
    """Every setting's value in effect and the reason for it, with secrets hidden."""
    settings = model.settings
    given = {
        name: Resolved(getattr(settings, name), "default")
        if name not in settings.origins
        else Resolved(getattr(settings, name), f"set by {settings.origins[name]}")
        for name in TYPES
    }
    for name in SECRETS:
        if given[name].value:
            given[name] = Resolved("(hidden)", given[name].reason)
    if isinstance(model, LocalPooler):
        return given | model.resolved
    if model.role and settings.kv_transceiver == "auto":
        given["kv_transceiver"] = model.role.transceiver
    return given | model.engine.resolved


def _package(source: Checkpoint | None, pinned: bool = False) -> dict[str, Any] | None:
    if not (source and source.package):
        return None
    return {"digest": source.package.digest, "pinned": pinned, **source.package.facts}


def _activation_paths(runner: Runner) -> list[dict[str, Any]]:
    """Counts graph captures, replays and eager passes for each phase and activation path.

    The counts come from the kernels that were actually captured or launched.
    """
    counts: dict[tuple[str, str], dict[str, int]]
    counts = defaultdict(lambda: {"captures": 0, "replays": 0, "eager": 0})
    for key, captured in runner.graphs.items():
        for path in captured.paths:
            counts[key.phase, path]["captures"] += runner.captures[key]
            counts[key.phase, path]["replays"] += captured.replays
    for place, passes in dict(runner.paths.eager).items():
        counts[place]["eager"] = passes
    return [{"phase": phase, "path": path, **own} for (phase, path), own in sorted(counts.items())]


def report(models: ServedModels) -> dict[str, Any]:
    """The body of /v1/runtime. Counts are read as the engine runs, so they may be a step apart."""
    log, (main, *others) = models.request_log, map(_described, models.all)
    main["requests"] |= {outcome: log.outcomes[outcome] for outcome in get_args(Outcome)}
    return {"version": version("tailrace"), **main, "spans": log.tracing.counts, "also": others}


def _described(model: Local) -> dict[str, Any]:
    return {
        "model": model.name,
        "task": model.task,
        "family": model.checkpoint.family,
        "commit": model.checkpoint.commit,
        "kernels": model.kernels,
        "processor": model.processor,
        "settings": settings_in_effect(model),
        **(_of_generator(model) if isinstance(model, LocalModel) else _of_pooler(model)),
    }


def _of_pooler(model: LocalPooler) -> dict[str, Any]:
    counts = model.counts()
    return {
        "weight_bytes": model.pooler.weight_bytes,
        "usage": asdict(model.pooler.usage),
        "requests": counts.requests,
        "tokens": counts.tokens,
        "eager_steps": counts.steps["eager"],
        "busy_seconds": counts.busy_seconds,
    }


def _of_generator(model: LocalModel) -> dict[str, Any]:
    engine = model.engine
    blocks = engine.scheduler.blocks.use
    return {
        "defaults": asdict(model.defaults),
        "tool_format": model.template.tool_format.name,
        "weight_bytes": engine.memory.weights,
        "weight_version": model.weight_version,
        "asleep": model.asleep,
        "adapters": [
            {"name": each.name, "digest": each.digest, "location": str(each.location)}
            for each in model.adapters.by_name.values()
        ],
        "ranks": engine.ranks,
        "cluster": model.role.report() if model.role else None,
        "package": _package(model.checkpoint, model.settings.package_digest is not None),
        "draft_package": _package(model.draft),
        "activation_paths": _activation_paths(engine.runner),
        "kv_cache": {
            "dtype": engine.memory.cache_dtype,
            "block_tokens": BLOCK_SIZE,
            "block_bytes": engine.memory.block,
            "windows": engine.memory.paging.windows,
            "row_state_bytes": engine.memory.row,
            "total_blocks": blocks.total,
            "active_blocks": blocks.active,
            "cached_blocks": blocks.cached,
        },
        "requests": {
            "running": engine.scheduler.running,
            "waiting": engine.scheduler.waiting,
            "paused": engine.scheduler.paused,
            "preemptions": engine.scheduler.preemptions,
        },
        "tokens": engine.scheduler.stats.tokens,
        "eager_steps": engine.runner.eager_steps,
        "busy_seconds": engine.runner.busy_seconds,
        "working_seconds": model.engine_client.working_seconds,
        "graphs": [
            {
                **key._asdict(),
                "captures": engine.runner.captures[key],
                "replays": captured.replays,
                "pieces": len(captured.pieces),
                "nodes": captured.nodes,
            }
            for key, captured in sorted(engine.runner.graphs.items())
        ],
    }
