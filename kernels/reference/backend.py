"""The kernel interface in plain torch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, Self

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface import (
    BLOCK_SIZE,
    LAST_TOKEN,
    PADDING_ROW,
    Activation,
    Batch,
    CacheShape,
    CaptureError,
    Clamp,
    CodedCall,
    ExpertShape,
    Gate,
    Heads,
    Latents,
    Norm,
    Routing,
    Size,
)
from tailrace.kernels.low_rank import Factors, TokenAdapters, UpdateTable
from tailrace.kernels.qsrt import QsrtWeights
from tailrace.kernels.quantized import Quantized
from tailrace.kernels.reference import (
    coded,
    compressed,
    encoder,
    latent,
    low_rank,
    qsrt,
    recurrent,
    routing,
    sampler,
    streams,
)
from tailrace.kernels.reference.int8 import round_trip
from tailrace.kernels.scaled_cache import ScaledCache, spread_outliers
from tailrace.kernels.synchronous import SynchronousKernels
from tailrace.kernels.trellis import CodedWeights
from tailrace.kernels.weights import Weight, decode


@dataclass(frozen=True, slots=True)
class DenseMatrix:
    """A float32 weight matrix and its bias."""

    weight: Tensor  # [outputs, inputs]; with int8, after quantizing and dequantizing
    bias: Tensor | None
    int8: bool
    damping: Tensor  # [inputs]


@dataclass(frozen=True, slots=True)
class DenseExperts:
    """One layer's experts. Each is its gate and up matrix, and its down matrix."""

    shape: ExpertShape
    matrices: list[tuple[DenseMatrix, DenseMatrix]]


