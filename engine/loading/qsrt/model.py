"""Checks a QSRT package against the model that its config describes, and says what is coded."""

import itertools
from dataclasses import replace

from tailrace.engine.errors import PackageError
from tailrace.engine.loading.qsrt.atoms import NO_X4T
from tailrace.engine.loading.qsrt.seal import CONFIG, INDEX, MANIFEST, QsrtSeal
from tailrace.engine.models.layers.kind import Kind
from tailrace.engine.models.layers.mixture import Mixture
from tailrace.engine.models.layers.mlp import Mlp
from tailrace.engine.models.spec import LayerSpec, ModelSpec
from tailrace.kernels.interface import ExpertShape
from tailrace.kernels.qsrt import PAIR, RECORD

_FAMILY = "glm_moe_dsa"
_CODED, _KEPT = 3, 4  # An expert's entry in `hybrid_bit_map`.


def check_model(seal: QsrtSeal, family: str, spec: ModelSpec) -> ExpertShape:
    """Returns the shape of the experts, of which the package must code all."""
    path, shape = seal.folder.path / CONFIG, spec.experts
    if family != _FAMILY or not shape or shape.activation != "silu":
        cause = f"QSRT's Fruit schema is for a {_FAMILY} model with silu experts"
        raise PackageError(path, f"{cause}, and this {family} model is not one")
    if shape.hidden % RECORD or shape.intermediate % PAIR:
        raise PackageError(
            path,
            f"its experts are {shape.hidden} by {shape.intermediate}, but QSRT's are a multiple of "
            f"{RECORD} by a multiple of {PAIR}",
        )
    for name in seal.index:
        if ".mlp.experts." in name:
            cause = f"it has {name}, but a QSRT package has routed experts only as atoms"
            raise PackageError(seal.folder.path / INDEX, cause)
    _check_bit_map(seal, shape.count)
    if (layers := _layers_with_experts(seal, spec)) != sorted(seal.layers):
        raise PackageError(
            seal.manifest.path,
            f"it has atoms for the layers {sorted(seal.layers)}, which disagrees with {CONFIG} and "
            f"{INDEX}: they have experts in {layers}",
        )
    sizes: dict[str, object] = {f"layers.{layer}.expert_count": shape.count for layer in layers}
    sizes |= {
        "geometry.layers": layers,
        "geometry.experts_per_layer": shape.count,
        "geometry.hidden_size": shape.hidden,
        "geometry.intermediate_size": shape.intermediate,
        "geometry.topk": shape.active,
    }
    for key, size in sizes.items():
        if seal.manifest.find(key) is not None:
            seal.manifest.agree(key, size, CONFIG)
    return shape


def _layers_with_experts(seal: QsrtSeal, spec: ModelSpec) -> list[int]:
    """MTP layers count if the package has them, whether or not they will be loaded."""
    assert spec.mtp
    own = [i for i, layer in enumerate(spec.layers) if any(b.kind.routed for b in layer.blocks)]
    merge = f"model.{spec.names.layers}.{{}}.{spec.mtp.merge}.weight"
    beyond = itertools.count(len(spec.layers))
    return own + list(itertools.takewhile(lambda i: merge.format(i) in seal.index, beyond))


def _check_bit_map(seal: QsrtSeal, experts: int) -> None:
    bit_map = seal.quantization.within("hybrid_bit_map")
    for layer in sorted({*bit_map.members, *map(str, seal.layers)}):
        if _KEPT in (bits := bit_map.get(layer, list)):
            kept = f"expert {bits.index(_KEPT)} of layer {layer}"
            raise PackageError(bit_map.path, f"its hybrid_bit_map keeps {kept} in X4T; {NO_X4T}")
        if bits != [_CODED] * experts:
            raise bit_map.fault(layer, f", but must have {_CODED} for each of {experts} experts")
        if layer not in map(str, seal.layers):
            cause = f"its hybrid_bit_map has the layer {layer}, for which {MANIFEST} has no atoms"
            raise PackageError(bit_map.path, cause)


def with_only_routed_coded(spec: ModelSpec) -> ModelSpec:
    """Dense and shared MLPs are plain tensors, and ranks divide routed experts by whole pairs."""

    def kind_of(kind: Kind) -> Kind:
        if isinstance(kind, Mixture):
            shared = kind.shared and replace(kind.shared, codable=False)
            return replace(kind, shared=shared, indivisible=PAIR)
        return replace(kind, codable=False) if isinstance(kind, Mlp) else kind

    def layer_of(layer: LayerSpec) -> LayerSpec:
        return replace(layer, blocks=tuple(replace(b, kind=kind_of(b.kind)) for b in layer.blocks))

    mtp = spec.mtp and replace(spec.mtp, layer=layer_of(spec.mtp.layer))
    return replace(spec, layers=tuple(map(layer_of, spec.layers)), mtp=mtp)
