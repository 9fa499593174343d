"""Reads and hashes the files of a package in any format, without leaving its folder."""

import hashlib
import os
import stat
import weakref
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from tailrace.engine.errors import PackageError

# The most bytes in the manifest, in a tensor file's header, or in a file without tensors.
LARGEST_DOCUMENT = 256 << 20
_PIECE = 8 << 20
_LFS_POINTER = b"version https://git-lfs"


class PackageFolder:
    """An open folder. Names are relative paths, resolved against its file descriptor.

    Links are refused, except those from a snapshot in the hub's cache to that cache's blobs.
    """

    def __init__(self, path: Path, listing: str) -> None:
        """`listing` is what errors call the document that has the files' hashes."""
        self.path, self._listing = path, listing
        try:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise PackageError(path, f"it can't be opened: {error.strerror}") from None
        weakref.finalize(self, os.close, self._descriptor)
        self._real = Path(os.path.realpath(path))
        self._blobs: dict[str, Path] = {}  # By the name of the link.

    def size(self, name: str, missing: str = "it is missing") -> int:
        """Also checks that the name is a regular file's. It must precede the file's reads."""
        for parent in map(str, reversed(PurePosixPath(name).parents[:-1])):
            if not stat.S_ISDIR(self._status(parent, name, missing).st_mode):
                raise PackageError(self.path / parent, "it must be a folder, and not a link to one")
        found = self._status(name, name, missing)
        if stat.S_ISLNK(found.st_mode):
            self._blobs[name] = self._blob_of(name)
            found = self._status(self._blobs[name], name, missing)
        if not stat.S_ISREG(found.st_mode):
            raise PackageError(self.path / name, "it is not a regular file")
        return found.st_size

    def check_size(self, name: str, expected: int) -> None:
        if (size := self.size(name)) != expected:
            cause = "is truncated" if size < expected else "has changed"
            raise self._damaged(name, f"it {cause}: {size:,} bytes of {expected:,}")

    def check_nothing_else(self, known: Collection[str]) -> None:
        """Refuses any file or folder that is not one of `known`, or on the way to one."""
        folders = {str(parent) for name in known for parent in PurePosixPath(name).parents}
        for folder in sorted(folders):
            for name in (str(PurePosixPath(folder, entry)) for entry in self._entries(folder)):
                if name not in known and name not in folders:
                    cause = f"it is not listed in {self._listing}; move it elsewhere"
                    raise PackageError(self.path / name, cause)

    def read_into(self, buffer: Any, name: str, offset: int) -> None:
        """Copies instead of mapping, since a mapped page would follow later changes to its file."""
        rest = memoryview(buffer).cast("B")
        try:
            # Without O_NONBLOCK, a pipe that was swapped in would hang here.
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            descriptor = os.open(self._blobs.get(name, name), flags, dir_fd=self._descriptor)
            try:
                while rest and (count := os.preadv(descriptor, [rest[: 1 << 30]], offset)):
                    rest, offset = rest[count:], offset + count
            finally:
                os.close(descriptor)
        except OSError as error:
            raise PackageError(self.path / name, f"it can't be read: {error.strerror}") from None
        if rest:
            raise PackageError(self.path / name, "it was truncated while it was being read")

    def read(self, name: str, size: int, offset: int = 0) -> bytes:
        if size > LARGEST_DOCUMENT:
            cause = f"it needs {size:,} bytes read at once, above the {LARGEST_DOCUMENT:,} allowed"
            raise PackageError(self.path / name, cause)
        self.read_into(content := bytearray(size), name, offset)
        return bytes(content)

    def document(self, name: str, size: int, digest: str) -> bytes:
        """A whole file, verified. The memory that is hashed is the one returned."""
        if hashlib.sha256(content := self.read(name, size)).hexdigest() != digest:
            raise self.changed(name)
        return content

    def check_file(self, name: str, size: int, digest: str) -> None:
        for _ in self.pieces(name, [*range(_PIECE, size, _PIECE), size], digest):
            pass

    def pieces(self, name: str, ends: Iterable[int], digest: str) -> Iterator[bytearray]:
        """Yields a file's bytes up to each of `ends`, and then checks the hash of them all."""
        hashed, start = hashlib.sha256(), 0
        for end in ends:
            if piece := bytearray(end - start):
                self.read_into(piece, name, start)
            hashed.update(piece)
            yield piece
            start = end
        if hashed.hexdigest() != digest:
            raise self.changed(name)

    def changed(self, name: str, part: str = "it") -> PackageError:
        cause = f"{part} has changed: its SHA-256 differs from {self._listing}'s"
        return self._damaged(name, cause)

    def _damaged(self, name: str, cause: str) -> PackageError:
        """Adds the way out, where copying the package or deleting the file would not help."""
        if self.read(name, min(self.size(name), len(_LFS_POINTER))) == _LFS_POINTER:
            cause = "it is a Git LFS pointer; run `git lfs pull`, or download the file itself"
        elif blob := self._blobs.get(name):
            cause += f"; delete {blob}, and serve the package by its name to fetch that again"
        return PackageError(self.path / name, cause)

    def _status(self, place: str | Path, name: str, missing: str) -> os.stat_result:
        try:
            return os.stat(place, dir_fd=self._descriptor, follow_symlinks=False)
        except OSError as error:
            unreadable = f"it can't be read: {error.strerror}"
            cause = missing if isinstance(error, FileNotFoundError) else unreadable
            raise PackageError(self.path / name, cause) from None

    def _entries(self, folder: str) -> list[str]:
        try:
            flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
            descriptor = os.open(folder, flags, dir_fd=self._descriptor)
            try:
                return sorted(os.listdir(descriptor))
            finally:
                os.close(descriptor)
        except OSError as error:
            raise PackageError(self.path / folder, f"it can't be read: {error.strerror}") from None

    def _blob_of(self, link: str) -> Path:
        """The hub keeps REPOSITORY/snapshots/COMMIT, and blobs in the repository or beside it."""
        target, snapshots = Path(os.path.realpath(self._real / link)), self._real.parent
        stores = (os.path.realpath(at / "blobs") for at in snapshots.parents[:2])
        if snapshots.name != "snapshots" or not any(map(target.is_relative_to, stores)):
            raise PackageError(
                self.path / link,
                "it is a link, which may leave the folder; copy the package with `cp -rL`, or "
                "serve it by its name on the hub",
            )
        return target
