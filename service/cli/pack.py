"""`tailrace pack`: checks a model and any calibration text, and then writes the package."""

from collections.abc import Callable
from pathlib import Path

import click

from tailrace.engine import host
from tailrace.engine.calibration import CHUNK_TOKENS
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.pack import pack
from tailrace.service.cli.texts import read_sample, token_chunks
from tailrace.service.generation.model_files import end_tokens
from tailrace.service.settings import Settings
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
    text = read_sample(calibration) if calibration else ""
    with Checkpoint(settings.model, revision=settings.revision) as checkpoint:
        # Check the tokenizer, template and end tokens first: a sealed package can't be edited.
        tokenizer = Tokenizer(checkpoint.folder, checkpoint.config)
        ChatTemplate(tokenizer, checkpoint.folder, None)
        end_tokens(checkpoint, tokenizer)
        sizes = min(CHUNK_TOKENS, checkpoint.spec.context), checkpoint.spec.vocab
        chunks = token_chunks(text, calibration, tokenizer, *sizes) if calibration else []
        if checkpoint.quantized and not (checkpoint.package or checkpoint.spec.uncodable):
            click.echo(
                f"Warning: {settings.model} is already quantized, so packing it rounds its weights "
                "twice; pack the original if you can",
                err=True,
            )
        threads = settings.threads or host.usable_cores()
        return pack(checkpoint, folder, bits, threads, progress, chunks)
