"""A loaded model's tokenizer and template, in a form from which another process can open them."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tailrace.engine.errors import StartupError, one_line
from tailrace.service.images.families import FAMILIES
from tailrace.service.text.chat_template import ChatTemplate
from tailrace.service.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tailrace.engine.loading.checkpoint import Checkpoint
    from tailrace.engine.pooling.checkpoint import PoolingCheckpoint

_TEMPLATE = "chat_template.jinja"


@dataclass(frozen=True, slots=True)
class TextFiles:
    """Spares each front end from asking the hub, checking a seal or converting a GGUF file."""

    family: str
    config: Any
    # For a package or a GGUF file, whose folder is temporary, the content of its files by name.
    folder: Path | Mapping[str, bytes]
    template: str | None  # The text of one that replaces the model's. It may have come from a pipe.

    @classmethod
    def of(cls, checkpoint: "Checkpoint | PoolingCheckpoint", template: str | None = None) -> Self:
        """Call it while the checkpoint is open."""
        folder, described = checkpoint.folder, (checkpoint.family, checkpoint.config)
        if folder == checkpoint.location:
            return cls(*described, folder, template)
        return cls(*described, {f.name: f.read_bytes() for f in folder.iterdir()}, template)

    def tokenizer(self) -> Tokenizer:
        with _on_disk(self.folder) as folder:
            return Tokenizer(folder, self.config)

    def chat_template(self, tokenizer: Tokenizer, trust_control_tokens: bool) -> ChatTemplate:
        markup = family.markup if (family := FAMILIES.get(self.family)) else None
        files = self.folder if self.template is None else {_TEMPLATE: self.template.encode()}
        with _on_disk(files) as folder:
            given = None if self.template is None else str(folder / _TEMPLATE)
            return ChatTemplate(tokenizer, folder, given, trust_control_tokens, markup)


@contextlib.contextmanager
def _on_disk(files: Path | Mapping[str, bytes]) -> Iterator[Path]:
    if isinstance(files, Path):
        yield files
        return
    try:
        with tempfile.TemporaryDirectory(prefix="tailrace-") as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            yield Path(folder)
    except OSError as error:
        raise StartupError(
            f"a front end needs a temporary folder for the tokenizer: {one_line(error)}; set "
            "TMPDIR to one that can be written"
        ) from None
