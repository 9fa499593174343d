"""One rank's part of a layer of experts: its choices, and mixtures that skip the others'."""

import pytest
import torch

from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.gpu.collectives import GpuCollectives
from tailrace.kernels.interface import CodedCall, ExpertShape
from tests.conftest import ON_GPU
from tests.gpu.linked_devices import add_assembly
from tests.gpu.test_experts import weights_of
from tests.gpu.test_parity import REFERENCE, get, put
from tests.gpu.test_quantized import experts_of
from tests.support.batches import randn
from tests.support.codes import random_code
from tests.support.products import relative_error
from tests.support.qsrt_weights import weights_for

SHAPE = ExpertShape(2, 2, 128, 256, "silu")


def test_dispatch_renumbers_and_counts_this_ranks_choices(device, monkeypatch):
    if not ON_GPU:
        add_assembly(monkeypatch)
    k = GpuKernels(device, torch.float16, False)
    chosen, weights = (randn(300, 3) * 20).abs().int(), randn(300, 3, seed=1)
    buffers = put(k, chosen, torch.int32), put(k, weights, torch.float32)
    tally = put(k, torch.full((2 + 32,), -1), torch.int64)
    GpuCollectives(device, tally, [0], 0).dispatch(*buffers, range(7, 39), tally)
    held = (chosen >= 7) & (chosen < 39)
    assert get(k, buffers[0]).equal(torch.where(held, chosen - 7, 32))
    assert get(k, buffers[1]).equal(weights * held)
    start, end, *counts = get(k, tally).tolist()
    assert 0 < start <= end
    assert counts == [int((chosen == expert).sum()) for expert in range(7, 39)]


def packed(kernels, kind):
    if kind in ("trellis", "qsrt"):
        code = weights_for(SHAPE) if kind == "qsrt" else random_code(SHAPE, 4, True, False)
        return kernels.pack_coded(SHAPE, code)
    reordered = kind == "reordered"
    own = experts_of(SHAPE, ("int4", "int4"), True) if reordered else weights_of(SHAPE, torch.half)
    return kernels.pack_experts(SHAPE, own, int8=False)


@pytest.mark.parametrize("kind", ["plain", "reordered", "trellis", "qsrt"])
def test_another_ranks_experts_add_nothing_whatever_the_scratch_holds(device, kind):
    choices, x = torch.tensor([[2, 1], [2, 2], [0, 2]]), randn(3, SHAPE.hidden).half()

    def mix(k, *steps):
        experts, weights = packed(k, kind), put(k, (choices < 2) * 0.7, torch.float32)
        k.reserve(len(x), 1, 1)
        for inputs, chosen in steps:
            out, inputs, chosen = (
                put(k, torch.ones_like(x)),
                put(k, inputs),
                put(k, chosen, torch.int32),
            )
            if kind in ("trellis", "qsrt"):
                k.mix_coded(out, inputs, experts, CodedCall(False, chosen, weights))
            else:
                k.mix(out, inputs, experts, chosen, weights, False)
        return get(k, out)

    ours = mix(GpuKernels(device, torch.half, False), (x * torch.nan, choices % 2), (x, choices))
    assert not ours[1].any()
    assert relative_error(ours, mix(REFERENCE, (x, choices % 2))) < 0.005
