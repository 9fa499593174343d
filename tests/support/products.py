"""What the tests of matrix products share."""

import pytest
import torch

from tailrace.kernels.cpu.sets import EXTENDED_SETS
from tailrace.kernels.reference.backend import ReferenceKernels

FORMATS = [(torch.float32, False), (torch.float16, False), (torch.bfloat16, False)]
FORMATS += [(torch.bfloat16, True)]
formats = pytest.mark.parametrize(("dtype", "int8"), FORMATS, ids=["fp32", "fp16", "bf16", "int8"])


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


class Bfloat16Inputs(ReferenceKernels):
    """Rounds the inputs of every product to bfloat16."""

    def linear(self, out, x, matrix):
        super().linear(out, x.bfloat16().float(), matrix)


def rounds_to_bfloat16(kernel_set, dtype, int8):
    return kernel_set in EXTENDED_SETS and dtype == torch.bfloat16 and not int8


def reference_for(kernel_set, dtype, int8):
    return Bfloat16Inputs() if rounds_to_bfloat16(kernel_set, dtype, int8) else ReferenceKernels()
