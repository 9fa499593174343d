"""What the tests of matrix products share."""

import pytest
import torch

FORMATS = [(torch.float32, False), (torch.float16, False), (torch.bfloat16, False)]
FORMATS += [(torch.bfloat16, True)]
formats = pytest.mark.parametrize(("dtype", "int8"), FORMATS, ids=["fp32", "fp16", "bf16", "int8"])


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
