"""Loads the native extension, checks the buffers that are passed to it, and records tapes."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tailrace.kernels.cpu.tape import Tape
from tailrace.kernels.interface import CaptureError
from tailrace.kernels.synchronous import SynchronousKernels

INDEX = torch.int32


def extension(kernel_set: str) -> Any:
    return importlib.import_module(f"tailrace.kernels.cpu._{kernel_set}")


def expect(buffer: Tensor, *shape: int) -> None:
    if buffer.shape != shape:
        raise ValueError(f"expected a buffer of shape {shape}, not {tuple(buffer.shape)}")


def at_most(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise ValueError(f"{what} {value} is above {limit}")


class NativeDevice(SynchronousKernels):
    """The base of `CpuKernels`. It owns the native thread pool and the tape being recorded."""

    def __init__(self, kernel_set: str, threads: int) -> None:
        self._native = extension(kernel_set)
        self._device = self._native.Device(threads)
        self._threads = threads
        self._tape: Tape | None = None

    def _at(self, buffer: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
        """Checks a buffer and returns its address, or 0 for None."""
        if buffer is None:
            return 0
        if buffer.dtype is not dtype or not buffer.is_contiguous():
            raise ValueError(f"expected a contiguous {dtype} buffer, not this {buffer.dtype} one")
        self._keep(buffer)
        return buffer.data_ptr()

    def _keep(self, buffer: Tensor) -> None:
        """During a capture, makes the tape keep `buffer` alive."""
        if self._tape is not None:
            self._tape.buffers[buffer.data_ptr()] = buffer

    def _scratch(self, buffer: Tensor, needed: int) -> int:
        if needed > buffer.numel():
            raise CaptureError(
                f"a kernel needs {needed} elements of scratch, but {buffer.numel()} were reserved"
            )
        return self._at(buffer, buffer.dtype)

    def profile(self) -> None:
        self._device.profiling = True

    def laps(self) -> Callable[[], list[tuple[str, float]]]:
        laps = self._device.take_laps()
        return lambda: [(f"{name} {n}x{k}" if n else name, took) for name, n, k, took in laps]

    def capture(self, region: Callable[[], None]) -> Tape:
        tape = self._tape = Tape(self._device, self._native.Tape())
        try:
            tape.record(region)
        finally:
            self._tape = None
        return tape
