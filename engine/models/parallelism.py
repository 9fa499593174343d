"""What a sharded model needs from the other ranks. `engine/parallel/layers.py` implements it."""

from typing import Any, Protocol

from torch import Tensor

from tailrace.engine.models.activations import Activations
from tailrace.engine.models.layers import Collective, Sublayer
from tailrace.engine.models.shard import Shard
from tailrace.kernels.interface import Kernels


class Parallelism(Protocol):
    """Adds the collectives of tensor and expert parallelism to one rank's shard of a model."""

    shard: Shard

    def attention(self, own: Sublayer, layer: int) -> Sublayer:
        """Wraps this rank's attention heads, so that the ranks' outputs are summed."""

    def mlp(self, own: Sublayer, layer: int) -> Sublayer:
        """Wraps this rank's channels or experts, so that the ranks' outputs are combined."""

    def embed(self, k: Kernels[Any, Any], out: Tensor, table: object, ids: Tensor) -> Collective:
        """Looks up `ids` in an embedding table that is sharded by token id."""

    def score(self, k: Kernels[Any, Any], logits: Tensor, x: Tensor, head: object) -> Collective:
        """Computes this rank's slice of the logits, and gathers the other ranks' slices."""

    def reserve(self, tokens: int, picks: int, like: Tensor) -> int:
        """Allocates the collectives' buffers. Returns the most rows that a kernel may be given."""

    def warm_up(self, k: Kernels[Any, Any], x: Activations, split: bool) -> None:
        """Compiles the kernel variants that only the routing of real tokens would reach."""
