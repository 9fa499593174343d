"""Compiles every kernel variant that the engine launches for a model, with no GPU or driver.

Each line of standard input is a job, as a JSON list: the compute capability, the model's folder,
and options. Each is answered by a line of JSON with the job's variants, or its traceback. Options:

- `int8`, `int4`, `fp8`, `deterministic` and `drafts` turn on those settings.
- `bits4`, `bits3` or `qsrt` makes the model a package, run with `--package-activations split`.
- `kv_int8` or `kv_fp8` sets `--kv-cache-dtype`.
- `published` stores matrices as DeepSeek-V4 does, in FP8 and MXFP4.
- Names of kernels limit the compilation to those. The others are still checked for variants that
  first appear after the warm-up. `linear_kernel OUTPUTS=512` names only the variants with that
  constant.

A job may name a layout of tests/support/quantized.py in place of a folder. Its options are then the
operations to compile for a bf16 matrix: `embed`, or `linear` or `mix` and a number of rows, as in
`linear 16`. With `shuffled`, the matrix's columns have an order, and with `w8a8` it takes FP8
inputs.

A job may also name an entry of `ATTENDING`. Its options are then the activations' type, and
`others` for the rest of an encoder's own kernels.

It is a process of its own because Triton decides between compiling and interpreting when it is
imported. One process takes many jobs, so that they share the imports and their common variants.
"""

import gc
import json
import random
import re
import subprocess
import sys
import tempfile
import traceback
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.limits import Limits
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.weights import WeightLoader
from tailrace.engine.models import rounding
from tailrace.engine.models.coded import ActivationPaths
from tailrace.engine.models.sources import Tensors
from tailrace.engine.packages.encoder import CODES
from tailrace.engine.packages.layout import describe, mlp_tensors, restore_mlp
from tailrace.engine.packages.manifest import DTYPES
from tailrace.engine.request import Request
from tailrace.engine.runner.runner import Runner
from tailrace.engine.sampling.params import Sampling
from tailrace.engine.scheduler import Scheduler
from tailrace.engine.speculation.factory import speculator
from tailrace.kernels.gpu import invariance
from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.gpu.collectives import GpuCollectives
from tailrace.kernels.gpu.packed import Packed
from tailrace.kernels.interface import BLOCK_SIZE, ExpertShape
from tailrace.kernels.low_rank import TokenAdapters, UpdateTable
from tailrace.kernels.qsrt import PAIR, PAIR_ATOMS, PAIR_BITS, QsrtWeights
from tailrace.kernels.quantized import FP4, FP8, Factor, Quantized
from tests.gpu.shapes import ATTENDING
from tests.support.devices import InterpretedDevice
from tests.support.drafts import always_draft
from tests.support.quantized import LAYOUTS, quantized

SCORES = ("logprobs", "prompt_logprobs")
IN_FP8 = "wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "shared_experts", "e_proj", "h_proj"
_WAIT_LOOP = r"(?s)(\$L__BB\w+):.*ld\.volatile.*bra(\.uni)?\s+\1;"
_BUFFERS = (
    r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x"  # Of a tile that a loop loads ahead.
)
rounding._SLICE["meta"] = 1 << 40
Packed.fill = lambda *_: None  # There are no codes to pack, and pretending to is slow.
invariance._same = lambda *_: True  # Serving then launches the most variants.


class CompilingDevice(InterpretedDevice):
    """Tensors have addresses but no memory. Triton specializes on them as it would on a GPU."""

    place = torch.device("meta")
    multiprocessors = 132

    def __init__(self, capability, only):
        super().__init__()
        self.compiled, self._only, self.capability = {}, only, capability
        driver = SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: capability,  # Triton keeps variants by device.
            get_current_stream=lambda _: 0,
        )
        triton.runtime.driver.set_active(driver)

    def launch(self, kernel, grid, arguments, constants):
        assert 0 < grid[0] < 2**31
        assert all(0 < size < 2**16 for size in grid[1:])
        name = kernel.fn.__name__
        names = {name, *(f"{name} {key}={x}" for key, x in constants.items() if type(x) is int)}
        if self._only and not names & self._only:
            bind = kernel.device_caches[self.capability][-1]
            return name, str(bind(*arguments, **constants)[1:])
        compiled = kernel.warmup(*arguments, grid=grid, **constants)
        self.compiled[compiled.hash] = compiled, constants
        return compiled.hash

    def multiply(self, out, x, weight, bias):
        assert x.dtype == weight.dtype
        assert out.dtype == x.dtype or (out.dtype == torch.float32 and bias is None)

    def copy(self, to, source):
        assert to.shape == source.shape


