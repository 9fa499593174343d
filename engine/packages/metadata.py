"""Verified copies of a package's small files, since transformers opens those by name."""

import json
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path

from tailrace.engine.errors import StartupError, one_line

_TOKENIZER_ARGUMENTS = ("tokenizer_config.json", "special_tokens_map.json")


class MetadataFiles:
    """Copies a package's config and tokenizer files into a temporary folder.

    The folder is private, so that no one else can change them, and is deleted with this object.
    """

    def __init__(self, verified: Mapping[str, bytes]) -> None:
        """`verified` has the content of each file, by name."""
        try:
            self.folder = Path(tempfile.mkdtemp(prefix="tailrace-"))
            self.close = weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
            for name, content in verified.items():
                content = _without_paths(content) if name in _TOKENIZER_ARGUMENTS else content
                (self.folder / name).write_bytes(content)
        except OSError as error:
            raise StartupError(
                f"a package needs a temporary folder: {one_line(error)}; set TMPDIR to one that "
                "can be written"
            ) from None


def _without_paths(content: bytes) -> bytes:
    """Drops the members that could make transformers open a file that is not in the manifest."""
    try:
        members = json.loads(content).items()
    except (ValueError, AttributeError, RecursionError):
        return content  # The tokenizer will refuse it.
    paths = ("_file", "_files", "vocab", "merges", "init_inputs")
    return json.dumps({key: value for key, value in members if not key.endswith(paths)}).encode()
