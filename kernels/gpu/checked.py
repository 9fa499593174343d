"""Runs each GPU kernel beside its reference, on the same inputs, and raises at the first mismatch.

Rounding never builds up from op to op, so the tolerance is tight for a model of any depth.
"""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.gpu.matrix import Matrix
from tailrace.kernels.interface import BLOCK_SIZE, Activation, Batch, Heads, Norm, Tables
from tailrace.kernels.reference.backend import ReferenceKernels

_TOLERANCE = 0.03  # Of a row's length. Rounding to bf16 costs a tenth of it.
_SLICE = 1 << 24  # Weights that are widened at a time.
_T = TypeVar("_T")


class MismatchError(Exception):
    pass


def row_error(actual: Tensor, expected: Tensor) -> float:
    """The largest distance between two rows, over the expected one's length; infinite for NaN."""
    actual, expected = (x.cpu().float().reshape(len(x), -1) for x in (actual, expected))
    errors = (actual - expected).square().sum(1).sqrt() / (expected.square().sum(1).sqrt() + 1e-3)
    return float(errors.nan_to_num(torch.inf).max())


def _twin(value: _T) -> _T:
    """A copy on the host, with activations in float32."""
    if isinstance(value, Tensor):
        dtype = torch.float32 if value.is_floating_point() else value.dtype
        return cast(_T, value.to("cpu", dtype, copy=True))
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: _twin(getattr(value, f.name)) for f in fields(value)})
    return value


class CheckedKernels:
    """Has the ops of a step. `places` says where each norm is in the model, by its id."""

    def __init__(self, kernels: GpuKernels, places: Mapping[int, str], rows: int) -> None:
        """Only the first `rows` rows may be in use."""
        self._kernels, self._reference, self._rows = kernels, ReferenceKernels(), rows
        self._places, self._place = places, "the inputs"
        self.upload, self.download = kernels.upload, kernels.download

    def prepare(self, batch: Batch) -> None:
        self._place = "the inputs"
        self._kernels.synchronize()  # The uploads.
        tables = (getattr(batch.tables, name)[: self._rows] for name in Tables.__slots__)
        self._batch = _twin(replace(batch, tables=Tables(*tables)))
        self._reference.prepare(self._batch)
        self._kernels.prepare(batch)
        for name in ("tokens", "rows", "positions", "slots"):
            self._compare("prepare", getattr(batch, name), getattr(self._batch, name))
        self._compare("prepare", batch.state.lengths, self._batch.state.lengths)

    def embed(self, out: Tensor, table: Matrix, ids: Tensor) -> None:
        self._kernels.embed(out, table, ids)
        self._compare("embed", out, table.rows(ids))

    def norm(self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm) -> None:
        self._place = self._places[id(norm)]
        self._both("norm", out, residual, delta, norm)

    def linear(self, out: Tensor, x: Tensor, matrix: Matrix) -> None:
        # On the device, since the weights would take long to copy.
        parts = []
        outputs = torch.arange(matrix.outputs, device=x.device)
        for ids in torch.split(outputs, _SLICE // matrix.inputs):
            bias = None if matrix.bias is None else matrix.bias[ids]
            dense = self._reference.pack(matrix.rows(ids), bias, int8=False)
            parts.append(x.new_empty((len(x), len(ids)), dtype=torch.float32))
            self._reference.linear(parts[-1], x.float(), dense)
        self._kernels.linear(out, x, matrix)
        self._compare("linear", out, torch.cat(parts, 1))

    def store_kv(self, qkv: Tensor, cache: Tensor, heads: Heads, batch: Batch) -> None:
        twin_qkv, twin_cache = _twin(qkv), self._cache_in_use(cache)
        rope = None if heads.rope is None else heads.rope[: len(twin_cache)]
        self._reference.store_kv(
            twin_qkv, twin_cache, _twin(replace(heads, rope=rope)), self._batch
        )
        self._kernels.store_kv(qkv, cache, heads, batch)
        self._compare("store_kv", qkv, twin_qkv)
        self._compare("store_kv", cache[: len(twin_cache)], twin_cache)

    def attend(self, out: Tensor, qkv: Tensor, cache: Tensor, heads: Heads, batch: Batch) -> None:
        expected = _twin(out)
        self._reference.attend(expected, _twin(qkv), self._cache_in_use(cache), heads, self._batch)
        self._kernels.attend(out, qkv, cache, heads, batch)
        self._compare("attend", out, expected)

    def activate(self, out: Tensor, x: Tensor, kind: Activation) -> None:
        self._both("activate", out, x, kind)

    def select(self, out: Tensor, x: Tensor, indices: Tensor) -> None:
        self._both("select", out, x, indices)

    def sample(self, out: Tensor, logits: Tensor, vocab: int, batch: Batch, greedy: bool) -> None:
        self._place = "the sampler"
        expected, after = _twin(out), _twin(self._batch)
        self._reference.sample(expected, _twin(logits), vocab, after, greedy=False)
        self._kernels.sample(out, logits, vocab, batch, greedy)
        self._compare("sample", out, expected)
        self._compare("sample", batch.state.last_tokens, after.state.last_tokens)
        self._compare("sample", batch.tables.counts[: self._rows], after.tables.counts)

    def rank(self, out: Tensor, logits: Tensor, vocab: int, targets: Tensor, tops: Tensor) -> None:
        self._place = "the logprobs"
        self._kernels.synchronize()  # The uploads.
        expected = _twin(out)
        self._reference.rank(expected, _twin(logits), vocab, _twin(targets), _twin(tops))
        self._kernels.rank(out, logits, vocab, targets, tops)
        self._compare("rank", out[:, :1], expected[:, :1])
        self._compare("rank", out[:, 1].int(), expected[:, 1].int())
        self._compare("rank", out[:, 3::2], expected[:, 3::2])
        self._compare("rank", out[:, 2::2].int(), expected[:, 2::2].int())

    def draw(self, logits: Tensor, vocab: int) -> list[int]:
        """What the reference draws from these logits, for the latest step's picks."""
        tokens = torch.zeros(len(logits), dtype=torch.int32)
        self._reference.sample(tokens, _twin(logits), vocab, _twin(self._batch), greedy=False)
        return tokens.tolist()

    def _cache_in_use(self, cache: Tensor) -> Tensor:
        blocks = int(self._batch.state.block_table.max()) + 1
        return cache[: blocks * BLOCK_SIZE].to("cpu", copy=True)

    def _both(self, op: str, *arguments: Any) -> None:
        twins = [_twin(argument) for argument in arguments]
        getattr(self._reference, op)(*twins)
        getattr(self._kernels, op)(*arguments)
        for actual, expected in zip(arguments, twins, strict=True):
            if isinstance(actual, Tensor):
                self._compare(op, actual, expected)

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
        raise MismatchError(f"in {self._place}, the {op} kernel {detail}")
