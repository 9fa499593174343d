"""Presents a GGUF file as the parts of a checkpoint: a config, tokenizer files and weights."""

import json
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.loading.config import read_config
from tailrace.engine.loading.formats import WeightFiles
from tailrace.engine.loading.gguf.files import GgufFiles
from tailrace.engine.loading.gguf.model import GgufTensors, hf_config
from tailrace.engine.loading.gguf.tokenizer import metadata_files


class GgufCheckpoint:
    """An open GGUF model. Its tokenizer is converted only if `folder` is asked for."""

    def __init__(self, path: Path, model: str) -> None:
        """`model` is the name that the user gave."""
        self.files = GgufFiles(path)
        self.path = self.files.paths[0]
        self.raw_config = hf_config(self.files)
        self.config = read_config(self.raw_config, self.path, model)
        self._folder: Path | None = None
        self._remove: Callable[[], object] = lambda: None

    def tensors(self) -> WeightFiles:
        return GgufTensors(self.files, self.config)

    def folder(self) -> Path:
        """Writes the config and tokenizer to a private folder, for transformers to open by name.

        The folder is deleted by `close`, or else with this object.
        """
        if self._folder:
            return self._folder
        contents = metadata_files(self.files.metadata, self.path)
        contents["config.json"] = json.dumps(self.raw_config, indent=2).encode()
        try:
            folder = Path(tempfile.mkdtemp(prefix="tailrace-"))
            self._remove = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            for name, content in contents.items():
                (folder / name).write_bytes(content)
        except OSError as error:
            self._remove()
            raise StartupError(
                f"a GGUF file's tokenizer needs a temporary folder: {one_line(error)}; set TMPDIR "
                "to one that can be written"
            ) from None
        self._folder = folder
        return folder

    def close(self, error: BaseException | None = None) -> None:
        """Deletes the folder, and makes `error` name the GGUF file in place of it."""
        if self._folder and isinstance(error, StartupError):
            message = str(error)
            for path in (*sorted(self._folder.iterdir(), reverse=True), self._folder):
                message = message.replace(str(path), str(self.path))
            error.args = (message,)
        self._remove()
        self._folder = None
