"""Which CPU kernel sets a test runs on. The `kernels` fixture runs a test on all of them."""

from tailrace.kernels.cpu import backend
from tailrace.kernels.cpu.sets import EXTENDED_SETS

WIDE_SUMS = ("amx", "avx512bf16", "avx512", "avxvnni", "i8mm", "dotprod")
"""The sets that sum bytes in 32 bits."""


def best_kernels(threads=3):
    return backend.CpuKernels(backend.runnable_sets()[0], threads)


def matrix(cases, on_every_set):
    """Parameters (set name, case): all cases on the best kernel set, and a few on the others."""
    best, *others = (name for name in backend.runnable_sets() if name not in EXTENDED_SETS)
    assert all(case in cases for case in on_every_set)
    return [(best, c) for c in cases] + [(name, c) for name in others for c in on_every_set]
