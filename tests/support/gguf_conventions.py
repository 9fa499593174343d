"""Writes a tiny checkpoint as a GGUF file, by the conventions of llama.cpp's converter.

The names come from the gguf package. tests/llama_cpp runs the converter itself.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

import gguf
import torch
from safetensors.torch import load_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

ARCHITECTURES = {
    "deepseek_v3": "deepseek2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "glm4_moe": "glm4moe",
    "glm_moe_dsa": "glm-dsa",
    "gpt_oss": "gpt-oss",
    "granitemoehybrid": "granitehybrid",
    "hunyuan_v1_moe": "hunyuan-moe",
    "lfm2_moe": "lfm2moe",
    "mimo_v2_flash": "mimo2",
    "minimax_m2": "minimax-m2",
    "ministral3": "mistral3",
    "mistral": "llama",
    "mixtral": "llama",
    "nemotron_h": "nemotron_h_moe",
    "olmo3": "olmo2",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
}
"""By model_type, where the two differ."""
# Each key has the value of the first of these fields that the config, or its rope, has.
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "v_head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attention.value_scale": "attention_value_scale",
    "attention.temperature_scale": "llama_4_scaling_beta",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.key_length_mla": "qk_head_dim",
    "attention.value_length_mla": "v_head_dim",
    "attention.rope_pattern": "no_rope_layers",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "qk_rope_head_dim",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "mamba_d_conv conv_kernel linear_conv_kernel_dim",
    "ssm.state_size": "mamba_d_state ssm_state_size linear_key_head_dim",
    "ssm.group_count": "mamba_n_groups n_groups linear_num_key_heads",
    "ssm.time_step_rank": "mamba_n_heads mamba_num_heads linear_num_value_heads",
    "ssm.inner_size": "mamba_d_head mamba_head_dim linear_value_head_dim",  # Times the heads.
}
# Makes a checkpoint's names into those that the gguf package knows.
_RENAMES = {
    r"dt_bias$": "dt_proj.bias",
    r"e_score_correction_bias$": "e_score_correction.bias",
    r"expert_bias$": "expert_bias.bias",
    r"(sinks|sink_bias|layer_scalar|experts\.(gate_up|down)_proj)$": r"\1.weight",
    r"_proj_bias$": "_proj.bias",
    r"^model(.*)(block_sparse_moe|feed_forward)(\.experts\.w\d)": r"\1feed_forward\3",
    r"^\.layers": "layers",
    r"^backbone(.*)mixer\.experts": r"model\1mlp.experts",
}


@dataclass
class Contents:
    """A file's contents, which a test may change before it writes them."""

    architecture: str
    keys: dict  # Without the architecture's prefix.
    tensors: dict

    def write(self, path, type_name="F32", **metadata):
        writer, kind = (
            gguf.GGUFWriter(path, self.architecture),
            gguf.GGMLQuantizationType[type_name],
        )
        own = {f"{self.architecture}.{key}": value for key, value in self.keys.items()}
        for key, value in (own | metadata).items():
            if value is not None:
                stored = gguf.GGUFValueType.get_type(value)
                wide = stored == gguf.GGUFValueType.INT32 and value >= 2**31
                writer.add_key_value(key, value, gguf.GGUFValueType.UINT64 if wide else stored)
        for name, tensor in self.tensors.items():
            array = tensor.contiguous().numpy()
            if array.ndim > 1 and name.endswith("weight") and not re.search("conv|_inp|norm", name):
                writer.add_tensor(name, gguf.quants.quantize(array, kind), raw_dtype=kind)
            else:
                writer.add_tensor(name, array)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def converted(folder, config):
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    known = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(known, config.num_hidden_layers), {}
    for name, tensor in _stacked(load_file(folder / "model.safetensors")).items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors |= _changed(name, tensor, names, architecture, config)
    keys, factors = _keys(config, architecture)
    return Contents(architecture, keys, tensors | factors)


