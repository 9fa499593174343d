"""Checks, before weights are loaded, that all ranks would run the same model in the same way."""

import os
import socket
from contextlib import AbstractContextManager
from dataclasses import asdict, fields, replace
from importlib.metadata import version
from typing import Any

import torch

from tailrace.engine import host
from tailrace.engine.devices import ComputeDevice, choose_device, usable_sets
from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.parallel.group import Group
from tailrace.engine.parallel.rendezvous import Rendezvous
from tailrace.engine.settings import EngineSettings, Resolved
from tailrace.kernels.cpu.backend import CpuKernels

# Settings in which hosts may differ, or that only rank 0 uses.
_OWN = ("device", "threads", "gpu_memory_utilization", "package_digest", "draft_model", "lora")


def _common(
    checkpoint: Checkpoint, settings: EngineSettings, device: ComputeDevice
) -> dict[str, Any]:
    names = (field.name for field in fields(EngineSettings) if field.name not in _OWN)
    return {
        "Tailrace version": version("tailrace"),
        "device": "cuda" if device.gpu else "cpu",
        "config.json hash": checkpoint.config_hash,
        "package digest": checkpoint.package and checkpoint.package.digest,
        **{"--" + name.replace("_", "-"): getattr(settings, name) for name in names},
    }


def join(
    rendezvous: Rendezvous,
    checkpoint: Checkpoint,
    settings: EngineSettings,
    vocab: int | None,
    device: ComputeDevice | None = None,
) -> tuple[Group, ComputeDevice, int]:
    """Compares this rank's configuration with the others', and connects to them.

    Only rank 0 has a tokenizer, so only it passes a `vocab`. Every rank gets that value back.
    """
    given = device
    device = device or choose_device(settings, rendezvous.local, rendezvous.local_rank)
    device.available_memory()  # Measured now, before another rank on this host allocates.
    sets = [] if device.gpu else usable_sets(settings)
    own = {"common": _common(checkpoint, settings, device), "sets": sets, "vocab": vocab}
    first, *others = ranks = rendezvous.all_gather("start", own)
    for rank, other in enumerate(others, 1):
        for name, value in first["common"].items():
            if (theirs := other["common"].get(name)) != value:
                raise StartupError(f"rank 0 has the {name} {value}, but rank {rank} has {theirs}")
    # Replicated computations must give the same bits, so all ranks use one CPU kernel set.
    common = [name for name in first["sets"] if all(name in rank["sets"] for rank in ranks)]
    if not (given or device.gpu) and (best := common[0]) != sets[0]:
        kernels = CpuKernels(best, device.threads or 1)
        chosen = {"cpu_kernels": Resolved(best, "the best that every rank can run")}
        device = replace(device, kernels=lambda _: kernels, resolved=device.resolved | chosen)
    try:
        place = device.gpu.place if device.gpu else torch.device("cpu")
        group = rendezvous.run_watching_peers(lambda: Group(rendezvous, place))
    except (RuntimeError, ValueError) as error:
        raise StartupError(
            f"rank {rendezvous.rank} could not connect to the others: {one_line(error)}; "
            "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME choose the network"
        ) from None
    try:
        group.share_memory(device)
    except StartupError:
        raise
    except Exception as error:  # The driver and Triton raise their own.
        cause = f"rank {rendezvous.rank} could not set up its collectives: {one_line(error)}"
        raise StartupError(cause) from error
    return group, device, first["vocab"]


def on_own_cpus(rendezvous: Rendezvous, device: ComputeDevice) -> AbstractContextManager[None]:
    """Pins a rank that computes on the CPU to its NUMA nodes. Its weights must be loaded inside."""
    place = rendezvous.local_rank, rendezvous.local
    return host.pinned_to(host.cpus_of_rank(*place, device.threads) if device.threads else None)


def compare_weights(group: Group, checkpoint: Checkpoint, fingerprint: str | None) -> None:
    """Refuses ranks whose checkpoints have one config and different weights."""
    own = {"fingerprint": fingerprint, "location": str(checkpoint.location)}
    first, *others = group.rendezvous.all_gather("open its weights", own)
    for rank, other in enumerate(others, 1):
        if other["fingerprint"] != first["fingerprint"]:
            raise StartupError(
                f"rank 0 has other weights in {first['location']} than rank {rank} has in "
                f"{other['location']}; give every rank the same checkpoint, or the same --revision"
            )


def compare_adapters(group: Group, digests: dict[str, str]) -> None:
    """Refuses ranks whose adapters differ in name, content or order."""
    own = ", ".join(f"{name or 'MODEL'} ({digest})" for name, digest in digests.items()) or "none"
    first, *others = group.rendezvous.all_gather("open its adapters", own)
    for rank, other in enumerate(others, 1):
        if other != first:
            raise StartupError(f"rank 0 has the adapters {first}, but rank {rank} has {other}")


def describe_ranks(
    group: Group, device: ComputeDevice, weight_bytes: int, block_bytes: int
) -> list[dict[str, Any]]:
    """Waits until every rank can serve, and describes each."""
    own = {"rank": group.rank, "host": socket.gethostname(), "pid": os.getpid()}
    own |= {"processor": device.description, "weight_bytes": weight_bytes}
    own |= {"block_bytes": block_bytes, "numa_nodes": list(host.numa_nodes())}
    own |= {
        "device": str(device.gpu.place if device.gpu else "cpu"),
        "collectives": asdict(group.path),
    }
    return group.rendezvous.all_gather("capture its graphs", own)
