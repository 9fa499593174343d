"""gpt-oss: attention with sinks, and experts that are biased and clamped."""

from dataclasses import replace
from typing import Any

from tailrace.engine.models.families import parts
from tailrace.engine.models.layers.expert_weights import ExpertNames
from tailrace.engine.models.layers.router import Router
from tailrace.engine.models.spec import ModelSpec
from tailrace.kernels.interface import Clamp


def gpt_oss(config: Any) -> ModelSpec:
    parts.only(config, hidden_act="silu")
    attention = parts.attention(config, sinks=("self_attn.sinks",), **parts.biased(config))
    router = Router(names=("mlp.router",), biased=True)
    experts = parts.mixture(config, router, names=ExpertNames(interleaved=True))
    clamp = Clamp(parts.divisor(config, "swiglu_limit"), config.swiglu_alpha, shift=1.0)
    experts = replace(experts, shape=replace(experts.shape, clamp=clamp))
    return parts.decoder(config, parts.windowed(config, attention), experts)
