"""Reads a package's files without leaving its folder, and verifies them against the manifest."""

import hashlib
import json
import os
import re
import stat
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.errors import PackageError
from tailrace.engine.packages.manifest import (
    DTYPES,
    IGNORED,
    MANIFEST,
    MARKER,
    Manifest,
    sha256,
)

# The most bytes in the manifest, in a tensor file's header, or in a file without tensors.
LARGEST_DOCUMENT = 256 << 20
_PIECE = 8 << 20
_CHANGED = "it has changed: its SHA-256 differs from the manifest's"


def looks_sealed(folder: Path) -> bool:
    """Whether the folder holds a package.

    An unfinished one, or one without its manifest and marker, counts too, so that it is refused as
    a package.
    """
    if any(os.path.lexists(folder / name) for name in (MANIFEST, MARKER)):
        return True
    return any(folder.glob("packed-*.safetensors")) and not any(folder.glob("model.safetensors*"))


def marker_for(digest: str) -> bytes:
    """The completion marker's content, which is the line that sha256sum prints for the manifest."""
    return f"{digest}  {MANIFEST}\n".encode()


class _Root:
    """An open folder. Names are single path components, resolved against its file descriptor."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise PackageError(folder, f"it can't be opened: {error.strerror}") from None
        weakref.finalize(self, os.close, self.descriptor)

    def size(self, name: str, missing: str = "it is missing") -> int:
        try:
            found = os.stat(name, dir_fd=self.descriptor, follow_symlinks=False)
        except OSError as error:
            unreadable = f"it can't be read: {error.strerror}"
            cause = missing if isinstance(error, FileNotFoundError) else unreadable
            raise PackageError(self.folder / name, cause) from None
        if stat.S_ISLNK(found.st_mode):
            raise PackageError(
                self.folder / name,
                "it is a link, which may leave the folder; copy the package with `cp -rL`, or "
                "serve it by its name on the hub",
            )
        if not stat.S_ISREG(found.st_mode):
            raise PackageError(self.folder / name, "it is not a regular file")
        return found.st_size

    def read_into(self, buffer: Any, name: str, offset: int) -> None:
        """Copies instead of mapping, since a mapped page would follow later changes to its file."""
        rest = memoryview(buffer).cast("B")
        try:
            # Without O_NONBLOCK, a pipe that was swapped in would hang here.
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            descriptor = os.open(name, flags, dir_fd=self.descriptor)
            try:
                while rest and (count := os.preadv(descriptor, [rest[: 1 << 30]], offset)):
                    rest, offset = rest[count:], offset + count
            finally:
                os.close(descriptor)
        except OSError as error:
            raise PackageError(self.folder / name, f"it can't be read: {error.strerror}") from None
        if rest:
            raise PackageError(self.folder / name, "it was truncated while it was being read")

    def read(self, name: str, size: int, offset: int = 0) -> bytes:
        if size > LARGEST_DOCUMENT:
            cause = f"it needs {size:,} bytes read at once, above the {LARGEST_DOCUMENT:,} allowed"
            raise PackageError(self.folder / name, cause)
        self.read_into(content := bytearray(size), name, offset)
        return bytes(content)


def _read_manifest(root: _Root, pinned: str | None) -> tuple[str, Manifest]:
    unfinished = (
        "the completion marker is missing, so the package is unfinished; run the same "
        "`tailrace pack` again to resume it, or copy it again"
    )
    marker = root.read(MARKER, min(root.size(MARKER, unfinished), 256))
    content, path = root.read(MANIFEST, root.size(MANIFEST)), root.folder / MANIFEST
    digest = sha256(content)
    if not re.fullmatch(rb"[0-9a-f]{64}", marker[:64]) or marker[64:] != marker_for(""):
        raise PackageError(root.folder / MARKER, "it has changed: it is not a completion marker")
    if marker != marker_for(digest):
        raise PackageError(path, f"its SHA-256 differs from that in {MARKER}, so one has changed")
    if pinned is not None and digest != pinned:
        raise PackageError(path, f"the package's digest is {digest}, not the pinned {pinned}")
    return digest, Manifest.parse(content, path)


def listed_files(folder: Path, pinned: str | None) -> list[str]:
    """Lists a package's files, for a download that so far has only the marker and the manifest."""
    return list(_read_manifest(_Root(folder), pinned)[1].contents.files)


