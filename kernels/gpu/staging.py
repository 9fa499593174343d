"""Pinned staging buffers for uploads and downloads. None is reused while a copy may need it."""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tailrace.kernels.gpu.device import Device, Event
from tailrace.kernels.interface import Values

PAGE_BYTES = 1 << 20
_ALIGNMENT = 16


class Uploads:
    """Stages uploads in pinned pages. A full page is reused once the device has read all of it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._page, self._used = device.pinned(PAGE_BYTES), 0
        # Allocating may stall the device, so there are spare pages from the start.
        self._full: deque[tuple[Event, Tensor]] = deque(
            (device.event(), device.pinned(PAGE_BYTES)) for _ in range(3)
        )

    def upload(self, buffer: Tensor, start: int, values: Values) -> None:
        most = PAGE_BYTES // buffer.itemsize
        for first in range(0, len(values), most):
            part = values[first : first + most]
            staged = self._take(len(part) * buffer.itemsize).view(buffer.dtype)
            staged.numpy()[:] = part
            self._device.copy(buffer[start + first : start + first + len(part)], staged)

    def _take(self, size: int) -> Tensor:
        if self._used + size > PAGE_BYTES:
            self._full.append((self._device.event(), self._page))
            read = self._full[0][0].query()
            self._page = self._full.popleft()[1] if read else self._device.pinned(PAGE_BYTES)
            self._used = 0
        start, self._used = self._used, self._used + size + -size % _ALIGNMENT
        return self._page[start : start + size]


class Downloads:
    """Stages downloads. Each one holds a pinned buffer until its values have been taken."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._spare = [device.pinned(PAGE_BYTES) for _ in range(4)]

    def download(self, buffer: Tensor) -> Callable[[], list[Any]]:
        page = self._spare.pop() if self._spare else self._device.pinned(PAGE_BYTES)
        if len(page) < buffer.nbytes:
            page = self._device.pinned(2 * buffer.nbytes)
        staged = page[: buffer.nbytes].view(buffer.dtype).view(buffer.shape)
        self._device.copy(staged, buffer)
        copied = self._device.event()

        def values() -> list[Any]:
            self._device.wait(copied)
            result = staged.tolist()
            self._spare.append(page)
            return result

        return values
