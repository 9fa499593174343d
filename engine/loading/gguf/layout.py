"""Finds, for each tensor that a model's layers will ask for, where a GGUF file holds it.

It walks the `ModelSpec`, so a stored tensor that is left over is one that the model would not use.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError
from tailrace.engine.loading.gguf.files import GgufFiles, GgufTensor
from tailrace.engine.loading.gguf.ropes import FACTOR_TENSORS
from tailrace.engine.loading.gguf.views import Matrix, SplitLatent, Vector
from tailrace.engine.models.layers.attention import Attention
from tailrace.engine.models.layers.delta_net import DeltaNet
from tailrace.engine.models.layers.kind import Kind
from tailrace.engine.models.layers.latent import LatentAttention
from tailrace.engine.models.layers.layer_embeddings import LayerInput
from tailrace.engine.models.layers.mamba import Mamba2
from tailrace.engine.models.layers.mixture import Mixture
from tailrace.engine.models.layers.mlp import Mlp
from tailrace.engine.models.layers.mlp_and_experts import MlpAndExperts
from tailrace.engine.models.layers.short_conv import ShortConv
from tailrace.engine.models.spec import LayerSpec, ModelSpec, Predictor

# In these architectures the converter puts each rotated pair of a query or key side by side.
_PAIRED = {"llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid"}
_PAIRED |= {"nemotron_h", "nemotron_h_moe"}
# The norms before and after each of a layer's blocks.
_NORMS = ("attn_norm", "post_attention_norm"), ("ffn_norm", "post_ffw_norm"), ("", "post_norm")

Views = dict[str, Matrix | Vector]


def find_views(files: GgufFiles, spec: ModelSpec) -> Views:
    """By transformers' names. Refuses a file that lacks a tensor, or that has one to spare."""
    names, finder = spec.names, _Finder(files, spec)
    finder.tables()
    for index, layer in enumerate(spec.layers):
        finder.layer(f"{names.prefixes[0]}{names.layers}.{index}.", index, layer)
    # Later blocks only make drafts. If theirs is not a layer that we know, the model has none.
    blocks = range(len(spec.layers), files.metadata[f"{files.architecture}.block_count"])
    if spec.mtp and blocks:
        drafting = _Finder(files, spec)
        with contextlib.suppress(StartupError):
            drafting.predictor(spec.mtp)
            finder.views |= drafting.views
    drafts = tuple(f"blk.{index}." for index in blocks)
    for name in files.tensors:
        if name not in finder.used and name not in FACTOR_TENSORS and not name.startswith(drafts):
            raise StartupError(
                f"{files.paths[0]} has the tensor {name[:80]}, which a {files.architecture} model "
                "is not served with; ignoring it could change the model's output"
            )
    return finder.views


def _regrouped(outer: int, inner: int, each: int = 1) -> Tensor:
    """The order that turns rows stored as [outer, inner, each] into [inner, outer, each]."""
    return torch.arange(outer * inner * each).view(outer, inner, each).transpose(0, 1).flatten()


def _log_of_negated(rates: Tensor) -> Tensor:
    return (-rates).log()