class Shapes(Tensors):
    """A checkpoint's tensors with the shapes that the loader asks for, and no data."""

    def __init__(self, dtype):
        self.dtype = dtype

    def __contains__(self, name):
        return name.startswith(("lm_head.weight", "head.weight"))

    def read(self, name, *shape, part=()):
        if shape in ((1,), (3,)):  # The loader takes its values.
            return torch.ones(shape, dtype=self.dtype)
        return torch.empty(shape, dtype=self.dtype, device="meta")[part]

    def indices(self, name, *shape, below):
        return torch.empty(shape, dtype=torch.int32, device="meta")


class PublishedShapes(Shapes):
    def matrix(self, name, cut):
        plain = super().matrix(name, cut)
        if ".experts." not in name and not any(part in name for part in IN_FP8):
            return plain
        book, group = (FP4, 32) if ".experts." in name else (FP8, 128)
        codes = torch.empty_like(plain, dtype=torch.uint8)
        return Quantized(codes, book, (Factor(codes[:, ::group], group, "e8m0"),))


def coded_shapes(bits, source):
    mlp = describe(source)
    stored = {
        part: torch.empty(shape, dtype=DTYPES[dtype], device="meta")
        for part, (dtype, shape) in mlp_tensors(mlp, bits).items()
    }
    return restore_mlp(stored, mlp, CODES[bits])


def qsrt_shapes(source):
    shape, empty = source.own_shape, partial(torch.empty, device="meta")
    count, pairs = shape.count, shape.intermediate // PAIR
    return QsrtWeights(
        empty(count, pairs, 2, dtype=torch.bool),
        empty(count, pairs, PAIR_ATOMS, 3, 2 * PAIR_BITS * shape.hidden, dtype=torch.uint8),
        empty(count, 3, shape.intermediate, dtype=torch.float16),
        empty(count, 3, shape.hidden, dtype=torch.float16),
    )


def serve_random_traffic(runner, limits, model, draft):
    rng = random.Random(0)
    pool = BlockPool(limits.blocks, BLOCK_SIZE, bool(runner.paging.snapshot), runner.paging)
    drafting = draft and speculator(model, draft, runner, pool, limits)
    scheduler = Scheduler(pool, limits.rows, limits.step_tokens, drafting)
    if draft:
        always_draft(scheduler)
    for step in range(150):
        for index in range(rng.choice([0, 0, 0, 0, 0, 1, 1, 2, 3, 90 * (step % 3 == 0)])):
            prompt = (1,) * rng.choice([1, 2, 15, 16, 17, 40, rng.randrange(1, 900)])
            sampling = Sampling(float(rng.random() < 0.05), presence_penalty=rng.choice([0, 1]))
            tops = {name: rng.choice([None] * 40 + [0, 1, 16, 20]) for name in SCORES}
            scheduler.add(Request(f"{step} {index}", prompt, rng.randint(1, 9), sampling, **tops))
        if scheduler.plan():
            scheduler.commit(scheduler.launch(runner.launch)())
    assert not draft or scheduler.stats.tokens["accepted"] + scheduler.stats.tokens["rejected"]


def product_loop(ptx):
    """What slows the loop that uses the tensor cores, or None if there is no such simple loop."""
    for label, body in re.findall(r"(?ms)^(\$L__BB\w+):(.*?)(?=^\$L__BB|\Z)", ptx):
        loop = body.rpartition(f"{label};")[0]
        if "mma." in loop:
            return {
                "waits_for_loads": "ld.global" in loop,
                "changes_layout": bool(re.search(r"st\.shared|stmatrix|shfl", loop)),
            }
    return None


