"""What is running and why: the body of /v1/runtime, and the summary printed at start."""

import json
import shlex
from collections import defaultdict
from dataclasses import asdict
from importlib.metadata import version
from typing import Any, get_args

from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.runner.runner import Runner
from tailrace.engine.settings import Resolved
from tailrace.kernels.interface import BLOCK_SIZE
from tailrace.service.generation.model import ServedModel
from tailrace.service.settings import SECRETS, TYPES
from tailrace.telemetry.records import Outcome


def _settings(model: ServedModel) -> dict[str, Resolved]:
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


def report(model: ServedModel) -> dict[str, Any]:
    """The body of /v1/runtime. Counts are read as the engine runs, so they may be a step apart."""
    engine = model.engine
    blocks = engine.scheduler.blocks.use
    return {
        "version": version("tailrace"),
        "model": model.name,
        "family": model.checkpoint.family,
        "commit": model.checkpoint.commit,
        "defaults": asdict(model.defaults),
        "tool_format": model.template.tool_format.name,
        "kernels": engine.kernels,
        "processor": engine.processor,
        "weight_bytes": engine.memory.weights,
        "ranks": engine.ranks,
        "cluster": model.role.report() if model.role else None,
        "package": _package(model.checkpoint, model.settings.package_digest is not None),
        "draft_package": _package(model.draft),
        "activation_paths": _activation_paths(engine.runner),
        "settings": _settings(model),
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
            **{outcome: model.request_log.outcomes[outcome] for outcome in get_args(Outcome)},
        },
        "tokens": engine.scheduler.stats.tokens,
        "spans": model.request_log.tracing.counts,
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


def summary(model: ServedModel, url: str) -> str:
    """The text that is printed once the server is ready."""
    engine, settings = model.engine, _settings(model)
    limits, graphs = engine.limits, engine.runner.graphs
    route, body = "completions", json.dumps({"prompt": "Once upon a time"})
    if model.template.source:
        route = "chat/completions"
        body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})
    key = ' -H "Authorization: Bearer $TAILRACE_API_KEY"' if model.settings.api_key else ""
    random = "random " if model.settings.load_format == "random" else ""
    largest = max((key.size for key in graphs if key.phase == "decode"), default=0)
    source = settings["draft_model" if model.settings.speculate == "draft" else "speculate"].value
    package, pinned = model.checkpoint.package, model.settings.package_digest
    lines = {
        "model": f"{model.name} ({model.checkpoint.family}, {random}{settings['weights'].value}, "
        f"{engine.memory.weights / 2**20:,.0f} MiB, context {limits.context:,})",
        "package": package
        and f"{package.digest} ({'pinned' if pinned else 'intact, not pinned'}; "
        f"activations {engine.runner.paths.mode})",
        "kernels": f"{engine.kernels}, {engine.processor}",
        "ranks": engine.ranks
        and f"{len(engine.ranks)} (tensor {model.settings.tensor_parallel}, expert "
        f"{model.settings.expert_parallel}); the sizes here are rank 0's",
        "role": model.role
        and f"{model.role.name}, over {settings['kv_transceiver'].value} "
        f"({settings['kv_transceiver'].reason})",
        "KV cache": f"{engine.memory.capacity_text(limits.blocks)} "
        f"(up to {limits.blocks * engine.memory.block / 2**20:,.0f} MiB)",
        "graphs": f"{len(graphs)} captured, for batches up to {largest}" if graphs else "off",
        "drafts": limits.drafts and f"{source}, up to {limits.drafts} tokens a step",
        "try": f"curl {shlex.quote(f'{url}/v1/{route}')}{key} -H 'Content-Type: application/json' "
        f"-d {shlex.quote(body)}",
    }
    rows = (f"  {name:9}{text}" for name, text in lines.items() if text)
    return "\n".join([f"Tailrace is ready at {url}", *rows])
