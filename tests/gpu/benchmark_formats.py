"""The time that one MLP, and one layer of experts, take on a GPU in each weight format."""

from dataclasses import replace
from functools import partial

import torch

from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.interface import CodedCall, ExpertShape
from tests.gpu.benchmark_encoder import seconds
from tests.support.codes import random_code
from tests.support.quantized import ROW, quantized

LAYERS = {
    "Llama-3.1-8B's MLP": ExpertShape(1, 1, 4096, 14336, "silu"),
    "Qwen3-30B-A3B's experts": ExpertShape(128, 8, 2048, 768, "silu"),
}
_DISTINCT_ROWS = 64  # Drawing more would take longer than the measurement.


def in_layout(layout, outputs, inputs):
    return quantized(layout, _DISTINCT_ROWS, inputs)[torch.arange(outputs) % _DISTINCT_ROWS]


def w8a8(group, outputs, inputs):
    weight = in_layout("fp8", outputs, inputs)
    scale = replace(
        weight.scales[0], group=group, values=weight.scales[0].values[:, :: group // 128]
    )
    return replace(weight, scales=(scale,), fp8_inputs=True)


def plain(outputs, inputs):
    return (torch.randn(_DISTINCT_ROWS, inputs) / 32)[torch.arange(outputs) % _DISTINCT_ROWS]


def projections(shape, draw):
    return draw(2 * shape.intermediate, shape.hidden), draw(shape.hidden, shape.intermediate)


def matrices(draw, kernels, shape, int8=False):
    """Returns the layer, as a function of its outputs, inputs, choices and weights."""
    pair = projections(shape, draw)
    if shape.count > 1:
        experts = kernels.pack_experts(shape, [pair] * shape.count, int8=int8)
        return lambda out, x, *routed: kernels.mix(out, x, experts, *routed, add=False)
    expand, reduce = (kernels.pack(weight, None, int8=int8) for weight in pair)

    def mlp(out, x, *_):
        expanded, activated = (x.new_empty(len(x), n * shape.intermediate) for n in (2, 1))
        kernels.linear(expanded, x, expand)
        kernels.activate(activated, expanded, shape.activation)
        kernels.linear(out, activated, reduce)

    return mlp


def package(bits, a8, kernels, shape):
    experts = kernels.pack_coded(shape, random_code(shape, bits))

    def mix(out, x, *routed):
        kernels.mix_coded(out, x, experts, CodedCall(a8, *routed * (shape.count > 1)))

    return mix


FORMATS = {
    "bf16": partial(matrices, plain),
    "FP8 by block, W8A8": partial(matrices, partial(w8a8, 128)),
    "FP8 by channel, W8A8": partial(matrices, partial(w8a8, ROW)),
    "FP8, W8A16": partial(matrices, partial(in_layout, "fp8")),
    "package of 4 bits, a16": partial(package, 4, False),
    "package of 4 bits, a8": partial(package, 4, True),
    "package of 3 bits, a16": partial(package, 3, False),
    "int8": partial(matrices, plain, int8=True),
    "AWQ and GPTQ": partial(matrices, partial(in_layout, "int4 zeros")),
    "Q4_K": partial(matrices, partial(in_layout, "int4 offset")),
    "Q6_K": partial(matrices, partial(in_layout, "int6")),
    "MXFP4": partial(matrices, partial(in_layout, "mxfp4")),
    "NVFP4": partial(matrices, partial(in_layout, "nvfp4")),
}


def measure(device, shape, form, steps, routings, turns):
    """Seconds for each size of step. A graph has many routings, so few weights are cached."""
    kernels = GpuKernels(device, torch.bfloat16, False)
    layer = form(kernels, shape)
    kernels.reserve(max(steps), 1, 1)

    def step(tokens):
        out, x = torch.randn(2, tokens, shape.hidden, dtype=kernels.dtype, device=device.place)
        scores = torch.rand(routings, tokens, shape.count, device=device.place)
        routed = [(top.indices.int(), top.values) for top in (s.topk(shape.active) for s in scores)]
        return lambda: [layer(out, x, *each) for each in routed]

    works = [step(tokens) for tokens in steps]
    for work in works:
        work()
    kernels.freeze()
    return [seconds(kernels, work, 1, turns) / routings for work in works]


def report(device, shape, formats=FORMATS, steps=(1, 256, 2048), routings=8, turns=9):
    """Each speed is relative to the first format's."""
    first = None
    for name, form in formats.items():
        times = measure(device, shape, form, steps, routings, turns)
        first = first or times
        each = zip(steps, times, first, strict=True)
        figures = (f"{n:,} at a time {t * 1e6:,.1f} us, {base / t:.2f}x" for n, t, base in each)
        print(f"  {name}: {'; '.join(figures)}", flush=True)
