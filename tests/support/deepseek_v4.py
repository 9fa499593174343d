"""DeepSeek-V4 as it is published, and its MTP layer in plain torch, which transformers lacks.

The layer follows DeepSeek's inference code, and shares nothing with the engine or its kernels.
"""

import functools
import json
import re
from collections import Counter

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.support.checkpoints import VOCAB, byte_tokenizer, save_tiny

FLASH = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "attention_bias": False,
    "bos_token_id": 0,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "compress_rope_theta": 160000,
    "eos_token_id": 1,
    "expert_dtype": "fp4",
    "hc_eps": 1e-06,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "head_dim": 512,
    "hidden_act": "silu",
    "hidden_size": 4096,
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 512,
    "max_position_embeddings": 1048576,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_attention_heads": 64,
    "num_experts_per_tok": 6,
    "num_hash_layers": 3,
    "num_hidden_layers": 43,
    "num_key_value_heads": 1,
    "num_nextn_predict_layers": 1,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "q_lora_rank": 1024,
    "qk_rope_head_dim": 64,
    "quantization_config": {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8"}
    | {"scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
    "rms_norm_eps": 1e-06,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}
    | {"beta_fast": 32, "beta_slow": 1},
    "rope_theta": 10000,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "sliding_window": 128,
    "swiglu_limit": 10.0,
    "tie_word_embeddings": False,
    "topk_method": "noaux_tc",
    "torch_dtype": "bfloat16",
    "vocab_size": 129280,
}
FLASH_BYTES = 159_609_485_896
"""The `total_size` in its index of tensors."""
FLASH_TYPES = {"bfloat16": 433, "float32": 417, "int64": 3, "int8": 33_792}
FLASH_TYPES |= {"float8_e4m3fn": 375, "float8_e8m0fnu": 34_167}
"""How many of its tensors have each type."""
PRO = FLASH | {"hidden_size": 7168, "num_hidden_layers": 61, "num_attention_heads": 128}
PRO |= {"o_groups": 16, "q_lora_rank": 1536, "index_topk": 1024, "routed_scaling_factor": 2.5}
PRO |= {"n_routed_experts": 384, "moe_intermediate_size": 3072}
PRO |= {"compress_ratios": [128, 128, *[4, 128] * 29, 4, 0]}
PRO_BYTES = 864_704_792_696
NARROW = FLASH | {"vocab_size": VOCAB, "hidden_size": 256, "num_hidden_layers": 4}
NARROW |= {"num_attention_heads": 2, "o_groups": 2, "o_lora_rank": 128, "q_lora_rank": 128}
NARROW |= {"n_routed_experts": 12, "moe_intermediate_size": 128, "index_n_heads": 16}
NARROW |= {"compress_ratios": [0, 0, 4, 128, 0]}

_FP8 = "wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "shared_experts", "e_proj", "h_proj"
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _connection(name, rows, scales, c):
    width = c["hc_mult"] * c["hidden_size"]
    return {f"{name}_fn": (rows, width), f"{name}_base": (rows,), f"{name}_scale": (scales,)}


def _compressor(at, width, ratio, hidden):
    span = width * (2 if ratio == 4 else 1)
    shapes = {"ape": (ratio, span), "norm.weight": (width,)}
    shapes |= dict.fromkeys(["wkv.weight", "wgate.weight"], (span, hidden))
    return {f"{at}.compressor.{name}": shape for name, shape in shapes.items()}


