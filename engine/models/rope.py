"""Rotary position embeddings: each scaling rule comes down to frequencies and one amplitude."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError

_Parameters = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: Tensor  # One for each pair of rotated dimensions, in radians per position.
    amplitude: float = 1.0
    reach: int = 0  # Positions that the scaling is for, if the rule implies a number.
    score_gain: float = 1.0  # For the scores of latent attention, of which only a part rotates.

    def order(self, dim: int, interleaved: bool = False) -> Tensor:
        """A head's dimensions in the order that the kernels want, which pair its two halves.

        The checkpoint has the rotated ones first. Queries and keys are both reordered as they are
        loaded, which changes no product.
        """
        rotated = torch.arange(2 * len(self.frequencies))
        halves = rotated.view(-1, 2).T if interleaved else rotated.view(2, -1)
        still = torch.arange(len(rotated), dim).view(2, (dim - len(rotated)) // 2)
        return torch.cat([halves, still], dim=1).flatten()

    def table(self, positions: int, dim: int) -> Tensor:
        """[positions, dim]: cosines, then sines, for dimensions in that order."""
        # The angles are float32, as in training. Their sines are float64, so that an entry's bits
        # don't depend on where the table's size puts it in a vector loop.
        angles = torch.outer(torch.arange(positions).float(), self.frequencies).double()
        cos, sin = (part * self.amplitude for part in (angles.cos(), angles.sin()))
        still = angles.new_zeros(positions, dim // 2 - len(self.frequencies))
        return torch.cat([cos, still + 1, sin, still], dim=1).float()


def _blend(plain: Tensor, factor: float, share_slowed: Tensor) -> Tensor:
    return torch.lerp(plain, plain / factor, share_slowed.clamp(0, 1))


def _gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _llama3(plain: Tensor, given: _Parameters) -> Rope:
    turns = plain * given["original_max_position_embeddings"] / math.tau
    slow, fast = given["low_freq_factor"], given["high_freq_factor"]
    return Rope(_blend(plain, given["factor"], (fast - turns) / (fast - slow)))


def _yarn(plain: Tensor, given: _Parameters) -> Rope:
    """Peng et al., arXiv 2309.00071."""
    trained, pairs = given["original_max_position_embeddings"], len(plain)
    factor = given.get("factor") or given["max_position_embeddings"] / trained

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(trained / turns / math.tau, given["rope_theta"])

    first = pair_that_makes(given.get("beta_fast") or 32)
    last = pair_that_makes(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    amplitude = given.get("attention_factor")
    if amplitude is None:
        own, shared = given.get("mscale"), given.get("mscale_all_dim")
        amplitude = (
            _gain(factor, own) / _gain(factor, shared) if own and shared else _gain(factor, 1)
        )
    ramp = (torch.arange(pairs) - first) / (last - first or 1e-3)
    return Rope(_blend(plain, factor, ramp), amplitude, int(factor * trained))


_RULES: dict[str, Callable[[Tensor, _Parameters], Rope]] = {
    "default": lambda plain, _: Rope(plain),
    "linear": lambda plain, given: Rope(plain / given["factor"]),
    "llama3": _llama3,
    "yarn": _yarn,
}


def read_rope(config: Any, head_dim: int, partial: bool = False) -> Rope:
    """transformers has already folded `rope_theta` and `rope_scaling` into `rope_parameters`."""
    given = {"max_position_embeddings": config.max_position_embeddings, **config.rope_parameters}
    kind = given.get("rope_type", "default")
    if kind not in _RULES:
        raise StartupError(f"rope type {kind!r} is not supported; these are: {', '.join(_RULES)}")
    shard = given.get("partial_rotary_factor") or 1
    if shard != 1 and not partial:
        raise StartupError(f"{config.model_type} takes no partial_rotary_factor other than 1")
    rotated = int(head_dim * shard)
    if head_dim % 2 or rotated % 2 or not 0 < rotated <= head_dim:
        raise StartupError(f"{rotated} of a head's {head_dim} dimensions can't rotate in pairs")
    plain = 1 / given["rope_theta"] ** (torch.arange(0, rotated, 2).float() / rotated)
    rope = _RULES[kind](plain, given)
    if kind != "default" and (strength := given.get("mscale_all_dim")):
        return replace(rope, score_gain=_gain(given["factor"], strength) ** 2)
    return rope
