"""Each supported family, declared as a function from its transformers config to a ModelSpec."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tailrace.engine.models.families import deepseek, gpt2, llama, qwen
from tailrace.engine.models.spec import ModelSpec

FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "deepseek_v3": deepseek.deepseek_v3,
    "deepseek_v32": partial(deepseek.indexed, interleaved=False),
    "glm4_moe": deepseek.glm4_moe,
    "glm_moe_dsa": deepseek.glm5,
    "gpt2": gpt2.gpt2,
    "granite": llama.granite,
    "granitemoe": llama.granite_moe,
    "llama": llama.llama,
    "mistral": llama.mistral,
    "mixtral": llama.mixtral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5_text": qwen.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
}
"""By the `model_type` of config.json."""
