"""The base class of the CPU and reference back ends, whose kernels run synchronously."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tailrace.kernels.interface import Values

# Each buffer's NumPy view. Making one releases the GIL, and the event loop, which has just been
# given a step's outputs, would keep it while the next step waits to be launched.
_ARRAYS = WeakIdKeyDictionary()


class SynchronousKernels:
    """Implements the transfers and timing of `Kernels`, for kernels that run on the host."""

    device = torch.device("cpu")
    dtype = torch.float32
    asynchronous = False
    int8_bytes = 34 / 32

    def freeze(self) -> None:
        """Nothing is compiled at run time."""

    def expands(self, keys: object) -> bool:
        """A token's bits must not depend on its chunk."""
        return False

    def synchronize(self) -> None:
        """Nothing is ever queued."""

    def upload(self, buffer: Tensor, start: int, values: Values) -> None:
        if (array := _ARRAYS.get(buffer)) is None:  # type: ignore[no-untyped-call]
            array = _ARRAYS[buffer] = buffer.detach().numpy()
        array[start : start + len(values)] = values

    def download(self, buffer: Tensor) -> Callable[[], list[Any]]:
        values = buffer.tolist()
        return lambda: values

    def profile(self) -> None:
        """Only the native kernels are timed."""

    def laps(self) -> Callable[[], list[tuple[str, float]]]:
        return list

    def timed(self, work: Callable[[], None]) -> Callable[[], float]:
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
        return lambda: seconds
