"""Runs a model over a text one layer at a time, to sample the inputs of the MLPs to be coded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError
from tailrace.engine.loading.weights import WeightLoader
from tailrace.engine.models.activations import Activations
from tailrace.engine.models.caches import Caches, StateLayout
from tailrace.engine.models.coded import ActivationPaths
from tailrace.engine.models.decoder import Block, Decoder
from tailrace.engine.models.sources import MlpSource, Tensors
from tailrace.engine.models.spec import LayerSpec, ModelSpec
from tailrace.engine.models.state import SharedWith
from tailrace.engine.packages.moments import Samples
from tailrace.engine.plan import Admission, Entry, Grant, StepPlan
from tailrace.engine.runner.graphs import launch_attentions, run
from tailrace.engine.runner.inputs import Inputs
from tailrace.engine.sampling.params import Sampling
from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.cpu.choice import sound_sets
from tailrace.kernels.interface import BLOCK_SIZE, PADDING_ROW, Batch, CodedCall, ExpertShape
from tailrace.kernels.weights import uniform

CHUNK_TOKENS = 512
MOST_CHUNKS = 64  # It bounds time and memory. A longer text gives this many, evenly spaced.
_ROW = PADDING_ROW + 1

Chunks = Sequence[Sequence[int]]


@dataclass(slots=True)
class _RecordedMlp:
    """Stands in for a coded MLP: its weights as they are, and a copy of each call's arguments."""

    source: MlpSource
    packed: Any  # The experts, or a dense MLP's two matrices.
    calls: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)


class _RecordingKernels(CpuKernels):
    """Gets an MLP's source in place of its code, so it sees just the MLPs that a package codes."""

    def __init__(self, threads: int) -> None:
        super().__init__(sound_sets()[0], threads)
        self.mlps: list[_RecordedMlp] = []

    def pack_coded(self, shape: ExpertShape, weights: Any) -> Any:
        source: MlpSource = weights
        packed: object
        if shape.count == 1:
            packed = [self.pack(m.weight, m.bias, int8=True) for m in next(source.read())]
        else:
            pairs = ((uniform(up.weight), uniform(down.weight)) for up, down in source.read())
            packed = self.pack_experts(shape, pairs, int8=True)
        self.mlps.append(_RecordedMlp(source, packed))
        return self.mlps[-1]

    def mix_coded(self, out: Tensor, x: Tensor, experts: Any, call: CodedCall) -> None:
        mlp: _RecordedMlp = experts
        shape, tokens = mlp.source.shape, len(x)
        choices = torch.zeros(tokens, 1).int() if call.choices is None else call.choices.clone()
        weights = torch.ones(tokens, 1) if call.weights is None else call.weights.clone()
        mlp.calls.append((x.clone(), choices, weights))
        if shape.count > 1:
            self.mix(out, x, mlp.packed, choices, weights, call.add)
            return
        expanded = torch.empty(tokens, (1 + mlp.source.gated) * shape.intermediate)
        activated, reduced = torch.empty(tokens, shape.intermediate), torch.empty_like(out)
        self.linear(expanded, x, mlp.packed[0])
        self.activate(activated, expanded, shape.activation)
        self.linear(reduced, activated, mlp.packed[1])
        out.copy_(reduced * weights + (out if call.add else 0))


@dataclass(frozen=True, slots=True)
class _Resume:
    """The last step of a prologue: it replaces the embeddings with the earlier layers' residual."""

    residual: Tensor

    def run(self, k: object, x: Activations, caches: object, batch: Batch) -> tuple[()]:
        x.residual.copy_(self.residual)
        return ()


