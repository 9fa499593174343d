"""Pinned staging buffers for uploads and downloads. None is reused while a copy may need it."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace.kernels.gpu.device import Device, Event
from tailrace.kernels.interface import Values

PAGE_BYTES = 1 << 20
_ALIGNMENT = 16


class _Page:
    """Pinned memory. Its typed views are kept, since making one costs more than a small copy."""

    def __init__(self, device: Device, size: int) -> None:
        self.size, self._bytes = size, device.pinned(size)
        self._views: dict[torch.dtype, tuple[Tensor, NDArray[Any]]] = {}

    def view(self, dtype: torch.dtype) -> tuple[Tensor, NDArray[Any]]:
        if dtype not in self._views:
            tensor = self._bytes.view(dtype)
            self._views[dtype] = tensor, tensor.numpy()
        return self._views[dtype]


class Uploads:
    """Stages uploads in pinned pages. A full page is reused once the device has read all of it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._page, self._used = _Page(device, PAGE_BYTES), 0
        # Allocating may stall the device, so there are spare pages from the start.
        self._full: deque[tuple[Event, _Page]] = deque(
            (device.event(), _Page(device, PAGE_BYTES)) for _ in range(3)
        )

    def upload(self, buffer: Tensor, start: int, values: Values) -> None:
        dtype = buffer.dtype
        most = PAGE_BYTES // dtype.itemsize
        for first in range(0, len(values), most):
            count = len(part := values[first : first + most])
            at = self._take(count * dtype.itemsize) // dtype.itemsize
            staged, array = self._page.view(dtype)
            array[at : at + count] = part
            self._device.copy(
                buffer[start + first : start + first + count], staged[at : at + count]
            )

    def _take(self, size: int) -> int:
        """Returns the offset of `size` free bytes in the current page, which it may replace."""
        if self._used + size > PAGE_BYTES:
            self._full.append((self._device.event(), self._page))
            read = self._full[0][0].query()
            self._page = self._full.popleft()[1] if read else _Page(self._device, PAGE_BYTES)
            self._used = 0
        start, self._used = self._used, self._used + size + -size % _ALIGNMENT
        return start


class Downloads:
    """Stages downloads. Each one holds a pinned page until its values have been taken."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._spare = [_Page(device, PAGE_BYTES) for _ in range(4)]

    def download(self, buffer: Tensor) -> Callable[[], list[Any]]:
        page = self._spare.pop() if self._spare else _Page(self._device, PAGE_BYTES)
        if page.size < buffer.nbytes:
            page = _Page(self._device, 2 * buffer.nbytes)
        (staged, array), shape, count = page.view(buffer.dtype), buffer.shape, buffer.numel()
        self._device.copy(staged[:count].view(shape), buffer)
        copied = self._device.event()

        def values() -> list[Any]:
            self._device.wait(copied)
            result: list[Any] = array[:count].reshape(shape).tolist()
            self._spare.append(page)
            return result

        return values
