"""The expanded form of latent attention, which a back end may offer for long prompts.

The absorbed form multiplies each query by whole latents. The expanded form first projects the
latents to each head's keys and values, which all the queries of a chunk then share. The two round
differently, so a back end that gives a token the same bits in any step never expands.
"""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from tailrace.kernels.interface import Batch, Chunk, Latents

SHORTEST_CHUNK = 256
"""For DeepSeek-V3, expanding a key takes as many operations as it saves in 171 queries."""


@dataclass(frozen=True, slots=True)
class Expansion:
    """One layer's projections of its latents. They are the absorbed form's, from `pack_heads`."""

    keys: Any  # [heads, rank, plain_dim], and so transposed
    values: Any  # [heads, value_dim, rank]
    rotary_dim: int


@runtime_checkable
class Expanding(Protocol):
    """What such a back end has, beyond `Kernels`."""

    def offer_expansion(self, expansion: Expansion) -> None:
        """Call it before `reserve`. If it accepts, `expands(expansion.keys)` becomes true."""

    def attend_expanded(
        self,
        out: Tensor,
        plain: Tensor,
        rotary: Tensor,
        cache: Latents,
        scale: float,
        expansion: Expansion,
        chunk: Chunk,
        batch: Batch,
    ) -> None:
        """Causal attention of one chunk's tokens over their whole context. It can't be captured.

        `plain` [T, heads * plain_dim] and `rotary` are the queries' two parts, and `out` is [T,
        heads * value_dim]. Other tokens' rows are left as they are.
        """
