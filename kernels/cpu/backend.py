"""The kernel interface over the native extension. Checks buffers, and passes their addresses."""

import importlib
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tailrace.kernels.cpu.memory import Arena, map_bytes
from tailrace.kernels.cpu.tape import Tape
from tailrace.kernels.interface import (
    BLOCK_SIZE,
    SIGMOID_TERMS,
    Activation,
    Batch,
    CacheShape,
    CaptureError,
    Heads,
    Norm,
)
from tailrace.kernels.synchronous import SynchronousKernels

_INDEX = torch.int32


def _extension(kernel_set: str) -> Any:
    return importlib.import_module(f"tailrace.kernels.cpu._{kernel_set}")


def runnable_sets() -> list[str]:
    """The kernel sets that this processor can run, best first."""
    return list(_extension("portable").runnable_sets())


def _expect(buffer: Tensor, *shape: int) -> None:
    if buffer.shape != shape:
        raise ValueError(f"expected a buffer of shape {shape}, not {tuple(buffer.shape)}")


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    native: Any
    memory: Tensor
    outputs: int
    inputs: int
    int8: bool


@dataclass(frozen=True, slots=True)
class LayerCache:
    native: Any
    memory: Tensor
    shape: CacheShape


class CpuKernels(SynchronousKernels):
    def __init__(self, kernel_set: str, threads: int) -> None:
        if kernel_set not in runnable_sets():
            raise ValueError(f"this processor runs {runnable_sets()}, not {kernel_set!r}")
        self.name = f"cpu-{kernel_set}"
        self._native = _extension(kernel_set)
        self._device = self._native.Device(threads)
        self._threads = threads
        self._arena = Arena()
        self._tape: Tape | None = None
        self._widest_int8 = 0
        self._linear_scratch = torch.empty(0, dtype=torch.uint8)
        self._sampler_scratch = torch.empty(0)

    def _at(self, buffer: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
        if buffer is None:
            return 0
        if buffer.dtype is not dtype or not buffer.is_contiguous():
            raise ValueError(f"expected a contiguous {dtype} buffer, not this {buffer.dtype} one")
        self._keep(buffer)
        return buffer.data_ptr()

    def _keep(self, buffer: Tensor) -> None:
        if self._tape is not None:
            self._tape.buffers[buffer.data_ptr()] = buffer

    def _scratch(self, buffer: Tensor, needed: int) -> int:
        if needed > buffer.numel():
            raise CaptureError(
                f"a kernel needs {needed} elements of scratch, but {buffer.numel()} were reserved"
            )
        return self._at(buffer, buffer.dtype)

    def pack(
        self, weight: Tensor, bias: Tensor | None, *, int8: bool, damping: Tensor | None = None
    ) -> PackedMatrix:
        weight = weight.contiguous()
        outputs, inputs = weight.shape
        if bias is not None:
            _expect(bias := bias.float(), outputs)
        source = self._native.Format[str(weight.dtype).removeprefix("torch.")]
        native = self._native.Matrix(self._native.Format.int8 if int8 else source, outputs, inputs)
        memory = self._arena.take(native.bytes + 4 * inputs)
        if damping is not None:
            damping = memory[native.bytes :].view(torch.float32)[:inputs].copy_(damping)
        native.place(memory.data_ptr(), self._at(damping))
        self._device.pack(native, weight.data_ptr(), source, self._at(bias))
        if int8:
            self._widest_int8 = max(self._widest_int8, inputs)
        return PackedMatrix(native, memory, outputs, inputs, int8)

    def _layer_bytes(self, shape: CacheShape) -> int:
        return 2 * shape.kv_heads * int(self._native.cache_head_size(shape.head_dim))

    def block_bytes(self, shape: CacheShape) -> int:
        # A block holds all its layers, so only blocks in use are resident. An odd number of pages
        # keeps one layer's blocks from all falling into the same sets of the processor's cache.
        return (-(-shape.layers * self._layer_bytes(shape) // mmap.PAGESIZE) | 1) * mmap.PAGESIZE

    def allocate_cache(self, shape: CacheShape, blocks: int) -> list[LayerCache]:
        if shape.head_dim > self._native.MAX_HEAD_DIM:
            raise ValueError(f"head size {shape.head_dim} is above {self._native.MAX_HEAD_DIM}")
        stride = self.block_bytes(shape)
        memory = map_bytes(blocks * stride)
        starts = (memory.data_ptr() + i * self._layer_bytes(shape) for i in range(shape.layers))
        return [
            LayerCache(
                self._native.Cache(start, stride // 2, shape.kv_heads, shape.head_dim),
                memory,
                shape,
            )
            for start in starts
        ]

    def allocate_slots(self, blocks: int, width: int) -> Tensor:
        return map_bytes(2 * blocks * BLOCK_SIZE * width).view(torch.float16).view(-1, width)

    def reserve(self, tokens: int, picks: int, vocab: int, indexed: int = 0) -> None:
        size = self._native.linear_scratch_bytes(tokens, self._widest_int8)
        self._linear_scratch = torch.empty(size, dtype=torch.uint8)
        self._sampler_scratch = torch.empty(self._sampler_floats(vocab))

    def _sampler_floats(self, vocab: int) -> int:
        return self._threads * int(self._native.sampler_scratch_floats(vocab))

    def profile(self) -> None:
        self._device.profiling = True

    def laps(self) -> Callable[[], list[tuple[str, float]]]:
        laps = self._device.take_laps()
        return lambda: [(f"{name} {n}x{k}" if n else name, took) for name, n, k, took in laps]

    def capture(self, region: Callable[[], None]) -> Tape:
        tape = self._tape = Tape(self._device, self._native.Tape())
        try:
            tape.record(region)
        finally:
            self._tape = None
        return tape

    def prepare(self, batch: Batch) -> None:
        state = batch.state
        self._device.prepare(
            *(
                self._at(b, _INDEX)
                for b in (batch.tokens, batch.rows, batch.positions, batch.slots)
            ),
            self._at(batch.entry_rows, _INDEX),
            self._at(batch.starts, _INDEX),
            len(batch.entry_rows),
            *(self._at(b, _INDEX) for b in (state.lengths, state.last_tokens, state.block_table)),
            state.block_table.shape[1],
        )

    def embed(self, out: Tensor, table: PackedMatrix, ids: Tensor) -> None:
        _expect(out, len(ids), table.inputs)
        self._keep(table.memory)
        self._device.embed(self._at(out), table.native, self._at(ids, _INDEX), len(ids))

    def norm(self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm) -> None:
        rows, width = residual.shape
        _expect(out, rows, norm.weight.shape[0])
        self._device.norm(
            self._at(out),
            self._at(residual),
            self._at(delta),
            norm.delta_scale,
            rows,
            width,
            self._at(norm.weight),
            self._at(norm.bias),
            norm.eps,
            norm.centered,
        )

    def linear(self, out: Tensor, x: Tensor, matrix: PackedMatrix) -> None:
        rows = x.shape[0]
        _expect(x, rows, matrix.inputs)
        _expect(out, rows, matrix.outputs)
        self._keep(matrix.memory)
        needed = self._native.linear_scratch_bytes(rows, matrix.inputs) if matrix.int8 else 0
        scratch = self._scratch(self._linear_scratch, needed)
        self._device.linear(self._at(out), self._at(x), matrix.native, rows, scratch)

    def _heads(self, qkv: Tensor, cache: LayerCache, heads: Heads, batch: Batch) -> tuple[Any, ...]:
        tokens = batch.tokens.shape[0]
        _expect(qkv, tokens, (heads.count + 2 * cache.shape.kv_heads) * cache.shape.head_dim)
        self._keep(cache.memory)
        return self._at(qkv), tokens, heads.count, cache.native

    def store_kv(self, qkv: Tensor, cache: LayerCache, heads: Heads, batch: Batch) -> None:
        query, key = heads.query_norm, heads.key_norm
        self._device.store_kv(
            *self._heads(qkv, cache, heads, batch),
            self._at(batch.positions, _INDEX),
            self._at(batch.slots, _INDEX),
            self._at(heads.rope),
            self._at(query.weight) if query else 0,
            self._at(key.weight) if key else 0,
            query.eps if query else 0.0,
        )

    def attend(
        self, out: Tensor, qkv: Tensor, cache: LayerCache, heads: Heads, batch: Batch
    ) -> None:
        _expect(out, qkv.shape[0], heads.count * cache.shape.head_dim)
        self._device.attend(
            self._at(out),
            *self._heads(qkv, cache, heads, batch),
            self._at(batch.rows, _INDEX),
            self._at(batch.positions, _INDEX),
            self._at(batch.state.block_table, _INDEX),
            batch.state.block_table.shape[1],
            heads.scale,
            heads.window or 0,
        )

    def activate(self, out: Tensor, x: Tensor, kind: Activation) -> None:
        rows, width = out.shape
        gated = x.shape[1] != width
        _expect(x, rows, 2 * width if gated else width)
        self._device.activate(self._at(out), self._at(x), rows, width, gated, *SIGMOID_TERMS[kind])

    def select(self, out: Tensor, x: Tensor, indices: Tensor) -> None:
        _expect(out, len(indices), x.shape[1])
        if x.dtype is torch.float16:
            kernel, source = self._device.gather, self._at(x, torch.float16)
        else:
            kernel, source = self._device.select, self._at(x)
        kernel(self._at(out), source, self._at(indices, _INDEX), *out.shape)

    def rotate(self, x: Tensor, rope: Tensor, positions: Tensor) -> None:
        heads, dim = x.shape[1] // rope.shape[1], rope.shape[1]
        _expect(x, len(positions), heads * dim)
        self._device.rotate(
            self._at(x), len(x), heads, dim, self._at(rope), self._at(positions, _INDEX)
        )

    def scatter(self, cache: Tensor, x: Tensor, slots: Tensor) -> None:
        _expect(x, len(slots), cache.shape[1])
        self._device.scatter(
            self._at(cache, torch.float16), self._at(x), self._at(slots, _INDEX), *x.shape
        )

    def sample(self, out: Tensor, logits: Tensor, vocab: int, batch: Batch, greedy: bool) -> None:
        state, tables = batch.state, batch.tables
        _expect(out, len(batch.picks))
        _expect(tables.counts, len(state.lengths), vocab)
        _expect(logits, len(batch.picks), max(vocab, logits.shape[1]))
        if batch.depths is not None:
            _expect(batch.depths, len(batch.picks))
        self._device.sample(
            self._at(out, _INDEX),
            self._at(logits),
            *logits.shape,
            vocab,
            *(self._at(b, _INDEX) for b in (batch.picks, batch.rows, batch.positions)),
            *(self._at(batch.tokens, _INDEX), self._at(batch.depths, _INDEX), batch.lead),
            self._at(state.last_tokens, _INDEX),
            0 if greedy else self._at(state.temperatures),
            self._at(state.top_ks, _INDEX),
            self._at(state.top_ps),
            self._at(state.min_ps),
            self._at(state.streams, torch.int64),
            self._at(state.adjustments, _INDEX),
            self._at(state.penalties),
            self._at(state.masked_until, _INDEX),
            self._at(tables.counts, _INDEX),
            self._at(tables.biases),
            self._at(tables.masks, _INDEX),
            len(state.lengths),
            self._scratch(self._sampler_scratch, self._sampler_floats(vocab)),
        )

    def accept(self, samples: Tensor, batch: Batch) -> None:
        state, counts = batch.state, batch.tables.counts
        _expect(samples, len(batch.tokens))
        self._device.accept(
            *(self._at(b, _INDEX) for b in (samples, batch.tokens, batch.entry_rows, batch.starts)),
            len(batch.entry_rows),
            *(self._at(b, _INDEX) for b in (state.lengths, state.last_tokens, state.adjustments)),
            *(self._at(counts, _INDEX), counts.shape[1]),
        )

    def rank(self, out: Tensor, logits: Tensor, vocab: int, targets: Tensor, tops: Tensor) -> None:
        _expect(logits, len(out), max(vocab, logits.shape[1]))
        self._device.rank(
            *(self._at(out), out.shape[1], self._at(logits), *logits.shape, vocab),
            *(self._at(targets, _INDEX), self._at(tops, _INDEX)),
            self._scratch(self._sampler_scratch, self._sampler_floats(vocab)),
        )
