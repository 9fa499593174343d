"""The time that one layer of QSRT's experts takes on a GPU, beside the same layer in bf16."""

import statistics
from functools import partial

import torch

from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.interface import CodedCall, ExpertShape
from tests.support.qsrt_weights import weights_for

FRUIT = ExpertShape(256, 8, 1024, 512, "silu")


def measure(device, shape, tokens, routings, turns):
    """Seconds for one layer, by its form. A graph has many routings, so few weights are cached."""
    kernels, width = GpuKernels(device, torch.bfloat16, False), shape.intermediate
    coded = kernels.pack_coded(shape, weights_for(shape))
    expert = torch.randn(2 * width, shape.hidden) / 32, torch.randn(shape.hidden, width) / 32
    dense = kernels.pack_experts(shape, [expert] * shape.count, int8=False)
    kernels.reserve(tokens, 1, 1)
    out, x = torch.randn(2, tokens, shape.hidden).to(device.place, torch.bfloat16)
    tops = (torch.rand(tokens, shape.count).topk(shape.active) for _ in range(routings))
    routed = [(top.indices.int().to(device.place), top.values.to(device.place)) for top in tops]

    def run(form):
        for choices, weights in routed:
            if form == "bf16":
                kernels.mix(out, x, dense, choices, weights, add=False)
            else:
                kernels.mix_coded(out, x, coded, CodedCall(form == "a8", choices, weights))

    def seconds(graph):
        times = [kernels.timed(graph.replay)() for _ in range(turns)]
        return statistics.median(times) / routings

    forms = "bf16", "a16", "a8"
    for form in forms:
        run(form)
    kernels.freeze()
    return {form: seconds(kernels.capture(partial(run, form))) for form in forms}


def report(device, shape=FRUIT, steps=(1, 64, 2048), routings=32, turns=9):
    print(f"One layer of {shape.count} QSRT experts, {shape.hidden} by {shape.intermediate}")
    for tokens in steps:
        times = measure(device, shape, tokens, routings, turns)
        figures = (
            f"{form} {t * 1e6:,.1f} us, {times['bf16'] / t:.2f}x" for form, t in times.items()
        )
        print(f"  {tokens:,} at a time: {'; '.join(figures)}", flush=True)
