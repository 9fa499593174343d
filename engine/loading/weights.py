"""Builds a Decoder from a checkpoint, one matrix at a time."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError
from tailrace.engine.loading.latent import latent_attention
from tailrace.engine.loading.mlps import MlpLoader
from tailrace.engine.loading.packing import Packer
from tailrace.engine.models.coded import ActivationPaths
from tailrace.engine.models.decoder import Decoder, Layer, MtpMerge
from tailrace.engine.models.layers import GroupedAttention, Sublayer
from tailrace.engine.models.parallelism import Parallelism
from tailrace.engine.models.shard import Shard, scaled
from tailrace.engine.models.sources import Coder, Linear, Tensors
from tailrace.engine.models.spec import LayerSpec, ModelSpec
from tailrace.kernels.interface import Heads, Kernels, Norm


class WeightLoader:
    """Reads one rank's weights and packs them into a Decoder."""

    def __init__(
        self,
        files: Tensors,
        spec: ModelSpec,
        kernels: Kernels[Any, Any],
        int8: bool,
        context: int,
        coder: Coder | None = None,
        paths: ActivationPaths | None = None,
        parallel: Parallelism | None = None,
    ) -> None:
        """With a `coder`, MLPs are trellis-coded and run on the activation `paths`.

        With `parallel`, only this rank's shard is loaded.
        """
        names = spec.names
        bare = f"{names.embedding}.weight" in files
        self._root = Packer(files, kernels, int8, "" if bare else names.prefix)
        self._files, self._spec, self._kernels, self._int8 = files, spec, kernels, int8
        self._parallel, self._shard = parallel, parallel.shard if parallel else Shard.of(spec)
        self._mlps = MlpLoader(self._shard, coder, paths or ActivationPaths())
        self._rope = cache(partial(_rope_table, spec, context, kernels.device))

    @property
    def has_predictor(self) -> bool:
        return self._predicts(len(self._spec.layers))

    def load(self) -> Decoder:
        self._check_depth()
        spec = self._shard.spec
        layers = [self._layer(index, layer) for index, layer in enumerate(spec.layers)]
        embedding, positions, final_norm, head = self._outer_weights()
        return Decoder(
            self._kernels,
            spec,
            embedding,
            positions,
            layers,
            final_norm,
            head,
            self._mlps.paths,
            self._parallel,
        )

    def load_predictor(self, model: Decoder) -> Decoder:
        """Loads the first multi-token-prediction layer, which shares the embedding and head.

        The layer's slot i takes token i + 1 and the model's hidden state at position i, after the
        final norm, and scores token i + 2. transformers numbers that slot i + 1, which makes no
        difference because RoPE depends only on relative positions.
        """
        merge, layer, final_norm = self._predictor(len(self._spec.layers))
        spec = model.spec.predictor
        return replace(model, spec=spec, layers=[layer], final_norm=final_norm, merge=merge)

    def parts(self) -> dict[str, Callable[[], object]]:
        """Returns a function that loads each part: the tables, each layer and each MTP layer."""
        self._check_depth()
        parts: dict[str, Callable[[], object]] = {"tables": self._outer_weights}
        for index, layer in enumerate(self._spec.layers):
            parts[f"layer-{index}"] = partial(self._layer, index, layer)
        while self._predicts(index := len(parts) - 1):
            parts[f"layer-{index}"] = partial(self._predictor, index)
        return parts

    def _predicts(self, index: int) -> bool:
        return self._spec.predicts and f"{self._in_layer(index).at}eh_proj.weight" in self._files

    def _check_depth(self) -> None:
        layers = len(self._spec.layers)
        beyond = f"{self._in_layer(layers).at}{self._spec.names.attention_norm}.weight"
        if beyond in self._files and not self.has_predictor:
            raise StartupError(f"the checkpoint has {beyond}, but its config has {layers} layers")

    def _outer_weights(self) -> tuple[object, object | None, Norm, object]:
        spec, names, root = self._spec, self._spec.names, self._root
        positions = None
        if names.positions:
            # It is only ever looked up, so int8 would cost accuracy and save no time.
            positions = root.pack(root.linear(names.positions, spec.context, spec.hidden), True)
        final_norm = self._norm(root, names.final_norm)
        final_norm.weight.mul_(spec.logit_scale)
        embedding, head = self._tables(final_norm)
        return embedding, positions, final_norm, head

    def _predictor(self, index: int) -> tuple[MtpMerge, Layer, Norm]:
        spec, at = self._spec.predictor, self._in_layer(index)
        joined = at.linear("eh_proj", spec.hidden, 2 * spec.hidden).weight
        from_token, from_state = joined.chunk(2, 1)
        merge = MtpMerge(
            self._norm(at, "hnorm"),
            at.pack(Linear(from_state)),
            self._norm(at, "enorm"),
            at.pack(Linear(from_token)),
        )
        return merge, self._layer(index, *spec.layers), self._norm(at, "shared_head.norm")

    def _in_layer(self, index: int) -> Packer:
        names = self._spec.names
        at = f"{self._root.at}{names.layers}.{index}."
        return replace(self._root, at=at, transposed=names.transposed)

    def _tables(self, final_norm: Norm) -> tuple[object, object]:
        """Loads the embedding and the output head.

        As in transformers, a tied pair needs only one tensor, and two that differ are kept
        separate.
        """
        spec = self._spec
        names = [f"{self._root.at}{spec.names.embedding}.weight", f"{spec.names.head}.weight"]
        if spec.tied_head:
            names = [name for name in names if name in self._files] or names
        own = (scaled(self._shard.vocab),)
        tables = [self._files.read(name, spec.vocab, spec.hidden, part=own) for name in names]
        if len(tables) == 2 and torch.equal(*tables):
            tables.pop()
        # GPT-2's final norm makes a few inputs of the head a hundred times larger than the rest.
        gains = final_norm.weight.abs()
        damping = (gains.median() / gains).nan_to_num(1).clamp(1 / 32, 1)
        head = self._kernels.pack(tables.pop(), None, int8=self._int8, damping=damping)
        return self._kernels.pack(tables[0], None, int8=self._int8) if tables else head, head

    def _layer(self, index: int, layer: LayerSpec) -> Layer:
        spec, names, at = self._spec, self._spec.names, self._in_layer(index)
        attention_norm, mlp_norm = (
            self._norm(at, n) for n in (names.attention_norm, names.mlp_norm)
        )
        sizes = spec.hidden, spec.heads * spec.head_dim
        own = scaled(self._shard.heads, spec.head_dim)
        out = at.pack(at.linear(names.attention_out, *sizes, spec.attention_out_bias, columns=own))
        attention: Sublayer
        if spec.latent:
            attention = latent_attention(at, self._shard, layer, self._rope, out)
        else:
            attention = self._attention(at, layer, out)
        mlp: Sublayer = self._mlps.load(at, layer)
        if parallel := self._parallel:
            attention, mlp = parallel.attention(attention, index), parallel.mlp(mlp, index)
        return Layer(attention_norm, attention, mlp_norm, mlp)

    def _attention(self, at: Packer, layer: LayerSpec, out: object) -> GroupedAttention:
        shard, whole, spec = self._shard, self._spec, self._shard.spec
        names, dim = spec.names, spec.head_dim
        sizes = [heads * dim for heads in (whole.heads, whole.kv_heads, whole.kv_heads)]
        own = [scaled(heads, dim) for heads in (shard.heads, shard.kv_heads, shard.kv_heads)]
        qkv = at.joined(names.qkv, sizes, spec.hidden, spec.qkv_bias, own)
        if not names.query_key_norms:
            at.require_absent("self_attn.q_norm.weight")
        gains = [at.vector(f"{name}.weight", dim) for name in names.query_key_norms or ()]
        if spec.rope and 2 * len(spec.rope.frequencies) < dim:
            order, rows = spec.rope.order(dim), torch.arange(spec.qkv_width).view(-1, dim)
            rows[: -spec.kv_heads] = rows[: -spec.kv_heads, order]
            qkv, gains = qkv[rows.flatten()], [gain[order] for gain in gains]
        norms = (Norm(gain, spec.norm_eps) for gain in gains)
        rope = self._rope(dim) if spec.rope else None
        heads = Heads(spec.heads, layer.scale, layer.window, rope, *norms)
        return GroupedAttention(at.pack(qkv), heads, out)

    def _norm(self, at: Packer, name: str) -> Norm:
        """Loads a norm.

        The residual is kept divided by `embedding_scale`, so the epsilon is scaled to match.
        """
        spec, scale = self._spec, self._spec.embedding_scale
        weight = at.vector(f"{name}.weight", spec.hidden)
        bias = at.vector(f"{name}.bias", spec.hidden) if spec.layer_norm else None
        eps = spec.norm_eps / scale**2
        return Norm(weight, eps, bias, spec.layer_norm, spec.delta_scale / scale)


def _rope_table(spec: ModelSpec, context: int, device: torch.device, dim: int) -> Tensor:
    assert spec.rope
    return spec.rope.table(context, dim).to(device)
