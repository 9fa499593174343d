"""States a GGUF file's rotary embedding as transformers' `rope_parameters`."""

import math
from typing import Any

from tailrace.engine.loading.gguf.hyperparameters import LARGEST_HEAD, LONGEST, Hyperparameters

FACTOR_TENSORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"


def plain_rope(given: Hyperparameters, key: str, theta: float = 10000.0) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": given.positive(key, theta)}


def trained_context(given: Hyperparameters) -> int:
    longest = given.size("context_length", most=LONGEST)
    return given.size("rope.scaling.original_context_length", 0, 0, LONGEST) or longest


def fraction(part: int, whole: int) -> float:
    """transformers multiplies this by `whole` and rounds down, which must give `part` again."""
    exact = part / whole
    return exact if int(whole * exact) == part else math.nextafter(exact, math.inf)


def rope(given: Hyperparameters, head_dim: int) -> dict[str, Any]:
    """The rope of the layers that have no window."""
    rotated = given.size("rope.dimension_count", head_dim, most=LARGEST_HEAD)
    parameters = plain_rope(given, "rope.freq_base")
    if rotated != head_dim:
        parameters["partial_rotary_factor"] = fraction(rotated, head_dim)
    scaling, divided = _scaling(given), _divided(given, rotated // 2)
    if scaling and divided:
        raise given.refusal("scales its rope both by a tensor of factors and by rope.scaling.type")
    if not divided:
        given.only("rope.scaling.attn_factor", 1.0)
    return parameters | scaling | divided


def _scaling(given: Hyperparameters) -> dict[str, Any]:
    kind = given.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise given.invalid("rope.scaling.type", "none, linear, yarn or longrope")
    if kind == "longrope" and FACTOR_TENSORS[1] not in given.files.tensors:
        raise given.refusal(f"has a rope of type longrope, but no tensor {FACTOR_TENSORS[1]}")
    factor = given.number("rope.scaling.factor", given.number("rope.scale_linear", 0)) or 1.0
    if kind == "linear" and factor != 1:
        return {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        return {}
    given.only("rope.scaling.yarn_ext_factor", 1.0)
    # `yarn_attn_factor` is left unread, as in llama.cpp: the converter fills it from either of two
    # fields with different meanings.
    return {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": trained_context(given),
        "beta_fast": given.positive("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": given.positive("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": given.flag("rope.scaling.yarn_truncate", given.architecture != "gpt-oss"),
    }


def _divided(given: Hyperparameters, count: int) -> dict[str, Any]:
    """LongRoPE divides each frequency by a factor of its own, so it expresses Llama 3's too."""
    fixed, long, short = (given.factors(name, count) for name in FACTOR_TENSORS)
    if not (fixed or long or short):
        return {}
    if bool(long) != bool(short) or (fixed and long):
        raise given.refusal("must have rope_freqs, or rope_factors_long and rope_factors_short")
    longest = given.size("context_length", most=LONGEST)
    trained = longest if fixed else trained_context(given)
    return {
        "rope_type": "longrope",
        "long_factor": fixed or long,
        "short_factor": fixed or short,
        "factor": longest / trained,
        "original_max_position_embeddings": trained,
        "attention_factor": given.positive("rope.scaling.attn_factor", 1.0),
    }


def proportional_rope(given: Hyperparameters, head_dim: int) -> dict[str, Any]:
    """Gemma 4 stops its slowest frequencies, which the file states by dividing them by 1e30."""
    given.only("rope.dimension_count", head_dim)
    count = head_dim // 2
    factors = given.factors(FACTOR_TENSORS[0], count) or [1.0] * count
    turning = factors.count(1)
    if _scaling(given) or any(factor < 1e20 for factor in factors[turning:]):
        raise given.refusal("scales its rope in a way that Gemma 4 is not served with")
    own = {"rope_type": "proportional", "partial_rotary_factor": fraction(2 * turning, head_dim)}
    return plain_rope(given, "rope.freq_base") | own
