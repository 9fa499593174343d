"""What the engine asks of a checkpoint's weights, whatever their file format."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tailrace.engine.models.sources import Tensors


@dataclass(frozen=True, slots=True)
class QuantizedAs:
    """How a checkpoint is quantized, in brief."""

    name: str  # As its users call it, such as "Q4_K_M" or "awq-int4".
    bytes_per_weight: float  # In memory, on average over all of its matrices.
    # The share of its weights that it left unquantized, and their part of `bytes_per_weight`.
    plain_share: float = 0
    plain_bytes: float = 0
    # Of routed experts, if they have a format of their own. The fields above are then of the rest.
    bytes_per_routed_weight: float = 0

    def averaged(self, weights: int, routed: int) -> int:
        """Counts those of the weights, `routed` of them in experts, that its averages are over."""
        return weights - routed if self.bytes_per_routed_weight else weights

    def bytes_of(self, weights: int, routed: int) -> float:
        rest = self.bytes_per_weight * self.averaged(weights, routed)
        return rest + self.bytes_per_routed_weight * routed


class WeightFiles(Tensors, Protocol):
    """A checkpoint's open weight files."""

    paths: list[Path]
    quantized: QuantizedAs | None
    on_read: Callable[[int], None]  # Called with each read's bytes.

    @property
    def stored_bytes(self) -> int: ...

    def fingerprint(self) -> str:
        """A hash that tells a model from its fine-tunes, however either is split into files."""
