"""Folders that are filled once in a test run, and read by all of its xdist workers."""

import os
import shutil

from filelock import FileLock


class SharedFolders:
    def __init__(self, root):
        self._root = root

    @classmethod
    def of_this_run(cls, tmp_path_factory):
        own = tmp_path_factory.getbasetemp()
        root = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "shared"
        root.mkdir(exist_ok=True)
        return cls(root)

    def get(self, name, fill):
        """The first caller runs `fill(folder)`, and the others wait for it."""
        folder, done = self._root / name, self._root / f"{name}.done"
        with FileLock(self._root / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)  # What a failed attempt left.
                folder.mkdir()
                fill(folder)
                done.touch()
        return folder
