"""The buffers that a forward pass works in, each with a row for every token."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tailrace.engine.models.lazy_memory import lazy_zeros
from tailrace.kernels.interface import Kernels


class Buffer(NamedTuple):
    """A [tokens, width] buffer. Layers that give the same name share its memory."""

    name: str
    width: int
    dtype: torch.dtype | None = None  # None is the type of the back end's activations.


Buffers = tuple[Buffer, ...]
_Key = tuple[str, torch.dtype | None]


def named(dtype: torch.dtype | None = None, /, **widths: int) -> Buffers:
    return tuple(Buffer(name, width, dtype) for name, width in widths.items())


def _widest(buffers: Iterable[Buffer]) -> dict[_Key, int]:
    widths: dict[_Key, int] = {}
    for name, width, dtype in buffers:
        widths[name, dtype] = max(width, widths.get((name, dtype), 0))
    return widths


def total_width(buffers: Iterable[Buffer]) -> int:
    return sum(_widest(buffers).values())


@dataclass(frozen=True, slots=True)
class Activations:
    """Preallocated memory for a forward pass, viewed for one number of tokens."""

    residual: Tensor
    normed: Tensor
    delta: Tensor  # What the next norm adds to the residual.
    _memory: dict[_Key, Tensor]
    _views: dict[Buffers, Any] = field(default_factory=dict)

    @classmethod
    def allocate(
        cls, kernels: Kernels[Any, Any], hidden: int, buffers: Iterable[Buffer], tokens: int
    ) -> Self:
        def zeros(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
            return lazy_zeros(shape, dtype or kernels.dtype, kernels.device)

        memory = {
            key: zeros(tokens * width, dtype=key[1]) for key, width in _widest(buffers).items()
        }
        residual = zeros(tokens, hidden, dtype=torch.float32)
        return cls(residual, zeros(tokens, hidden), zeros(tokens, hidden), memory)

    @property
    def nbytes(self) -> int:
        return sum(
            x.nbytes for x in (self.residual, self.normed, self.delta, *self._memory.values())
        )

    def first(self, tokens: int) -> Self:
        residual, normed, delta = self.residual[:tokens], self.normed[:tokens], self.delta[:tokens]
        return type(self)(residual, normed, delta, self._memory)

    def view(self, buffers: Buffers) -> Any:
        """An object with an attribute for each of the buffers."""
        if (views := self._views.get(buffers)) is None:
            tokens = len(self.residual)
            views = self._views[buffers] = SimpleNamespace(
                **{
                    name: self._memory[name, dtype][: tokens * width].view(tokens, width)
                    for name, width, dtype in buffers
                }
            )
        return views
