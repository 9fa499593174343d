"""Saves this GPU's fastest tiles in kernels/gpu/tiles.json: `python -m tests.gpu.tune [WORD...]`.

Words choose the cases whose names contain one of them.
"""

import json
import sys
import time
import traceback
from functools import partial

import torch

from tailrace.kernels.gpu import tuned
from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.interface import CacheShape, Heads
from tests.gpu.benchmark_encoder import seconds
from tests.gpu.benchmark_formats import FORMATS, LAYERS
from tests.support.batches import Sequences, second_cache

SECONDS = 540  # No tile is tried later than this.
LEAST_GAIN = 0.03  # Smaller differences may be noise.
LIMITS = {"warps": (2, 8), "stages": (2, 7)}  # The other fields are a tile's sides.
SIDES = 16, 256


def attention(kernels, count, kv_heads, dim, streams, context, tokens):
    """Each stream has `context` tokens in the cache, and `tokens` in the step."""
    sequences = Sequences(kernels, streams, context + tokens)
    kernels.reserve(streams * tokens, 1, 1)
    cache = second_cache(kernels, CacheShape(kv_heads, dim), sequences.blocks).normal_()
    for size in filter(None, (context, tokens)):
        batch = sequences.step({row + 1: [0] * size for row in range(streams)})
    qkv = torch.randn(streams * tokens, (count + 2 * kv_heads) * dim).to(cache)
    out = qkv.new_empty(len(qkv), count * dim)
    return out, partial(kernels.attend, out, qkv, cache, Heads(count, dim**-0.5), batch)


def layer(kernels, shape, form, tokens):
    """An MLP or a layer of experts, in one of the benchmark's formats."""
    place, run = kernels.device, FORMATS[form](kernels, shape)
    kernels.reserve(tokens, 1, 1)
    out, x = torch.randn(2, tokens, shape.hidden, dtype=kernels.dtype, device=place)
    weights, choices = torch.rand(tokens, shape.count, device=place).topk(shape.active)
    return out, partial(run, out, x, choices.int(), weights)


def cases():
    """By name. The attention is that of Llama-3.1-8B, Llama-3.2-1B and Qwen3-30B-A3B."""
    for heads in ((32, 8, 128), (32, 8, 64), (32, 4, 128)):
        for step in ((64, 1024, 1), (1, 0, 2048), (1, 1024, 256)):
            yield f"attention {heads} {step}", (attention, *heads, *step)
    (mlp, dense), (routed, experts) = LAYERS.items()
    for tokens in (32, 768, 2048):
        yield f"{routed}, bf16, {tokens} tokens", (layer, experts, "bf16", tokens)
    for form in ("FP8 by block, W8A8", "FP8 by channel, W8A8", "AWQ and GPTQ"):
        yield f"{mlp}, {form}", (layer, dense, form, 2048)
    yield f"{routed}, W8A8", (layer, experts, "FP8 by block, W8A8", 2048)


def neighbours(tile, packed):
    for field, value in tile._asdict().items():
        if field == "depth" and packed:  # It is the layout's block.
            continue
        if (field, value) == ("queries", 16):  # Decode's, on which the split-KV scratch depends.
            continue
        least, most = LIMITS.get(field, SIDES)
        # Attention gains a buffer only with every second stage.
        step = 2 if "keys" in tile._fields else 1
        others = (value - step, value + step) if field == "stages" else (value // 2, value * 2)
        yield from (tile._replace(**{field: x}) for x in others if least <= x <= most)


def save(chip, key, tile):
    """A tile of None removes the key."""
    chips = json.loads(tuned.FILE.read_text())
    own = chips.get(chip, {}) | {key: tile}
    chips[chip] = {key: tile for key, tile in own.items() if tile}
    tuned.FILE.write_text(json.dumps(chips, indent=1, sort_keys=True) + "\n")


def share_of(deadline, searches):
    """The deadline of the first of so many searches."""
    return (now := time.monotonic()) + (deadline - now) / searches


def tune(device, case, deadline, timer=seconds):
    """Moves from each default tile to its fastest neighbour, while that gains and time remains."""
    kernels, (prepare, *sizes) = GpuKernels(device, torch.bfloat16, False), case
    launch, (out, work) = kernels._launch, prepare(kernels, *sizes)
    saved = launch.tuned.saved = {}

    def result():
        kernels.synchronize()
        launch.frozen = False
        kernels.reserve(len(out), 1, 1)  # Or the last tile's scratch could hide a missing write.
        out.fill_(torch.nan)
        work()
        kernels.freeze()
        return out.float()

    def time_of(key, tile):
        saved[key] = tile
        try:
            torch.testing.assert_close(result(), expected, rtol=0, atol=tolerance)
        except Exception as error:  # Most often the tile needs too much shared memory.
            print(f"  {tile} is rejected: {type(error).__name__}", flush=True)
            return torch.inf
        return timer(kernels, work, launches=8, turns=9)

    expected = result()
    tolerance = 2 * torch.finfo(torch.bfloat16).eps * float(expected.abs().max())
    for done, (key, default) in enumerate(keys := launch.tuned.defaults.items()):
        print(key, flush=True)
        until = share_of(deadline, len(keys) - done)
        best, times = default, {default: time_of(key, default)}
        while True:
            for tile in neighbours(best, packed="-bit " in key):
                if tile not in times and time.monotonic() < until:
                    times[tile] = time_of(key, tile)
            fastest = min(times, key=times.get)
            if not times[fastest] < times[best] * (1 - LEAST_GAIN):
                break
            best = fastest
        saved[key] = best
        if len(times) > 1:  # Or the lack of time would remove what an earlier run saved.
            save(device.name, key, None if best == default else best)
        print(
            f"  {best}: {times[best] * 1e6:,.1f} us, from {times[default] * 1e6:,.1f}", flush=True
        )


def main(device, named, words=(), timer=seconds):
    """Each case gets an equal share of the time that is left. Returns 1 if one fails."""
    chosen = [name for name in named if not words or any(word in name for word in words)]
    if not chosen:
        sys.exit(f"no case's name contains any of {words}; the cases are {list(named)}")
    deadline, failed = time.monotonic() + SECONDS, False
    for done, name in enumerate(chosen):
        if time.monotonic() > deadline:
            print(f"{name}: not run, for lack of time; choose it with ARGS", flush=True)
            continue
        try:
            tune(device, named[name], share_of(deadline, len(chosen) - done), timer)
        except Exception:  # The other cases may still find something.
            traceback.print_exc()
            failed = True
    return int(failed)


if __name__ == "__main__":
    from tailrace.kernels.gpu.cuda import CudaDevice

    sys.exit(main(CudaDevice(), dict(cases()), sys.argv[1:]))
