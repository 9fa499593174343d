"""The sizes of published models, as folders that `--load-format random` can load."""

import json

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


def save_shape(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
