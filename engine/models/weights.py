"""Builds a Decoder from a checkpoint, one matrix at a time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError
from tailrace.engine.models.decoder import Decoder, Layer, Merge
from tailrace.engine.models.latent import latent_attention
from tailrace.engine.models.layers import GroupedAttention, Mixture, Mlp
from tailrace.engine.models.packing import Linear, Packer
from tailrace.engine.models.spec import LayerSpec, MixtureSpec, ModelSpec
from tailrace.engine.models.tensors import Tensors
from tailrace.kernels.interface import Heads, Kernels, Norm


class WeightLoader:
    def __init__(
        self, files: Tensors, spec: ModelSpec, kernels: Kernels[Any, Any], int8: bool, context: int
    ) -> None:
        names = spec.names
        bare = f"{names.embedding}.weight" in files
        self._root = Packer(files, kernels, int8, "" if bare else names.prefix)
        self._files, self._spec, self._kernels, self._int8 = files, spec, kernels, int8
        self._beyond = self._in_layer(len(spec.layers))
        self._rope = cache(partial(_rope_table, spec, context, kernels.device))

    @property
    def has_predictor(self) -> bool:
        return self._spec.predicts and f"{self._beyond.at}eh_proj.weight" in self._files

    def load(self) -> Decoder:
        spec, names, root = self._spec, self._spec.names, self._root
        beyond = f"{self._beyond.at}{names.attention_norm}.weight"
        if beyond in self._files and not self.has_predictor:
            raise StartupError(
                f"the checkpoint has {beyond}, but its config has {len(spec.layers)} layers"
            )
        positions = None
        if names.positions:
            # It is only ever looked up, so int8 would cost accuracy and save no time.
            positions = root.pack(root.linear(names.positions, spec.context, spec.hidden), True)
        layers = [self._layer(self._in_layer(i), layer) for i, layer in enumerate(spec.layers)]
        final_norm = self._norm(root, names.final_norm)
        final_norm.weight.mul_(spec.logit_scale)
        embedding, head = self._tables(final_norm)
        return Decoder(self._kernels, spec, embedding, positions, layers, final_norm, head)

    def load_predictor(self, model: Decoder) -> Decoder:
        """The first multi-token-prediction layer. It shares the model's embedding and head.

        Its slot i takes token i + 1 and the model's state at position i, after the final norm, and
        scores token i + 2. transformers numbers that slot i + 1, which rotation can't tell apart.
        """
        spec, at = self._spec.predictor, self._beyond
        from_token, from_state = at.linear("eh_proj", spec.hidden, 2 * spec.hidden).weight.chunk(
            2, 1
        )
        merge = Merge(
            self._norm(at, "hnorm"),
            at.pack(Linear(from_state)),
            self._norm(at, "enorm"),
            at.pack(Linear(from_token)),
        )
        layers, final_norm = [self._layer(at, *spec.layers)], self._norm(at, "shared_head.norm")
        return replace(model, spec=spec, layers=layers, final_norm=final_norm, merge=merge)

    def _in_layer(self, index: int) -> Packer:
        names = self._spec.names
        at = f"{self._root.at}{names.layers}.{index}."
        return replace(self._root, at=at, transposed=names.transposed)

    def _tables(self, final_norm: Norm) -> tuple[object, object]:
        """As in transformers, a tied pair needs only one tensor, and stays apart if they differ."""
        spec = self._spec
        names = [f"{self._root.at}{spec.names.embedding}.weight", f"{spec.names.head}.weight"]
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

    def _layer(self, at: Packer, layer: LayerSpec) -> Layer:
        spec, names = self._spec, self._spec.names
        attention_norm = self._norm(at, names.attention_norm)
        values = spec.heads * spec.head_dim
        out = at.pack(at.linear(names.attention_out, spec.hidden, values, spec.attention_out_bias))
        return Layer(
            attention_norm,
            latent_attention(at, spec, layer, self._rope, out)
            if spec.latent
            else self._attention(at, layer, out),
            self._norm(at, names.mlp_norm),
            self._mixture(at, spec.mixture)
            if spec.mixture and layer.sparse
            else self._mlp(at, names.mlp_in, names.mlp_out, spec.intermediate),
        )

    def _attention(self, at: Packer, layer: LayerSpec, out: object) -> GroupedAttention:
        spec, names, dim = self._spec, self._spec.names, self._spec.head_dim
        keys = spec.kv_heads * dim
        sizes = [spec.heads * dim, keys, keys] if len(names.qkv) == 3 else [spec.qkv_width]
        qkv = at.joined(names.qkv, sizes, spec.hidden, spec.qkv_bias)
        if not names.query_key_norms:
            at.rule_out("self_attn.q_norm.weight")
        gains = [at.vector(f"{name}.weight", dim) for name in names.query_key_norms or ()]
        if spec.rope and 2 * len(spec.rope.frequencies) < dim:
            order, rows = spec.rope.order(dim), torch.arange(spec.qkv_width).view(-1, dim)
            rows[: -spec.kv_heads] = rows[: -spec.kv_heads, order]
            qkv, gains = qkv[rows.flatten()], [gain[order] for gain in gains]
        norms = (Norm(gain, spec.norm_eps) for gain in gains)
        rope = self._rope(dim) if spec.rope else None
        heads = Heads(spec.heads, layer.scale, layer.window, rope, *norms)
        return GroupedAttention(at.pack(qkv), heads, out)

    def _mlp(self, at: Packer, expand: tuple[str, ...], reduce: str, width: int) -> Mlp:
        spec = self._spec
        return Mlp(
            at.pack(at.joined(expand, [width] * len(expand), spec.hidden, spec.mlp_bias)),
            spec.activation,
            at.pack(at.linear(reduce, spec.hidden, width, spec.mlp_bias)),
        )

    def _mixture(self, at: Packer, mixture: MixtureSpec) -> Mixture:
        names, shape, routing, shared = mixture.names, mixture.shape, mixture.routing, None
        router = at.pack(at.linear(names.router, shape.count, shape.hidden), exact=True)
        if routing.sigmoid:
            bias = at.vector(f"{names.router}.e_score_correction_bias", shape.count)
            routing = replace(routing, bias=bias)
        experts = self._kernels.pack_experts(shape, _experts(at, mixture), int8=self._int8)
        gate, up, down = (f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down"))
        if mixture.shared:
            shared = self._mlp(at, (gate, up), down, mixture.shared)
        else:
            at.rule_out(f"{down}.weight")
        return Mixture(router, routing, experts, shared)

    def _norm(self, at: Packer, name: str) -> Norm:
        """The residual is kept divided by `embedding_scale`, which only the epsilon notices."""
        spec, scale = self._spec, self._spec.embedding_scale
        weight = at.vector(f"{name}.weight", spec.hidden)
        bias = at.vector(f"{name}.bias", spec.hidden) if spec.layer_norm else None
        eps = spec.norm_eps / scale**2
        return Norm(weight, eps, bias, spec.layer_norm, spec.delta_scale / scale)


def _rope_table(spec: ModelSpec, context: int, device: torch.device, dim: int) -> Tensor:
    assert spec.rope
    return spec.rope.table(context, dim).to(device)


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
