"""Reads and cuts the text that `fidelity` scores, or that `pack` calibrates on."""

from pathlib import Path

from tailrace.engine.errors import StartupError
from tailrace.service.settings import read_text
from tailrace.service.text.tokenizer import Tokenizer

_MAX_CHARACTERS = 1_000_000


def read_sample(path: Path) -> str:
    if len(text := read_text(path, _MAX_CHARACTERS + 1)) > _MAX_CHARACTERS:
        raise StartupError(f"{path} has over {_MAX_CHARACTERS:,} characters; take a part of it")
    return text


def token_chunks(
    text: str, path: Path, tokenizer: Tokenizer, context: int, vocab: int, skip: int = 0
) -> list[list[int]]:
    """Cuts the text into chunks of `context` tokens, each with a BOS token if prompts get one.

    Leftover tokens make a shorter last chunk, which is dropped if it has no position to score
    after the first `skip`.
    """
    tokens = tokenizer.encode(text, str(path), add_special_tokens=False, most=8 * len(text))
    start = [t for t in tokenizer.opening if t == tokenizer.pretrained.bos_token_id][:1]
    step = context - len(start)
    cut = (start + tokens[first : first + step] for first in range(0, len(tokens), step))
    if not (chunks := [chunk for chunk in cut if len(chunk) > skip + 1]):
        raise StartupError(f"{path} is too short: it needs at least {skip + 2} tokens")
    if (highest := max(map(max, chunks))) >= vocab:
        raise StartupError(f"{path} has token {highest}, but the model has only {vocab} ids")
    return chunks