def spread(chunks: Chunks) -> Chunks:
    """The chunks of a text that are used."""
    count = min(len(chunks), MOST_CHUNKS)
    return [chunks[index * len(chunks) // count] for index in range(count)]


class Calibration:
    """Holds one layer of the original model in int8, and every token's residual before it.

    No layer sees the error of those that were coded before it, so a resumed pack gets the same
    samples.
    """

    def __init__(self, files: Tensors, spec: ModelSpec, chunks: Chunks, threads: int) -> None:
        self._spec, self._chunks, self._kernels = spec, chunks, _RecordingKernels(threads)
        self._longest = max(map(len, chunks))
        self._blocks = -(-self._longest // BLOCK_SIZE)
        self._inputs = Inputs(self._kernels, 1, self._longest, self._blocks, spec.vocab)
        self._buffers = Activations.allocate(
            self._kernels, spec.hidden, spec.buffers, self._longest
        )
        coder: Any = lambda source: source  # noqa: E731
        self._parts = WeightLoader(files, spec, self._kernels, "int8", self._longest, coder).parts()
        states = (state for kind in spec.kinds for state in kind.state(spec.shard))
        # For each layer whose keys and values a later one reads: every chunk's cache.
        self._shared: dict[int, list[object]] = {
            state.layer: [] for state in states if isinstance(state, SharedWith)
        }
        self._layers = self._run()

    def samples(self, part: str) -> dict[str, Samples]:
        """Runs the model through one of the loader's parts. They must be asked for in order.

        Returns its MLPs' samples by name. The tables and the MTP layers have none.
        """
        if part not in (f"layer-{index}" for index in range(len(self._spec.layers))):
            return {}
        return next(samples for name, samples in self._layers if name == part)

    def _run(self) -> Iterator[tuple[str, dict[str, Samples]]]:
        spec, kernels = self._spec, self._kernels
        outer: Any = self._parts["tables"]()
        tables = outer.embedding, outer.positions, outer.prologue
        model = Decoder(kernels, spec, *tables, [], outer.final_norm, None, ActivationPaths())
        del outer  # The head is not needed.
        residuals = torch.empty(sum(map(len, self._chunks)), spec.hidden)
        for index in range(len(spec.layers)):
            self._run_layer(model, index, residuals)
            yield f"layer-{index}", self._take_samples(index, residuals)

    def _run_layer(self, model: Decoder, index: int, residuals: Tensor) -> None:
        """Loads a layer, and advances `residuals` [tokens, hidden] through it."""
        blocks, scalar = cast(tuple[list[Block], float], self._parts[f"layer-{index}"]())
        final_norm = replace(model.final_norm, residual_scale=scalar)
        model = replace(model, blocks=blocks, final_norm=final_norm)
        searches = any(kind.searches for kind in self._spec.kinds)
        self._kernels.reserve(self._longest, 1, 1, self._longest * searches)
        by_chunk = torch.split(residuals, list(map(len, self._chunks)))
        for number, (chunk, residual) in enumerate(zip(self._chunks, by_chunk, strict=True)):
            resumed = replace(model, positions=None, prologue=[*model.prologue, _Resume(residual)])
            batch, caches = self._stage(chunk), self._caches(index, number)
            trunk = (resumed if index else model).trunk(batch, caches, self._buffers)
            run(launch_attentions(trunk, batch))
            residual.copy_(self._buffers.residual[: len(chunk)])

    def _stage(self, chunk: Sequence[int]) -> Batch:
        admission, entry = Admission(_ROW, 0, Sampling()), Entry(_ROW, list(chunk), samples=False)
        grant = Grant(_ROW, 0, list(range(1, self._blocks + 1)))
        shape = self._inputs.stage(StepPlan(0, [admission], [grant], [entry], "greedy"))
        self._kernels.prepare(batch := self._inputs.batch(shape))
        return batch

    def _caches(self, index: int, chunk: int) -> list[object]:
        """Allocates the state of one layer for one chunk."""
        spec, caches = self._spec, list[object]()
        for block in spec.layers[index].blocks:
            states = block.kind.state(spec.shard)
            if states and isinstance(states[0], SharedWith):
                caches.append(self._shared[states[0].layer][chunk])
            elif states:
                alone = replace(spec, layers=(LayerSpec((block,)),))
                layout = StateLayout(alone, self._kernels, slides=False)
                caches += Caches(layout, self._kernels, self._blocks + 1, _ROW + 1, 0)
        if index in self._shared:
            self._shared[index].append(caches[0])
        return caches

    def _take_samples(self, index: int, residuals: Tensor) -> dict[str, Samples]:
        """Later layers normalize the residual, so an error counts in proportion to its size.

        Otherwise the few tokens with massive activations would outweigh all the others.
        """
        sizes = residuals.norm(dim=1, keepdim=True)
        if not sizes.isfinite().all():
            raise StartupError(f"layer {index}'s outputs are not finite on the calibration text")
        usual = sizes.median().clamp_min(1e-18)
        gains = usual / sizes.clamp_min(usual / 2)
        mlps, self._kernels.mlps, samples = self._kernels.mlps, [], {}
        for mlp in mlps:
            inputs, choices, weights = map(torch.cat, zip(*mlp.calls, strict=True))
            samples[mlp.source.name] = Samples(inputs, choices, weights, gains)
        return samples
