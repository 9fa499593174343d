"""The kinds of state that a layer can declare. Allocation, caching and transfer need no more."""

from dataclasses import dataclass

from tailrace.engine.models.activations import Buffers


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


State = KeysAndValues | Vectors | PerRow | SharedWith | Held
