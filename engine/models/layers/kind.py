"""What every kind of layer tells the engine about itself."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

from tailrace.engine.models.activations import Buffers
from tailrace.engine.models.packing import Packer
from tailrace.engine.models.shard import Shard
from tailrace.engine.models.state import State
from tailrace.engine.models.sublayer import Sublayer
from tailrace.kernels.interface import ExpertShape, Size


@dataclass(frozen=True, slots=True)
class Parameters:
    """Counts the weights in matrices."""

    coded: int = 0  # Those that a package would trellis-code.
    other: int = 0
    routed: int = 0  # Those of the coded ones that are in routed experts.

    @property
    def total(self) -> int:
        return self.coded + self.other

    def __add__(self, more: "Parameters") -> "Parameters":
        return Parameters(
            self.coded + more.coded, self.other + more.other, self.routed + more.routed
        )


class Kind(ABC):
    """A sublayer before it is loaded. A subclass is a dataclass of its sizes and tensor names.

    The sizes are the whole model's. Methods that take a `Shard` answer for that rank's part.
    """

    @abstractmethod
    def load(self, at: Packer) -> Sublayer:
        """Reads and packs the part of the weights that `at.shard` holds."""

    @abstractmethod
    def buffers(self, shard: Shard) -> Buffers: ...

    @abstractmethod
    def parameters(self, shard: Shard) -> Parameters: ...

    def state(self, shard: Shard) -> Sequence[State]:
        return ()

    def faults(self) -> Iterator[str]:
        """Yields what is wrong with its sizes."""
        return small_sizes(self)

    @property
    def title(self) -> str:
        """What errors call it: its class's name in plain words, such as "latent attention"."""
        words = re.sub("(?<=.)(?=[A-Z])", " ", type(self).__name__).lower()
        return words.replace("mlp", "MLP")

    @property
    def sizes(self) -> dict[Size, int]:
        """Its sizes that a back end may limit."""
        return {}

    @property
    def exact(self) -> tuple[str, ...]:
        """The modules that it packs with `exact`, which a package must not store in int8."""
        return ()

    @property
    def uncodable(self) -> str | None:
        """What it has, if anything, that a package would have to code and can't."""
        return None

    @property
    def routed(self) -> ExpertShape | None:
        """Its routed experts, if it has any."""
        return None

    @property
    def searches(self) -> bool:
        """Whether it runs the indexer, whose scratch grows with the context."""
        return False


def small_sizes(*parts: Any) -> Iterator[str]:
    """Yields a fault for each field of these dataclasses that is a size below 1."""
    for part in filter(None, parts):
        for field in fields(part):
            size = getattr(part, field.name)
            is_size = field.type in (int, int | None) and field.default != 0
            if is_size and type(size) is int and size < 1:
                yield f"its size for `{field.name}` is below 1"
