"""Chooses the CPU or GPU that a model runs on, with its kernels and its memory budget."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from tailrace.engine import host
from tailrace.engine.errors import StartupError
from tailrace.engine.settings import EngineSettings, Resolved
from tailrace.engine.turns import Turns
from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.cpu.choice import fault, sound_sets
from tailrace.kernels.gpu.device import Device
from tailrace.kernels.interface import Kernels, UnusableGpuError


@dataclass(frozen=True, slots=True)
class ComputeDevice:
    """The chosen CPU or GPU, with the settings that were resolved in choosing it."""

    description: str
    kernels: Callable[[torch.dtype], Kernels[Any, Any]]  # Given a checkpoint's dtype.
    available_memory: Callable[[], int]
    resolved: dict[str, Resolved]
    threads: int | None = None  # None on a GPU.
    gpu: Device | None = None


class SharedDevice:
    """One device's threads and memory, for several models that load one after another."""

    def __init__(self, device: ComputeDevice) -> None:
        self.turns = Turns()
        self._device, self._left = device, device.available_memory()

    def for_next_model(self) -> ComputeDevice:
        """The device with kernels of its own, and the memory that no model has claimed."""
        left, kernels = self._left, self._device.kernels
        siblings = cache(lambda dtype: kernels(dtype).sibling())
        return replace(self._device, kernels=siblings, available_memory=lambda: left)

    def claim(self, size: int) -> None:
        self._left = max(0, self._left - size)


@contextlib.contextmanager
def torch_pool_idle() -> Iterator[None]:
    """Limits torch to one thread, since its pool spins after each op and competes with ours."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def usable_sets(settings: EngineSettings) -> list[str]:
    """The CPU kernel sets that the processor and the settings allow, best first."""
    if (asked := settings.cpu_kernels) == "auto":
        return list(sound_sets())
    if why := fault(asked):
        raise StartupError(f"--cpu-kernels {asked} can't work: {why}")
    return [asked]


def cpu_device(
    settings: EngineSettings, kernels: Kernels[Any, Any] | None = None, ranks: int = 1
) -> ComputeDevice:
    """Divides this host's cores and memory evenly among `ranks`.

    `kernels` overrides the best kernel set for this machine.
    """
    threads, resolved = settings.threads or max(1, host.usable_cores() // ranks), {}
    if settings.threads is None:
        shared = f", over {ranks} ranks" if ranks > 1 else ""
        reason = f"physical cores within the affinity and CPU quota{shared}"
        resolved["threads"] = Resolved(threads, reason)
    if not settings.deterministic:
        resolved["deterministic"] = Resolved(True, "the CPU kernels always are")
    if kernels is None:  # Given kernels need no compiled extension, which a GPU host may lack.
        sets = usable_sets(settings)
        if settings.cpu_kernels == "auto":
            resolved["cpu_kernels"] = Resolved(sets[0], "the best that this processor can run")
        kernels = CpuKernels(sets[0], threads)
    memory = cache(lambda: host.available_memory() // ranks) if ranks > 1 else host.available_memory
    return ComputeDevice(f"threads: {threads}", lambda _: kernels, memory, resolved, threads)


def gpu_device(settings: EngineSettings, gpu: Device) -> ComputeDevice:
    from tailrace.kernels.gpu.backend import GpuKernels

    kernels = cache(partial(GpuKernels, gpu, deterministic=settings.deterministic))
    budget = int(gpu.free_memory() * settings.gpu_memory_utilization)
    return ComputeDevice(gpu.name, kernels, lambda: budget, {}, gpu=gpu)


def _open_gpu(ranks: int, index: int) -> Device:
    try:
        from tailrace.kernels.gpu import backend, cuda  # noqa: F401 (it needs Triton)
    except ModuleNotFoundError as error:
        raise UnusableGpuError(f"the Python package {error.name} is not installed") from None
    if 0 < (count := torch.cuda.device_count()) < ranks:
        raise StartupError(f"this host has {ranks} ranks but {count} GPUs; each needs its own")
    return cuda.CudaDevice(index)


def choose_device(settings: EngineSettings, ranks: int = 1, index: int = 0) -> ComputeDevice:
    """Chooses the device for number `index` of the `ranks` on this host."""
    if settings.device == "cpu":
        return cpu_device(settings, ranks=ranks)
    try:
        # Asking torch first keeps Triton and the driver's bindings out of a CPU server.
        if settings.device == "auto" and not torch.cuda.is_available():
            raise UnusableGpuError("torch finds no GPU")
        device = gpu_device(settings, _open_gpu(ranks, index))
        choice = Resolved("cuda", f"{device.description} is usable")
    except UnusableGpuError as error:
        if settings.device == "cuda":
            raise StartupError(f"--device cuda can't work: {error}") from None
        device, choice = cpu_device(settings, ranks=ranks), Resolved("cpu", str(error))
    if settings.device == "auto":
        return replace(device, resolved={"device": choice, **device.resolved})
    return device
