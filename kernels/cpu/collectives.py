"""Implements `PeerKernels` with the native extension, over a file that all ranks map."""

import mmap

import torch
from torch import Tensor

from tailrace.kernels.cpu.device import INDEX, NativeDevice, expect
from tailrace.kernels.peers import Status


class CpuCollectives:
    """Launches collectives on a back end's threads, or into the tape that it is recording."""

    def __init__(self, kernels: NativeDevice, file: int, rank: int, size: int) -> None:
        """`file` is a descriptor of `shared_bytes` zeros. It may be closed afterwards."""
        mapped = mmap.mmap(file, self.shared_bytes(kernels, size))
        self._memory = torch.frombuffer(mapped, dtype=torch.uint8)
        self.status = torch.zeros(len(Status), dtype=torch.int64)
        addresses = self._memory.data_ptr(), self.status.data_ptr()
        self._peers = kernels._native.Peers(*addresses, rank, size)
        self._device, self._at, self._rank, self._size = kernels._device, kernels._at, rank, size

    @staticmethod
    def shared_bytes(kernels: NativeDevice, size: int) -> int:
        return size * int(kernels._native.OUTBOX_BYTES)

    def expect_waits(self, seconds: float) -> None:
        """The host has no deadline for a kernel that it runs itself."""

    def all_reduce(self, x: Tensor, site: int, times: Tensor | None = None) -> None:
        at = self._at
        self._device.all_reduce(self._peers, at(x), x.numel(), site, at(times, torch.int64))

    def all_gather(self, out: Tensor, own: Tensor, site: int) -> None:
        rows, width = out.shape
        start, end = (-(-width * rank // self._size) for rank in (self._rank, self._rank + 1))
        expect(own, rows, end - start)
        self._device.all_gather(self._peers, self._at(out), self._at(own), rows, width, site)

    def localize(self, local: Tensor, held: Tensor, ids: Tensor, own: range) -> None:
        self._localize(local, held, ids, own, None)

    def dispatch(self, choices: Tensor, weights: Tensor, own: range, tally: Tensor) -> None:
        expect(tally, 2 + len(own))
        self._localize(choices, weights, choices, own, tally)

    def _localize(
        self, local: Tensor, weights: Tensor, ids: Tensor, own: range, tally: Tensor | None
    ) -> None:
        for buffer in (local, weights):
            expect(buffer, *ids.shape)
        self._device.localize(
            *(self._at(local, INDEX), self._at(weights), self._at(ids, INDEX)),
            *(ids.numel(), own.start, len(own), self._at(tally, torch.int64)),
        )
