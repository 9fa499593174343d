"""Tiny random checkpoints, saved by transformers, with a byte-level tokenizer."""

import json
import shutil

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<s>", "</s>", "<|turn|>"]
VOCAB = 256 + len(SPECIAL)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

# Sizes that fill no panel, vector or int8 group exactly.
_LLAMA_LIKE = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
}
_SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
_GPT2 = {"n_embd": 72, "n_layer": 2, "n_head": 3, "n_positions": 512}
_WINDOW = {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}


def _rope(kind, **more):
    parameters = {**_SCALED, "rope_type": kind, **more}
    return "llama", {"max_position_embeddings": 256, "rope_parameters": parameters}


KINDS = {
    "llama": ("llama", {}),
    "llama-tied-biased": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama-wide-head": ("llama", {"vocab_size": 4 * VOCAB}),
    "rope-llama3": _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0),
    "rope-linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
    ),
    "rope-yarn": _rope("yarn"),
    "rope-yarn-tuned": _rope("yarn", beta_fast=4.0, mscale=2.0, mscale_all_dim=0.5, truncate=False),
    "mistral": ("mistral", {"sliding_window": 40, "head_dim": 16}),
    "qwen2": ("qwen2", _WINDOW),
    "qwen3": ("qwen3", {"head_dim": 40, **_WINDOW}),
    "gpt2": ("gpt2", {}),
    "gpt2-layer-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 90}),
}


def byte_tokenizer():
    pieces = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def save_tiny(folder, kind, dtype=torch.float32, **saving):
    family, changes = KINDS[kind]
    fields = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 1}
    fields |= (_GPT2 if family == "gpt2" else _LLAMA_LIKE) | changes
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **fields)
    )
    # The usual start has zero biases, unit norms and flat attention, which would hide mistakes.
    random = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data = torch.randn(parameter.shape, generator=random) * 0.15
        if parameter.ndim == 1 and name.endswith("weight"):
            parameter.data += 1
    model.to(dtype).save_pretrained(folder, **saving)
    byte_tokenizer().save_pretrained(folder)
    return folder


def copy_of(folder, destination, **config):
    """A copy with these keys of config.json changed; None removes one."""
    shutil.copytree(folder, destination, dirs_exist_ok=True)
    edit_json(destination / "config.json", **config)
    return destination


def edit_json(path, **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in content.items() if changes.get(k, 0) is not None}))