_FUNCTIONS: dict[Activation | Gate, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    if not norm.normalizes:
        return x * norm.weight
    if norm.centered:
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
    return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def _rotate(heads: Tensor, angles: Tensor) -> None:
    cos, sin = angles[:, None].chunk(2, dim=2)
    a, b = (half[..., : cos.shape[2]] for half in heads.chunk(2, dim=2))
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin


class ReferenceKernels(SynchronousKernels):
    """The reference back end.

    A layer's KV cache is [blocks, BLOCK_SIZE, 2, kv_heads, head_dim], as a tensor or `ScaledCache`.
    """

    name = "reference"
    cache_type = torch.float16
    convolve = staticmethod(recurrent.convolve)
    delta_rule = staticmethod(recurrent.delta_rule)
    scan = staticmethod(recurrent.scan)
    rotate_tail = staticmethod(compressed.rotate_tail)
    store_recent = staticmethod(compressed.store_recent)
    load_recent = staticmethod(compressed.load_recent)
    compress = staticmethod(compressed.compress)
    index_entries = staticmethod(compressed.index_entries)
    attend_compressed = staticmethod(compressed.attend_compressed)
    read_streams = staticmethod(streams.read_streams)
    write_streams = staticmethod(streams.write_streams)
    attend_bidirectional = staticmethod(encoder.attend_bidirectional)
    pool = staticmethod(encoder.pool)

    @property
    def size_limits(self) -> dict[Size, int]:
        return {}

    def sibling(self) -> Self:
        return self

    def pack(
        self, weight: Weight, bias: Tensor | None, *, int8: bool, damping: Tensor | None = None
    ) -> DenseMatrix:
        """Activations are not rounded for a matrix that is quantized, wholly or in part."""
        weight, int8 = decode(weight).float(), int8 and isinstance(weight, Tensor)
        if not int8 or damping is None:
            damping = torch.ones(weight.shape[1])
        if int8:
            weight = round_trip(weight / damping, activations=False)
        return DenseMatrix(weight, None if bias is None else bias.float(), int8, damping)

    def pack_heads(self, weight: Tensor | Sequence[Quantized], *, int8: bool) -> list[DenseMatrix]:
        return [self.pack(head, None, int8=int8) for head in weight]

    def pack_experts(
        self,
        shape: ExpertShape,
        weights: Iterable[tuple[Tensor | Quantized, Tensor | Quantized]],
        *,
        int8: bool,
        biases: tuple[Tensor, Tensor] | None = None,
    ) -> DenseExperts:
        def pack(weight: Weight, side: int, expert: int) -> DenseMatrix:
            return self.pack(weight, biases[side][expert] if biases else None, int8=int8)

        pairs = [(pack(up, 0, i), pack(down, 1, i)) for i, (up, down) in enumerate(weights)]
        return DenseExperts(shape, pairs)

    def pack_coded(
        self, shape: ExpertShape, weights: CodedWeights | QsrtWeights
    ) -> coded.CodedExperts | qsrt.QsrtExperts:
        if isinstance(weights, QsrtWeights):
            return qsrt.QsrtExperts(shape, weights)
        return coded.CodedExperts(shape, weights)

    def cache_bytes(self, shape: CacheShape) -> int:
        if shape.dtype != "auto":
            return ScaledCache.bytes_in_block(shape)
        return BLOCK_SIZE * 2 * shape.kv_heads * shape.head_dim * self.cache_type.itemsize

    def block_bytes(self, contents: int) -> int:
        return contents

    def allocate_blocks(self, blocks: int, size: int) -> Tensor:
        return torch.zeros(blocks, size, dtype=torch.uint8)

    def cache_in(self, memory: Tensor, offset: int, shape: CacheShape) -> Tensor | ScaledCache:
        if shape.dtype != "auto":
            return ScaledCache.within(memory, offset, shape)
        own = memory[:, offset : offset + self.cache_bytes(shape)].view(self.cache_type)
        return own.view(len(memory), BLOCK_SIZE, 2, shape.kv_heads, shape.head_dim)

    def copy_blocks(self, memory: Tensor, blocks: Tensor, flat: Tensor, to_blocks: bool) -> None:
        if to_blocks:
            memory[blocks] = flat
        else:
            flat[:] = memory[blocks]

    def allocate_slots(self, blocks: int, width: int) -> Tensor:
        return torch.zeros(blocks * BLOCK_SIZE, width, dtype=self.cache_type)

    def reserve(self, tokens: int, picks: int, vocab: int, indexed: int = 0) -> None:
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
            residual += norm.delta_scale * delta
            residual *= norm.residual_scale
        out[:] = _normalize(residual, norm)

    def linear(self, out: Tensor, x: Tensor, matrix: DenseMatrix) -> None:
        x = round_trip(x * matrix.damping, activations=True) if matrix.int8 else x
        out[:] = functional.linear(x, matrix.weight, matrix.bias)

    def linear_heads(self, out: Tensor, x: Tensor, matrices: list[DenseMatrix]) -> None:
        parts = out.chunk(len(matrices), 1), x.chunk(len(matrices), 1)
        for to, head, matrix in zip(*parts, matrices, strict=True):
            self.linear(to, head, matrix)

    def pack_factors(self, updates: Sequence[Factors]) -> list[Factors]:
        return list(updates)

    def adapt(self, out: Tensor, x: Tensor, table: UpdateTable, tokens: TokenAdapters) -> None:
        low_rank.adapt(out, x, table, tokens)

    def route(
        self,
        choices: Tensor,
        weights: Tensor,
        logits: Tensor,
        rule: Routing,
        ids: Tensor | None = None,
    ) -> None:
        choices[:], weights[:] = routing.route(logits, choices.shape[1], rule, ids)

    def mix(
        self,
        out: Tensor,
        x: Tensor,
        experts: DenseExperts,
        choices: Tensor,
        weights: Tensor,
        add: bool,
    ) -> None:
        shape = experts.shape
        outputs = x.new_zeros(*choices.shape, shape.hidden)
        for expert in set(choices.flatten().tolist()) - {shape.count}:
            tokens, places = torch.where(choices == expert)
            widths = (1 + shape.gated) * shape.intermediate, shape.intermediate, shape.hidden
            expanded, activated, reduced = (x.new_empty(len(tokens), width) for width in widths)
            self.linear(expanded, x[tokens], experts.matrices[expert][0])
            self.activate(activated, expanded, shape.activation, shape.clamp)
            self.linear(reduced, activated, experts.matrices[expert][1])
            outputs[tokens, places] = reduced
        out[:] = (outputs * weights[..., None]).sum(1) + (out if add else 0)

    def mix_coded(
        self,
        out: Tensor,
        x: Tensor,
        experts: coded.CodedExperts | qsrt.QsrtExperts,
        call: CodedCall,
    ) -> None:
        if isinstance(experts, qsrt.QsrtExperts):
            qsrt.mix(out, x, experts, call, self.activate)
        else:
            coded.mix(out, x, experts, call, self.activate)

    def rotate(self, x: Tensor, rope: Tensor, positions: Tensor) -> None:
        _rotate(torch.unflatten(x, 1, (-1, rope.shape[1])), rope[positions])

    def scatter(self, cache: Tensor, x: Tensor, slots: Tensor) -> None:
        limit = torch.finfo(cache.dtype).max
        cache[slots] = x.nan_to_num(-limit).clamp(-limit, limit).to(cache.dtype)

    def index(
        self, out: Tensor, queries: Tensor, gains: Tensor, keys: Tensor, batch: Batch
    ) -> None:
        latent.index(out, queries, gains, keys, batch)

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
        latent.attend(out, plain, rotary, cache, scale, chosen, batch)

    def store_kv(
        self, qkv: Tensor, cache: Tensor | ScaledCache, heads: Heads, batch: Batch
    ) -> None:
        kv_heads, positions = 0 if heads.shares_cache else cache.shape[3], batch.positions
        by_head = qkv.view(len(qkv), -1, cache.shape[4])
        queries, keys, values = torch.split(by_head, [heads.count, kv_heads, kv_heads], dim=1)
        for part, norm in ((queries, heads.query_norm), (keys, heads.key_norm)):
            if norm:
                part[:] = _normalize(part, norm)
            if heads.rope is not None:
                _rotate(part, heads.rope[positions if batch.rope_rows is None else batch.rope_rows])
            if cache.dtype == torch.int8:
                part[:] = spread_outliers(part)
        if not heads.shares_cache:
            values = _normalize(values, heads.value_norm) if heads.value_norm else values
            stored = torch.stack([keys, values], dim=1)
            if isinstance(cache, Tensor):
                limit = torch.finfo(cache.dtype).max
                stored = stored.clamp(-limit, limit).to(cache.dtype)
            blocks = batch.state.block_table[batch.rows, positions // BLOCK_SIZE]
            cache[blocks, positions % BLOCK_SIZE] = stored

    def attend(
        self, out: Tensor, qkv: Tensor, cache: Tensor | ScaledCache, heads: Heads, batch: Batch
    ) -> None:
        starts, group = batch.starts.tolist(), heads.count // cache.shape[3]
        queries = qkv.view(len(qkv), -1, cache.shape[4])[:, : heads.count]
        for row, start, end in zip(batch.entry_rows.tolist(), starts, starts[1:], strict=False):
            positions = batch.positions[start:end, None]
            horizons = positions if batch.horizons is None else batch.horizons[start:end, None]
            window = heads.window or int(positions.max()) + 1
            past = torch.arange(max(0, int(positions.min()) + 1 - window), int(positions.max()) + 1)
            stored = cache[batch.state.block_table[row, past // BLOCK_SIZE], past % BLOCK_SIZE]
            # Each is [heads, past, head_dim].
            keys, values = stored.float().permute(1, 2, 0, 3).repeat_interleave(group, 1)
            scores = queries[start:end].transpose(0, 1) @ keys.mT * heads.scale
            if heads.soft_cap:
                self.cap(scores, heads.soft_cap)
            scores.masked_fill_((past > horizons) | (past <= positions - window), -torch.inf)
            if heads.sinks is not None:
                scores = torch.cat(
                    [scores, heads.sinks[:, None, None].expand_as(scores[..., :1])], 2
                )
            attended = scores.softmax(2)[..., : len(past)] @ values
            out[start:end] = attended.transpose(0, 1).flatten(1)

    def activate(
        self, out: Tensor, x: Tensor, kind: Activation, clamp: Clamp | None = None
    ) -> None:
        if clamp:
            gate, up = x.clamp(max=clamp.limit).chunk(2, 1)
            up = up.clamp(min=-clamp.limit) + clamp.shift
            out[:] = gate * (clamp.alpha * gate).sigmoid() * up
            return
        y, up = _FUNCTIONS[kind](x[:, : out.shape[1]]), x[:, out.shape[1] :]
        out[:] = y * up if up.numel() else y

    def gate(self, out: Tensor, x: Tensor, gates: Tensor, kind: Gate) -> None:
        out[:] = x * _FUNCTIONS[kind](gates)

    def add(self, out: Tensor, x: Tensor, y: Tensor | None) -> None:
        out[:] = x if y is None else x + y

    def clip(self, out: Tensor, x: Tensor, low: float, high: float) -> None:
        out[:] = x.clamp(low, high)

    def cap(self, logits: Tensor, limit: float) -> None:
        logits[:] = limit * (logits / limit).tanh()

    def select(self, out: Tensor, x: Tensor, indices: Tensor) -> None:
        out[:] = x[indices]

    def sample(self, out: Tensor, logits: Tensor, vocab: int, batch: Batch, greedy: bool) -> None:
        state = batch.state
        for i, pick in enumerate(batch.picks.tolist()):
            row, position = int(batch.rows[pick]), int(batch.positions[pick]) + batch.lead
            depth = 0 if batch.depths is None else int(batch.depths[i])
            scores = sampler.adjusted(logits[i, :vocab], batch, pick, depth)
            temperature = 0 if greedy else float(state.temperatures[row])
            if temperature and scores.max().isfinite():
                top_p, min_p = float(state.top_ps[row]), float(state.min_ps[row])
                scores = sampler.filtered(scores, temperature, int(state.top_ks[row]), top_p, min_p)
                scores += sampler.gumbel_noise(int(state.streams[row]), position, vocab)
            out[i] = token = sampler.draw(scores)
            if batch.depths is None:
                sampler.keep(token, batch, row)

    def accept(self, samples: Tensor, batch: Batch) -> None:
        starts = batch.starts.tolist()
        for row, start, end in zip(batch.entry_rows.tolist(), starts, starts[1:], strict=False):
            for t in range(start, end) if row != PADDING_ROW else ():
                sampler.keep(int(samples[t]), batch, row)
                if t + 1 < end and samples[t] != batch.tokens[t + 1]:
                    batch.state.lengths[row] -= end - t - 1
                    break

    def rank(self, out: Tensor, logits: Tensor, vocab: int, targets: Tensor, tops: Tensor) -> None:
        for i, top in enumerate(tops.tolist()):
            if top >= 0:
                target, logprobs = max(0, int(targets[i])), logits[i].log_softmax(0)
                ids = logits[i, :vocab].argsort(descending=True, stable=True)[:top]
                out[i, 0] = logprobs[target]
                out[i, 1] = 1 + (logits[i, :vocab] > logits[i, target]).sum()
                out[i, 2 : 2 + 2 * top] = torch.stack([ids, logprobs[ids]], 1).flatten()
