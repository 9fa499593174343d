"""What the GPU back end needs from CUDA, as a protocol that tests can fake without a GPU."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from tailrace.kernels.interface import Graph

Grid = tuple[int, ...]


class Event(Protocol):
    """A marker in the device's queue, like a CUDA event."""

    def query(self) -> bool:
        """Whether the device has finished all work before this event."""

    def elapsed_time(self, end_event: Any) -> float:
        """Milliseconds from this event to `end_event`. Both must have completed."""


class SharedMemory(Protocol):
    """Memory on the device that the GPUs of this host's other ranks may map."""

    handle: str  # By which they `open` it.

    @property
    def own(self) -> Tensor:
        """This rank's bytes."""

    def open(self, handle: str) -> int:
        """Maps any rank's memory and returns its address, or raises OSError."""


class Device(Protocol):
    """One in-order queue of work. Only `wait` and `free_memory` block."""

    name: str
    place: torch.device
    peer_seconds: float  # How long a kernel may wait for another rank, which `wait` allows for.
    multiprocessors: int
    capability: int  # 89 for compute capability 8.9.

    def launch(
        self, kernel: Any, grid: Grid, arguments: Sequence[object], constants: Mapping[str, object]
    ) -> Hashable:
        """Queues a Triton kernel, and returns the identity of the compiled variant."""

    def multiply(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        """out = x @ weight.T + bias, by the vendor's library.

        All have one type, except that without a bias `out` may be float32.
        """

    def multiply_unsplit(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        """Like `multiply`, for 16-bit inputs, but no output's sum is divided among programs.

        Raises RuntimeError if the library has no such kernel for these shapes.
        """

    def pinned(self, size: int) -> Tensor:
        """Allocates pinned host memory, which `copy` can use without blocking."""

    def share_zeros(self, size: int) -> SharedMemory:
        """Allocates bytes that last as long as the process, or raises OSError."""

    def copy(self, to: Tensor, source: Tensor) -> None: ...

    def event(self) -> Event:
        """Records an event after all the work queued so far."""

    def wait(self, event: Any) -> None: ...

    def capture(self, region: Callable[[], None]) -> Graph:
        """Records the work that `region` queues, without running it."""

    def free_memory(self) -> int:
        """Free bytes on the device, after the allocator's cache has been released."""
