"""The buffers that a forward pass works in, each with a row for every token."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from tailrace.engine.models.spec import ModelSpec
from tailrace.kernels.interface import Kernels

_TYPES = dict.fromkeys(("residual", "routed", "weights", "index_gains"), torch.float32)
_TYPES |= dict.fromkeys(("choices", "chosen"), torch.int32)


@dataclass(frozen=True, slots=True)
class Activations:
    """The preallocated [tokens, width] buffers of a forward pass. Unused ones have width 0."""

    residual: Tensor
    normed: Tensor
    delta: Tensor  # What the next norm adds to the residual.
    qkv: Tensor
    attended: Tensor
    expanded: Tensor
    activated: Tensor
    # A mixture of experts.
    routed: Tensor
    choices: Tensor
    weights: Tensor
    shared_expanded: Tensor
    shared_activated: Tensor
    # Latent attention. A `raw_` buffer holds a vector before its norm.
    raw_query: Tensor
    query: Tensor
    plain_queries: Tensor
    rotary_queries: Tensor
    absorbed: Tensor
    raw_latent: Tensor
    latent: Tensor
    rotary_key: Tensor
    latent_values: Tensor
    # The sparse-attention indexer.
    index_queries: Tensor
    index_gains: Tensor
    raw_index_key: Tensor
    index_key: Tensor
    chosen: Tensor

    @staticmethod
    def widths(spec: ModelSpec) -> dict[str, int]:
        def each(names: str, width: int) -> dict[str, int]:
            return dict.fromkeys(names.split(), width)

        widths = each("residual normed delta", spec.hidden)
        widths |= {"attended": spec.heads * spec.head_dim}
        widths |= {"expanded": spec.mlp_in_width, "activated": spec.intermediate}
        if mixture := spec.mixture:
            widths |= each("choices weights", mixture.shape.active)
            widths |= {"routed": mixture.shape.count}
            widths |= {"shared_expanded": 2 * mixture.shared, "shared_activated": mixture.shared}
        if not (latent := spec.latent):
            return widths | {"qkv": spec.qkv_width}
        widths |= each("raw_query query", latent.query_rank or 0)
        widths |= each("raw_latent latent", latent.rank)
        widths |= each("absorbed latent_values", spec.heads * latent.rank)
        widths |= {"plain_queries": spec.heads * latent.plain_dim}
        widths |= {"rotary_queries": spec.heads * latent.rotary_dim}
        widths |= {"rotary_key": latent.rotary_dim}
        if indexer := latent.indexer:
            widths |= each("raw_index_key index_key", indexer.head_dim)
            widths |= {"index_queries": indexer.heads * indexer.head_dim}
            widths |= {"index_gains": indexer.heads, "chosen": indexer.most}
        return widths

    @classmethod
    def allocate(cls, kernels: Kernels[Any, Any], spec: ModelSpec, tokens: int) -> Self:
        widths = cls.widths(spec)

        def zeros(name: str) -> Tensor:
            dtype = _TYPES.get(name, kernels.dtype)
            return torch.zeros(tokens, widths.get(name, 0), dtype=dtype, device=kernels.device)

        return cls(*map(zeros, cls.__slots__))

    @property
    def nbytes(self) -> int:
        return sum(getattr(self, name).nbytes for name in self.__slots__)

    def first(self, tokens: int) -> Self:
        buffers = (getattr(self, name) for name in self.__slots__)
        return type(self)(*(buffer[:tokens] if buffer.shape[1] else buffer for buffer in buffers))
