"""The kernel interface in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface import (
    BLOCK_SIZE,
    LAST_TOKEN,
    PADDING_ROW,
    PENALIZED,
    Activation,
    Batch,
    CacheShape,
    CaptureError,
    Heads,
    Norm,
)
from tailrace.kernels.reference import sampler
from tailrace.kernels.reference.int8 import round_trip
from tailrace.kernels.synchronous import SynchronousKernels


@dataclass(frozen=True, slots=True)
class DenseMatrix:
    weight: Tensor  # [outputs, inputs]; with int8, what quantization leaves of it
    bias: Tensor | None
    int8: bool
    damping: Tensor  # [inputs]


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.centered:
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
    return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


class ReferenceKernels(SynchronousKernels):
    """A layer's cache is a [slots, 2, kv_heads, head_dim] tensor of keys and values."""

    name = "reference"

    def pack(
        self, weight: Tensor, bias: Tensor | None, *, int8: bool, damping: Tensor | None = None
    ) -> DenseMatrix:
        weight = weight.float()
        if not int8 or damping is None:
            damping = torch.ones(weight.shape[1])
        if int8:
            weight = round_trip(weight / damping, activations=False)
        return DenseMatrix(weight, None if bias is None else bias.float(), int8, damping)

    def block_bytes(self, shape: CacheShape) -> int:
        return shape.layers * BLOCK_SIZE * 2 * shape.kv_heads * shape.head_dim * 2

    def allocate_cache(self, shape: CacheShape, blocks: int) -> list[Tensor]:
        size = (shape.layers, blocks * BLOCK_SIZE, 2, shape.kv_heads, shape.head_dim)
        return list(torch.zeros(size, dtype=torch.float16))

    def reserve(self, tokens: int, picks: int, vocab: int) -> None:
        """Plain torch allocates as it goes."""

    def capture(self, region: Callable[[], None]) -> NoReturn:
        raise CaptureError("the reference kernels run eagerly only")

    def prepare(self, batch: Batch) -> None:
        state, starts = batch.state, batch.starts.tolist()
        for row, start, end in zip(batch.entry_rows.tolist(), starts, starts[1:], strict=False):
            tokens = batch.tokens[start:end]
            tokens[tokens == LAST_TOKEN] = state.last_tokens[row]
            positions = torch.zeros(end - start, dtype=torch.int64)
            if row != PADDING_ROW:
                positions = state.lengths[row] + torch.arange(end - start)
                state.lengths[row] += end - start
            batch.rows[start:end] = row
            batch.positions[start:end] = positions
            blocks = state.block_table[row, positions // BLOCK_SIZE]
            batch.slots[start:end] = blocks * BLOCK_SIZE + positions % BLOCK_SIZE

    def embed(self, out: Tensor, table: DenseMatrix, ids: Tensor) -> None:
        out[:] = table.weight[ids, : out.shape[1]] * table.damping

    def norm(self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm) -> None:
        if delta is not None:
            residual += delta
        out[:] = _normalize(residual, norm)

    def linear(self, out: Tensor, x: Tensor, matrix: DenseMatrix) -> None:
        x = round_trip(x * matrix.damping, activations=True) if matrix.int8 else x
        out[:] = functional.linear(x, matrix.weight, matrix.bias)

    def store_kv(self, qkv: Tensor, cache: Tensor, heads: Heads, batch: Batch) -> None:
        kv_heads, head_dim = cache.shape[2:]
        by_head = qkv.view(len(qkv), -1, head_dim)
        queries, keys, values = torch.split(by_head, [heads.count, kv_heads, kv_heads], dim=1)
        for part, norm in ((queries, heads.query_norm), (keys, heads.key_norm)):
            if norm:
                part[:] = _normalize(part, norm)
            if heads.rope is not None:
                cos, sin = heads.rope[batch.positions, None].chunk(2, dim=2)
                a, b = part.chunk(2, dim=2)
                part[:] = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2)
        limit = torch.finfo(cache.dtype).max
        cache[batch.slots] = torch.stack([keys, values], dim=1).clamp(-limit, limit).to(cache.dtype)

    def attend(self, out: Tensor, qkv: Tensor, cache: Tensor, heads: Heads, batch: Batch) -> None:
        starts = batch.starts.tolist()
        queries = qkv.view(len(qkv), -1, cache.shape[3])[:, : heads.count]
        for row, start, end in zip(batch.entry_rows.tolist(), starts, starts[1:], strict=False):
            positions = batch.positions[start:end, None]
            past = torch.arange(int(positions.max()) + 1)
            slots = (
                batch.state.block_table[row, past // BLOCK_SIZE] * BLOCK_SIZE + past % BLOCK_SIZE
            )
            keys, values = cache[slots].float().permute(1, 2, 0, 3)  # [kv_heads, past, head_dim]
            visible = (past <= positions) & (past > positions - (heads.window or len(past)))
            attended = functional.scaled_dot_product_attention(
                queries[start:end].transpose(0, 1),
                keys,
                values,
                attn_mask=visible,
                scale=heads.scale,
                enable_gqa=True,
            )
            out[start:end] = attended.transpose(0, 1).flatten(1)

    def activate(self, out: Tensor, x: Tensor, kind: Activation) -> None:
        gate, up = x[:, : out.shape[1]], x[:, out.shape[1] :]
        y = functional.silu(gate) if kind == "silu" else functional.gelu(gate, approximate="tanh")
        out[:] = y * up if up.numel() else y

    def select(self, out: Tensor, x: Tensor, indices: Tensor) -> None:
        out[:] = x[indices]

    def sample(self, out: Tensor, logits: Tensor, vocab: int, batch: Batch, greedy: bool) -> None:
        state = batch.state
        for i, pick in enumerate(batch.picks.tolist()):
            row, position = int(batch.rows[pick]), int(batch.positions[pick])
            scores = sampler.adjusted(logits[i, :vocab], batch, row, position)
            temperature = 0 if greedy else float(state.temperatures[row])
            if temperature and scores.max().isfinite():
                top_p, min_p = float(state.top_ps[row]), float(state.min_ps[row])
                scores = sampler.filtered(scores, temperature, int(state.top_ks[row]), top_p, min_p)
                scores += sampler.gumbel_noise(int(state.streams[row]), position, vocab)
            out[i] = token = sampler.draw(scores)
            if row != PADDING_ROW:
                state.last_tokens[row] = max(token, 0)
            if state.adjustments[row] & PENALIZED:
                batch.tables.counts[row, max(token, 0)] += 2

    def rank(self, out: Tensor, logits: Tensor, vocab: int, targets: Tensor, tops: Tensor) -> None:
        for i, top in enumerate(tops.tolist()):
            if top >= 0:
                target, logprobs = max(0, int(targets[i])), logits[i].log_softmax(0)
                ids = logits[i, :vocab].argsort(descending=True, stable=True)[:top]
                out[i, 0] = logprobs[target]
                out[i, 1] = 1 + (logits[i, :vocab] > logits[i, target]).sum()
                out[i, 2 : 2 + 2 * top] = torch.stack([ids, logprobs[ids]], 1).flatten()
