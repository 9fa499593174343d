"""Builds a Decoder from a checkpoint, one matrix at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError
from tailrace.engine.models.decoder import Decoder, Layer
from tailrace.engine.models.spec import LayerSpec, ModelSpec
from tailrace.engine.models.tensors import Tensors
from tailrace.kernels.interface import Heads, Kernels, Norm


class WeightLoader:
    def __init__(
        self, files: Tensors, spec: ModelSpec, kernels: Kernels[Any, Any], int8: bool
    ) -> None:
        names = spec.names
        bare = f"{names.embedding}.weight" in files
        self._prefix = "" if bare else names.prefix
        self._files, self._spec, self._kernels, self._int8 = files, spec, kernels, int8

    def load(self, context: int) -> Decoder:
        spec, names, prefix = self._spec, self._spec.names, self._prefix
        beyond = f"{prefix}{names.layers}.{len(spec.layers)}.{names.attention_norm}.weight"
        if beyond in self._files:
            raise StartupError(
                f"the checkpoint has {beyond}, but its config has {len(spec.layers)} layers"
            )
        rope = spec.rope.table(context).to(self._kernels.device) if spec.rope else None
        positions = None
        if names.positions:
            # It is only ever looked up, so int8 would cost accuracy and save no time.
            table = self._files.read(f"{prefix}{names.positions}.weight", spec.context, spec.hidden)
            positions = self._kernels.pack(table, None, int8=False)
        layers = [
            self._layer(f"{prefix}{names.layers}.{index}.", layer, rope)
            for index, layer in enumerate(spec.layers)
        ]
        final_norm = self._norm(prefix + names.final_norm, spec.hidden)
        embedding, head = self._tables(final_norm)
        return Decoder(self._kernels, spec, embedding, positions, layers, final_norm, head)

    def _tables(self, final_norm: Norm) -> tuple[object, object]:
        """As in transformers, a tied pair needs only one tensor, and stays apart if they differ."""
        spec = self._spec
        names = [f"{self._prefix}{spec.names.embedding}.weight", f"{spec.names.head}.weight"]
        if spec.tied_head:
            names = [name for name in names if name in self._files] or names
        tables = [self._files.read(name, spec.vocab, spec.hidden) for name in names]
        if len(tables) == 2 and torch.equal(*tables):
            tables.pop()
        # GPT-2's final norm makes a few inputs of the head a hundred times larger than the rest.
        gains = final_norm.weight.abs()
        damping = (gains.median() / gains).nan_to_num(1).clamp(1 / 32, 1)
        head = self._kernels.pack(tables.pop(), None, int8=self._int8, damping=damping)
        return self._kernels.pack(tables[0], None, int8=self._int8) if tables else head, head

    def _layer(self, at: str, layer: LayerSpec, rope: Tensor | None) -> Layer:
        spec, names = self._spec, self._spec.names
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        qkv = [queries, keys, keys] if len(names.qkv) == 3 else [spec.qkv_width]
        mlp_in = [spec.intermediate] * len(names.mlp_in)
        norms = [self._norm(at + name, spec.head_dim) for name in names.query_key_norms or ()]
        return Layer(
            attention_norm=self._norm(at + names.attention_norm, spec.hidden),
            qkv=self._matrix(at, names.qkv, qkv, spec.hidden, spec.qkv_bias),
            heads=Heads(spec.heads, layer.scale, layer.window, rope, *norms),
            attention_out=self._matrix(
                at, [names.attention_out], [spec.hidden], queries, spec.attention_out_bias
            ),
            mlp_norm=self._norm(at + names.mlp_norm, spec.hidden),
            mlp_in=self._matrix(at, names.mlp_in, mlp_in, spec.hidden, spec.mlp_bias),
            mlp_out=self._matrix(
                at, [names.mlp_out], [spec.hidden], spec.intermediate, spec.mlp_bias
            ),
        )

    def _matrix(
        self, at: str, names: Sequence[str], outputs: Sequence[int], inputs: int, bias: bool
    ) -> object:
        weights, biases = [], []
        for name, size in zip(names, outputs, strict=True):
            if self._spec.names.transposed:
                weights.append(self._files.read(f"{at}{name}.weight", inputs, size).T)
            else:
                weights.append(self._files.read(f"{at}{name}.weight", size, inputs))
            if bias:
                biases.append(self._files.read(f"{at}{name}.bias", size))
            elif f"{at}{name}.bias" in self._files:
                raise StartupError(f"the checkpoint has {at}{name}.bias, but its config has none")
        joined = torch.cat(biases) if bias else None
        return self._kernels.pack(torch.cat(weights), joined, int8=self._int8)

    def _norm(self, name: str, width: int) -> Norm:
        def vector(part: str) -> Tensor:
            tensor = self._files.read(f"{name}.{part}", width)
            # A copy, since the tensor may be a view that keeps its whole file mapped.
            return tensor.to(self._kernels.device, torch.float32, copy=True)

        centered = self._spec.layer_norm
        bias = vector("bias") if centered else None
        return Norm(vector("weight"), self._spec.norm_eps, bias, centered)
