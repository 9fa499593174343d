"""Loads the native extension, checks the buffers that are passed to it, and records tapes."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tailrace.kernels.cpu.sets import extension
from tailrace.kernels.cpu.tape import Tape
from tailrace.kernels.interface import SIGMOID_TERMS, Activation, CaptureError, Clamp, Gate
from tailrace.kernels.synchronous import SynchronousKernels

INDEX = torch.int32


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

    def _strided(
        self, buffer: Tensor | None, rows: int, width: int, dtype: torch.dtype = torch.float32
    ) -> tuple[int, int]:
        """Like `_at`, for rows that need not be adjacent. Returns the address and their stride."""
        if buffer is None:
            return 0, 0
        expect(buffer, rows, width)
        if buffer.dtype is not dtype or (width > 1 and buffer.stride(1) != 1):
            raise ValueError(f"expected contiguous {dtype} rows, not these {buffer.dtype} ones")
        self._keep(buffer)
        return buffer.data_ptr(), buffer.stride(0)

    def _activation(self, kind: Activation | Gate, clamp: Clamp | None = None) -> Any:
        native, functions = self._native.Activation, self._native.Function
        if clamp:
            return native(functions.swish, clamp.alpha, 0, clamp.limit, clamp.shift)
        if kind in SIGMOID_TERMS:
            return native(functions.swish, *SIGMOID_TERMS[kind], math.inf, 0)
        return native(functions[kind], 0, 0, math.inf, 0)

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