@cache
def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        if "f8E4M3FN" in compiled.asm["ttir"] and "tt.dot" in compiled.asm["ttir"]:
            command.insert(1, "--dump-sass")
        dump = subprocess.check_output(command, text=True)
    usage = dict(re.findall(r"(REG|STACK):(\d+)", dump))
    ptx = compiled.asm["ptx"]
    return {
        "kernel": compiled.metadata.name,
        "target": re.search(r"\.target (sm_\d+)", ptx)[1],
        "shared": compiled.metadata.shared,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]),
        "tensor_cores": "mma." in ptx,
        "fp8_instructions": sorted(set(re.findall(r"\b(\w+MMA)\b", dump))),
        "pipelined": "cp.async" in ptx,
        "buffers": min(map(int, re.findall(_BUFFERS, compiled.asm["ttgir"])), default=0),
        "loop": product_loop(ptx),
        "barrier_in_wait": any(
            "ld.volatile" in part and not re.search(_WAIT_LOOP, part)
            for part in re.split(r"\bbar(?:rier)?\.sync", ptx)
        ),
        "fused_reduction": any(
            re.search(rf"fma\.rn\.f32\s[^;]*{register};", ptx)
            for register in re.findall(r"shfl\.sync\.bfly\.b32\s+(%\w+)", ptx)
        ),
    }


def compile_variants(capability, folder, *options):
    only = {name for name in options if "_kernel" in name}
    checkpoint, device = Checkpoint(folder), CompilingDevice(capability, only)
    kernels = GpuKernels(device, checkpoint.dtype, "deterministic" in options)
    bits = next((int(name[4:]) for name in options if name.startswith("bits")), None)
    coder = partial(coded_shapes, bits) if bits else qsrt_shapes if "qsrt" in options else None
    coded = (coder, ActivationPaths("split")) if coder else ()
    weights = next((name for name in ("int8", "int4", "fp8") if name in options), "auto")
    tensors = (PublishedShapes if "published" in options else Shapes)(checkpoint.dtype)
    loader = WeightLoader(tensors, checkpoint.spec, kernels, weights, 1024, *coded)
    model, vocab = loader.load(), checkpoint.spec.vocab
    stored = next((name[3:] for name in options if name.startswith("kv_")), "auto")
    model = replace(model, spec=replace(model.spec, cache_dtype=stored))
    draft, drafts = None, 0
    if "drafts" in options:
        draft, drafts = loader.load_predictor(model) if checkpoint.spec.mtp else model, 7
    limits = Limits(1024, rows=256, step_tokens=2048, blocks=256, drafts=drafts)
    Runner(model, limits, vocab, draft).warm_up()
    kernels.freeze()

    # As in a real start, the limits that are served differ from those of the warm-up.
    limits = Limits(999, rows=255, step_tokens=2047, blocks=3001, drafts=drafts)
    runner = Runner(model, limits, vocab, draft)
    serve_random_traffic(runner, limits, model, draft)
    runner.capture()
    serve_random_traffic(runner, limits, model, draft)
    return described(device)


def compile_layout(capability, layout, *options):
    device = CompilingDevice(capability, set())
    kernels, shape = (
        GpuKernels(device, torch.bfloat16, False),
        ExpertShape(2, 2, 2880, 1440, "silu"),
    )

    def empty(rows, width, dtype=torch.bfloat16):
        return torch.empty(rows, width, dtype=dtype, device="meta")

    row = quantized(layout, 1, shape.hidden, shuffled="shuffled" in options)
    scales, offsets = (
        tuple(replace(f, values=f.values.to("meta").expand(shape.hidden, -1)) for f in factors)
        for factors in (row.scales, row.offsets)
    )
    codes = empty(shape.hidden, shape.hidden, torch.uint8)
    square = replace(row, codes=codes, scales=scales, offsets=offsets)
    square = replace(square, fp8_inputs="w8a8" in options)
    matrix = kernels.pack(square, None, int8=False)
    down = square.columns(slice(shape.intermediate))
    experts = kernels.pack_experts(shape, [(square, down)] * shape.count, int8=False)
    kernels.reserve(2048, 1, 1)
    for operation, *rows in map(str.split, options):
        x = empty(int(*rows) or 1, shape.hidden)
        if operation == "embed":
            kernels.embed(x.float(), matrix, x[:, 0].int())
        elif operation == "linear":
            kernels.linear(x, x, matrix)
        elif operation == "mix":
            kernels.mix(x, x, experts, x[:, :2].int(), x[:, :2].float(), add=False)
    return described(device)


