"""Runs each GPU kernel beside its reference, on the same inputs, and raises at the first mismatch.

Rounding errors never accumulate from op to op, so the tolerance is tight for a model of any depth.
For the same reason, the ops that follow a choice of experts or positions are given the GPU kernel's
choice, not the reference's.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.gpu.checked_compressed import CompressedChecks
from tailrace.kernels.gpu.checked_encoder import EncoderChecks
from tailrace.kernels.gpu.checked_latent import LatentChecks
from tailrace.kernels.gpu.checked_products import ProductChecks, ReferenceOnDevice
from tailrace.kernels.gpu.choices import routing_is_valid, weights_for
from tailrace.kernels.gpu.coded_mixer import AnyExperts
from tailrace.kernels.gpu.comparison import (
    MismatchError,
    first_blocks,
    host_copy,
    only_tokens,
    row_error,
)
from tailrace.kernels.gpu.matrix import AnyMatrix, pieces
from tailrace.kernels.interface import (
    BLOCK_SIZE,
    Activation,
    Batch,
    Clamp,
    CodedCall,
    Gate,
    Heads,
    Norm,
    Routing,
)
from tailrace.kernels.low_rank import TokenAdapters, UpdateTable
from tailrace.kernels.recurrent import Convolution, DeltaRule, StateSpace
from tailrace.kernels.scaled_cache import ScaledCache

__all__ = ["CheckedKernels", "MismatchError", "row_error"]


class CheckedKernels(CompressedChecks, EncoderChecks, LatentChecks, ProductChecks):
    """Stands in for `GpuKernels` during a step, and checks each op against the reference.

    `places` maps the id() of a `Norm` or `Connection` to the name of the part of the model that
    starts with it. Errors quote that name.
    """

    def __init__(
        self, kernels: GpuKernels, places: Mapping[int, str], rows: int, captured: bool
    ) -> None:
        """Only the first `rows` rows may be in use. `captured` is whether steps run as graphs."""
        super().__init__(kernels, ReferenceOnDevice(), places, rows)
        self._captured = captured
        self.upload, self.download = kernels.upload, kernels.download
        self.expands = kernels.expands

    def prepare(self, batch: Batch) -> None:
        self._place = "the inputs"
        self._reference.prepare(after := self._on_host(batch))
        self._kernels.prepare(batch)
        for name in ("tokens", "rows", "positions", "slots"):
            self._compare("prepare", getattr(batch, name), getattr(after, name))
        self._compare("prepare", batch.state.lengths, after.state.lengths)

    def embed(self, out: Tensor, table: AnyMatrix, ids: Tensor) -> None:
        self._kernels.embed(out, table, ids)
        self._kernels.synchronize()
        for piece, rows in pieces(table):
            if (own := (ids >= rows.start) & (ids < rows.stop)).any():
                self._compare("embed", out[own], piece.rows(ids[own] - rows.start))

    def adapt(self, out: Tensor, x: Tensor, table: UpdateTable, tokens: TokenAdapters) -> None:
        self._kernels.synchronize()
        self._reference.adapt(expected := host_copy(out), host_copy(x), table, host_copy(tokens))
        self._kernels.adapt(out, x, table, tokens)
        self._compare("adapt", out, expected)

    def norm(self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm) -> None:
        self.reach(norm)
        self._run_both("norm", out, residual, delta, norm)

    def route(
        self,
        choices: Tensor,
        weights: Tensor,
        logits: Tensor,
        rule: Routing,
        ids: Tensor | None = None,
    ) -> None:
        self._kernels.route(choices, weights, logits, rule, ids)
        self._kernels.synchronize()
        routed = host_copy(choices), host_copy(logits), host_copy(rule)
        if not routing_is_valid(*routed, host_copy(ids)):
            raise self._mismatch("route", "chooses other experts than the reference")
        self._compare("route", weights, weights_for(*routed))

    def mix_coded(self, out: Tensor, x: Tensor, experts: AnyExperts, call: CodedCall) -> None:
        self._kernels.synchronize()
        own = self._tokens_to_compare(len(out))
        choices, weights, in_prompt = (
            each if each is None else each[own]
            for each in (call.choices, call.weights, call.in_prompt)
        )
        cut = replace(call, choices=choices, weights=weights, in_prompt=in_prompt)
        expected = out[own].to(torch.float32, copy=True)
        plain = self._reference.pack_coded(experts.shape, experts.weights)
        self._reference.mix_coded(expected, x[own].float(), plain, cut)
        self._kernels.mix_coded(out, x, experts, call)
        self._compare_tokens("mix_coded", out, own, expected)

    def rotate(self, x: Tensor, rope: Tensor, positions: Tensor) -> None:
        self._kernels.synchronize()  # Waits for pending uploads.
        self._run_both("rotate", x, rope[: int(positions.max()) + 1], positions)

    def scatter(self, cache: Tensor, x: Tensor, slots: Tensor) -> None:
        expected = first_blocks(cache, slots // BLOCK_SIZE)
        self._reference.scatter(expected, host_copy(x), host_copy(slots))
        self._kernels.scatter(cache, x, slots)
        self._compare_caches("scatter", cache, expected, host_copy(slots))

    def index(
        self, out: Tensor, queries: Tensor, gains: Tensor, keys: Tensor, batch: Batch
    ) -> None:
        self._index("index", out, queries, gains, keys, batch)

    def store_kv(
        self, qkv: Tensor, cache: Tensor | ScaledCache, heads: Heads, batch: Batch
    ) -> None:
        host_qkv, host_batch = host_copy(qkv), self._on_host(batch)
        host_cache = first_blocks(cache, host_batch.state.block_table)
        rope_rows = host_batch.positions if host_batch.rope_rows is None else host_batch.rope_rows
        rope = None if heads.rope is None else heads.rope[: int(rope_rows.max()) + 1]
        self._reference.store_kv(
            host_qkv, host_cache, host_copy(replace(heads, rope=rope)), host_batch
        )
        self._kernels.store_kv(qkv, cache, heads, batch)
        self._compare("store_kv", qkv, host_qkv)
        positions = host_batch.positions
        blocks = host_batch.state.block_table[host_batch.rows, positions // BLOCK_SIZE]
        slots = blocks * BLOCK_SIZE + positions % BLOCK_SIZE
        actual = first_blocks(cache, host_batch.state.block_table).float().flatten(0, 1)
        self._compare_caches("store_kv", actual, host_cache.float().flatten(0, 1), slots)

    def attend(
        self, out: Tensor, qkv: Tensor, cache: Tensor | ScaledCache, heads: Heads, batch: Batch
    ) -> None:
        own = self._tokens_to_compare(len(out))
        host_batch, expected = only_tokens(self._on_host(batch), own), host_copy(out[own])
        host_cache = first_blocks(cache, host_batch.state.block_table)
        host_heads = host_copy(replace(heads, rope=None))
        self._reference.attend(expected, host_copy(qkv[own]), host_cache, host_heads, host_batch)
        self._kernels.attend(out, qkv, cache, heads, batch)
        self._compare_tokens("attend", out, own, expected)

    def activate(
        self, out: Tensor, x: Tensor, kind: Activation, clamp: Clamp | None = None
    ) -> None:
        self._run_both("activate", out, x, kind, clamp)

    def gate(self, out: Tensor, x: Tensor, gates: Tensor, kind: Gate) -> None:
        self._run_both("gate", out, x, gates, kind)

    def add(self, out: Tensor, x: Tensor, y: Tensor | None) -> None:
        self._run_both("add", out, x, y)

    def cap(self, logits: Tensor, limit: float) -> None:
        self._run_both("cap", logits, limit)

    def convolve(
        self,
        out: Tensor | None,
        x: Tensor,
        state: Tensor,
        conv: Convolution,
        batch: Batch,
        keep: bool,
    ) -> None:
        self._recur("convolve", out, [x], state, conv, batch, keep)

    def delta_rule(
        self,
        out: Tensor | None,
        qkv: Tensor,
        gates: Tensor,
        state: Tensor,
        rule: DeltaRule,
        batch: Batch,
        keep: bool,
    ) -> None:
        self._recur("delta_rule", out, [qkv, gates], state, rule, batch, keep)

    def scan(
        self,
        out: Tensor | None,
        xbc: Tensor,
        steps: Tensor,
        state: Tensor,
        space: StateSpace,
        batch: Batch,
        keep: bool,
    ) -> None:
        self._recur("scan", out, [xbc, steps], state, space, batch, keep)

    def copy_blocks(self, memory: Tensor, blocks: Tensor, flat: Tensor, to_blocks: bool) -> None:
        self._place = "a snapshot of recurrent state"
        self._kernels.synchronize()
        expected = host_copy(flat if to_blocks else memory[blocks])
        self._kernels.copy_blocks(memory, blocks, flat, to_blocks)
        self._compare("copy_blocks", flat, expected)
        self._compare("copy_blocks", memory[blocks], expected)

    def select(self, out: Tensor, x: Tensor, indices: Tensor) -> None:
        self._kernels.select(out, x, indices)
        self._kernels.synchronize()
        self._compare("select", out, x[indices])  # On the device, since `x` may be a whole cache.

    def sample(self, out: Tensor, logits: Tensor, vocab: int, batch: Batch, greedy: bool) -> None:
        self._place, self._sampled = "the sampler", self._on_host(batch, tables=True)
        expected, after = host_copy(out), host_copy(self._sampled)
        self._reference.sample(expected, host_copy(logits), vocab, after, greedy=False)
        self._kernels.sample(out, logits, vocab, batch, greedy)
        self._compare("sample", out, expected)
        self._compare_rows("sample", batch, after)

    def accept(self, samples: Tensor, batch: Batch) -> None:
        self._place, after = "the sampler", self._on_host(batch, tables=True)
        self._reference.accept(host_copy(samples), after)
        self._kernels.accept(samples, batch)
        self._compare_rows("accept", batch, after)

    def rank(self, out: Tensor, logits: Tensor, vocab: int, targets: Tensor, tops: Tensor) -> None:
        self._place = "the logprobs"
        self._kernels.synchronize()  # Waits for pending uploads.
        expected = host_copy(out)
        self._reference.rank(
            expected, host_copy(logits), vocab, host_copy(targets), host_copy(tops)
        )
        self._kernels.rank(out, logits, vocab, targets, tops)
        self._compare("rank", out[:, :1], expected[:, :1])
        self._compare("rank", out[:, 1].int(), expected[:, 1].int())
        self._compare("rank", out[:, 3::2], expected[:, 3::2])
        self._compare("rank", out[:, 2::2].int(), expected[:, 2::2].int())

    def draw(self, logits: Tensor, vocab: int) -> list[int]:
        """The tokens that the reference samples from `logits`, for the first picks of a batch.

        The batch is that of the latest call to `sample`.
        """
        tokens = torch.zeros(len(logits), dtype=torch.int32)
        batch = host_copy(replace(self._sampled, picks=self._sampled.picks[: len(logits)]))
        self._reference.sample(tokens, host_copy(logits), vocab, batch, greedy=False)
        return tokens.tolist()

    def _recur(
        self,
        op: str,
        out: Tensor | None,
        inputs: list[Tensor],
        state: Tensor,
        rule: object,
        batch: Batch,
        keep: bool,
    ) -> None:
        host_batch, used = self._on_host(batch), state[: self._rows]
        expected, after = host_copy(out), host_copy(used)
        getattr(self._reference, op)(
            expected, *map(host_copy, inputs), after, host_copy(rule), host_batch, keep
        )
        getattr(self._kernels, op)(out, *inputs, state, rule, batch, keep)
        if out is not None and expected is not None:
            self._compare(op, out, expected)
        self._kernels.synchronize()
        unwritten = ~after.isfinite()  # A row that no request has used may hold anything.
        self._compare(op, used.cpu().masked_fill(unwritten, 0), after.masked_fill(unwritten, 0))

    def _compare_caches(self, op: str, cache: Tensor, expected: Tensor, slots: Tensor) -> None:
        """Compares `slots` by value, and the other slots, which may hold anything, by their bits.

        It skips block 0, which all padding tokens write to in no defined order.
        """
        self._kernels.synchronize()
        actual, slots = cache[: len(expected)].to("cpu", copy=True), slots[slots >= BLOCK_SIZE]
        if len(slots):
            self._compare(op, actual[slots], expected[slots])
        actual[slots] = expected[slots]
        self._compare(op, *(x[BLOCK_SIZE:].view(torch.int16) for x in (actual, expected)))

    def _compare_rows(self, op: str, batch: Batch, expected: Batch) -> None:
        self._compare(op, batch.state.lengths, expected.state.lengths)
        self._compare(op, batch.state.last_tokens, expected.state.last_tokens)
        self._compare(op, batch.tables.counts[: self._rows], expected.tables.counts)