def _layer(c, ratio, hashed):
    hidden, dim, heads = c["hidden_size"], c["head_dim"], c["num_attention_heads"]
    rank, grouped, width = (
        c["q_lora_rank"],
        c["o_groups"] * c["o_lora_rank"],
        "moe_intermediate_size",
    )
    weights = {"attn_norm": (hidden,), "ffn_norm": (hidden,), "attn.wkv": (dim, hidden)}
    weights |= {"attn.q_norm": (rank,), "attn.kv_norm": (dim,), "attn.wq_a": (rank, hidden)}
    weights |= {"attn.wq_b": (heads * dim, rank), "attn.wo_b": (hidden, grouped)}
    weights |= {"attn.wo_a": (grouped, heads * dim // c["o_groups"])}
    weights |= {"ffn.gate": (c["n_routed_experts"], hidden)}
    for expert in ["shared_experts", *(f"experts.{i}" for i in range(c["n_routed_experts"]))]:
        weights |= {
            f"ffn.{expert}.w{i}": (c[width], hidden)[:: 1 if i % 2 else -1] for i in (1, 2, 3)
        }
    shapes = {f"{name}.weight": shape for name, shape in weights.items()}
    shapes["attn.attn_sink"] = (heads,)
    if hashed:
        shapes["ffn.gate.tid2eid"] = c["vocab_size"], c["num_experts_per_tok"]
    else:
        shapes["ffn.gate.bias"] = (c["n_routed_experts"],)
    for name in ("hc_attn", "hc_ffn"):
        shapes |= _connection(name, (2 + c["hc_mult"]) * c["hc_mult"], 3, c)
    if ratio:
        shapes |= _compressor("attn", dim, ratio, hidden)
    if ratio == 4:
        shapes |= _compressor("attn.indexer", c["index_head_dim"], ratio, hidden)
        shapes["attn.indexer.wq_b.weight"] = c["index_n_heads"] * c["index_head_dim"], rank
        shapes["attn.indexer.weights_proj.weight"] = c["index_n_heads"], hidden
    return shapes


def _mtp_shapes(c):
    hidden = c["hidden_size"]
    shapes = _layer(c, 0, False) | _connection("hc_head", c["hc_mult"], 1, c)
    shapes |= dict.fromkeys(["e_proj.weight", "h_proj.weight"], (hidden, hidden))
    shapes |= dict.fromkeys(["enorm.weight", "hnorm.weight", "norm.weight"], (hidden,))
    return {f"mtp.0.{name}": shape for name, shape in shapes.items()}


def published_shapes(c):
    """Every tensor of a checkpoint with these config fields, by DeepSeek's names."""
    shapes = dict.fromkeys(["embed.weight", "head.weight"], (c["vocab_size"], c["hidden_size"]))
    shapes |= {"norm.weight": (c["hidden_size"],)} | _connection("hc_head", c["hc_mult"], 1, c)
    for i, ratio in enumerate(c["compress_ratios"][: c["num_hidden_layers"]]):
        own = _layer(c, ratio, i < c["num_hash_layers"])
        shapes |= {f"layers.{i}.{name}": shape for name, shape in own.items()}
    return shapes | _mtp_shapes(c)


def _random(shapes, experts):
    seeded, tensors = torch.Generator().manual_seed(1), {}
    for name, shape in shapes.items():
        if name.endswith("tid2eid"):
            tensors[name] = torch.rand(shape[0], experts, generator=seeded).topk(shape[1]).indices
            continue
        gain = len(shape) == 1 and name.endswith(("weight", "scale"))
        spread = 1.3 * shape[1] ** -0.5 if len(shape) == 2 and not name.endswith("ape") else 0.15
        tensors[name] = torch.randn(shape, generator=seeded) * spread + gain
    return tensors


def _in_blocks(weight, rows, columns, largest):
    """The weights over their blocks' scales, which are powers of two, and those scales."""
    blocks = weight.view(len(weight) // rows, rows, -1, columns)
    scales = (blocks.abs().amax((1, 3), keepdim=True) / largest).log2().ceil().exp2()
    return blocks / scales, scales


def _stored(name, tensor):
    """The tensors that hold it in the published formats."""
    if ".experts." in name:
        scaled, scales = _in_blocks(tensor, 1, 32, 6)
        sizes = (scaled.abs()[..., None] - _E2M1.to(scaled)).abs().argmin(-1)
        nibbles = (sizes + 8 * (scaled < 0)).byte().view(len(tensor), -1)
        codes = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int8)
    elif tensor.ndim == 2 and any(part in name for part in _FP8):
        scaled, scales = _in_blocks(tensor, 128, 128, 448)
        codes = scaled.to(torch.float8_e4m3fn).view(tensor.shape)
    else:
        return {name: tensor.bfloat16() if name.endswith(".weight") else tensor}
    exponents = scales[:, 0, :, 0].to(torch.float8_e8m0fnu)
    return {name: codes, name.replace(".weight", ".scale"): exponents}


def inventory(fields):
    """The bytes, and the tensors of each type, that these fields would be saved as."""

    @functools.cache
    def stored(name, shape):
        dtype = torch.int64 if name.endswith("tid2eid") else torch.float32
        return _stored(name, torch.empty(shape, dtype=dtype, device="meta")).values()

    shapes = published_shapes(fields).items()
    tensors = [t for name, shape in shapes for t in stored(re.sub(r"\.\d+", ".0", name), shape)]
    types = Counter(str(tensor.dtype).removeprefix("torch.") for tensor in tensors)
    return sum(tensor.nbytes for tensor in tensors), types


def save_published(folder):
    """`NARROW`, with random weights under the published names and in the published formats."""
    stored = {}
    for name, tensor in _random(published_shapes(NARROW), NARROW["n_routed_experts"]).items():
        stored |= _stored(name, tensor)
    byte_tokenizer().save_pretrained(folder)
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(NARROW))
    return folder


def save_predicting(folder):
    """The tiny V4, with an MTP layer."""
    path = save_tiny(folder, "deepseek-v4") / "model.safetensors"
    fields = json.loads((folder / "config.json").read_text())
    layer = _random(_mtp_shapes(fields), fields["n_routed_experts"])
    save_file(load_file(path) | layer, path, metadata={"format": "pt"})
    return folder


class PlainMtp:
    """The MTP layer of a float32 checkpoint, beside transformers' model of the same checkpoint."""

    def __init__(self, folder, model):
        tensors = load_file(folder / "model.safetensors")
        self._w = {n.removeprefix("mtp.0."): t for n, t in tensors.items() if n.startswith("mtp.")}
        self._model, self._c = model, model.config

    @torch.no_grad()
    def final_streams(self, tokens):
        """The model's own, [tokens, streams, hidden]."""
        seen = []
        with self._model.model.hc_head.register_forward_pre_hook(lambda _, x: seen.append(x[0][0])):
            self._model(torch.tensor([tokens]), use_cache=False)
        return seen[0]

    @torch.no_grad()
    def __call__(self, streams, following):
        """From each token's streams and its successor: the logits of the next, and new streams."""
        embedded = self._model.model.embed_tokens.weight[following]
        x = self._linear("h_proj", self._norm(streams, "hnorm"))
        x = x + self._linear("e_proj", self._norm(embedded, "enorm"))[:, None]
        x = self._connected(x, "attn", self._attention)
        x = self._connected(x, "ffn", self._experts)
        gates = self._mixes(x, "hc_head") * self._w["hc_head_scale"] + self._w["hc_head_base"]
        summed = torch.einsum("ts,tsd->td", gates.sigmoid() + self._c.hc_eps, x)
        return self._model.lm_head(self._norm(summed, "norm")), x

    def _linear(self, name, x):
        return x @ self._w[f"{name}.weight"].T

    def _norm(self, x, name=None):
        unit = x / (x.square().mean(-1, keepdim=True) + self._c.rms_norm_eps).sqrt()
        return unit * self._w[f"{name}.weight"] if name else unit

    def _mixes(self, x, name):
        return self._norm(x.flatten(1)) @ self._w[f"{name}_fn"].T

    def _connected(self, x, name, sublayer):
        n, eps = self._c.hc_mult, self._c.hc_eps
        mixes, bases = (
            each.split([n, n, n * n], -1)
            for each in (self._mixes(x, f"hc_{name}"), self._w[f"hc_{name}_base"])
        )
        each = zip(mixes, self._w[f"hc_{name}_scale"], bases, strict=True)
        pre, post, comb = (mix * scale + base for mix, scale, base in each)
        comb = comb.unflatten(1, (n, n)).softmax(-1) + eps
        for iteration in range(self._c.hc_sinkhorn_iters):
            if iteration:
                comb = comb / (comb.sum(-1, keepdim=True) + eps)
            comb = comb / (comb.sum(-2, keepdim=True) + eps)
        y = sublayer(self._norm(torch.einsum("ts,tsd->td", pre.sigmoid() + eps, x), f"{name}_norm"))
        return 2 * post.sigmoid()[..., None] * y[:, None] + torch.einsum("tij,tid->tjd", comb, x)

    def _turned(self, x, direction=1):
        """RoPE as complex products, on the ends of x [tokens, heads, dim]."""
        size = self._c.qk_rope_head_dim
        rates = self._c.rope_theta ** -(torch.arange(0, size, 2) / size)
        turns = (1j * direction * torch.arange(len(x))[:, None, None] * rates).exp()
        pairs = torch.view_as_complex(x[..., -size:].unflatten(-1, (-1, 2)).contiguous())
        return torch.cat([x[..., :-size], torch.view_as_real(pairs * turns).flatten(-2)], -1)

    def _attention(self, x):
        c, count = self._c, len(x)
        q = self._linear("attn.wq_b", self._norm(self._linear("attn.wq_a", x), "attn.q_norm"))
        q = self._turned(self._norm(q.view(count, -1, c.head_dim)))
        kv = self._turned(self._norm(self._linear("attn.wkv", x), "attn.kv_norm")[:, None])[:, 0]
        band = torch.ones(count, count).tril().triu(1 - c.sliding_window)[:, None]
        weights = (q @ kv.T / c.head_dim**0.5).exp() * band
        totals = weights.sum(-1) + self._w["attn.attn_sink"].exp()
        heads = self._turned(weights @ kv / totals[..., None], -1).view(count, c.o_groups, -1)
        by_group = self._w["attn.wo_a.weight"].view(c.o_groups, c.o_lora_rank, -1)
        return self._linear("attn.wo_b", torch.einsum("tgd,grd->tgr", heads, by_group).flatten(1))

    def _expert(self, name, x):
        limit = self._c.swiglu_limit
        gate, up = self._linear(f"ffn.{name}.w1", x), self._linear(f"ffn.{name}.w3", x)
        hidden = functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        return self._linear(f"ffn.{name}.w2", hidden)

    def _experts(self, x):
        c, scores = self._c, functional.softplus(self._linear("ffn.gate", x)).sqrt()
        chosen = (scores + self._w["ffn.gate.bias"]).topk(c.num_experts_per_tok).indices
        weights = scores * torch.zeros_like(scores).scatter(1, chosen, 1)
        weights *= c.routed_scaling_factor / weights.sum(1, keepdim=True)
        routed = (w[:, None] * self._expert(f"experts.{i}", x) for i, w in enumerate(weights.T))
        return sum(routed, self._expert("shared_experts", x))
