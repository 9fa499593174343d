"""Runs each GPU kernel beside its reference, on the same inputs, and raises at the first mismatch.

Rounding errors never accumulate from op to op, so the tolerance is tight for a model of any depth.
For the same reason, the ops that follow a choice of experts or positions are given the GPU kernel's
choice, not the reference's.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.gpu.choices import indexing_is_valid, routing_is_valid, weights_for
from tailrace.kernels.gpu.coded import CodedExperts
from tailrace.kernels.gpu.experts import Experts
from tailrace.kernels.gpu.matrix import AnyMatrix, Matrix, pieces
from tailrace.kernels.gpu.packed import Packed
from tailrace.kernels.interface import (
    BLOCK_SIZE,
    Activation,
    Batch,
    CodedCall,
    Gate,
    Heads,
    Latents,
    Norm,
    Routing,
    Tables,
)
from tailrace.kernels.recurrent import Convolution, DeltaRule, StateSpace
from tailrace.kernels.reference import coded
from tailrace.kernels.reference.backend import DenseExperts, ReferenceKernels
from tailrace.kernels.scaled_cache import ScaledCache

_TOLERANCE = 0.03  # Relative to a row's L2 norm. Rounding to bf16 uses a tenth of it.
_SLICE = 1 << 24  # Weights that are converted to float32 at a time.
_SHORT_LIST = 16  # A top-k for the indexer, well below the self-check's longest context.
_T = TypeVar("_T")
_Cache = TypeVar("_Cache", bound=Tensor | ScaledCache)


class MismatchError(Exception):
    """A GPU kernel's result differs from the reference's."""


def row_error(actual: Tensor, expected: Tensor) -> float:
    """The largest relative L2 error of any row. A NaN counts as an infinite error."""
    actual, expected = (x.cpu().float().reshape(len(x), x[0].numel()) for x in (actual, expected))
    errors = (actual - expected).square().sum(1).sqrt() / (expected.square().sum(1).sqrt() + 1e-3)
    return float(errors.nan_to_num(torch.inf).max())


def _host_copy(value: _T) -> _T:
    """A copy on the host, with activations in float32."""
    if isinstance(value, Tensor):
        dtype = torch.float32 if value.is_floating_point() else value.dtype
        return cast(_T, value.to("cpu", dtype, copy=True))
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: _host_copy(getattr(value, f.name)) for f in fields(value)})
    return value


def _first_blocks(cache: _Cache, used: Tensor) -> _Cache:
    """A copy on the host, up to the highest of the blocks in `used`.

    `cache` is from `cache_in`, or from `allocate_slots` with a row for each slot.
    """
    blocks = int(used.max()) + 1
    first = cache[: blocks * BLOCK_SIZE if len(cache.shape) == 2 else blocks]
    return cast(_Cache, first.to("cpu", copy=True))


@dataclass(frozen=True, slots=True)
class _Part:
    matrix: Matrix | Packed
    index: int


def _parts(matrix: Matrix | Packed) -> list[Any]:
    return [_Part(matrix, index) for index in range(matrix.parts)]


class _Reference(ReferenceKernels):
    """Reference kernels that multiply by a `_Part` on the GPU, since copying weights is slow."""

    def linear(self, out: Tensor, x: Tensor, matrix: Any) -> None:
        whole, width = matrix.matrix, out.shape[1]
        outputs = matrix.index * width + torch.arange(width, device=x.device)
        step = _SLICE // whole.inputs
        for ids, to in zip(torch.split(outputs, step), torch.split(out, step, 1), strict=True):
            bias = None if whole.bias is None else whole.bias[ids]
            super().linear(to, x, self.pack(whole.rows(ids), bias, int8=False))


class CheckedKernels:
    """Stands in for `GpuKernels` during a step, and checks each op against the reference.

    `places` maps the id() of a `Norm` to the name of the part of the model that starts with it.
    Errors quote that name.
    """

    def __init__(
        self, kernels: GpuKernels, places: Mapping[int, str], rows: int, captured: bool
    ) -> None:
        """Only the first `rows` rows may be in use. `captured` is whether steps run as graphs."""
        self._kernels, self._reference, self._rows = kernels, _Reference(), rows
        self._places, self._place, self._captured = places, "the inputs", captured
        self.upload, self.download = kernels.upload, kernels.download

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

    def norm(self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm) -> None:
        self._place = self._places.get(id(norm), self._place)
        self._run_both("norm", out, residual, delta, norm)

    def linear(self, out: Tensor, x: Tensor, matrix: AnyMatrix) -> None:
        self._multiply("linear", out, x, matrix)

    def linear_heads(self, out: Tensor, x: Tensor, matrices: Matrix) -> None:
        self._multiply("linear_heads", out, x, matrices)

    def route(self, choices: Tensor, weights: Tensor, logits: Tensor, rule: Routing) -> None:
        self._kernels.route(choices, weights, logits, rule)
        self._kernels.synchronize()
        routed = _host_copy(choices), _host_copy(logits), _host_copy(rule)
        if not routing_is_valid(*routed):
            raise self._mismatch("route", "chooses other experts than the reference")
        self._compare("route", weights, weights_for(*routed))

    def mix(
        self, out: Tensor, x: Tensor, experts: Experts, choices: Tensor, weights: Tensor, add: bool
    ) -> None:
        pairs = zip(_parts(experts.expand), _parts(experts.reduce), strict=True)
        expected, dense = out.to(torch.float32, copy=True), DenseExperts(experts.shape, list(pairs))
        self._reference.mix(expected, x.float(), dense, choices, weights, add)
        self._kernels.mix(out, x, experts, choices, weights, add)
        self._compare("mix", out, expected)

    def mix_coded(self, out: Tensor, x: Tensor, experts: CodedExperts, call: CodedCall) -> None:
        self._kernels.synchronize()
        expected = out.to(torch.float32, copy=True)
        plain = coded.CodedExperts(experts.shape, experts.weights)
        self._reference.mix_coded(expected, x.float(), plain, call)
        self._kernels.mix_coded(out, x, experts, call)
        self._compare("mix_coded", out, expected)

    def rotate(self, x: Tensor, rope: Tensor, positions: Tensor) -> None:
        self._run_both("rotate", x, rope[: int(positions.max()) + 1], positions)

    def scatter(self, cache: Tensor, x: Tensor, slots: Tensor) -> None:
        expected = _first_blocks(cache, slots // BLOCK_SIZE)
        self._reference.scatter(expected, _host_copy(x), _host_copy(slots))
        self._kernels.scatter(cache, x, slots)
        self._compare_caches("scatter", cache, expected, _host_copy(slots))

    def index(
        self, out: Tensor, queries: Tensor, gains: Tensor, keys: Tensor, batch: Batch
    ) -> None:
        host_batch, lists = self._on_host(batch), [out]
        inputs = (
            _host_copy(queries),
            _host_copy(gains),
            _first_blocks(keys, host_batch.state.block_table),
        )
        # The whole context fits in `out`, so nothing is ranked. A shorter list tests the ranking.
        if host_batch.positions.max() < out.shape[1]:
            lists.append(out.new_zeros(len(out), _SHORT_LIST))
        for listed in lists:
            self._kernels.index(listed, queries, gains, keys, batch)
            self._kernels.synchronize()
            if not indexing_is_valid(_host_copy(listed), *inputs, host_batch):
                raise self._mismatch("index", "lists other positions than the reference")

    def attend_latent(
        self,
        out: Tensor,
        plain: Tensor,
        rotary: Tensor,
        cache: Latents,
        scale: float,
        chosen: Tensor | None,
        batch: Batch,
    ) -> None:
        expected, host_batch = _host_copy(out), self._on_host(batch)
        parts = (
            _first_blocks(x, host_batch.state.block_table) for x in (cache.plain, cache.rotary)
        )
        self._reference.attend_latent(
            expected,
            _host_copy(plain),
            _host_copy(rotary),
            Latents(*parts),
            scale,
            _host_copy(chosen),
            host_batch,
        )
        self._kernels.attend_latent(out, plain, rotary, cache, scale, chosen, batch)
        self._compare("attend_latent", out, expected)

    def store_kv(
        self, qkv: Tensor, cache: Tensor | ScaledCache, heads: Heads, batch: Batch
    ) -> None:
        host_qkv, host_batch = _host_copy(qkv), self._on_host(batch)
        host_cache = _first_blocks(cache, host_batch.state.block_table)
        rope = None if heads.rope is None else heads.rope[: int(host_batch.positions.max()) + 1]
        self._reference.store_kv(
            host_qkv, host_cache, _host_copy(replace(heads, rope=rope)), host_batch
        )
        self._kernels.store_kv(qkv, cache, heads, batch)
        self._compare("store_kv", qkv, host_qkv)
        positions = host_batch.positions
        blocks = host_batch.state.block_table[host_batch.rows, positions // BLOCK_SIZE]
        slots = blocks * BLOCK_SIZE + positions % BLOCK_SIZE
        actual = _first_blocks(cache, host_batch.state.block_table).float().flatten(0, 1)
        self._compare_caches("store_kv", actual, host_cache.float().flatten(0, 1), slots)

    def attend(
        self, out: Tensor, qkv: Tensor, cache: Tensor | ScaledCache, heads: Heads, batch: Batch
    ) -> None:
        expected, host_batch = _host_copy(out), self._on_host(batch)
        host_cache = _first_blocks(cache, host_batch.state.block_table)
        host_heads = _host_copy(replace(heads, rope=None))
        self._reference.attend(expected, _host_copy(qkv), host_cache, host_heads, host_batch)
        self._kernels.attend(out, qkv, cache, heads, batch)
        self._compare("attend", out, expected)

    def activate(self, out: Tensor, x: Tensor, kind: Activation) -> None:
        self._run_both("activate", out, x, kind)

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
        expected = _host_copy(flat if to_blocks else memory[blocks])
        self._kernels.copy_blocks(memory, blocks, flat, to_blocks)
        self._compare("copy_blocks", flat, expected)
        self._compare("copy_blocks", memory[blocks], expected)

    def select(self, out: Tensor, x: Tensor, indices: Tensor) -> None:
        self._kernels.select(out, x, indices)
        self._kernels.synchronize()
        self._compare("select", out, x[indices])  # On the device, since `x` may be a whole cache.

    def sample(self, out: Tensor, logits: Tensor, vocab: int, batch: Batch, greedy: bool) -> None:
        self._place, self._sampled = "the sampler", self._on_host(batch, tables=True)
        expected, after = _host_copy(out), _host_copy(self._sampled)
        self._reference.sample(expected, _host_copy(logits), vocab, after, greedy=False)
        self._kernels.sample(out, logits, vocab, batch, greedy)
        self._compare("sample", out, expected)
        self._compare_rows("sample", batch, after)

    def accept(self, samples: Tensor, batch: Batch) -> None:
        self._place, after = "the sampler", self._on_host(batch, tables=True)
        self._reference.accept(_host_copy(samples), after)
        self._kernels.accept(samples, batch)
        self._compare_rows("accept", batch, after)

    def rank(self, out: Tensor, logits: Tensor, vocab: int, targets: Tensor, tops: Tensor) -> None:
        self._place = "the logprobs"
        self._kernels.synchronize()  # Waits for pending uploads.
        expected = _host_copy(out)
        self._reference.rank(
            expected, _host_copy(logits), vocab, _host_copy(targets), _host_copy(tops)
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
        batch = _host_copy(replace(self._sampled, picks=self._sampled.picks[: len(logits)]))
        self._reference.sample(tokens, _host_copy(logits), vocab, batch, greedy=False)
        return tokens.tolist()

    def _on_host(self, batch: Batch, tables: bool = False) -> Batch:
        """Copies a batch to the host. Its `Tables` are large, and left empty unless `tables`."""
        self._kernels.synchronize()  # Waits for pending uploads.
        rows, whole = self._rows if tables else 0, batch.tables
        cut = Tables(whole.counts[:rows], whole.biases[:rows], whole.masks[: None if tables else 0])
        state = replace(batch.state, block_table=batch.state.block_table[: self._rows])
        return _host_copy(replace(batch, state=state, tables=cut, block_tables=None))

    def _multiply(self, op: str, out: Tensor, x: Tensor, matrix: AnyMatrix) -> None:
        expected = torch.empty_like(out, dtype=torch.float32)
        for piece, outputs in pieces(matrix):
            self._reference.linear_heads(expected[:, outputs], x.float(), _parts(piece))
        launch: Callable[[], None] = partial(getattr(self._kernels, op), out, x, matrix)
        # cuBLAS may round differently in a graph. That is enough to swap two experts that nearly
        # tie, after which this step's logits would be far from those of the replayed step.
        if self._captured:
            launch = self._kernels.capture(launch).replay
        launch()
        self._compare(op, out, expected)

    def _run_both(self, op: str, *arguments: Any) -> None:
        self._kernels.synchronize()
        # An input that is also the output must be one tensor on the host too.
        places = [(x.data_ptr(), x.shape) if isinstance(x, Tensor) else id(x) for x in arguments]
        copy_at = {place: _host_copy(x) for place, x in zip(places, arguments, strict=True)}
        copies = [copy_at[place] for place in places]
        getattr(self._reference, op)(*copies)
        getattr(self._kernels, op)(*arguments)
        for actual, expected in zip(arguments, copies, strict=True):
            if isinstance(actual, Tensor):
                self._compare(op, actual, expected)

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
        expected, after = _host_copy(out), _host_copy(used)
        getattr(self._reference, op)(
            expected, *map(_host_copy, inputs), after, _host_copy(rule), host_batch, keep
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

    def _compare(self, op: str, actual: Tensor, expected: Tensor) -> None:
        self._kernels.synchronize()
        if actual.is_floating_point():
            if (error := row_error(actual, expected)) <= _TOLERANCE:
                return
            detail = f"differs from the reference by {error:.0%}, above {_TOLERANCE:.0%}"
        elif torch.equal(actual.cpu(), expected):
            return
        else:
            detail = "gives other values than the reference"
        raise self._mismatch(op, detail)

    def _mismatch(self, op: str, detail: str) -> MismatchError:
        return MismatchError(f"in {self._place}, the {op} kernel {detail}")
