"""Fake GPUs that map each other's memory. Their ranks are threads of this process."""

import ctypes
import inspect
import threading
import time
from types import SimpleNamespace

import numpy
import torch
import triton.language as tl
from triton.runtime.interpreter import (
    InterpretedFunction,
    InterpreterBuilder,
    TensorHandle,
    interpreter_builder,
)

from tailrace.kernels.gpu import collectives
from tests.gpu import op_cache
from tests.support.devices import InterpretedDevice

_INTERPRETER = threading.Lock()
_running = threading.local()


def _let_other_ranks_run():
    """The interpreter keeps a launch's grid and its tensors' bounds in globals."""
    builder = interpreter_builder
    extents = inspect.getclosurevars(InterpretedFunction.run).nonlocals["extents"]
    saved = builder.grid_dim, builder.grid_idx, list(extents)
    _INTERPRETER.release()
    time.sleep(0.005)
    _INTERPRETER.acquire()
    builder.grid_dim, builder.grid_idx, extents[:] = saved


def add_assembly(monkeypatch):
    """The collectives' instructions. A kernel that reads the clock again and again is waiting."""
    other, _running.readings = InterpreterBuilder.create_inline_asm, 0

    def create_inline_asm(self, text, constraints, values, *rest):
        if text == collectives.CLOCK.value:
            _running.readings = getattr(_running, "readings", 0) + 1
            if _running.readings > 2:
                _let_other_ranks_run()
            result = TensorHandle(numpy.array([time.monotonic_ns()]), tl.int64)
        elif text == collectives.RELEASE.value:
            addresses, numbers, wanted = (x.data for x in values)
            for address, number in zip(addresses[wanted != 0], numbers[wanted != 0], strict=True):
                ctypes.c_int64.from_address(int(address)).value = int(number)
            result, _running.readings = TensorHandle(numpy.zeros_like(wanted), tl.int32), 0
        else:
            return other(self, text, constraints, values, *rest)
        return SimpleNamespace(get_result=lambda _: result)

    monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", create_inline_asm)
    # The clock has no operands, so its first reading would be kept as a constant.
    monkeypatch.setattr(
        op_cache, "_READS_THE_GRID", {*op_cache._READS_THE_GRID, "create_inline_asm"}
    )


class _ImmediateQueue:
    """Runs work as it is queued. The ranks take turns at the interpreter."""

    def append(self, work):
        with _INTERPRETER:
            work[1]()

    def extend(self, works):
        for work in works:
            self.append(work)


class LinkedDevice(InterpretedDevice):
    """Defers nothing, so kernels and a collective's torch ops run in order, as on one stream."""

    def __init__(self, memory, rank):
        super().__init__()
        self.queue = self._sink = _ImmediateQueue()
        self._shared, self._rank = memory, rank

    def free_memory(self):
        return 1 << 30

    def share_zeros(self, size):
        """Kernels are given all ranks' memory as `own`, so that it passes the check of bounds."""
        assert size == self._shared.shape[1]
        return SimpleNamespace(handle=str(self._rank), own=self._shared, open=self.open)

    def open(self, handle):
        return self._shared[int(handle)].data_ptr()


def linked_devices(size):
    memory = torch.from_numpy(numpy.zeros((size, collectives.shared_bytes(size)), numpy.uint8))
    return [LinkedDevice(memory, rank) for rank in range(size)]
