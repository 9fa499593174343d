"""`tailrace pack`: checks a model and any calibration text, and then writes the package."""

from collections.abc import Callable
from pathlib import Path

import click

from tailrace.engine import host
from tailrace.engine.calibration import CHUNK_TOKENS, Chunks
from tailrace.engine.errors import StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.pack import pack
from tailrace.service.cli.fidelity import MAX_CHARACTERS, _chunks
from tailrace.service.generation.model_files import end_tokens
from tailrace.service.settings import Settings, read_text
from tailrace.service.text.chat_template import ChatTemplate
from tailrace.service.text.tokenizer import Tokenizer


def write_package(
    settings: Settings,
    folder: Path,
    bits: int,
    calibration: Path | None,
    progress: Callable[[float], None],
) -> str:
    """Packs `settings.model` into `folder`, and returns the digest."""
    text = read_text(calibration, MAX_CHARACTERS + 1) if calibration else ""
    if len(text) > MAX_CHARACTERS:
        raise StartupError(
            f"{calibration} has over {MAX_CHARACTERS:,} characters; take a part of it"
        )
    with Checkpoint(settings.model, revision=settings.revision) as checkpoint:
        # Check the tokenizer, template and end tokens first: a sealed package can't be edited.
        tokenizer = Tokenizer(checkpoint.folder, checkpoint.config)
        ChatTemplate(tokenizer, checkpoint.folder, None)
        end_tokens(checkpoint, tokenizer)
        chunks = _tokenize(text, calibration, tokenizer, checkpoint) if calibration else ()
        if checkpoint.quantized and not checkpoint.package:
            click.echo(
                f"Warning: {settings.model} is already quantized, so packing it rounds its weights "
                "twice; pack the original if you can",
                err=True,
            )
        threads = settings.threads or host.usable_cores()
        return pack(checkpoint, folder, bits, threads, progress, chunks)


def _tokenize(text: str, path: Path, tokenizer: Tokenizer, checkpoint: Checkpoint) -> Chunks:
    spec = checkpoint.spec
    if not (chunks := _chunks(tokenizer, text, min(CHUNK_TOKENS, spec.context), 0)):
        raise StartupError(f"{path} is too short: it needs at least 2 tokens")
    if (highest := max(map(max, chunks))) >= spec.vocab:
        raise StartupError(f"{path} has token {highest}, but the model has only {spec.vocab} ids")
    return chunks
