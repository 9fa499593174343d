"""Builds a layer's MLP or its mixture of experts, from plain matrices or from a trellis code."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from tailrace.engine.models.coded import CodedMlp, Paths
from tailrace.engine.models.layers import Mixture, Mlp
from tailrace.engine.models.packing import Linear, Packer
from tailrace.engine.models.spec import LayerSpec, MixtureSpec, ModelSpec
from tailrace.kernels.interface import ExpertShape
from tailrace.kernels.trellis import CodedWeights


@dataclass(frozen=True, slots=True)
class MlpSource:
    """A layer's experts, or one MLP, before any of it has been read."""

    name: str
    shape: ExpertShape
    gated: bool
    biased: bool
    read: Callable[[], Iterator[tuple[Linear, Linear]]]  # Each expert's first and last matrix.


Coder = Callable[[MlpSource], CodedWeights]


@dataclass(frozen=True, slots=True)
class MlpLoader:
    spec: ModelSpec
    coder: Coder | None
    paths: Paths

    def load(self, at: Packer, layer: LayerSpec) -> Mlp | CodedMlp | Mixture:
        spec, names = self.spec, self.spec.names
        if spec.mixture and layer.sparse:
            return self._mixture(at, spec.mixture)
        source = self._single(at, "mlp", names.mlp_in, names.mlp_out, spec.intermediate)
        # The few dense layers of an expert model weigh little, and every token takes them.
        return self._coded(at, source) if self.coder and not spec.mixture else _plain(at, source)

    def _single(
        self, at: Packer, name: str, expand: tuple[str, ...], reduce: str, width: int
    ) -> MlpSource:
        hidden, biased = self.spec.hidden, self.spec.mlp_bias

        def read() -> Iterator[tuple[Linear, Linear]]:
            first = at.joined(expand, [width] * len(expand), hidden, biased)
            yield first, at.linear(reduce, hidden, width, biased)

        shape = ExpertShape(1, 1, hidden, width, self.spec.activation)
        return MlpSource(at.at + name, shape, len(expand) == 2, biased, read)

    def _mixture(self, at: Packer, mixture: MixtureSpec) -> Mixture:
        names, shape, routing = mixture.names, mixture.shape, mixture.routing
        router = at.pack(at.linear(names.router, shape.count, shape.hidden), exact=True)
        if routing.sigmoid:
            bias = at.vector(f"{names.router}.e_score_correction_bias", shape.count)
            routing = replace(routing, bias=bias)
        experts: object
        if self.coder:
            read = partial(_linears, at, mixture)
            experts = self._coded(at, MlpSource(f"{at.at}mlp.experts", shape, True, False, read))
        else:
            experts = at.kernels.pack_experts(shape, _experts(at, mixture), int8=at.int8)
        name = "mlp.shared_experts"
        gate, up, down = (f"{name}.{part}_proj" for part in ("gate", "up", "down"))
        if not mixture.shared:
            at.rule_out(f"{down}.weight")
            return Mixture(router, routing, experts, None)
        source = self._single(at, name, (gate, up), down, mixture.shared)
        shared = self._coded(at, source) if self.coder else _plain(at, source)
        return Mixture(router, routing, experts, shared)

    def _coded(self, at: Packer, source: MlpSource) -> CodedMlp:
        assert self.coder
        return CodedMlp(at.kernels.pack_coded(source.shape, self.coder(source)), self.paths)


def _plain(at: Packer, source: MlpSource) -> Mlp:
    ((expand, reduce),) = source.read()
    return Mlp(at.pack(expand), source.shape.activation, at.pack(reduce))


def _linears(at: Packer, mixture: MixtureSpec) -> Iterator[tuple[Linear, Linear]]:
    return ((Linear(expand), Linear(reduce)) for expand, reduce in _experts(at, mixture))


def _experts(at: Packer, mixture: MixtureSpec) -> Iterator[tuple[Tensor, Tensor]]:
    names, shape, dtype = mixture.names, mixture.shape, at.files.dtype
    count, hidden, width = shape.count, shape.hidden, shape.intermediate
    if "{}" not in names.reduce:
        expand = at.read(f"{names.expand[0]}.weight", count, 2 * width, hidden)
        reduce = at.read(f"{names.reduce}.weight", count, hidden, width)
        yield from zip(expand.to(dtype), reduce.to(dtype), strict=True)
        return
    for expert in range(count):
        expand = at.joined([n.format(expert) for n in names.expand], [width, width], hidden).weight
        reduce = at.linear(names.reduce.format(expert), hidden, width).weight
        yield expand.to(dtype), reduce.to(dtype)
