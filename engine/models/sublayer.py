"""A loaded part of a layer, and the work that it hands to the runner instead of launching it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from tailrace.engine.models.activations import Activations
from tailrace.kernels.interface import Batch, Kernels

Attend = Callable[[Batch], None]
"""Launches a kernel whose grid depends on more than the step's number of tokens."""


@dataclass(frozen=True, slots=True)
class Collective:
    """Work in which the host waits for other ranks, and which so can't be captured in a graph."""

    run: Callable[[], None]

    def __call__(self, batch: Batch | None = None) -> None:
        self.run()


@dataclass(frozen=True, slots=True)
class AfterAccept:
    """Kernels that must wait until the step's drafts have been accepted or rejected."""

    run: Callable[[], None]


Launch = Attend | Collective | AfterAccept


class Sublayer(Protocol):
    """One layer's attention, recurrence or MLP, with its packed weights."""

    def run(
        self, k: Kernels[Any, Any], x: Activations, caches: Iterator[Any], batch: Batch
    ) -> Iterable[Launch]:
        """Reads `x.normed` and writes `x.delta`.

        It takes one item from `caches` for each state that its kind declares, and writes them all
        before it yields its first launch.
        """
