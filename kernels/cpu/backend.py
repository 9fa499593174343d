"""Implements the kernel interface with the native C++ extension."""

from typing import Self

import torch
from torch import Tensor

from tailrace.kernels.cpu.coded import CodedProducts
from tailrace.kernels.cpu.compressed import CompressedAttention
from tailrace.kernels.cpu.device import INDEX, expect
from tailrace.kernels.cpu.encoder import Encoders
from tailrace.kernels.cpu.low_rank import LowRankUpdates
from tailrace.kernels.cpu.sets import runnable_sets as runnable_sets
from tailrace.kernels.cpu.streams import HyperConnections
from tailrace.kernels.interface import Activation, Batch, Clamp, Gate, Norm, Size


class CpuKernels(CodedProducts, CompressedAttention, Encoders, HyperConnections, LowRankUpdates):
    """The CPU back end. This class adds the per-token kernels and the sampler to its bases."""

    def __init__(self, kernel_set: str, threads: int) -> None:
        if kernel_set not in runnable_sets():
            raise ValueError(f"this processor runs {runnable_sets()}, not {kernel_set!r}")
        super().__init__(kernel_set, threads)
        self.name = f"cpu-{kernel_set}"
        self.size_limits: dict[Size, int] = {
            "head_dim": self._native.MAX_HEAD_DIM,
            "kv_lora_rank + qk_rope_head_dim": self._native.MAX_LATENT_WIDTH,
            "index_head_dim": self._native.MAX_INDEX_DIM,
            "experts": self._native.MAX_EXPERTS,
            "convolution taps": self._native.MAX_TAPS,
            "recurrent key or state size": self._native.MAX_STATE_DEPTH,
            "head_dim of compressed attention": self._native.MAX_HEAD_DIM,
            "hc_mult": self._native.MAX_STREAMS,
        }
        self._sampler_scratch = torch.empty(0)

    def sibling(self) -> Self:
        other = type(self)(self.name.removeprefix("cpu-"), threads=1)
        other._device, other._threads = self._device, self._threads
        return other

    def reserve(self, tokens: int, picks: int, vocab: int, indexed: int = 0) -> None:
        self._reserve_products(tokens)
        self._reserve_index(indexed)
        self._sampler_scratch = torch.empty(self._sampler_floats(vocab))

    def _sampler_floats(self, vocab: int) -> int:
        return self._threads * int(self._native.sampler_scratch_floats(vocab))

    def prepare(self, batch: Batch) -> None:
        state = batch.state
        self._device.prepare(
            *(self._at(b, INDEX) for b in (batch.tokens, batch.rows, batch.positions, batch.slots)),
            self._at(batch.entry_rows, INDEX),
            self._at(batch.starts, INDEX),
            len(batch.entry_rows),
            *(self._at(b, INDEX) for b in (state.lengths, state.last_tokens, state.block_table)),
            state.block_table.shape[1],
        )

    def norm(self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm) -> None:
        rows, width = residual.shape
        expect(out, rows, norm.weight.shape[0])
        self._device.norm(
            self._at(out),
            self._at(residual),
            self._at(delta),
            norm.delta_scale,
            norm.residual_scale,
            rows,
            width,
            self._at(norm.weight),
            self._at(norm.bias),
            norm.eps,
            norm.centered,
            norm.normalizes,
        )

    def activate(
        self, out: Tensor, x: Tensor, kind: Activation, clamp: Clamp | None = None
    ) -> None:
        rows, width = out.shape
        gated = clamp is not None or x.shape[1] != width
        self._device.activate(
            self._strided(out, rows, width),
            self._strided(x, rows, 2 * width if gated else width),
            *(rows, width, gated, self._activation(kind, clamp)),
        )

    def gate(self, out: Tensor, x: Tensor, gates: Tensor, kind: Gate) -> None:
        rows, width = out.shape
        one_gate = gates.shape[1] == 1
        gates = gates.expand(rows, -1)
        self._device.gate(
            self._strided(out, rows, width),
            self._strided(x, rows, width),
            self._strided(gates, rows, 1 if one_gate else width),
            *(rows, width, one_gate, self._activation(kind)),
        )

    def add(self, out: Tensor, x: Tensor, y: Tensor | None) -> None:
        rows, width = out.shape
        y = None if y is None else y.expand(rows, -1)
        self._device.add(*(self._strided(b, rows, width) for b in (out, x, y)), rows, width)

    def clip(self, out: Tensor, x: Tensor, low: float, high: float) -> None:
        rows, width = out.shape
        self._device.clip(*(self._strided(b, rows, width) for b in (out, x)), *out.shape, low, high)

    def cap(self, logits: Tensor, limit: float) -> None:
        rows, width = logits.shape
        self._device.cap(self._strided(logits, rows, width), rows, width, limit)

    def select(self, out: Tensor, x: Tensor, indices: Tensor) -> None:
        expect(out, len(indices), x.shape[1])
        if x.dtype is torch.float16:
            kernel, source = self._device.gather, self._at(x, torch.float16)
        else:
            kernel, source = self._device.select, self._at(x)
        kernel(self._at(out), source, self._at(indices, INDEX), *out.shape)

    def rotate(self, x: Tensor, rope: Tensor, positions: Tensor) -> None:
        heads, dim = x.shape[1] // rope.shape[1], rope.shape[1]
        rows = self._strided(x, len(positions), heads * dim)
        self._device.rotate(rows, len(x), heads, dim, self._at(rope), self._at(positions, INDEX))

    def sample(self, out: Tensor, logits: Tensor, vocab: int, batch: Batch, greedy: bool) -> None:
        state, tables = batch.state, batch.tables
        expect(out, len(batch.picks))
        expect(tables.counts, len(state.lengths), vocab)
        expect(logits, len(batch.picks), max(vocab, logits.shape[1]))
        if batch.depths is not None:
            expect(batch.depths, len(batch.picks))
        self._device.sample(
            self._at(out, INDEX),
            self._at(logits),
            *logits.shape,
            vocab,
            *(self._at(b, INDEX) for b in (batch.picks, batch.rows, batch.positions)),
            *(self._at(batch.tokens, INDEX), self._at(batch.depths, INDEX), batch.lead),
            self._at(state.last_tokens, INDEX),
            0 if greedy else self._at(state.temperatures),
            self._at(state.top_ks, INDEX),
            self._at(state.top_ps),
            self._at(state.min_ps),
            self._at(state.streams, torch.int64),
            self._at(state.adjustments, INDEX),
            self._at(state.penalties),
            self._at(state.masked_until, INDEX),
            self._at(tables.counts, INDEX),
            self._at(tables.biases),
            self._at(tables.masks, INDEX),
            len(state.lengths),
            self._scratch(self._sampler_scratch, self._sampler_floats(vocab)),
        )

    def accept(self, samples: Tensor, batch: Batch) -> None:
        state, counts = batch.state, batch.tables.counts
        expect(samples, len(batch.tokens))
        self._device.accept(
            *(self._at(b, INDEX) for b in (samples, batch.tokens, batch.entry_rows, batch.starts)),
            len(batch.entry_rows),
            *(self._at(b, INDEX) for b in (state.lengths, state.last_tokens, state.adjustments)),
            *(self._at(counts, INDEX), counts.shape[1]),
        )

    def rank(self, out: Tensor, logits: Tensor, vocab: int, targets: Tensor, tops: Tensor) -> None:
        expect(logits, len(out), max(vocab, logits.shape[1]))
        self._device.rank(
            *(self._at(out), out.shape[1], self._at(logits), *logits.shape, vocab),
            *(self._at(targets, INDEX), self._at(tops, INDEX)),
            self._scratch(self._sampler_scratch, self._sampler_floats(vocab)),
        )
