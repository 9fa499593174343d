"""What a sharded model needs from the other ranks. `engine/parallel/` implements it.

Its collectives are either kernels, or `Collective`s that the caller must run between graphs.
"""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from tailrace.engine.models.activations import Activations
from tailrace.engine.models.sublayer import Collective, Sublayer
from tailrace.kernels.interface import Kernels


class Parallelism(Protocol):
    """Adds the collectives of tensor and expert parallelism to one rank's shard of a model."""

    @property
    def rank(self) -> int: ...

    @property
    def sends_pairs(self) -> bool:
        """Whether each (token, expert) pair reaches its expert's rank as a token of its own."""

    def from_first_rank(self, what: str, own: Any) -> Any:
        """While loading, gives every rank the JSON value that rank 0 passed.

        `what` names the work that made it, for a timeout's message.
        """

    def summed(self, own: Sublayer, layer: int) -> Sublayer:
        """Wraps this rank's heads or channels, so that the ranks' outputs are summed."""

    def dispatched(self, own: Any, layer: int) -> Sublayer:
        """Wraps this rank's `Experts`, so that every token gets the results of all its experts."""

    def embed(
        self, k: Kernels[Any, Any], out: Tensor, table: object, ids: Tensor
    ) -> list[Collective]:
        """Looks up `ids` in an embedding table that is sharded by token id."""

    def score(self, logits: Tensor, project: Callable[[Tensor], None]) -> list[Collective]:
        """Has `project` write this rank's slice of the logits, and gathers the others' slices."""

    def reserve(self, tokens: int, picks: int, like: Tensor) -> int:
        """Allocates the collectives' buffers. Returns the most rows that a kernel may be given."""

    def warm_up(self, k: Kernels[Any, Any], x: Activations, split: bool) -> None:
        """Compiles the kernel variants that only the routing of real tokens would reach."""
