"""Chooses among the CPU kernel sets, after a short trial of those that no hardware has tested."""

import logging
from functools import cache

import torch

from tailrace.kernels.cpu import sets
from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.quantized import Codebook, Factor, Quantized

_log = logging.getLogger(__name__)
_ONLY_EMULATED = ("amx", "avx512bf16", "avxvnni", "i8mm", "dotprod")
# Each size leaves whole tiles and a rest. int8's rounding is half the tolerance.
_ROWS, _OUTPUTS, _INPUTS, _TOLERANCE = 41, 40, 544, 0.02


def wrong_product(kernel_set: str) -> str | None:
    """Names the first format whose product is wrong, or differs between a row and its batch."""
    random = torch.Generator().manual_seed(0)
    x = torch.randn(_ROWS, _INPUTS, generator=random)
    codes = torch.randint(16, (_OUTPUTS, _INPUTS), generator=random, dtype=torch.uint8)
    scales = 2.0 ** torch.randint(3, (_OUTPUTS, _INPUTS // 32), generator=random)
    quantized = Quantized(codes, Codebook(4, 8), (Factor(scales, 32),))
    weight, kernels = quantized.decode(), CpuKernels(kernel_set, 1)
    matrices = {
        "bfloat16": kernels.pack(weight.bfloat16(), None, int8=False),
        "int8": kernels.pack(weight, None, int8=True),
        "4-bit": kernels.pack(quantized, None, int8=False),
    }
    kernels.reserve(_ROWS, 1, _OUTPUTS)
    expected = x @ weight.T
    for name, matrix in matrices.items():
        kernels.linear(batch := torch.zeros_like(expected), x, matrix)
        kernels.linear(alone := torch.zeros(1, _OUTPUTS), x[:1], matrix)
        if not (
            (batch - expected).norm() <= _TOLERANCE * expected.norm() and alone.equal(batch[:1])
        ):
            return f"{name} product"
    return None


@cache
def fault(kernel_set: str) -> str | None:
    """Why a set must not be used, or None."""
    if kernel_set not in sets.supported_sets():
        return f"this processor runs {', '.join(sets.runnable_sets())}"
    if why := sets.obstacle(kernel_set):
        return why
    if kernel_set in _ONLY_EMULATED and (product := wrong_product(kernel_set)):
        return f"its {product} failed the check at start; please report this, with the CPU's model"
    return None


@cache
def sound_sets() -> tuple[str, ...]:
    """The sets without a fault, best first. Logs each better set that has one."""
    supported = sets.supported_sets()
    sound = tuple(name for name in supported if not fault(name))
    for name in supported[: supported.index(sound[0])]:
        _log.warning("using the %s kernels, not %s: %s", sound[0], name, fault(name))
    return sound
