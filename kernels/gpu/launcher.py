"""Launches Triton kernels, and refuses a new variant once the set has been frozen."""

from collections.abc import Hashable
from typing import Any

from tailrace.kernels.gpu.device import Device, Grid
from tailrace.kernels.interface import CaptureError


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def padded(size: int) -> int:
    """Triton's tensors have sides that are powers of two, and a product's are at least 16."""
    return max(16, 1 << (size - 1).bit_length())


class Launcher:
    """Triton compiles a variant for each set of constants, and for each pattern of integers that
    are 1 or multiples of 16, addresses included. So a kernel lists whatever varies between steps
    under `do_not_specialize`.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.frozen = False
        self._variants: set[Hashable] = set()

    def __call__(self, kernel: Any, grid: Grid, *arguments: object, **constants: object) -> None:
        # Triton's releases differ in their default for fusing multiplies and adds.
        variant = self.device.launch(
            kernel, grid, arguments, {"enable_fp_fusion": True} | constants
        )
        if variant not in self._variants:
            if self.frozen:
                raise CaptureError(
                    f"{kernel.fn.__name__} was compiled after the warm-up, for {constants}"
                )
            self._variants.add(variant)