class SealedFolder:
    """Verified access to a package's files and tensors.

    Opening one checks the marker, the manifest and every file's name and size.
    """

    def __init__(self, folder: Path, pinned: str | None = None) -> None:
        self.folder, self._root = folder, _Root(folder)
        self.digest, self.manifest = _read_manifest(self._root, pinned)
        self._files = self.manifest.contents.files
        self._offsets: dict[str, int] = {}
        for name, entry in self._files.items():
            if (size := self._root.size(name)) != entry.size:
                cause = "is truncated" if size < entry.size else "has changed"
                raise PackageError(folder / name, f"it {cause}: {size:,} bytes of {entry.size:,}")
        known = {*self._files, MANIFEST, MARKER, *IGNORED}
        for name in sorted(set(os.listdir(self._root.descriptor)) - known):
            raise PackageError(folder / name, "it is not listed in the manifest; move it elsewhere")

    def document(self, name: str) -> bytes:
        entry = self._files[name]
        if sha256(content := self._root.read(name, entry.size)) != entry.sha256:
            raise PackageError(self.folder / name, _CHANGED)
        return content

    def check_files(self) -> None:
        """Hashes every file in full, and compares the tensors that it holds with the manifest."""
        piece = memoryview(bytearray(_PIECE))
        for name, entry in self._files.items():
            hashed = hashlib.sha256()
            for offset in range(0, entry.size, _PIECE):
                self._root.read_into(part := piece[: entry.size - offset], name, offset)
                hashed.update(part)
            if hashed.hexdigest() != entry.sha256:
                raise PackageError(self.folder / name, _CHANGED)
        self.locate_tensors()

    def locate_tensors(self) -> None:
        """Reads only the headers, for a rank that will verify just its own tensors and atoms."""
        for name in self._files:
            if name.endswith(".safetensors"):
                self._locate_tensors(name)

    def tensor(self, name: str) -> Tensor:
        """Reads a tensor, after `locate_tensors`. The memory that is hashed is the one returned."""
        entry = self.manifest.contents.tensors[name]
        raw = self.unchecked(name, 0, entry.size)
        if sha256(raw.numpy()) != entry.sha256:
            raise self.changed(name, name)
        return raw.view(DTYPES[entry.dtype]).view(entry.shape)

    def unchecked(self, name: str, start: int, size: int) -> Tensor:
        """Reads bytes of a tensor unverified, for a caller that checks their hash itself."""
        raw, file = torch.empty(size, dtype=torch.uint8), self.manifest.contents.tensors[name].file
        self._root.read_into(raw.numpy(), file, self._offsets[name] + start)
        return raw

    def changed(self, tensor: str, part: str) -> PackageError:
        file = self.folder / self.manifest.contents.tensors[tensor].file
        return PackageError(file, f"{part} has changed: its SHA-256 differs from the manifest's")

    def _locate_tensors(self, file: str) -> None:
        """Parses a safetensors header, since that library's reader would open a path and map it.

        The header is not trusted: wherever it points, a tensor's bytes must match their hash.
        """
        path, size = self.folder / file, self._files[file].size
        listed = {n: t for n, t in self.manifest.contents.tensors.items() if t.file == file}
        try:
            start = 8 + int.from_bytes(self._root.read(file, min(size, 8)), "little")
            header = json.loads(self._root.read(file, start - 8, 8) if start <= size else b"")
            header.pop("__metadata__", None)
            held = {
                name: (one["dtype"], tuple(one["shape"]), range(*one["data_offsets"]))
                for name, one in header.items()
            }
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise PackageError(path, "it is not a safetensors file") from None
        for name in sorted(held.keys() ^ listed.keys()):
            verb = "lacks" if name in listed else "holds"
            raise PackageError(
                path, f"it {verb} the tensor {name}, which disagrees with {MANIFEST}"
            )
        for name, (dtype, shape, span) in held.items():
            entry = listed[name]
            if (dtype, shape, span.stop - span.start) != (entry.dtype, entry.shape, entry.size):
                raise PackageError(
                    path,
                    f"its {name} is {dtype} {list(shape)} in {span.stop - span.start:,} bytes, "
                    f"which disagrees with {MANIFEST}'s {entry.dtype} {list(entry.shape)}",
                )
            if span.start < 0 or start + span.stop > size:
                raise PackageError(path, f"its header puts {name} outside the file")
            self._offsets[name] = start + span.start
