"""Before any weights are read: the ranks check that they would run the same model alike."""

import os
import socket
from dataclasses import fields, replace
from importlib.metadata import version
from typing import Any

import torch

from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel.group import Group
from tailrace.engine.parallel.meeting import Meeting
from tailrace.engine.settings import EngineSettings, Resolved
from tailrace.engine.targets import Target, choose_target, usable_sets
from tailrace.kernels.cpu.backend import CpuKernels

# Settings in which hosts may differ, or that only rank 0 uses.
_OWN = ("device", "threads", "gpu_memory_utilization", "package_digest", "draft_model")


def _common(checkpoint: Checkpoint, settings: EngineSettings, target: Target) -> dict[str, Any]:
    names = (field.name for field in fields(EngineSettings) if field.name not in _OWN)
    return {
        "Tailrace version": version("tailrace"),
        "device": "cuda" if target.gpu else "cpu",
        "config.json hash": checkpoint.config_hash,
        "package digest": checkpoint.package and checkpoint.package.digest,
        **{"--" + name.replace("_", "-"): getattr(settings, name) for name in names},
    }


def join(
    meeting: Meeting,
    checkpoint: Checkpoint,
    settings: EngineSettings,
    vocab: int | None,
    target: Target | None = None,
) -> tuple[Group, Target, int]:
    """Only rank 0 has a tokenizer, and so a `vocab`. It is returned to all."""
    given, target = target, target or choose_target(settings, meeting.local)
    target.available_memory()  # Before a neighbour takes its share.
    sets = usable_sets(settings)
    own = {"common": _common(checkpoint, settings, target), "sets": sets, "vocab": vocab}
    first, *others = ranks = meeting.share("start", own)
    for rank, other in enumerate(others, 1):
        for name, value in first["common"].items():
            if (theirs := other["common"].get(name)) != value:
                raise StartupError(f"rank 0 has the {name} {value}, but rank {rank} has {theirs}")
    # What every rank computes for itself must come out in the same bits.
    best = next(name for name in first["sets"] if all(name in rank["sets"] for rank in ranks))
    if not (given or target.gpu) and best != sets[0]:
        kernels = CpuKernels(best, target.threads or 1)
        chosen = {"cpu_kernels": Resolved(best, "the best that every rank can run")}
        target = replace(target, kernels=lambda _: kernels, resolved=target.resolved | chosen)
    try:
        place = target.gpu.place if target.gpu else torch.device("cpu")
        group = meeting.meanwhile(lambda: Group(meeting, place))
    except (RuntimeError, ValueError) as error:
        raise StartupError(
            f"rank {meeting.rank} could not connect to the others: {one_line(error)}; "
            "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME choose the network"
        ) from None
    return group, target, first["vocab"]


def roll_call(
    group: Group, target: Target, weight_bytes: int, block_bytes: int
) -> list[dict[str, Any]]:
    """Waits until every rank can serve, and describes each."""
    own = {"rank": group.rank, "host": socket.gethostname(), "pid": os.getpid()}
    own |= {"processor": target.description, "weight_bytes": weight_bytes}
    own |= {"block_bytes": block_bytes}
    return group.meeting.share("capture its graphs", own)
