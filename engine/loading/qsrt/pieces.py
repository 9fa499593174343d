"""Verified reads of any part of a file whose seal has only one hash for all of it.

One pass hashes the file, and on the way records a hash of each piece. Every later read takes whole
pieces, and is checked against those.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tailrace.engine.errors import PackageError
from tailrace.engine.loading.checked_file import CheckedFile
from tailrace.engine.packages.folder import PackageFolder
from tailrace.engine.packages.manifest import sha256

_LARGEST_PIECE = 1 << 20


@dataclass(frozen=True, slots=True)
class Pieces:
    """The consecutive parts of a file that had its seal's hash. It is plain data, for ranks."""

    bounds: list[int]  # From 0 to the file's size.
    digests: list[str]


class UnverifiedFile(CheckedFile):
    """A package's file before it is hashed. What it holds may only choose where to cut it."""

    def __init__(self, folder: PackageFolder, name: str, size: int) -> None:
        self.path, self.size = folder.path / name, size
        self._folder, self._name = folder, name

    def read_into(self, buffer: Any, start: int) -> None:
        self._folder.read_into(buffer, self._name, start)

    def hash(self, digest: str, cuts: Iterable[int]) -> Pieces:
        """Checks the whole file. Pieces end at the `cuts`, and between any that are far apart."""
        spans = itertools.pairwise(sorted({0, *cuts, self.size}))
        bounds = [at for span in spans for at in range(*span, _LARGEST_PIECE)] + [self.size]
        pieces = self._folder.pieces(self._name, bounds[1:], digest)
        return Pieces(bounds, [sha256(piece) for piece in pieces])


class VerifiedFile(CheckedFile):
    """A package's file, which gives only bytes that are the same as when it was hashed."""

    def __init__(self, folder: PackageFolder, name: str, pieces: Pieces) -> None:
        self.path, self.size = folder.path / name, pieces.bounds[-1]
        self._folder, self._name, self._pieces = folder, name, pieces
        folder.check_size(name, self.size)

    def read_into(self, buffer: Any, start: int) -> None:
        """The memory that is hashed is `buffer`, or the one that it is then copied from."""
        wanted, bounds = memoryview(buffer), self._pieces.bounds
        if not wanted.nbytes:
            return
        end = start + wanted.nbytes
        first, last = bisect_right(bounds, start) - 1, bisect_left(bounds, end)
        at, exact = bounds[first], (bounds[first], bounds[last]) == (start, end)
        held = wanted if exact else memoryview(bytearray(bounds[last] - at))
        self._folder.read_into(held, self._name, at)
        for piece in range(first, last):
            low, high = bounds[piece : piece + 2]
            if sha256(held[low - at : high - at]) != self._pieces.digests[piece]:
                cause = f"bytes {low:,} to {high - 1:,} differ from those that were hashed"
                raise PackageError(self.path, f"it has changed: {cause}")
        if not exact:
            wanted[:] = held[start - at : end - at]
