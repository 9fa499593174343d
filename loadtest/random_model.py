"""Saves a model's shape with random weights, so that it can be timed without a download.

Usage: python -m loadtest.random_model SHAPE FOLDER. Qwen3.5's folder also converts to GGUF.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "full_attention_interval": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "max_position_embeddings": 262_144,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
    # V4-Flash's cache and window, with a quarter of its width and heads.
    "DeepSeek-V4-300M": {
        "model_type": "deepseek_v4",
        "vocab_size": 32_768,
        "hidden_size": 1024,
        "num_hidden_layers": 8,
        "compress_ratios": [0, 0, 4, 128, 4, 128, 4, 128],
        "num_attention_heads": 16,
        "q_lora_rank": 256,
        "o_groups": 2,
        "o_lora_rank": 256,
        "index_n_heads": 16,
        "n_routed_experts": 28,
        "moe_intermediate_size": 256,
        "num_nextn_predict_layers": 0,
    },
}
_END = "<|endoftext|>"


def made_up_tokenizer(size: int) -> Any:
    """Single bytes, then made-up words, so that every id of the model can be sampled."""
    pieces = [_END, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    pieces += [f"word{number}" for number in range(size - len(pieces))]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END)


def save(shape: str, folder: Path) -> int:
    """Returns the number of parameters."""
    config = transformers.AutoConfig.for_model(**SHAPES[shape], eos_token_id=0)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):  # It starts with every token routed to expert 0.
            scores = torch.rand(len(table), config.n_routed_experts)
            table.copy_(scores.topk(table.shape[1]).indices)
    model.save_pretrained(folder)
    made_up_tokenizer(config.vocab_size).save_pretrained(folder)
    return int(model.num_parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    save(given.shape, given.folder)


if __name__ == "__main__":
    main()