def compile_encoder(capability, name, dtype, *options):
    device, shape = CompilingDevice(capability, set()), ATTENDING[name]
    kernels, width = GpuKernels(device, getattr(torch, dtype), False), shape.heads * shape.dim
    empty = partial(torch.empty, dtype=kernels.dtype, device="meta")
    rule, rope = shape.rule("meta"), empty(99, shape.dim).float()
    # The first batch is the warm-up. The others' counts are 1, or multiples of 16, or neither.
    for tokens, inputs in ((5, 2), (1, 1), (4096, 16), (70001, 66000)):
        out, qkv = empty(tokens, width), empty(tokens, width + 2 * shape.kv_heads * shape.dim)
        indices = empty(3 * tokens + 2, dtype=torch.int32)[inputs:]
        kernels.attend_bidirectional(out, qkv, rule, indices[: inputs + 1], tokens - inputs + 1)
        if "others" in options:
            kernels.rotate(qkv[:, : 2 * width], rope, indices[:tokens])
            kernels.clip(out, out, -tokens, 1)
            kernels.activate(out, out, "gelu")
            for kind, x in (("mean", out.float()), ("max", out)):
                kernels.pool(out[:inputs].float(), x, indices[: 2 * inputs].view(-1, 2), kind)
        kernels._launch.frozen = True
    return described(device)


def compile_adapters(capability, _, dtype):
    device = CompilingDevice(capability, set())
    kernels, table = GpuKernels(device, getattr(torch, dtype), False), UpdateTable(3, "meta")
    for tokens in (5, 1, 4096):  # The first is the warm-up.
        x = torch.empty(tokens, 4096, dtype=kernels.dtype, device="meta")
        rows = torch.empty(2 * tokens, dtype=torch.int32, device="meta")[tokens:]
        kernels.adapt(x, x, table, TokenAdapters(rows, rows))
        kernels.adapt(x.float(), x, table, TokenAdapters(rows, rows, rows))
        kernels._launch.frozen = True
    return described(device)


def compile_collectives(capability, _, size):
    """Those of rank 1, for a hidden size of 4,096, Llama 3's vocabulary and 32 local experts."""
    device, size = CompilingDevice(capability, set()), int(size)
    empty = partial(torch.empty, dtype=torch.float32, device="meta")
    kernels = GpuCollectives(device, empty(1, dtype=torch.uint8), [0] * size, 1)
    for tokens in (5, 1, 4096):  # The first is the warm-up.
        ids = empty(2 * tokens, dtype=torch.int32)[tokens:]
        times = empty(tokens + 34, dtype=torch.int64)[tokens:]
        kernels.all_reduce(empty(tokens, 4096, dtype=torch.bfloat16), tokens)
        kernels.all_reduce(empty(tokens, 4096), tokens, times[:2])
        kernels.all_gather(empty(tokens, 128256), empty(tokens, 128256 // size), tokens)
        kernels.localize(ids.clone(), empty(tokens), ids, range(100, 200))
        kernels.dispatch(empty(tokens, 8).int(), empty(tokens, 8), range(32, 64), times)
        kernels._launch.frozen = True
    return described(device)


def described(device):
    return [
        resources(compiled) | {"constants": {k: v for k, v in constants.items() if k.isupper()}}
        for compiled, constants in device.compiled.values()
    ]


def main():
    answers, sys.stdout = sys.stdout, sys.stderr  # Triton prints some of its errors.
    for line in sys.stdin:
        gc.collect()
        gc.freeze()  # Later collections need not visit the libraries' objects.
        try:
            job = json.loads(line)
            named = dict.fromkeys(LAYOUTS, compile_layout) | dict.fromkeys(
                ATTENDING, compile_encoder
            )
            named["adapters"] = compile_adapters
            named["collectives"] = compile_collectives
            answer = {"variants": named.get(job[1], compile_variants)(*job)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer, default=str), file=answers, flush=True)


if __name__ == "__main__":
    main()