class _Finder:
    """Collects views. Names are relative to the current layer: ours first, then the file's."""

    def __init__(self, files: GgufFiles, spec: ModelSpec) -> None:
        self._files, self._spec = files, spec
        self._at, self._block = spec.names.prefixes[0], ""
        self.views: Views = {}
        self.used: set[str] = set()

    def _has(self, stored: str) -> bool:
        return self._block + stored in self._files.tensors

    def _take(self, stored: Sequence[str], suffix: str = "") -> tuple[GgufTensor, ...]:
        names = [self._block + name + suffix for name in stored]
        for name in names:
            if name not in self._files.tensors:
                raise StartupError(f"{self._files.paths[0]} has no tensor {name}")
        self.used.update(names)
        return tuple(self._files.tensors[name] for name in names)

    def _skip(self, *modules: str) -> None:
        """Allows tensors that some converters write, and that llama.cpp doesn't use either."""
        self.used.update(f"{self._block}{m}.{end}" for m in modules for end in ("weight", "bias"))

    def _put(self, name: str, view: Matrix | Vector) -> None:
        self.views[self._at + name] = view

    def _matrix(self, *modules: str) -> Matrix:
        transposed = self._spec.names.transposed and bool(self._block)
        return Matrix(self._take(modules, ".weight"), transposed=transposed)

    def _vector(self, *stored: str) -> Vector:
        return Vector(self._take(stored))

    def _linear(self, name: str, *modules: str, bias: bool = False) -> None:
        self._put(f"{name}.weight", self._matrix(*modules))
        if bias:
            self._put(f"{name}.bias", Vector(self._take(modules, ".bias")))

    def _small(self, name: str, module: str, bias: bool = False) -> None:
        for end in ("weight", "bias")[: 1 + bias]:
            self._put(f"{name}.{end}", self._vector(f"{module}.{end}"))

    def _norm(self, name: str, module: str) -> None:
        """The converter has already added any offset that the family's norms have."""
        style = self._spec.norms
        self._small(name, module, style.centered)
        if style.offset:
            stored = self._take([f"{module}.weight"])
            self._put(f"{name}.weight", Vector(stored, undo=lambda gains: gains - style.offset))

    def tables(self) -> None:
        spec, names = self._spec, self._spec.names
        self._linear(names.embedding, "token_embd")
        lfm2 = names.final_norm == "embedding_norm" and self._has("token_embd_norm.weight")
        self._norm(names.final_norm, "token_embd_norm" if lfm2 else "output_norm")
        if not spec.tied_head:
            self.views[f"{names.heads[0]}.weight"] = self._matrix("output")
        if names.positions:
            self._linear(names.positions, "position_embd")
        if spec.prologue:
            self._linear("embed_tokens_per_layer", "per_layer_token_embd")
            self._linear("per_layer_model_projection", "per_layer_model_proj")
            self._norm("per_layer_projection_norm", "per_layer_proj_norm")

    def predictor(self, mtp: Predictor) -> None:
        names, index = self._spec.names, len(self._spec.layers)
        around = f"{mtp.root}." if mtp.root else f"{names.prefixes[0]}{names.layers}.{index}."
        self.layer(f"{around}layers.0." if mtp.root else around, index, mtp.layer)
        self._at = around
        self._linear(mtp.merge, "nextn.eh_proj")
        self._norm(mtp.token_norm, "nextn.enorm")
        self._norm(mtp.state_norm, "nextn.hnorm")
        self._norm(mtp.final_norm, "nextn.shared_head_norm")

    def layer(self, at: str, index: int, layer: LayerSpec) -> None:
        self._at, self._block = at, f"blk.{index}."
        for block, (before, after) in zip(layer.blocks, _NORMS, strict=False):
            # Some architectures name the MLP's norm for what it follows.
            follows = before == "ffn_norm" and not layer.blocks[0].post_norm
            if follows and self._has("post_attention_norm.weight"):
                before = "post_attention_norm"
            if block.norm:
                self._norm(block.norm, before)
            if block.post_norm:
                self._norm(block.post_norm, after)
            self._kind(block.kind)
        if layer.scalar:
            self._put(layer.scalar, self._vector("layer_output_scale.weight"))

    def _kind(self, kind: Kind) -> None:
        match kind:
            case Attention():
                self._attention(kind)
            case LatentAttention():
                self._latent(kind)
            case Mlp():
                self._mlp(kind, "")
            case Mixture():
                self._mixture(kind)
            case MlpAndExperts():
                self._mlp(kind.mlp, "")
                self._mixture(kind.experts)
                self._norm(kind.before_mlp, "ffn_norm")
                self._norm(kind.after_mlp, "post_ffw_norm_1")
                self._norm(kind.after_experts, "post_ffw_norm_2")
            case DeltaNet():
                self._delta_net(kind)
            case Mamba2():
                self._mamba(kind)
            case ShortConv():
                self._small(f"{kind.module}.conv", "shortconv.conv", kind.bias)
                for part in ("in_proj", "out_proj"):
                    self._linear(f"{kind.module}.{part}", f"shortconv.{part}", bias=kind.bias)
            case LayerInput():
                self._linear("per_layer_input_gate", "inp_gate")
                self._linear("per_layer_projection", "proj")
            case _:
                raise StartupError(f"a layer's {kind.title} can't be read from a GGUF file")

    def _attention(self, kind: Attention) -> None:
        self._linear(kind.out, "attn_output", bias=kind.out_bias)
        separate, fused = ("attn_q", "attn_k", "attn_v"), self._has("attn_qkv.weight")
        if len(kind.qkv) == 1:
            self._linear(kind.qkv[0], *(["attn_qkv"] if fused else separate), bias=kind.qkv_bias)
        else:
            for end in ("weight", "bias")[: 1 + kind.qkv_bias]:
                self._projections(kind, end)
        own = 1 if kind.shared else 2
        for name, module in zip((kind.norms or ())[:own], separate, strict=False):
            self._norm(name, f"{module}_norm")
        if kind.shared:
            self._skip("attn_k", "attn_v", "attn_k_norm")
        if kind.sinks:
            self._put(kind.sinks[0], self._vector("attn_sinks.weight"))

    def _projections(self, kind: Attention, end: str) -> None:
        """The weights or the biases of the queries, keys and values, which may be stored fused."""
        # A layer may have no keys of its own, or use its keys as values.
        names, dim = list(dict.fromkeys(kind.qkv))[: 1 if kind.shared else 3], kind.head_dim
        view = Matrix if end == "weight" else Vector
        parts: Sequence[Matrix | Vector]
        if self._has(fused := f"attn_qkv.{end}"):
            sizes = [kind.heads * dim * (1 + kind.gated), kind.kv_heads * dim]
            sizes.append(kind.kv_heads * (kind.value_dim or dim))
            parts = view(self._take([fused])).split(sizes)
        else:
            parts = [view(self._take([f"attn_{part}.{end}"])) for part in "qkv"[: len(names)]]
        for name, part, heads in zip(names, parts, (kind.heads, kind.kv_heads, 0), strict=False):
            paired = heads and self._files.architecture in _PAIRED
            order = (torch.arange(heads)[:, None] * dim + _regrouped(dim // 2, 2)).flatten()
            self._put(f"{name}.{end}", part.reordered(order) if paired else part)

    def _latent(self, kind: LatentAttention) -> None:
        if kind.query_rank:
            self._linear("self_attn.q_a_proj", "attn_q_a", bias=kind.bias)
            self._norm("self_attn.q_a_layernorm", "attn_q_a_norm")
            self._linear("self_attn.q_b_proj", "attn_q_b")
        else:
            self._linear("self_attn.q_proj", "attn_q")
        self._linear("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", bias=kind.bias)
        self._norm("self_attn.kv_a_layernorm", "attn_kv_a_norm")
        self._linear("self_attn.o_proj", "attn_output", bias=kind.bias)
        if self._has("attn_kv_b.weight"):
            self._linear("self_attn.kv_b_proj", "attn_kv_b")
            self._skip("attn_k_b", "attn_v_b")
        else:
            halves = self._take(["attn_k_b", "attn_v_b"], ".weight")
            self._put("self_attn.kv_b_proj.weight", SplitLatent(halves))
        indexer = {"wq_b": "attn_q_b", "wk": "attn_k", "weights_proj": "proj"}
        if kind.searches:
            self._small("self_attn.indexer.k_norm", "indexer.k_norm", bias=True)
            for name, module in indexer.items():
                self._linear(f"self_attn.indexer.{name}", f"indexer.{module}")
        elif kind.indexer:
            self._skip(*(f"indexer.{module}" for module in (*indexer.values(), "k_norm")))

    def _mlp(self, kind: Mlp, suffix: str) -> None:
        gate, up = f"ffn_gate{suffix}", f"ffn_up{suffix}"
        self._linear(f"{kind.module}.{kind.reduce}", f"ffn_down{suffix}", bias=kind.bias)
        if len(kind.expand) == 2:
            for name, module in zip(kind.expand, (gate, up), strict=True):
                self._linear(f"{kind.module}.{name}", module, bias=kind.bias)
        else:  # Phi-3's file keeps its gate in `ffn_up`, and Granite's doesn't.
            modules = [gate, up] if kind.gated and self._has(f"{gate}.weight") else [up]
            self._linear(f"{kind.module}.{kind.expand[0]}", *modules, bias=kind.bias)

    def _mixture(self, kind: Mixture) -> None:
        router = kind.router
        self._linear(router.names[0], "ffn_gate_inp", bias=router.biased)
        if router.choice_bias:
            stored = "exp_probs_b" if self._has("exp_probs_b") else "exp_probs_b.bias"
            self._put(router.choice_bias[0], self._vector(stored))
        if router.gains:
            self._put(router.gains, self._vector("ffn_down_exps.scale"))
        if router.norm:
            self._put(router.norm, self._vector("ffn_gate_inp.scale"))
        if kind.norm:
            self._norm(kind.norm, "pre_ffw_norm_2")
        if kind.shared:
            self._mlp(kind.shared, "_shexp")
        if kind.shared_gate:
            self._linear(kind.shared_gate, "ffn_gate_inp_shexp")
        if kind.latent:
            self._linear(kind.latent.into, "ffn_latent_down", bias=kind.latent.bias)
            self._linear(kind.latent.out_of, "ffn_latent_up", bias=kind.latent.bias)
        if self._has("ffn_down.0.weight") and len(kind.names.expand) == 2:
            self._separate_experts(kind)
        else:
            self._stacked_experts(kind)

    def _separate_experts(self, kind: Mixture) -> None:
        """The first files of Mixtral have tensors for each expert."""
        names = *kind.names.expand, kind.names.reduce
        for expert in range(kind.shape.count):
            for name, part in zip(names, ("gate", "up", "down"), strict=True):
                self._linear(name.format(expert), f"ffn_{part}.{expert}")

    def _stacked_experts(self, kind: Mixture) -> None:
        at, shape = kind.names.fused, kind.shape
        modules = ["ffn_gate_exps", "ffn_up_exps"][0 if shape.gated else 1 :]
        fused = shape.gated and self._has("ffn_gate_up_exps.weight")
        expand = self._matrix(*(["ffn_gate_up_exps"] if fused else modules))
        reduce = self._matrix("ffn_down_exps")
        if kind.names.interleaved:
            biases, size = Vector(self._take(modules, ".bias")), shape.count * shape.intermediate
            biases.require(len(biases) == 2 * size, [shape.count, shape.intermediate])
            self._put(f"{at}.gate_up_proj_bias", biases.reordered(_regrouped(2, size)))
            self._put(f"{at}.down_proj_bias", self._vector("ffn_down_exps.bias"))
            expand = expand.reordered(_regrouped(2, shape.intermediate))
            expand, reduce = replace(expand, transposed=True), replace(reduce, transposed=True)
        self._put(f"{at}.{'gate_up_proj' if shape.gated else 'up_proj'}", expand)
        self._put(f"{at}.down_proj", reduce)

    def _mamba(self, kind: Mamba2) -> None:
        at = kind.module
        self._linear(f"{at}.in_proj", "ssm_in", bias=kind.bias)
        self._linear(f"{at}.out_proj", "ssm_out", bias=kind.bias)
        self._small(f"{at}.conv1d", "ssm_conv1d", kind.conv_bias)
        self._small(f"{at}.norm", "ssm_norm")
        self._put(f"{at}.A_log", Vector(self._take(["ssm_a"]), undo=_log_of_negated))
        self._put(f"{at}.dt_bias", self._vector("ssm_dt.bias"))
        self._put(f"{at}.D", self._vector("ssm_d"))

    def _delta_net(self, kind: DeltaNet) -> None:
        """Qwen3.5's file lists the first value head of every key head, then the second..."""
        at, keys = kind.module, kind.key_heads * kind.key_dim
        conv, out = self._vector("ssm_conv1d.weight"), self._matrix("ssm_out")
        rates = Vector(self._take(["ssm_a"]), undo=_log_of_negated)
        biases, values = self._vector("ssm_dt.bias"), kind.value_heads * kind.value_dim
        conv.require(len(conv) == (2 * keys + values) * kind.taps, [2 * keys + values, kind.taps])
        if kind.grouped:
            self._grouped_projections(kind)
        else:
            repeats = kind.value_heads // kind.key_heads
            heads = _regrouped(repeats, kind.key_heads)
            by_head = _regrouped(repeats, kind.key_heads, kind.value_dim)
            channels = torch.cat([torch.arange(2 * keys), 2 * keys + by_head])
            qkv, z = self._pair("attn_qkv", "attn_gate", "attn_qkv_gate", [len(channels), values])
            b, a = self._pair("ssm_beta", "ssm_alpha", "ssm_beta_alpha", [len(heads)] * 2)
            each = zip((qkv, z, b, a), (channels, by_head, heads, heads), strict=True)
            for name, (matrix, order) in zip(("qkv", "z", "b", "a"), each, strict=True):
                self._put(f"{at}.in_proj_{name}.weight", matrix.reordered(order))
            rates, biases = rates.reordered(heads), biases.reordered(heads)
            conv = conv.reordered(torch.arange(len(conv)).view(-1, kind.taps)[channels].flatten())
            out = replace(out, columns=by_head if repeats > 1 else None)
        self._small(f"{at}.norm", "ssm_norm")
        self._put(f"{at}.conv1d.weight", conv)
        self._put(f"{at}.out_proj.weight", out)
        self._put(f"{at}.A_log", rates)
        self._put(f"{at}.dt_bias", biases)

    def _pair(self, first: str, second: str, fused: str, heights: list[int]) -> list[Matrix]:
        if self._has(f"{fused}.weight"):
            return self._matrix(fused).split(heights)
        return [self._matrix(first), self._matrix(second)]

    def _grouped_projections(self, kind: DeltaNet) -> None:
        """Qwen3-Next groups its rows by key head. Only its first files keep them so."""
        self._linear(f"{kind.module}.in_proj_ba", "ssm_ba")
        if self._has("ssm_in.weight"):
            self._linear(f"{kind.module}.in_proj_qkvz", "ssm_in")
            return
        sizes = [kind.key_heads * kind.key_dim] * 2 + [kind.value_heads * kind.value_dim] * 2
        by_head = [rows.view(kind.key_heads, -1) for rows in torch.arange(sum(sizes)).split(sizes)]
        whole = self._matrix("attn_qkv", "attn_gate").reordered(torch.cat(by_head, 1).flatten())
        self._put(f"{kind.module}.in_proj_qkvz.weight", whole)
