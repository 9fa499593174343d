"""How an MTP layer gets the state of the token before each of its own."""

from typing import Any, Protocol

from torch import Tensor

from tailrace.engine.models.activations import Activations
from tailrace.engine.models.streams import StreamMerge
from tailrace.kernels.interface import Batch, Kernels


class Handover(Protocol):
    """Keeps the target model's final states until the MTP layer wants them."""

    paged: list[Tensor]  # What it keeps by block, apart from the target's own caches.

    def keep(self, k: Kernels[Any, Any], x: Activations, batch: Batch) -> None:
        """Follows a pass of the target model, whose buffers are `x`."""

    def fetch(self, k: Kernels[Any, Any], x: Activations, batch: Batch, later: bool) -> None:
        """Precedes a draft pass. A `later` one continues from the picks of the pass before."""

    def carry(self, k: Kernels[Any, Any], x: Activations, batch: Batch) -> None:
        """Follows a draft pass that sampled."""


class PagedStates:
    """Keeps the state of every cached token, for an MTP layer that attends to them all."""

    def __init__(self, states: Tensor) -> None:
        self._states, self.paged = states, [states]

    def keep(self, k: Kernels[Any, Any], x: Activations, batch: Batch) -> None:
        k.scatter(self._states, x.normed, batch.slots)

    def fetch(self, k: Kernels[Any, Any], x: Activations, batch: Batch, later: bool) -> None:
        if later:
            k.add(x.normed, x.delta, None)
        else:
            k.select(x.normed, self._states, batch.slots)

    def carry(self, k: Kernels[Any, Any], x: Activations, batch: Batch) -> None:
        """`Decoder.score` has left the picks' states in `delta`."""


class RecentStreams:
    """Keeps the streams of each row's latest tokens, for an MTP layer that has only a window.

    The ring is part of the target's per-row state, so snapshots and transfers include it.
    """

    def __init__(self, ring: Tensor, merge: StreamMerge) -> None:
        self._ring, self._merge = ring, merge
        self.paged: list[Tensor] = []

    def keep(self, k: Kernels[Any, Any], x: Activations, batch: Batch) -> None:
        k.store_recent(self._ring, self._merge.hand_over(k, x), batch)

    def fetch(self, k: Kernels[Any, Any], x: Activations, batch: Batch, later: bool) -> None:
        if not later:
            k.load_recent(self._merge.previous(x), self._ring, batch)

    def carry(self, k: Kernels[Any, Any], x: Activations, batch: Batch) -> None:
        k.select(self._merge.previous(x), self._merge.hand_over(k, x), batch.picks)
