"""Checks a CPU kernel set against the reference kernels, for `tailrace doctor`."""

from typing import Any

import torch
from torch import Tensor

from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.cpu.choice import wrong_product
from tailrace.kernels.interface import CodedCall, ExpertShape, Kernels
from tailrace.kernels.qsrt import PAIR, PAIR_ATOMS, PAIR_BITS, QsrtWeights
from tailrace.kernels.reference.backend import ReferenceKernels
from tailrace.kernels.trellis import ATOM, STREAMS, Code, CodedWeights

_TOKENS, _HIDDEN, _TOLERANCE = 5, 4 * ATOM, 0.02


def _qsrt_expert(kernels: Kernels[Any, Any], random: torch.Generator) -> Any:
    """An expert with records of 2, 3 and 4 bits."""
    size = 1, 1, PAIR_ATOMS, 3, 2 * PAIR_BITS * _HIDDEN
    codes = torch.randint(256, size, generator=random, dtype=torch.uint8)
    scales = (torch.full((1, 3, width), 0.2).half() for width in (PAIR, _HIDDEN))
    weights = QsrtWeights(torch.tensor([[[True, False]]]), codes, *scales)
    return kernels.pack_coded(ExpertShape(1, 1, _HIDDEN, PAIR, "silu"), weights)


def _results(kernels: Kernels[Any, Any]) -> dict[str, Tensor]:
    random = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, _HIDDEN, generator=random) for rows in (_TOKENS, _HIDDEN))
    codes = torch.randint(256, (1, 2, 3, 4, 4, STREAMS), generator=random, dtype=torch.uint8)
    code, ones = Code(4, tuple(range(-30, 31, 4)), tuple(range(-8, 8))), torch.ones(_HIDDEN)
    coded = CodedWeights(code, codes, torch.full((1, 2, 3, ATOM), 0.01), None, ones, ones, None)
    experts = kernels.pack_coded(ExpertShape(1, 1, _HIDDEN, 2 * ATOM, "silu"), coded)
    qsrt = _qsrt_expert(kernels, random)
    routed = torch.zeros(_TOKENS, 1, dtype=torch.int32), torch.ones(_TOKENS, 1)
    matrices = {
        f"{name} product": kernels.pack(weight.bfloat16(), None, int8=name == "int8")
        for name in ("bfloat16", "int8")
    }
    kernels.reserve(_TOKENS, 1, _HIDDEN)
    results: dict[str, Tensor] = {}
    for name, matrix in matrices.items():
        kernels.linear(results.setdefault(name, torch.zeros_like(x)), x, matrix)
    for path in ("a16", "a8"):
        out = results[f"{path} trellis product"] = torch.zeros_like(x)
        kernels.mix_coded(out, x, experts, CodedCall(path == "a8"))
        out = results[f"{path} QSRT product"] = torch.zeros_like(x)
        kernels.mix_coded(out, x, qsrt, CodedCall(path == "a8", *routed))
    return results


def disagreement(kernel_set: str) -> str | None:
    """Returns the name of the first kernel that disagrees with the reference, or None."""
    expected = _results(ReferenceKernels())
    for name, result in _results(CpuKernels(kernel_set, 2)).items():
        if not (result - expected[name]).norm() <= _TOLERANCE * expected[name].norm():
            return name
    return wrong_product(kernel_set)
