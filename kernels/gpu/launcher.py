"""Launches Triton kernels, and refuses a new variant once the set has been frozen."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from tailrace.kernels.gpu.device import Device, Event, Grid
from tailrace.kernels.gpu.tuned import TunedTiles
from tailrace.kernels.interface import CaptureError

T = TypeVar("T")


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def padded(size: int) -> int:
    """Rounds up to a power of two, as Triton's tensors need, and to tl.dot's minimum of 16."""
    return max(16, 1 << (size - 1).bit_length())


class Launcher:
    """Launches kernels on a `Device`, tracks their compiled variants, and can time them.

    Triton compiles a variant for each set of constants, and for each pattern of integers that are 1
    or multiples of 16, addresses included. So a kernel must list whatever varies between steps
    under `do_not_specialize`.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.tuned = TunedTiles(device.name)
        self.frozen = False
        self.variants: set[Hashable] = set()
        self.laps: list[tuple[str, Event, Event]] | None = None  # None unless profiling.
        self._listed: list[Hashable] | None = None

    def dry_run(self, op: Callable[[], None]) -> tuple[Hashable, ...]:
        """Names each variant and library call that `op` would launch, and launches none."""
        self._listed = []
        try:
            op()
            return tuple(self._listed)
        finally:
            self._listed = None

    def timed(self, name: str, work: Callable[[], T]) -> T:
        if self._listed is not None:
            self._listed.append(name)
            return cast(T, None)
        if self.laps is None:
            return work()
        start, result = self.device.event(), work()
        self.laps.append((name, start, self.device.event()))
        return result

    def __call__(self, kernel: Any, grid: Grid, *arguments: object, **constants: object) -> None:
        if self._listed is not None:
            types: tuple[object, ...] = tuple(getattr(a, "dtype", type(a)) for a in arguments)
            self._listed.append((kernel.fn.__name__, types, tuple(constants.items())))
            return
        # Triton's releases differ in their default for fusing multiplies and adds.
        options = {"enable_fp_fusion": True} | constants
        variant = self.timed(
            kernel.fn.__name__, lambda: self.device.launch(kernel, grid, arguments, options)
        )
        if variant not in self.variants:
            if self.frozen:
                raise CaptureError(
                    f"{kernel.fn.__name__} was compiled after the warm-up, for {constants}"
                )
            self.variants.add(variant)
