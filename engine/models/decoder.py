"""The decoder-only transformer, written once against the kernel interface."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from tailrace.engine.models.spec import ModelSpec
from tailrace.kernels.interface import Batch, Heads, Kernels, Norm

Attention = Callable[[Batch], None]
"""Launches one layer's attention for a step."""


@dataclass(frozen=True, slots=True)
class Activations:
    residual: Tensor  # [T, hidden] float32
    normed: Tensor  # [T, hidden]
    delta: Tensor  # [T, hidden]: what the next norm adds to the residual
    qkv: Tensor  # [T, qkv_width]
    attended: Tensor  # [T, heads * head_dim]
    expanded: Tensor  # [T, mlp_in_width]
    activated: Tensor  # [T, intermediate]

    @staticmethod
    def widths(spec: ModelSpec) -> list[int]:
        attention = [spec.qkv_width, spec.heads * spec.head_dim]
        return [spec.hidden] * 3 + attention + [spec.mlp_in_width, spec.intermediate]

    @classmethod
    def allocate(cls, kernels: Kernels[Any, Any], spec: ModelSpec, tokens: int) -> Self:
        zeros = partial(torch.zeros, tokens, device=kernels.device)
        residual, *others = cls.widths(spec)
        return cls(
            zeros(residual, dtype=torch.float32), *(zeros(w, dtype=kernels.dtype) for w in others)
        )

    def first(self, tokens: int) -> Self:
        return type(self)(*(getattr(self, name)[:tokens] for name in self.__slots__))


@dataclass(frozen=True, slots=True)
class Layer:
    """Matrices are whatever the back end's `pack` returned."""

    attention_norm: Norm
    qkv: object
    heads: Heads
    attention_out: object
    mlp_norm: Norm
    mlp_in: object
    mlp_out: object


@dataclass(frozen=True, slots=True)
class Decoder:
    kernels: Kernels[Any, Any]
    spec: ModelSpec
    embedding: object
    positions: object | None
    layers: list[Layer]
    final_norm: Norm
    head: object

    def trunk(
        self, batch: Batch, caches: Sequence[object], buffers: Activations
    ) -> Iterator[Attention]:
        """Caches the batch's tokens, and leaves their final states in `buffers.normed`.

        The caller launches each attention that it yields. All else depends only on the number of
        tokens, so it can be captured in pieces for steps of any make-up.
        """
        k, x = self.kernels, buffers.first(len(batch.tokens))
        k.embed(x.residual, self.embedding, batch.tokens)
        delta = None
        if self.positions is not None:
            k.embed(delta := x.delta, self.positions, batch.positions)

        for layer, cache in zip(self.layers, caches, strict=True):
            k.norm(x.normed, x.residual, delta, layer.attention_norm)
            k.linear(x.qkv, x.normed, layer.qkv)
            k.store_kv(x.qkv, cache, layer.heads, batch)
            yield partial(k.attend, x.attended, x.qkv, cache, layer.heads)
            k.linear(x.delta, x.attended, layer.attention_out)

            k.norm(x.normed, x.residual, x.delta, layer.mlp_norm)
            k.linear(x.expanded, x.normed, layer.mlp_in)
            k.activate(x.activated, x.expanded, self.spec.activation)
            k.linear(delta := x.delta, x.activated, layer.mlp_out)

        k.norm(x.normed, x.residual, x.delta, self.final_norm)

    def score(self, logits: Tensor, batch: Batch, buffers: Activations) -> None:
        """After the trunk, writes the logits [N, vocab] of the batch's picks."""
        picked = buffers.delta[: len(batch.picks)]
        self.kernels.select(picked, buffers.normed, batch.picks)
        self.kernels.linear(logits, picked, self.head)