def _stacked(tensors):
    experts, rest = defaultdict(dict), {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            experts[match[1] + match[3]][int(match[2])] = tensor
        else:
            rest[name] = tensor
    return rest | {name: torch.stack([e[i] for i in sorted(e)]) for name, e in experts.items()}


def _swapped(tensor, *sizes, dim=0):
    """Views a dimension as `sizes`, and swaps the first two of those."""
    return tensor.unflatten(dim, sizes).transpose(dim, dim + 1).flatten(dim, dim + len(sizes) - 1)


def _changed(name, tensor, names, architecture, config):
    """The tensors that stand for one of the checkpoint's, by their GGUF names."""
    layer = re.search(r"\.(\d+)\.", name)
    block, end = layer and f"blk.{layer[1]}.", name.rpartition(".")[2]
    if architecture == "gpt2" and block and tensor.ndim == 2:
        tensor = tensor.T
    if architecture == "gpt-oss" and ".experts." in name:
        tensor = tensor.mT if end == "weight" else tensor
        if "gate_up" in name:
            halves = {"gate": tensor[:, ::2], "up": tensor[:, 1::2]}
            return {f"{block}ffn_{part}_exps.{end}": half for part, half in halves.items()}
    if name.endswith("input_linear.weight"):
        which, halves = "shexp" if "shared" in name else "exps", tensor.chunk(2, -2)
        return {f"{block}ffn_{p}_{which}.weight": halves[i] for i, p in enumerate(["gate", "up"])}
    if name.endswith("kv_b_proj.weight"):
        by_head = tensor.unflatten(0, (config.num_attention_heads, -1))
        keys, values = by_head.split([config.qk_nope_head_dim, config.v_head_dim], 1)
        return {f"{block}attn_k_b.weight": keys.mT, f"{block}attn_v_b.weight": values}
    if name.endswith("in_proj_qkvz.weight"):
        by_head, key = (
            tensor.unflatten(0, (config.linear_num_key_heads, -1)),
            config.linear_key_head_dim,
        )
        parts = [*by_head[:, : 2 * key].chunk(2, 1), *by_head[:, 2 * key :].chunk(2, 1)]
        *qkv, z = (part.flatten(0, 1) for part in parts)
        return {f"{block}attn_qkv.weight": torch.cat(qkv), f"{block}attn_gate.weight": z}
    if architecture == "gemma4" and name.endswith(("router.scale", "per_expert_scale")):
        return {f"{block}ffn_{'down_exps' if 'expert' in name else 'gate_inp'}.scale": tensor}
    if architecture == "qwen35moe" and "linear_attn" in name:
        tensor = _tiled(name, tensor, config)
    pairs = re.match("llama|granite|mistral|smollm|nemotron", architecture)
    if pairs and (part := re.search(r"\.([qk])_proj", name)):
        heads = config.num_attention_heads if part[1] == "q" else config.num_key_value_heads
        tensor = torch.cat([_swapped(head, 2, -1) for head in tensor.chunk(heads)])
    offset = re.match("gemma[23]|qwen35|qwen3next", architecture) and "linear_attn" not in name
    if offset and name.endswith("norm.weight"):
        tensor = tensor + 1
    elif name.endswith("A_log"):
        tensor = -tensor.exp()
    elif "conv" in name and tensor.ndim == 3:
        tensor = tensor[:, 0]
    stored = names.get_name(name, try_suffixes=(".weight", ".bias"))
    assert stored, name
    return {stored: tensor}


def _tiled(name, tensor, config):
    """Value heads are listed so that the key heads repeat as a whole."""
    heads = (
        config.linear_num_key_heads,
        config.linear_num_value_heads // config.linear_num_key_heads,
    )
    if ".norm." in name:
        return tensor
    if "out_proj" in name:
        return _swapped(tensor, *heads, -1, dim=1)
    keys = 2 * heads[0] * config.linear_key_head_dim if re.search("qkv|conv", name) else 0
    return torch.cat([tensor[:keys], _swapped(tensor[keys:], *heads, -1)])


def _keys(config, architecture):
    """The metadata, and the tensors of the rope's factors."""
    fields, factors = config.to_dict(), {}
    ropes = fields.get("rope_parameters") or {}
    rope = ropes.get("full_attention", ropes)
    fields |= rope | {alias: fields.get(name) for alias, name in config.attribute_map.items()}
    fields["num_hidden_layers"] = config.num_hidden_layers
    keys = {
        key: next((fields[name] for name in names.split() if fields.get(name) is not None), None)
        for key, names in _KEYS.items()
    }
    dim = fields.get("head_dim") or config.hidden_size // config.num_attention_heads
    if keys["ssm.inner_size"]:
        keys["ssm.inner_size"] *= keys["ssm.time_step_rank"]
    if architecture == "deepseek2":
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rope.get("mscale_all_dim", 0)
    if architecture == "granitehybrid":
        keys["rope.scaling.finetuned"] = False
    if "indexer_types" in fields:
        keys["attention.indexer.types"] = [kind == "full" for kind in config.indexer_types]
    if "sliding_attention" in ropes:
        keys["rope.freq_base_swa"] = ropes["sliding_attention"]["rope_theta"]
    if architecture in ("gemma4", "olmo2", "mimo2"):
        sliding = [kind == "sliding_attention" for kind in config.layer_types]
        keys["attention.sliding_window_pattern"] = sliding
    kind, fraction = rope.get("rope_type"), rope.get("partial_rotary_factor", 1)
    if kind == "proportional":
        layers = [config.per_layer_config[i] for i in range(config.num_hidden_layers)]
        keys["attention.head_count_kv"] = [layer.num_key_value_heads for layer in layers]
        keys["attention.key_length"], keys["attention.key_length_swa"] = layers[-1].head_dim, dim
        stopped = torch.arange(layers[-1].head_dim // 2) >= layers[-1].head_dim * fraction // 2
        factors["rope_freqs.weight"] = torch.where(stopped, 1e30, 1.0)
    elif fraction != 1:
        keys["rope.dimension_count"] = int(dim * fraction)
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
    elif kind == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, dim, 2) / dim)
        factors["rope_freqs.weight"] = plain / ROPE_INIT_FUNCTIONS[kind](config)[0]
    elif kind == "longrope":
        keys["rope.scaling.attn_factor"] = ROPE_INIT_FUNCTIONS[kind](config)[1]
        for which in ("long", "short"):
            factors[f"rope_factors_{which}.weight"] = torch.tensor(rope[f"{which}_factor"]).float()
    return keys, factors
