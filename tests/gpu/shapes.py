"""The sizes of published models: configs for `--load-format random`, and encoders' attention."""

import json
from typing import NamedTuple

import torch

from tailrace.kernels.encoder import Bidirectional
from tests.support.deepseek_v4 import FLASH

_LLAMA_3 = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
}


def _llama_3(hidden, intermediate, layers, tied):
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers}
    return _LLAMA_3 | sizes | {"tie_word_embeddings": tied}


SHAPES = {
    "Llama-3.2-1B": _llama_3(2048, 8192, 16, tied=True),
    "Llama-3.1-8B": _llama_3(4096, 14336, 32, tied=False),
    "Granite-3.1-1B-A400M": {
        "model_type": "granitemoe",
        "dtype": "bfloat16",
        "vocab_size": 49155,
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
    },
}
_SHALLOW = {"dtype": "bfloat16", "num_hidden_layers": 8, "max_position_embeddings": 32768}
# Models cut to a few layers, so that they start quickly and fit in bf16.
SHALLOW_SHAPES = {
    "Qwen3-30B-A3B in 8 layers": _SHALLOW
    | {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "head_dim": 128,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    "Qwen3.5-9B in 8 layers": _SHALLOW | {"model_type": "qwen3_5_text"},  # transformers' defaults
    "DeepSeek-V4-Flash in 2 layers": {
        **{name: value for name, value in FLASH.items() if name != "quantization_config"},
        "num_hidden_layers": 2,
        "compress_ratios": [4, 128, 0],
        "num_hash_layers": 1,
    },
    # transformers' defaults. Its first three layers have no experts.
    "DeepSeek-V3 in 3 layers": _SHALLOW | {"model_type": "deepseek_v3", "num_hidden_layers": 3},
}


class Attending(NamedTuple):
    """The bidirectional attention of an encoder or a vision tower."""

    heads: int
    kv_heads: int
    dim: int
    tokens: int  # In a long input.
    reach: int | None = None
    far: int | None = None  # The extent of a relative bias.

    def rule(self, device):
        bias = self.far and torch.zeros(self.heads, 2 * self.far + 1, device=device)
        return Bidirectional(self.heads, self.kv_heads, self.dim**-0.5, self.reach, bias)


ATTENDING = {
    "MiniLM": Attending(12, 12, 32, 256),
    "MPNet": Attending(12, 12, 64, 384, far=128),
    "ModernBERT's windows": Attending(12, 12, 64, 8192, reach=64),
    "SmolVLM's tower": Attending(12, 12, 64, 1024),
    "Gemma 3's tower": Attending(16, 16, 72, 4096),
    "heads of 80": Attending(16, 16, 80, 4096),
    "grouped heads of 128": Attending(16, 8, 128, 2048),
}


def save_shape(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
