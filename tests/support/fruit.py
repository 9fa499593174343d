"""Writes a QSRT package with GLM-5.2-QSRT-Fruit's sizes, and that model in bf16, for benchmarks.

Usage: python -m tests.support.fruit PACKAGE BF16. They take 2.9 GB and 10.1 GB. They share all
weights but the routed experts, which are random in both.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from loadtest.random_model import made_up_tokenizer
from tests.support import qsrt_packages as packages

FRUIT = packages.Geometry(
    hidden=1024,
    intermediate=512,
    experts=256,
    active=8,
    layers=13,
    dense_layers=3,
    config={
        "vocab_size": 154_880,
        "max_position_embeddings": 65_536,
        "intermediate_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 1024,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
        "indexer_types": ["full"] * 3 + ["shared"] * 10,
    },
)


def _write_bf16(package, folder):
    folder.mkdir(parents=True)
    for path in (*package.glob("model-*.safetensors"), *package.glob("tokenizer*")):
        (folder / path.name).symlink_to(path.resolve())
    for name in (packages.CONFIG, packages.INDEX):
        (folder / name).write_bytes((package / name).read_bytes())
    with packages.edited(folder / packages.CONFIG) as config:
        del config["quantization_config"]
    expand = FRUIT.intermediate, FRUIT.hidden
    experts = {
        f"experts.{expert}.{name}_proj.weight": (torch.randn(shape) / shape[1] ** 0.5).bfloat16()
        for expert in range(FRUIT.experts)
        for name, shape in (("gate", expand), ("up", expand), ("down", expand[::-1]))
    }
    with packages.edited(folder / packages.INDEX) as index:
        for layer in FRUIT.coded_layers:
            named = {f"model.layers.{layer}.mlp.{name}": value for name, value in experts.items()}
            save_file(named, folder / (shard := f"experts-{layer:03d}.safetensors"))
            index["weight_map"] |= dict.fromkeys(named, shard)


if __name__ == "__main__":
    package, bf16 = map(Path, sys.argv[1:])
    torch.manual_seed(0)
    packages.write_package(package, FRUIT)
    made_up_tokenizer(FRUIT.config["vocab_size"]).save_pretrained(package)
    packages.seal(package)
    _write_bf16(package, bf16)
