"""Plain reads of a weights file in any format, and a fingerprint of the tensors in such files.

The formats' own libraries map a file, and a process that touches a mapped page dies of SIGBUS if
the file has been cut short, as `cp` does to a file that it overwrites.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from tailrace.engine.errors import StartupError, one_line

# A fingerprint covers every byte of a model up to this size. Of a larger one it takes samples.
_FINGERPRINT_BYTES, _SAMPLE_BYTES = 64 << 20, 4096


class CheckedFile:
    """A file whose every read checks that it has not changed since this object was made."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._version = _version(status := path.stat())
        except OSError as error:
            raise self._unreadable(error) from None
        self.size = status.st_size

    def read(self, start: int, size: int) -> bytearray:
        self.read_into(content := bytearray(size), start)
        return content

    def read_into(self, buffer: Any, start: int) -> None:
        left = memoryview(buffer)
        try:
            with self.path.open("rb", buffering=0) as file:
                file.seek(start)
                while left and (count := file.readinto(left)):
                    left = left[count:]
                changed = _version(os.fstat(file.fileno())) != self._version
        except OSError as error:
            raise self._unreadable(error) from None
        if changed or left:
            raise StartupError(
                f"{self.path} changed while it was being read; start again once it is written"
            )

    def _unreadable(self, error: OSError) -> StartupError:
        return StartupError(f"{self.path} could not be read: {one_line(error)}")


def _version(status: os.stat_result) -> tuple[int, ...]:
    # Not the inode's number, which some network file systems don't keep stable.
    return status.st_size, status.st_mtime_ns


class TensorInFile(Protocol):
    """Where a tensor's bytes are, and what they hold."""

    @property
    def file(self) -> CheckedFile: ...
    @property
    def start(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def type_name(self) -> str: ...


def fingerprint(tensors: Mapping[str, TensorInFile]) -> str:
    """A hash that tells a model from its fine-tunes, however either is split into files.

    Training changes a tensor throughout, so evenly spaced samples of each tensor are enough.
    """
    digest = hashlib.sha256()
    small = sum(tensor.size for tensor in tensors.values()) <= _FINGERPRINT_BYTES
    count = min(max(_FINGERPRINT_BYTES // _SAMPLE_BYTES // len(tensors), 1), 8)
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.type_name} {tensor.shape}".encode())
        size = tensor.size if small else min(tensor.size, _SAMPLE_BYTES)
        middles = ((tensor.size - size) * (2 * i + 1) // (2 * count) for i in range(count))
        for offset in dict.fromkeys(middles):
            digest.update(tensor.file.read(tensor.start + offset, size))
    return digest.hexdigest()[:16]
