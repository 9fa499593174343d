"""The CPU kernel sets: their names, their modules, and which of them this process can run."""

import ctypes
import importlib.util
import os
from functools import cache
from typing import Any, Literal, get_args

KernelSet = Literal[
    "amx", "avx512bf16", "avx512", "avx512bw", "avxvnni", "avx2", "i8mm", "dotprod", "portable"
]
SET_NAMES = f"{', '.join(get_args(KernelSet)[:-1])} or portable"

EXTENDED_SETS = {"amx": "avx512", "avx512bf16": "avx512"}
"""Sets that are another set's module, with more instructions for its matrix products.

Both round the inputs of bfloat16 matrices to bfloat16.
"""

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # Linux's numbers on x86-64.


def module_name(kernel_set: str) -> str:
    return f"tailrace.kernels.cpu._{EXTENDED_SETS.get(kernel_set, kernel_set)}"


def extension(kernel_set: str) -> Any:
    return importlib.import_module(module_name(kernel_set))


def supported_sets() -> list[str]:
    """The sets whose instructions this processor has, best first. native/sets.h has the table."""
    return list(extension("portable").runnable_sets())


def _request_tiles() -> str | None:
    """Asks Linux to let this process use AMX's registers. Returns the error if it refuses."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    refused = ctypes.CDLL(None, use_errno=True).syscall(*arguments)
    return os.strerror(ctypes.get_errno()) if refused else None


@cache
def obstacle(kernel_set: str) -> str | None:
    """Why one of the supported sets can't run in this process, or None if it can."""
    if importlib.util.find_spec(module_name(kernel_set)) is None:
        return "an editable install left it out; `pip install .` builds every set"
    if kernel_set == "amx" and (error := _request_tiles()):
        return f"Linux refused the use of AMX ({error}); it needs version 5.16 or later"
    return None


def runnable_sets() -> list[str]:
    """The sets that this process can run, best first."""
    return [name for name in supported_sets() if not obstacle(name)]
