"""Runs the cross-built aarch64 kernel sets under qemu, for tests that run on this machine.

Only the extension module is emulated, in a Python process of its own (`guest.py`). Torch, the
reference kernels and the rest of the back end run natively, and reach the module through a proxy.
Kernels take buffers as addresses, so a tensor moves to shared memory when its address is asked for.

This is a pytest plugin: `make test-aarch64` loads it with `-p`.
"""

import ctypes
import io
import mmap
import os
import pickle
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest

from tests.aarch64 import guest

# Each set runs on a processor that has no more than it needs, so a stray instruction is fatal.
PROCESSORS = {"i8mm": "max,sve=off,pauth=off", "dotprod": "cortex-a76", "portable": "cortex-a72"}


class SharedMemory:
    """The memory that the guests can see. An address is never reused."""

    def __init__(self):
        self.file = os.memfd_create("aarch64")
        os.ftruncate(self.file, guest.SIZE)
        guest.map_shared(self.file)
        self._next = guest.ADDRESS
        self._lock = threading.RLock()

    def adopt(self, tensor):
        """Moves a tensor's storage here, with all its views."""
        import torch

        with self._lock, torch._C._DisableTorchDispatch():
            storage = tensor.untyped_storage()
            if storage.nbytes() and not guest.ADDRESS <= storage.data_ptr() < self._next:
                room = torch.frombuffer(self._take(storage.nbytes()), dtype=torch.uint8)
                ctypes.memmove(room.untyped_storage().data_ptr(), storage.data_ptr(), len(room))
                storage._swap_data_ptr_(room.untyped_storage())
        return tensor

    def _take(self, size):
        start, span = self._next, size + -size % mmap.PAGESIZE
        self._next += span
        if self._next > guest.ADDRESS + guest.SIZE:
            raise MemoryError(f"the tests have shared more than {guest.SIZE} bytes")
        room = (ctypes.c_char * size).from_address(start)
        place = ctypes.c_size_t(start), ctypes.c_size_t(span)
        weakref.finalize(room, ctypes.CDLL(None).madvise, *place, mmap.MADV_REMOVE).atexit = False
        return room


class Guest:
    """The process that holds one kernel set. It starts at first use."""

    def __init__(self, folder, kernel_set, memory):
        self._command = [folder / "python", guest.__file__, folder / "kernels", f"_{kernel_set}"]
        self._kernel_set, self._memory, self._process = kernel_set, memory, None
        self._lock = threading.Lock()
        self.released = []

    def ask(self, operation, *arguments):
        with self._lock:
            self._process = self._process or subprocess.Popen(
                [*self._command, str(self._memory.file)],
                env=os.environ | {"QEMU_CPU": PROCESSORS[self._kernel_set]},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[self._memory.file],
            )
            released = [self.released.pop() for _ in range(len(self.released))]
            _Writer(message := io.BytesIO()).dump((operation, arguments, released))
            try:
                self._process.stdin.write(message.getvalue())
                self._process.stdin.flush()
                kind, value = pickle.load(self._process.stdout)
            except (EOFError, BrokenPipeError):
                status = self._process.wait(10)
                pytest.fail(f"the emulated {self._kernel_set} set ended with status {status}")
        if kind == "error":
            raise value
        return Proxy(self, value) if kind == "key" else value

    def close(self):
        if self._process:
            self._process.communicate(timeout=60)  # It ends with its input.


class Proxy:
    """Stands for an object in a guest."""

    def __init__(self, owner, key):
        vars(self).update(_guest=owner, _key=key)

    def __getattr__(self, name):
        if name.startswith("__"):  # Libraries look for such names in all of sys.modules.
            raise AttributeError(name)
        return self._guest.ask("getattr", self, name)

    def __setattr__(self, name, value):
        self._guest.ask("setattr", self, name, value)

    def __call__(self, *arguments):
        return self._guest.ask("call", self, *arguments)

    def __getitem__(self, index):
        return self._guest.ask("getitem", self, index)

    def __len__(self):
        return self._guest.ask("len", self)

    def __bool__(self):
        return True

    def __instancecheck__(self, other):
        return self._guest.ask("isinstance", other, self)

    def __del__(self):
        self._guest.released.append(self._key)


class _Writer(pickle.Pickler):
    def persistent_id(self, value):
        return value._key if type(value) is Proxy else None


def pytest_addoption(parser):
    parser.addoption("--aarch64", type=Path, help="folder with an aarch64 Python and kernels")


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    if config.getoption("numprocesses", None) and not hasattr(config, "workerinput"):
        return  # xdist's controller runs no test.
    import torch

    from tailrace.kernels.cpu import memory, sets

    folder, shared = config.getoption("--aarch64").resolve(), SharedMemory()
    for name in PROCESSORS:
        config.add_cleanup((process := Guest(folder, name, shared)).close)
        sys.modules[sets.module_name(name)] = Proxy(process, 0)
    sets.supported_sets, sets.obstacle = lambda: list(PROCESSORS), lambda name: None
    memory._CHUNK = 1 << 20  # Moving an arena copies all of it.
    # An array would go on pointing at the memory that its tensor had left.
    for name in ("data_ptr", "numpy"):
        plain = getattr(torch.Tensor, name)
        setattr(torch.Tensor, name, lambda x, plain=plain, **k: plain(shared.adopt(x), **k))
