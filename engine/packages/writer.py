"""Writes a package's folder resumably: atomic files, a journal, and last the completion marker."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from tailrace.engine.errors import StartupError
from tailrace.engine.packages.manifest import (
    IGNORED,
    MANIFEST,
    MARKER,
    Contents,
    FileEntry,
    Manifest,
    build,
    dump,
    sha256,
)
from tailrace.engine.packages.seal import marker_for


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def file_entry(path: Path) -> FileEntry:
    with path.open("rb") as file:
        return FileEntry(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


class PackageWriter:
    """Writes a package's files, and journals each finished part so that packing can resume.

    The journal is under `.cache`, which loading ignores, so it may remain after the marker is
    written.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._journal = folder, folder / ".cache" / "tailrace-pack"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks the folder. Refuses one that holds anything but an unfinished package."""
        folder = self._folder
        if folder.exists() and not folder.is_dir():
            raise StartupError(f"{folder} is a file; name a new or empty folder")
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartupError(f"another `tailrace pack` is writing to {folder}") from None
            if not (self._journal / "job").exists() and set(os.listdir(folder)) - set(IGNORED):
                held = "a finished package" if (folder / MARKER).exists() else "other files"
                raise StartupError(f"{folder} already holds {held}; name a new or empty folder")
            yield
        finally:
            os.close(lock)

    def begin(self, job: str) -> None:
        """Starts or resumes a journal. `job` identifies the model and the trellis code."""
        self._journal.mkdir(parents=True, exist_ok=True)
        if not (path := self._journal / "job").exists():
            self._put(path, job.encode())
        elif path.read_bytes() != job.encode():
            raise StartupError(
                f"{self._folder} holds an unfinished package of other weights, another config or "
                "other --bits; delete it, or name a new or empty folder"
            )
        (self._folder / MARKER).unlink(missing_ok=True)

    def finished(self, part: str) -> Contents | None:
        """Returns what an earlier run wrote for `part`, if those files are still intact."""
        try:
            noted = json.loads((self._journal / f"{part}.json").read_bytes())
            contents: Contents = build(Contents, noted, "")
            whole = all(
                file_entry(self._folder / name) == was for name, was in contents.files.items()
            )
        except (OSError, ValueError):
            return None
        return contents if whole else None

    def write(self, name: str, content: bytes | Callable[[Path], None]) -> FileEntry:
        self._put(self._folder / name, content)
        return file_entry(self._folder / name)

    def note(self, part: str, contents: Contents) -> None:
        self._put(self._journal / f"{part}.json", dump(contents))

    def seal(self, manifest: Manifest) -> str:
        """Writes the manifest and the completion marker. Returns the package's digest."""
        known = {*manifest.contents.files, MANIFEST, *IGNORED}
        for name in sorted(set(os.listdir(self._folder)) - known):
            raise StartupError(
                f"{self._folder / name} is no part of the package; move it and run this again"
            )
        self.write(MANIFEST, content := dump(manifest))
        self.write(MARKER, marker_for(digest := sha256(content)))
        shutil.rmtree(self._journal)
        with contextlib.suppress(OSError):  # `.cache` may hold a download's files too.
            self._journal.parent.rmdir()
        return digest

    def _put(self, path: Path, content: bytes | Callable[[Path], None]) -> None:
        """Writes a file atomically, and syncs it to disk before anything else is written."""
        (partial := self._journal / "partial").unlink(missing_ok=True)
        partial.write_bytes(content if isinstance(content, bytes) else b"")
        if not isinstance(content, bytes):
            mode = partial.stat().st_mode
            content(partial)
            partial.chmod(mode)  # safetensors makes its files private.
        _sync(partial)
        partial.replace(path)
        _sync(path.parent)
