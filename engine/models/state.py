"""The kinds of state that a layer can declare. Allocation, caching and transfer need no more."""

from dataclasses import dataclass

from tailrace.engine.models.activations import Buffers
from tailrace.engine.settings import MOST_DRAFTS


@dataclass(frozen=True, slots=True)
class KeysAndValues:
    """Paged, in the back end's own layout. Blocks that lie behind `window` are freed."""

    kv_heads: int
    head_dim: int
    window: int | None = None


@dataclass(frozen=True, slots=True)
class Vectors:
    """Paged: one 16-bit vector for each token."""

    width: int


@dataclass(frozen=True, slots=True)
class Pooled:
    """Paged: one 16-bit vector for every `stride` tokens, in the block of the last of them."""

    width: int
    stride: int


@dataclass(frozen=True, slots=True)
class Recent:
    """For each running request, a ring with one 16-bit vector for each of its latest tokens."""

    width: int
    window: int

    @property
    def size(self) -> int:
        """Rejected drafts overwrite only vectors that have left the window."""
        return self.window + MOST_DRAFTS + 1


@dataclass(frozen=True, slots=True)
class PerRow:
    """A fixed number of float32 values for each running request, updated in place."""

    floats: int


@dataclass(frozen=True, slots=True)
class SharedWith:
    """The keys and values of an earlier layer."""

    layer: int


@dataclass(frozen=True, slots=True)
class Held:
    """Buffers of the layer's own, which last until a step's drafts have been checked."""

    buffers: Buffers


State = KeysAndValues | Vectors | Pooled | Recent | PerRow | SharedWith | Held
