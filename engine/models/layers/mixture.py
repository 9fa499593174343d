"""A mixture of experts: a router, the routed experts and an optional shared expert."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.models.activations import Activations, Buffers, named
from tailrace.engine.models.coded import CodedMlp
from tailrace.engine.models.layers.expert_weights import ExpertNames, ExpertReader
from tailrace.engine.models.layers.kind import Kind, Parameters, small_sizes
from tailrace.engine.models.layers.mlp import Mlp, PlainMlp, uncodable
from tailrace.engine.models.layers.router import LoadedRouter, Router
from tailrace.engine.models.packing import Packer
from tailrace.engine.models.shard import Shard
from tailrace.engine.models.sources import MlpSource
from tailrace.engine.models.sublayer import Sublayer
from tailrace.kernels.interface import Batch, CodedCall, ExpertShape, Kernels, Norm, Size


@dataclass(frozen=True, slots=True)
class LatentSpace:
    """The projections into and out of a narrower space, in which the routed experts work."""

    into: str
    out_of: str
    bias: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Mixture(Kind):
    """Each token takes a few of many MLPs, which a router chooses."""

    hidden: int
    shape: ExpertShape  # With a `latent` space, its `hidden` is that space's width.
    router: Router
    names: ExpertNames = field(default_factory=ExpertNames)
    shared: Mlp | None = None  # The expert that every token takes.
    shared_gate: str | None = None  # The sigmoid of its one output multiplies the shared expert's.
    # The routed experts' input may pass through one of these two.
    norm: str | None = None
    latent: LatentSpace | None = None
    indivisible: int | None = None  # So many of a routed expert's channels are coded together.

    @property
    def routed(self) -> ExpertShape:
        return self.shape

    @property
    def exact(self) -> tuple[str, ...]:
        return *self.router.names, *filter(None, [self.shared_gate])

    @property
    def sizes(self) -> dict[Size, int]:
        return {"experts": self.shape.count}

    @property
    def uncodable(self) -> str | None:
        return "clamped experts" if self.shape.clamp else uncodable(self.shape.activation)

    def faults(self) -> Iterator[str]:
        yield from small_sizes(self.shape)
        if self.shared and self.shared.intermediate < 1:
            yield "the size of its shared expert is below 1"
        yield from self.router.faults(self.shape)

    def buffers(self, shard: Shard) -> Buffers:
        buffers = self.router.buffers(self.shape, self.hidden)
        if self.norm or self.latent:
            buffers += named(expert_input=self.shape.hidden)
        if self.latent:
            buffers += named(expert_output=self.shape.hidden, widened=self.hidden)
        if self.shared_gate:
            buffers += named(torch.float32, shared_gate=1)
        return buffers + (self.shared.buffers(shard) if self.shared else ())

    def parameters(self, shard: Shard) -> Parameters:
        shape = self.shape
        channels = len(shard.experts(shape.count)) * len(self._channels(shard))
        outputs = shape.count + bool(self.shared_gate) + 2 * shape.hidden * bool(self.latent)
        routed = (2 + shape.gated) * shape.hidden * channels
        own = Parameters(routed, outputs * self.hidden, routed)
        return own + (self.shared.parameters(shard) if self.shared else Parameters())

    def load(self, at: Packer) -> Sublayer:
        shape, hidden = self.shape, self.hidden
        router = self.router.load(at, shape, hidden)
        own = at.shard.experts(shape.count), self._channels(at.shard)
        reader = ExpertReader(at, self.names, shape, *own)
        source = MlpSource(f"{at.at}mlp.experts", shape, shape.gated, False, reader.matrices, *own)
        source = replace(source, by_pair=bool(at.parallel and at.parallel.sends_pairs))
        experts: object
        if at.coder:
            experts = at.coded(source)
        else:
            pairs, biases = reader.weights(), reader.biases()
            experts = at.kernels.pack_experts(source.own_shape, pairs, int8=at.int8, biases=biases)
        if not self.shared:
            at.require_absent("mlp.shared_experts.down_proj.weight")
        gate = at.linear(self.shared_gate, 1, hidden) if self.shared_gate else None
        loaded = Experts(
            buffers=self.buffers(at.shard),
            router=router,
            experts=experts,
            shared=self.shared.load_own(at) if self.shared else None,
            shared_gate=at.pack(gate, exact=True) if gate else None,
            norm=at.norm(self.norm, hidden) if self.norm else None,
            latent=self._load_latent(at, self.latent, reader.channels) if self.latent else None,
        )
        return at.dispatched(loaded)

    def _channels(self, shard: Shard) -> range:
        return shard.expert_channels(self.shape.intermediate, self.indivisible)

    def _load_latent(self, at: Packer, space: LatentSpace, own: range) -> tuple[object, object]:
        """Ranks that divide the channels each widen a partial sum, so only one adds the bias."""
        into = at.linear(space.into, self.shape.hidden, self.hidden, space.bias)
        out_of = at.linear(space.out_of, self.hidden, self.shape.hidden, space.bias)
        return at.pack(into), at.pack(replace(out_of, bias=None) if own.start else out_of)


@dataclass(frozen=True, slots=True, kw_only=True)
class Experts:
    """A loaded mixture. Under expert parallelism, tokens travel before and after `mix`."""

    buffers: Buffers
    router: LoadedRouter
    experts: object  # Or a CodedMlp.
    shared: PlainMlp | CodedMlp | None
    shared_gate: object | None
    norm: Norm | None
    latent: tuple[object, object] | None

    def run(self, k: Kernels[Any, Any], x: Activations, caches: object, batch: Batch) -> tuple[()]:
        b, (inputs, out) = x.view(self.buffers), self.ends(x)
        self.route(k, x, batch.tokens, batch.in_prompt)
        self.mix(k, out, inputs, b.choices, b.weights, self.adds, batch.in_prompt)
        self.finish(k, x)
        return ()

    def ends(self, x: Activations) -> tuple[Tensor, Tensor]:
        """The buffers that the routed experts read and write."""
        b = x.view(self.buffers)
        inputs = b.expert_input if self.norm or self.latent else x.normed
        return inputs, b.expert_output if self.latent else x.delta

    @property
    def adds(self) -> bool:
        """Whether the routed experts' buffer already holds the shared expert's output."""
        return self.shared is not None and not self.latent

    def route(
        self, k: Kernels[Any, Any], x: Activations, ids: Tensor, in_prompt: Tensor | None
    ) -> None:
        """Does all that precedes the routed experts, and runs the shared expert."""
        self.router.run(k, b := x.view(self.buffers), x.normed, ids)
        if isinstance(self.shared, PlainMlp):
            self.shared.run(k, x, None, None)
        elif self.shared:
            self.shared.mix(k, x.delta, x.normed, CodedCall(False, in_prompt=in_prompt))
        if self.shared_gate is not None:
            k.linear(b.shared_gate, x.normed, self.shared_gate)
            k.gate(x.delta, x.delta, b.shared_gate, "sigmoid")
        if self.norm:
            k.norm(b.expert_input, x.normed, None, self.norm)
        elif self.latent:
            k.linear(b.expert_input, x.normed, self.latent[0])

    def mix(
        self,
        k: Kernels[Any, Any],
        out: Tensor,
        x: Tensor,
        choices: Tensor,
        weights: Tensor,
        add: bool,
        in_prompt: Tensor | None,
    ) -> None:
        if isinstance(self.experts, CodedMlp):
            self.experts.mix(k, out, x, CodedCall(False, choices, weights, add, in_prompt))
        else:
            k.mix(out, x, self.experts, choices, weights, add)

    def finish(self, k: Kernels[Any, Any], x: Activations) -> None:
        """Brings the routed experts' sum out of their latent space, if they have one."""
        if self.latent:
            b = x.view(self.buffers)
            k.linear(b.widened, b.expert_output, self.latent[1])
            k.add(x.delta, *((x.delta, b.widened) if self.shared else (b.widened, None)))
