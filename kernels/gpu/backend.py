"""Implements the kernel interface with Triton kernels on one GPU."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tailrace.kernels.compressed import Compressor, Entries
from tailrace.kernels.gpu import (
    attention,
    compressed,
    compressor,
    connections,
    convolution,
    elementwise,
    fp8,
    indexer,
    latent,
    linear,
    logprobs,
    matrix,
    quantized,
    recent,
    recurrence,
    routing,
    rowwise,
    sampler,
)
from tailrace.kernels.gpu.cache import copy_blocks, rotate, scatter, store_kv
from tailrace.kernels.gpu.coded_mixer import AnyExperts, AnyWeights, CodedMixer
from tailrace.kernels.gpu.device import Device
from tailrace.kernels.gpu.encoder import EncoderKernels
from tailrace.kernels.gpu.expanding import ExpandingKernels
from tailrace.kernels.gpu.experts import Experts, ExpertScratch, mix
from tailrace.kernels.gpu.invariance import Trials
from tailrace.kernels.gpu.launcher import Launcher, tiles
from tailrace.kernels.gpu.logits import Scratch
from tailrace.kernels.gpu.low_rank import LowRankKernels
from tailrace.kernels.gpu.matrix import AnyMatrix, Joined, Matrix, pieces
from tailrace.kernels.gpu.packed import Packed
from tailrace.kernels.gpu.staging import Downloads, Uploads
from tailrace.kernels.interface import (
    BLOCK_SIZE,
    Activation,
    Batch,
    CacheShape,
    CaptureError,
    Clamp,
    CodedCall,
    ExpertShape,
    Gate,
    Graph,
    Heads,
    Latents,
    Norm,
    Routing,
    Size,
    Values,
)
from tailrace.kernels.quantized import Quantized
from tailrace.kernels.recurrent import Convolution, DeltaRule, StateSpace
from tailrace.kernels.scaled_cache import ScaledCache
from tailrace.kernels.streams import Connection
from tailrace.kernels.weights import Mixed, Weight

_CACHE_LINE = 128


class GpuKernels(EncoderKernels, ExpandingKernels, LowRankKernels):
    """The GPU back end. It owns the scratch buffers, and queues every kernel on a `Device`."""

    name = "gpu-triton"
    asynchronous = True
    int8_bytes = 1 + 4 / matrix.GROUP

    def __init__(self, device: Device, dtype: torch.dtype, deterministic: bool) -> None:
        """With `deterministic`, no kernel's arithmetic depends on the batch."""
        self.device, self.dtype = device.place, dtype
        self.size_limits: dict[Size, int] = {
            "head_dim": attention.MAX_HEAD_DIM,
            "kv_lora_rank": latent.MAX_RANK,
            "convolution taps": convolution.MAX_TAPS,
            "recurrent key or state size": recurrence.MAX_KEY_DIM,
            "head_dim of compressed attention": compressed.MAX_HEAD_DIM,
            "hc_mult": connections.MAX_STREAMS,
        }
        self._like = torch.empty(0, dtype=dtype, device=device.place)
        self.cache_type = torch.bfloat16 if dtype == torch.bfloat16 else torch.float16
        self._queue = device
        self._deterministic = deterministic
        self._launch = Launcher(device)
        self._trials = Trials(self._launch) if deterministic else None
        self._uploads, self._downloads = Uploads(device), Downloads(device)
        self._partials: Tensor | None = None
        self._sampler_scratch: Scratch | None = None
        self._expert_shapes: set[ExpertShape] = set()
        self._expert_scratch: ExpertScratch | None = None
        self._coded = CodedMixer(self._launch, self._like, deterministic)
        self._gathered: set[int] = set()  # Each quantized matrix's scratch for one token.
        self._packed_scratch: quantized.PackedScratch | None = None
        self._expansions = {}
        self._index_scores: Tensor | None = None
        self._stream_sums: Tensor | None = None
        # A graph knows only the addresses of its scratch, which a later `reserve` must not free.
        self._held: WeakKeyDictionary[Graph, object] = WeakKeyDictionary()

    def sibling(self) -> Self:
        return type(self)(self._queue, self.dtype, self._deterministic)

    def pack(
        self, weight: Weight, bias: Tensor | None, *, int8: bool, damping: Tensor | None = None
    ) -> AnyMatrix:
        if not isinstance(weight, Mixed):
            return self._pack(weight, bias, int8, damping)
        return Joined(
            tuple(
                self._pack(part, None if bias is None else bias[rows], int8, damping)
                for part, rows in weight.with_rows()
            )
        )

    def _pack(
        self, weight: Tensor | Quantized, bias: Tensor | None, int8: bool, damping: Tensor | None
    ) -> Matrix | Packed:
        like = self._like
        bias = None if bias is None else bias.to(like, copy=True)
        if isinstance(weight, Quantized):
            packed = Packed.empty(1, weight, self.device)
            packed.fill(0, weight)
            self._gathered.add(quantized.scratch_needed(self._queue, packed))
            return replace(packed, bias=bias)
        if int8:
            return matrix.quantize(weight, bias, damping, like)
        return Matrix(len(weight), weight.shape[1], weight.to(like).contiguous(), bias)

    def pack_heads(self, weight: Tensor | Sequence[Quantized], *, int8: bool) -> Matrix | Packed:
        if not isinstance(weight, Tensor):
            packed = Packed.empty(len(weight), weight[0], self.device)
            for head, own in enumerate(weight):
                packed.fill(head, own)
            self._gathered.add(quantized.scratch_needed(self._queue, packed))
            return packed
        stacked = self._pack(weight.flatten(0, 1), None, int8, None)
        assert isinstance(stacked, Matrix)
        return replace(stacked, parts=len(weight))

    def pack_experts(
        self,
        shape: ExpertShape,
        weights: Iterable[tuple[Tensor | Quantized, Tensor | Quantized]],
        *,
        int8: bool,
        biases: tuple[Tensor, Tensor] | None = None,
    ) -> Experts:
        self._expert_shapes.add(shape)
        experts = Experts.pack(shape, weights, biases, self._like, int8)
        self._gathered |= experts.scratch_needed(self._queue)
        return experts

    def pack_coded(self, shape: ExpertShape, weights: AnyWeights) -> AnyExperts:
        return self._coded.pack(shape, weights)

    def cache_bytes(self, shape: CacheShape) -> int:
        if shape.dtype != "auto":
            return ScaledCache.bytes_in_block(shape)
        return BLOCK_SIZE * 2 * shape.kv_heads * shape.head_dim * self.cache_type.itemsize

    def block_bytes(self, contents: int) -> int:
        return tiles(contents, _CACHE_LINE) * _CACHE_LINE

    def allocate_blocks(self, blocks: int, size: int) -> Tensor:
        return torch.zeros(blocks, size, dtype=torch.uint8, device=self.device)

    def cache_in(self, memory: Tensor, offset: int, shape: CacheShape) -> Tensor | ScaledCache:
        if shape.head_dim > attention.MAX_HEAD_DIM:
            raise ValueError(f"head size {shape.head_dim} is above {attention.MAX_HEAD_DIM}")
        if shape.dtype != "auto":
            return ScaledCache.within(memory, offset, shape)
        own = memory[:, offset : offset + self.cache_bytes(shape)].view(self.cache_type)
        return own.view(len(memory), BLOCK_SIZE, 2, shape.kv_heads, shape.head_dim)

    def copy_blocks(self, memory: Tensor, blocks: Tensor, flat: Tensor, to_blocks: bool) -> None:
        copy_blocks(self._launch, memory, blocks, flat, to_blocks)

    def allocate_slots(self, blocks: int, width: int) -> Tensor:
        return torch.zeros(blocks * BLOCK_SIZE, width, dtype=self.cache_type, device=self.device)

    def reserve(self, tokens: int, picks: int, vocab: int, indexed: int = 0) -> None:
        # The old scratch is freed first, since there may be no room for both.
        self._sampler_scratch = self._expert_scratch = self._index_scores = self._partials = None
        self._packed_scratch = self._stream_sums = None
        self._coded.release()
        self._stream_sums = connections.allocate_sums(tokens, self.device)
        self._sampler_scratch = Scratch.allocate(picks, vocab, self.device)
        if self._expert_shapes:
            self._expert_scratch = ExpertScratch.allocate(tokens, self._expert_shapes, self._like)
        self._coded.reserve(tokens)
        self._reserve_expanded(tokens)
        if self._gathered:
            self._packed_scratch = quantized.PackedScratch.allocate(
                max(tokens, picks) * max(self._gathered), self._queue.multiprocessors, self._like
            )
        if indexed:
            self._index_scores = indexer.allocate_scores(tokens, indexed, self.device)
        if not self._deterministic:
            floats = attention.scratch_floats(self._queue.multiprocessors)
            self._partials = torch.zeros(floats, dtype=torch.float32, device=self.device)

    def freeze(self) -> None:
        # No step of a warm-up saves a snapshot. The copy has one variant for blocks of any size.
        memory = self.allocate_blocks(2, self.block_bytes(1))
        first = torch.zeros(1, dtype=torch.int32, device=self.device)
        self.copy_blocks(memory, first, memory[1:], to_blocks=True)
        self._warm_up_expanded()
        self.synchronize()
        self._launch.frozen = True

    def synchronize(self) -> None:
        self._queue.wait(self._queue.event())

    def upload(self, buffer: Tensor, start: int, values: Values) -> None:
        self._uploads.upload(buffer, start, values)

    def download(self, buffer: Tensor) -> Callable[[], list[Any]]:
        return self._downloads.download(buffer)

    def timed(self, work: Callable[[], None]) -> Callable[[], float]:
        start = self._queue.event()
        work()
        end = self._queue.event()

        def seconds() -> float:
            self._queue.wait(end)
            return start.elapsed_time(end) / 1000

        return seconds

    @property
    def variants(self) -> int:
        """The number of kernel variants compiled so far."""
        return len(self._launch.variants)

    def dry_run(self, op: Callable[[], None]) -> tuple[Hashable, ...]:
        return self._launch.dry_run(op)

    def profile(self) -> None:
        self._launch.laps = []

    def laps(self) -> Callable[[], list[tuple[str, float]]]:
        if not (laps := self._launch.laps):
            return list
        self._launch.laps = []

        def times() -> list[tuple[str, float]]:
            self._queue.wait(laps[-1][2])
            return [(name, start.elapsed_time(end) / 1000) for name, start, end in laps]

        return times

    def capture(self, region: Callable[[], None]) -> Graph:
        if not self._launch.frozen:
            raise CaptureError("the kernels must be warmed up and frozen before a capture")
        graph = self._queue.capture(region)
        scratch = self._sampler_scratch, self._expert_scratch, self._index_scores, self._partials
        self._held[graph] = *scratch, self._coded.scratch, self._packed_scratch, self._stream_sums
        return graph

    def prepare(self, batch: Batch) -> None:
        rowwise.prepare(self._launch, batch)

    def embed(self, out: Tensor, table: AnyMatrix, ids: Tensor) -> None:
        for piece, rows in pieces(table):
            if isinstance(piece, Packed):
                quantized.embed(self._launch, out, piece, ids, rows.start)
            else:
                matrix.embed(self._launch, out, piece, ids, rows.start)

    def norm(self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm) -> None:
        rowwise.norm(self._launch, out, residual, delta, norm)

    def linear(self, out: Tensor, x: Tensor, matrix: AnyMatrix) -> None:
        launch, scratch = self._launch, self._packed_scratch
        for piece, outputs in pieces(matrix):
            if isinstance(piece, Matrix):
                linear.linear(launch, out[:, outputs], x, piece, self._trials)
            elif scratch is None:
                raise CaptureError("no scratch was reserved for quantized matrices")
            else:
                quantized.linear(launch, out[:, outputs], x, piece, scratch, self._trials)

    def linear_heads(self, out: Tensor, x: Tensor, matrices: Matrix | Packed) -> None:
        self.linear(out, x, matrices)

    def route(
        self,
        choices: Tensor,
        weights: Tensor,
        logits: Tensor,
        rule: Routing,
        ids: Tensor | None = None,
    ) -> None:
        routing.route(self._launch, choices, weights, logits, rule, ids)

    def mix(
        self, out: Tensor, x: Tensor, experts: Experts, choices: Tensor, weights: Tensor, add: bool
    ) -> None:
        scratch = self._expert_scratch
        if scratch is None or not scratch.holds(len(x), experts.shape):
            raise CaptureError(f"no scratch was reserved for {len(x)} tokens of {experts.shape}")
        both = scratch, self._packed_scratch
        mix(self._launch, out, x, experts, choices, weights, add, *both, self._trials)

    def rounds_inputs(self, matrix: Matrix | Packed, x: Tensor, rows: int) -> bool:
        """Whether a product of so many rows rounds them to FP8, as the self-check must then do."""
        return fp8.rounds(self._queue, matrix, x, rows, self._deterministic)

    def activated(self, pairs: int, shape: ExpertShape) -> Tensor:
        """The inputs of the latest `mix`'s down projections, for the self-check."""
        assert self._expert_scratch
        return self._expert_scratch.results(pairs, shape)[0]

    def mix_coded(self, out: Tensor, x: Tensor, experts: AnyExperts, call: CodedCall) -> None:
        self._coded.mix(out, x, experts, call)

    def rotate(self, x: Tensor, rope: Tensor, positions: Tensor) -> None:
        rotate(self._launch, x, rope, positions)

    def scatter(self, cache: Tensor, x: Tensor, slots: Tensor) -> None:
        scatter(self._launch, cache, x, slots)

    def index(
        self, out: Tensor, queries: Tensor, gains: Tensor, keys: Tensor, batch: Batch
    ) -> None:
        by_block = Entries(keys.view(-1, BLOCK_SIZE, keys.shape[1]), 1)
        self.index_entries(out, queries, gains, by_block, batch)

    def index_entries(
        self, out: Tensor, queries: Tensor, gains: Tensor, keys: Entries, batch: Batch
    ) -> None:
        scores, context = self._index_scores, batch.state.block_table.shape[1] * BLOCK_SIZE
        if scores is None or len(scores) < context:
            raise CaptureError(f"no scratch was reserved to index {context} positions")
        indexer.index(self._launch, out, queries, gains, keys, batch, scores)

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
        latent.attend(self._launch, out, plain, rotary, cache, scale, chosen, batch, self._partials)

    def rotate_tail(
        self, x: Tensor, dim: int, rope: Tensor, positions: Tensor, inverse: bool
    ) -> None:
        recent.rotate_tail(self._launch, x, dim, rope, positions, inverse)

    def store_recent(self, ring: Tensor, x: Tensor, batch: Batch) -> None:
        recent.store(self._launch, ring, x, batch)

    def load_recent(self, out: Tensor, ring: Tensor, batch: Batch) -> None:
        recent.load(self._launch, out, ring, batch)

    def compress(
        self,
        cache: Entries | None,
        x: Tensor,
        state: Tensor,
        rule: Compressor,
        batch: Batch,
        keep: bool,
    ) -> None:
        compressor.compress(self._launch, cache, x, state, rule, batch, keep)

    def attend_compressed(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        ring: Tensor,
        cache: Entries | None,
        chosen: Tensor | None,
        heads: Heads,
        batch: Batch,
    ) -> None:
        inputs = queries, keys, ring, cache, chosen
        compressed.attend(self._launch, out, *inputs, heads, batch, self._partials)

    def read_streams(
        self, out: Tensor, gates: Tensor | None, streams: Tensor, rule: Connection
    ) -> None:
        if self._stream_sums is None:
            raise CaptureError("no scratch was reserved for hyper-connections")
        connections.read(self._launch, out, gates, streams, rule, self._stream_sums)

    def write_streams(self, streams: Tensor, delta: Tensor, gates: Tensor) -> None:
        connections.write(self._launch, streams, delta, gates)

    def store_kv(
        self, qkv: Tensor, cache: Tensor | ScaledCache, heads: Heads, batch: Batch
    ) -> None:
        store_kv(self._launch, qkv, cache, heads, batch)

    def attend(
        self, out: Tensor, qkv: Tensor, cache: Tensor | ScaledCache, heads: Heads, batch: Batch
    ) -> None:
        attention.attend(self._launch, out, qkv, cache, heads, batch, self._partials)

    def activate(
        self, out: Tensor, x: Tensor, kind: Activation, clamp: Clamp | None = None
    ) -> None:
        elementwise.activate(self._launch, out, x, kind, clamp)

    def gate(self, out: Tensor, x: Tensor, gates: Tensor, kind: Gate) -> None:
        elementwise.gate(self._launch, out, x, gates, kind)

    def add(self, out: Tensor, x: Tensor, y: Tensor | None) -> None:
        elementwise.add(self._launch, out, x, y)

    def cap(self, logits: Tensor, limit: float) -> None:
        elementwise.cap(self._launch, logits, limit)

    def convolve(
        self,
        out: Tensor | None,
        x: Tensor,
        state: Tensor,
        conv: Convolution,
        batch: Batch,
        keep: bool,
    ) -> None:
        convolution.convolve(self._launch, out, x, state, conv, batch, keep)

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
        recurrence.recur(self._launch, out, qkv, gates, state, rule, batch, keep)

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
        recurrence.recur(self._launch, out, xbc, steps, state, space, batch, keep)

    def select(self, out: Tensor, x: Tensor, indices: Tensor) -> None:
        rowwise.select(self._launch, out, x, indices)

    def sample(self, out: Tensor, logits: Tensor, vocab: int, batch: Batch, greedy: bool) -> None:
        scratch = self._scratch(len(logits), vocab)
        sampler.sample(self._launch, out, logits, vocab, batch, greedy, scratch)

    def accept(self, samples: Tensor, batch: Batch) -> None:
        sampler.accept(self._launch, samples, batch)

    def rank(self, out: Tensor, logits: Tensor, vocab: int, targets: Tensor, tops: Tensor) -> None:
        logprobs.rank(self._launch, out, logits, vocab, targets, tops, self._scratch(*logits.shape))

    def _scratch(self, rows: int, vocab: int) -> Scratch:
        scratch = self._sampler_scratch
        if scratch is None or not scratch.holds(rows, vocab):
            raise CaptureError(f"no scratch was reserved for {rows} rows of {vocab} logits")
        return scratch
