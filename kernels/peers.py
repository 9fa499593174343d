"""Collectives as kernels, for ranks that map each other's memory. A graph can hold them.

Every rank launches the same collectives in the same order. Sums are taken in float32, in rank
order, so every rank gets the same bits whatever the batch. `engine/parallel/group.py` has the same
collectives in plain torch.

No kernel waits for ever. One that gives up says why in `Status`, and from then on this rank neither
sends nor waits. The rest of its step is garbage, but none of that reaches a peer.
"""

from enum import IntEnum
from typing import Protocol

from torch import Tensor

MOST_RANKS = 32


class Status(IntEnum):
    """The int64 words in host memory through which the host and the kernels talk."""

    LIMIT = 0  # The host sets the nanoseconds that one wait may take.
    CLOSED = 1  # The host sets it to end every wait.
    MISSING = 2  # A bit for each rank that had not arrived when the first failed wait ended.
    SITE = 3  # That wait's `site`.
    WAITED = 4  # Its nanoseconds.


class PeerKernels(Protocol):
    """One rank's collectives. A `site` is any number by which the caller knows a launch.

    Times are int64 nanoseconds, on a clock of the device's own.
    """

    status: Tensor

    def expect_waits(self, seconds: float) -> None:
        """Lets the host's own deadlines allow for a kernel that waits so long."""

    def all_reduce(self, x: Tensor, site: int, times: Tensor | None = None) -> None:
        """Sums x [T, width] over the ranks, in place. `times` gets its start and its end."""

    def all_gather(self, out: Tensor, own: Tensor, site: int) -> None:
        """Joins the ranks' columns into float32 out [N, width], which must not overlap `own`.

        Rank r's columns start at width * r / ranks, rounded up.
        """

    def localize(self, local: Tensor, held: Tensor, ids: Tensor, own: range) -> None:
        """For the ids in `own`, local = ids - own.start and float32 held = 1. Others get zeros."""

    def dispatch(self, choices: Tensor, weights: Tensor, own: range, tally: Tensor) -> None:
        """Renumbers a router's choices in place for `Kernels.mix`, over the experts in `own`.

        int64 `tally` gets the kernel's start and end, and then each of those experts' tokens.
        """
