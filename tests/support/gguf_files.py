"""GGUF files written by the `gguf` package, and a tiny quantized Llama with its decoded twin."""

import struct

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type

from tests.support.checkpoints import SPECIAL, TEMPLATE, VOCAB, built, byte_tokenizer, randomize

# Where each type has its float16 scales, in bytes from a block's start.
_HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2)}
_HALVES |= {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)}
_HEADS, _KV_HEADS = 4, 2
_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def random_blocks(kind, *shape, seed=0):
    """A tensor's bytes, [*shape[:-1], bytes in a row]. They take any value that is finite."""
    random, (weights, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[Type[kind]]
    if weights == 1:
        values = random.standard_normal(shape, np.float32)
        return gguf.quantize(values, Type[kind]).view(np.uint8)
    blocks = random.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)
    if kind in ("MXFP4", "NVFP4"):
        scales = blocks[:, : size % 16]
        scales %= 253
    else:
        for at in _HALVES.get(kind, (0,)):
            halves = blocks[:, at : at + 2].view(np.float16)
            halves[~np.isfinite(halves)] = 0
    return blocks.reshape(*shape[:-1], -1)


class _Writer(gguf.GGUFWriter):
    """The format allows an empty array, as of a byte tokenizer's merges. The package does not."""

    def _pack_val(self, val, vtype, *args, **options):
        if isinstance(val, list) and not val:
            return struct.pack("<IIQ", vtype, gguf.GGUFValueType.STRING, 0)
        return super()._pack_val(val, vtype, *args, **options)


def write_gguf(path, tensors, metadata=None, architecture="llama", **options):
    """`tensors` has each one's type and bytes. Returns the paths of the file or its parts."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = _Writer(path, architecture, **options)
    for key, value in (metadata or {}).items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        else:
            unsigned = type(value) is int and value >= 0
            kind = gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, (kind, content) in tensors.items():
        writer.add_tensor(name, content, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


def save_llama(path, kind="Q8_0", twin=None, padding=0, **options):
    """Writes a tiny Llama as GGUF, and its decoded weights as a checkpoint in the folder `twin`.

    `padding` adds unused tokens, as llama.cpp's converter does to fill an embedding.
    """
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": _HEADS, "num_key_value_heads": _KV_HEADS}
    config = transformers.LlamaConfig(
        vocab_size=VOCAB + padding, bos_token_id=0, eos_token_id=1, **sizes
    )
    model, tokenizer = randomize(built(config)), byte_tokenizer()
    names = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
    for i in range(config.num_hidden_layers):
        names |= {f"blk.{i}.{own}": f"model.layers.{i}.{theirs}" for own, theirs in _LAYER.items()}
    tensors = {}
    for name, module in names.items():
        weight = model.get_submodule(module).weight.data
        own = kind if weight.ndim == 2 else "F32"
        content = gguf.quantize(weight.numpy(), Type[own]).view(np.uint8).copy()
        weight.copy_(torch.tensor(gguf.dequantize(content, Type[own])))
        if heads := {"attn_q": _HEADS, "attn_k": _KV_HEADS}.get(name.rpartition(".")[2]):
            # GGUF has the two halves of each head interleaved.
            halves = content.reshape(heads, 2, -1, content.shape[1])
            content = halves.swapaxes(1, 2).reshape(content.shape)
        tensors[f"{name}.weight"] = own, content
    if twin:
        model.save_pretrained(twin)
        tokenizer.save_pretrained(twin)
    tokens = tokenizer.convert_ids_to_tokens(list(range(VOCAB)))
    types = [gguf.TokenType.CONTROL if t in SPECIAL else gguf.TokenType.NORMAL for t in tokens]
    metadata = {
        "llama.block_count": config.num_hidden_layers,
        "llama.context_length": config.max_position_embeddings,
        "llama.embedding_length": config.hidden_size,
        "llama.feed_forward_length": config.intermediate_size,
        "llama.attention.head_count": _HEADS,
        "llama.attention.head_count_kv": _KV_HEADS,
        "llama.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{VOCAB + i}]" for i in range(padding)],
        "tokenizer.ggml.token_type": [*map(int, types + [gguf.TokenType.UNUSED] * padding)],
        "tokenizer.ggml.merges": [],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": TEMPLATE,
    }
    return write_gguf(path, tensors, metadata, **options)
