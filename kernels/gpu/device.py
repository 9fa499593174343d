"""The little that the GPU back end asks of CUDA. Tests stand in for it where there is no GPU."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from tailrace.kernels.interface import Graph

Grid = tuple[int, ...]


class Event(Protocol):
    def query(self) -> bool:
        """Whether the device has passed it."""

    def elapsed_time(self, end_event: Any) -> float:
        """Milliseconds, once the device has passed both."""


class Device(Protocol):
    """One in-order queue of work. Only `wait` and `free_memory` block."""

    name: str
    place: torch.device
    multiprocessors: int

    def launch(
        self, kernel: Any, grid: Grid, arguments: Sequence[object], constants: Mapping[str, object]
    ) -> Hashable:
        """Returns the identity of the compiled variant that it ran."""

    def multiply(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        """out = x @ weight.T + bias, by the vendor's library."""

    def pinned(self, size: int) -> Tensor:
        """Bytes on the host that `copy` can use without blocking."""

    def copy(self, to: Tensor, source: Tensor) -> None: ...

    def event(self) -> Event:
        """An event behind all the work so far."""

    def wait(self, event: Any) -> None: ...

    def capture(self, region: Callable[[], None]) -> Graph:
        """Records the work that `region` queues, without running it."""

    def free_memory(self) -> int:
        """Bytes, after all cached allocations have been handed back."""
