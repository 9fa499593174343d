"""Gemma 4's per-layer embeddings: each token brings a small vector for every layer.

Every rank holds all of their weights.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.models.activations import Activations, Buffers, named
from tailrace.engine.models.layers.kind import Kind, Parameters
from tailrace.engine.models.packing import Packer
from tailrace.engine.models.shard import Shard
from tailrace.engine.models.sublayer import Sublayer
from tailrace.kernels.interface import Batch, Gate, Kernels, Norm


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerEmbeddings(Kind):
    """The prologue. It adds a table's entry to a projection of the token's main embedding."""

    hidden: int
    vocab: int
    layers: int
    width: int  # Of one layer's vector.

    def buffers(self, shard: Shard) -> Buffers:
        return named(layer_inputs=self.layers * self.width, looked_up=self.layers * self.width)

    def parameters(self, shard: Shard) -> Parameters:
        return Parameters(other=(self.vocab + self.hidden) * self.layers * self.width)

    def load(self, at: Packer) -> Sublayer:
        total, norm = self.layers * self.width, at.norm("per_layer_projection_norm", self.width)
        return _LayerEmbeddings(
            self.buffers(at.shard),
            Norm(at.floats(torch.ones(self.hidden)), 0, normalizes=False),
            # The model divides the product by sqrt(hidden), which undoes the embedding's scale.
            at.pack(at.linear("per_layer_model_projection", total, self.hidden)),
            replace(norm, weight=norm.weight * 0.5**0.5),
            at.pack(at.linear("embed_tokens_per_layer", self.vocab, total)),
            at.floats(torch.full([1, total], (self.width / 2) ** 0.5)),
        )


@dataclass(frozen=True, slots=True)
class _LayerEmbeddings:
    buffers: Buffers
    copy: Norm  # Gives the float32 residual the type of activations.
    projection: object
    norm: Norm
    table: object
    table_scale: Tensor  # [1, layers * width]

    def run(self, k: Kernels[Any, Any], x: Activations, caches: object, batch: Batch) -> tuple[()]:
        b = x.view(self.buffers)
        k.norm(x.normed, x.residual, None, self.copy)
        k.linear(b.layer_inputs, x.normed, self.projection)
        by_layer = b.layer_inputs.view(-1, len(self.norm.weight))
        k.norm(by_layer, by_layer, None, self.norm)
        k.embed(b.looked_up, self.table, batch.tokens)
        k.gate(b.looked_up, b.looked_up, self.table_scale, "identity")
        k.add(b.layer_inputs, b.layer_inputs, b.looked_up)
        return ()


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerInput(Kind):
    """A layer's last block. The residual gates the layer's vector, which is projected back."""

    embeddings: LayerEmbeddings
    activation: Gate

    def buffers(self, shard: Shard) -> Buffers:
        width = self.embeddings.width
        return self.embeddings.buffers(shard) + named(expanded=width, activated=width)

    def parameters(self, shard: Shard) -> Parameters:
        return Parameters(other=2 * self.embeddings.hidden * self.embeddings.width)

    def load(self, at: Packer) -> Sublayer:
        hidden, width = self.embeddings.hidden, self.embeddings.width
        return _LayerInput(
            self.buffers(at.shard),
            slice(at.layer * width, (at.layer + 1) * width),
            at.pack(at.linear("per_layer_input_gate", width, hidden)),
            self.activation,
            at.pack(at.linear("per_layer_projection", hidden, width)),
        )


@dataclass(frozen=True, slots=True)
class _LayerInput:
    buffers: Buffers
    columns: slice
    gates: object
    activation: Gate
    out: object

    def run(self, k: Kernels[Any, Any], x: Activations, caches: object, batch: Batch) -> tuple[()]:
        b = x.view(self.buffers)
        k.linear(b.expanded, x.normed, self.gates)
        k.gate(b.activated, b.layer_inputs[:, self.columns], b.expanded, self.activation)
        k.linear(x.delta, b.activated, self.out)
        return ()
