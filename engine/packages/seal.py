"""Verifies the files and tensors of one of our own packages against its manifest."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from tailrace.engine.errors import PackageError
from tailrace.engine.packages.folder import PackageFolder
from tailrace.engine.packages.manifest import (
    DTYPES,
    IGNORED,
    MANIFEST,
    MARKER,
    Manifest,
    check_pinned,
    sha256,
)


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


def _open(folder: Path) -> PackageFolder:
    return PackageFolder(folder, "the manifest")


def _read_manifest(root: PackageFolder, pinned: str | None) -> tuple[str, Manifest]:
    unfinished = (
        "the completion marker is missing, so the package is unfinished; run the same "
        "`tailrace pack` again to resume it, or copy it again"
    )
    marker = root.read(MARKER, min(root.size(MARKER, unfinished), 256))
    content, path = root.read(MANIFEST, root.size(MANIFEST)), root.path / MANIFEST
    digest = sha256(content)
    if not re.fullmatch(rb"[0-9a-f]{64}", marker[:64]) or marker[64:] != marker_for(""):
        raise PackageError(root.path / MARKER, "it has changed: it is not a completion marker")
    if marker != marker_for(digest):
        raise PackageError(path, f"its SHA-256 differs from that in {MARKER}, so one has changed")
    check_pinned(path, digest, pinned)
    return digest, Manifest.parse(content, path)


def listed_files(folder: Path, pinned: str | None) -> list[str]:
    """Lists a package's files, for a download that so far has only the marker and the manifest."""
    return list(_read_manifest(_open(folder), pinned)[1].contents.files)


class SealedFolder:
    """Verified access to a package's files and tensors.

    Opening one checks the marker, the manifest and every file's name and size.
    """

    def __init__(self, folder: Path, pinned: str | None = None) -> None:
        self.folder, self._root = folder, _open(folder)
        self.digest, self.manifest = _read_manifest(self._root, pinned)
        self._files = self.manifest.contents.files
        self._offsets: dict[str, int] = {}
        for name, entry in self._files.items():
            self._root.check_size(name, entry.size)
        self._root.check_nothing_else({*self._files, MANIFEST, MARKER, *IGNORED})

    def documents(self, names: Collection[str]) -> dict[str, bytes]:
        """The verified content of those of these files that the package has."""
        files = {name: self._files[name] for name in sorted(self._files.keys() & names)}
        return {name: self._root.document(name, f.size, f.sha256) for name, f in files.items()}

    def check_files(self) -> None:
        """Hashes every file in full, and compares the tensors that it holds with the manifest."""
        for name, entry in self._files.items():
            self._root.check_file(name, entry.size, entry.sha256)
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
        return self._root.changed(self.manifest.contents.tensors[tensor].file, part)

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
