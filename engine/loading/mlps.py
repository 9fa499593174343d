"""Builds a layer's MLP or its mixture of experts, from plain matrices or from a trellis code."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from tailrace.engine.loading.packing import ALL, Packer, chosen_rows
from tailrace.engine.models.coded import ActivationPaths, CodedMlp
from tailrace.engine.models.layers import Mixture, Mlp
from tailrace.engine.models.shard import Shard, scaled
from tailrace.engine.models.sources import Coder, Linear, MlpSource
from tailrace.engine.models.spec import LayerSpec, MixtureSpec
from tailrace.kernels.interface import ExpertShape


@dataclass(frozen=True, slots=True)
class MlpLoader:
    """Loads this rank's shard of each layer's MLP. With a `coder`, MLPs are trellis-coded."""

    shard: Shard
    coder: Coder | None
    paths: ActivationPaths

    def load(self, at: Packer, layer: LayerSpec) -> Mlp | CodedMlp | Mixture:
        spec, names = self.shard.whole, self.shard.whole.names
        if spec.mixture and layer.sparse:
            return self._mixture(at, spec.mixture)
        source = self._single(
            at, "mlp", names.mlp_in, names.mlp_out, spec.intermediate, self.shard.channels
        )
        # An MoE model's dense layers stay uncoded: they are few, and every token passes through
        # them.
        return self._coded(at, source) if self.coder and not spec.mixture else _plain(at, source)

    def _single(
        self, at: Packer, name: str, expand: tuple[str, ...], reduce: str, width: int, own: range
    ) -> MlpSource:
        spec, count = self.shard.whole, len(expand)
        hidden, biased = spec.hidden, spec.mlp_bias

        def read() -> Iterator[tuple[Linear, Linear]]:
            first = at.joined(expand, [width] * count, hidden, biased, [scaled(own)] * count)
            yield first, at.linear(reduce, hidden, width, biased, columns=scaled(own))

        shape = ExpertShape(1, 1, hidden, width, spec.activation)
        return MlpSource(at.at + name, shape, count == 2, biased, read, range(1), own)

    def _mixture(self, at: Packer, mixture: MixtureSpec) -> Mixture:
        names, shape, routing = mixture.names, mixture.shape, mixture.routing
        found = names.fused_router if f"{names.fused_router}.weight" in at else names.router
        router = at.pack(at.linear(found, shape.count, shape.hidden), exact=True)
        if routing.sigmoid:
            bias = at.vector(f"{found}.e_score_correction_bias", shape.count)
            routing = replace(routing, bias=bias)
        own = self.shard.experts, self.shard.expert_channels
        read = partial(_experts, at, mixture, *own)
        source = MlpSource(f"{at.at}mlp.experts", shape, True, False, read, *own)
        experts: object
        if self.coder:
            experts = self._coded(at, source)
        else:
            pairs = ((expand.weight, reduce.weight) for expand, reduce in read())
            experts = at.kernels.pack_experts(source.own_shape, pairs, int8=at.int8)
        name = "mlp.shared_experts"
        gate, up, down = (f"{name}.{part}_proj" for part in ("gate", "up", "down"))
        if not mixture.shared:
            at.require_absent(f"{down}.weight")
            return Mixture(router, routing, experts, None)
        source = self._single(
            at, name, (gate, up), down, mixture.shared, self.shard.shared_channels
        )
        shared = self._coded(at, source) if self.coder else _plain(at, source)
        return Mixture(router, routing, experts, shared)

    def _coded(self, at: Packer, source: MlpSource) -> CodedMlp:
        assert self.coder
        return CodedMlp(at.kernels.pack_coded(source.own_shape, self.coder(source)), self.paths)


def _plain(at: Packer, source: MlpSource) -> Mlp:
    ((expand, reduce),) = source.read()
    return Mlp(at.pack(expand), source.shape.activation, at.pack(reduce))


def _experts(
    at: Packer, mixture: MixtureSpec, experts: range, channels: range
) -> Iterator[tuple[Linear, Linear]]:
    names, shape, dtype, own = mixture.names, mixture.shape, at.files.dtype, scaled(channels)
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
