"""Products of a few rows, which read several panels side by side."""

import pytest
import torch

from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.interface import ExpertShape
from tests.support.batches import randn, same_bits
from tests.support.quantized import LAYOUTS, quantized

pytestmark = pytest.mark.extended_sets
FLOATS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "our int8": torch.float16}
formats = pytest.mark.parametrize("layout", [*FLOATS, *LAYOUTS])


def weights(layout, rows, width, seed=0):
    if layout in FLOATS:
        return randn(rows, width, seed=seed).to(FLOATS[layout])
    return quantized(layout, rows, width, seed)


@formats
@pytest.mark.parametrize("inputs", [77, 512])  # GGUF's K types have whole chunks of 256.
def test_a_few_rows_get_the_bits_that_they_get_among_many(kernel_set, layout, inputs):
    kernels, outputs = CpuKernels(kernel_set, 1), 333  # The last gang and panel are not full.
    matrix = kernels.pack(weights(layout, outputs, inputs), randn(outputs), int8="our" in layout)
    kernels.reserve(20, 1, 1)
    x, many = randn(20, inputs, seed=1), torch.zeros(20, outputs)
    kernels.linear(many, x, matrix)
    for rows in range(1, 6):
        few = torch.full((rows, outputs + 64), 7.0)
        kernels.linear(few[:, :outputs], x[:rows], matrix)
        assert same_bits(few[:, :outputs].contiguous(), many[:rows])
        assert (few[:, outputs:] == 7).all()


@pytest.mark.parametrize("layout", ["bfloat16", "our int8", "int4 offset"])
def test_a_busy_expert_among_idle_ones_gives_the_same_bits(kernel_set, layout):
    """The mean expert has few rows, so the busy one's panels are in gangs too."""
    kernels, shape = CpuKernels(kernel_set, 1), ExpertShape(9, 2, 256, 150, "silu")
    pairs = [(weights(layout, 300, 256, i), weights(layout, 256, 150, 9 + i)) for i in range(9)]
    experts = kernels.pack_experts(shape, pairs, int8="our" in layout)
    kernels.reserve(64, 1, 1)
    x = randn(64, 256) / 64
    choices = torch.tensor([[0, 1 + t % 8] for t in range(64)], dtype=torch.int32)

    def mix(tokens):
        out = torch.zeros(tokens, 256)
        kernels.mix(out, x[:tokens], experts, choices[:tokens], torch.ones(tokens, 2), False)
        return out

    assert same_bits(mix(8), mix(64)[:8])
