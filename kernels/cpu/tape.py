"""The tape, which is the CPU's counterpart of a CUDA graph."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tailrace.kernels.interface import CaptureError


class _ViewsOnly(TorchDispatchMode):  # type: ignore[no-untyped-call]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first view imports torch's whole compiler.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not func.is_view:
            raise CaptureError(
                f"{func} ran during capture, and a replay would not run it again; "
                "a captured region may hold only kernels and views"
            )
        return func(*args, **(kwargs or {}))


class Tape:
    """Native kernel launches over fixed buffers, recorded once and replayed in one call."""

    def __init__(self, device: Any, launches: Any) -> None:
        self._device = device
        self._launches = launches
        # The launches hold bare addresses, so the tape keeps their memory alive.
        self.buffers: dict[int, Tensor] = {}

    @property
    def nodes(self) -> dict[str, int]:
        return {"kernel": len(self._launches)}

    def record(self, region: Callable[[], None]) -> None:
        """Records the kernels that `region` launches, without running them."""
        self._device.record(self._launches)
        try:
            with _ViewsOnly():  # type: ignore[no-untyped-call]
                region()
        finally:
            self._device.record(None)

    def replay(self) -> None:
        self._device.replay(self._launches)
