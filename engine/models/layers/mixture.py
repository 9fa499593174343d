"""A mixture of experts: a router, the routed experts and an optional shared expert."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.models.activations import Activations, Buffers, named
from tailrace.engine.models.coded import CodedMlp
from tailrace.engine.models.layers.kind import Kind, Parameters, small_sizes
from tailrace.engine.models.layers.mlp import Mlp, PlainMlp
from tailrace.engine.models.packing import ALL, Packer, chosen_rows
from tailrace.engine.models.shard import Shard, scaled
from tailrace.engine.models.sources import Linear, MlpSource
from tailrace.engine.models.sublayer import Sublayer
from tailrace.kernels.interface import Batch, CodedCall, ExpertShape, Kernels, Routing, Size


@dataclass(frozen=True, slots=True)
class ExpertNames:
    """Module names of a mixture of experts, within a layer.

    `{}` stands for an expert's number. Without it, one tensor holds all the experts.
    """

    router: str = "mlp.gate"
    expand: tuple[str, ...] = ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj")
    reduce: str = "mlp.experts.{}.down_proj"
    # transformers has other names in memory, and can save those. Its module of experts holds two
    # tensors for them all, `gate_up_proj` and `down_proj`.
    fused_router: str = "mlp.gate"
    fused: str = "mlp.experts"


@dataclass(frozen=True, slots=True, kw_only=True)
class Mixture(Kind):
    """Each token takes a few of many MLPs, which a router chooses."""

    shape: ExpertShape
    routing: Routing  # With sigmoid scores, the checkpoint's correction bias is filled in.
    names: ExpertNames = field(default_factory=ExpertNames)
    shared: Mlp | None = None  # The expert that every token takes.

    @property
    def routed(self) -> ExpertShape:
        return self.shape

    @property
    def exact(self) -> tuple[str, ...]:
        return self.names.router, self.names.fused_router

    @property
    def sizes(self) -> dict[Size, int]:
        return {"experts": self.shape.count}

    def faults(self) -> Iterator[str]:
        yield from small_sizes(shape := self.shape, self.routing, self.shared)
        groups, kept = self.routing.groups, self.routing.kept_groups
        if shape.count % groups or kept > groups or (kept < groups and shape.count < 2 * groups):
            yield f"it can't keep {kept} of {groups} equal groups of its {shape.count} experts"
        if shape.active > (offered := shape.count // groups * kept):
            yield f"each token takes {shape.active} experts, but has only {offered} to choose from"

    def buffers(self, shard: Shard) -> Buffers:
        buffers = named(torch.float32, routed=self.shape.count, weights=self.shape.active)
        buffers += named(torch.int32, choices=self.shape.active)
        return buffers + (self.shared.buffers(shard) if self.shared else ())

    def parameters(self, shard: Shard) -> Parameters:
        shape = self.shape
        channels = len(shard.experts(shape.count)) * len(shard.expert_channels(shape.intermediate))
        own = Parameters((2 + shape.gated) * shape.hidden * channels, shape.count * shape.hidden)
        return own + (self.shared.parameters(shard) if self.shared else Parameters())

    def load(self, at: Packer) -> Sublayer:
        names, shape, routing = self.names, self.shape, self.routing
        found = names.fused_router if f"{names.fused_router}.weight" in at else names.router
        router = at.pack(at.linear(found, shape.count, shape.hidden), exact=True)
        if routing.sigmoid:
            bias = at.vector(f"{found}.e_score_correction_bias", shape.count)
            routing = replace(routing, bias=bias)
        own = at.shard.experts(shape.count), at.shard.expert_channels(shape.intermediate)
        read = partial(self._read, at, *own)
        source = MlpSource(f"{at.at}mlp.experts", shape, True, False, read, *own)
        experts: object
        if at.coder:
            experts = at.coded(source)
        else:
            pairs = ((expand.weight, reduce.weight) for expand, reduce in read())
            experts = at.kernels.pack_experts(source.own_shape, pairs, int8=at.int8)
        if not self.shared:
            at.require_absent("mlp.shared_experts.down_proj.weight")
        shared = self.shared.load_own(at) if self.shared else None
        return at.dispatched(Experts(self.buffers(at.shard), router, routing, experts, shared))

    def _read(self, at: Packer, experts: range, channels: range) -> Iterator[tuple[Linear, Linear]]:
        names, shape, dtype, own = self.names, self.shape, at.files.dtype, scaled(channels)
        count, hidden, width = shape.count, shape.hidden, shape.intermediate
        stacked = f"{names.fused}.gate_up_proj", f"{names.fused}.down_proj"
        if not (fused := stacked[0] in at):
            stacked = f"{names.expand[0]}.weight", f"{names.reduce}.weight"
        for expert in experts:
            if "{}" in names.reduce and not fused:
                parts = [name.format(expert) for name in names.expand]
                expand = at.joined(parts, [width] * 2, hidden, False, [own] * 2).weight
                reduce = at.linear(names.reduce.format(expert), hidden, width, columns=own).weight
            else:
                one, rows = slice(expert, expert + 1), chosen_rows([width] * 2, [own] * 2)
                (expand,) = at.read(stacked[0], count, 2 * width, hidden, part=(one, rows))
                (reduce,) = at.read(stacked[1], count, hidden, width, part=(one, ALL, own))
            yield Linear(expand.to(dtype)), Linear(reduce.to(dtype))


@dataclass(frozen=True, slots=True)
class Experts:
    """A loaded mixture. Under expert parallelism, tokens travel between `route` and `mix`."""

    buffers: Buffers
    router: object
    routing: Routing
    experts: object  # Or a CodedMlp.
    shared: PlainMlp | CodedMlp | None

    def run(self, k: Kernels[Any, Any], x: Activations, caches: object, batch: Batch) -> tuple[()]:
        choices, weights = self.route(k, x, batch.in_prompt)
        self.mix(k, x.delta, x.normed, choices, weights, self.shared is not None, batch.in_prompt)
        return ()

    def route(
        self, k: Kernels[Any, Any], x: Activations, in_prompt: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns each token's experts and their weights, and runs the shared expert."""
        b = x.view(self.buffers)
        k.linear(b.routed, x.normed, self.router)
        k.route(b.choices, b.weights, b.routed, self.routing)
        if isinstance(self.shared, PlainMlp):
            self.shared.run(k, x, None, None)
        elif self.shared:
            self.shared.mix(k, x.delta, x.normed, CodedCall(False, in_prompt=in_prompt))
        return b.choices, b.weights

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
