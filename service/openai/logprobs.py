"""Formats the engine's logprobs in the JSON shapes of OpenAI and vLLM."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec import Raw, json

from tailrace.engine.plan import Score
from tailrace.service.openai.replies import Logprob, TextLogprobs
from tailrace.service.text.detokenizer import Detokenizer

if TYPE_CHECKING:  # The router runs without a tokenizer.
    from tailrace.service.text.tokenizer import Tokenizer

_NULL = Raw(b"null")


def _name(tokenizer: "Tokenizer", token: int) -> str:
    """A token's text. One that holds part of a character is spelled as bytes, as OpenAI does."""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _top(score: Score, count: int | None = None) -> Iterator[tuple[int, float]]:
    return zip(score.top_tokens[:count], score.top_logprobs, strict=False)


def chat_entry(tokenizer: "Tokenizer", token: int, score: Score) -> Raw:
    def entry(token: int, logprob: float) -> Logprob:
        return Logprob(_name(tokenizer, token), logprob, list(tokenizer.token_bytes(token)))

    chosen = entry(token, score.logprob)
    chosen.top_logprobs = [entry(*pair) for pair in _top(score)]
    return Raw(json.encode(chosen))


def add_text_entry(
    logprobs: TextLogprobs, tokenizer: "Tokenizer", token: int, score: Score | None, top: int
) -> None:
    """Appends a token to every list but `text_offset`. A prompt's first token has no score."""
    logprobs.tokens.append(_name(tokenizer, token))
    logprobs.token_logprobs.append(score.logprob if score else None)
    by_name: dict[str, float] = {}
    for other, logprob in (*_top(score, top), (token, score.logprob)) if score else ():
        by_name.setdefault(_name(tokenizer, other), logprob)
    logprobs.top_logprobs.append(Raw(json.encode(by_name)) if score else _NULL)


def prompt_entries(
    tokenizer: "Tokenizer", prompt: Sequence[int], scores: Sequence[Score], top: int
) -> list[Raw]:
    """vLLM's `prompt_logprobs`: for each position, the prompt's token and the top tokens, by id."""
    entries = [_NULL]
    for token, score in zip(prompt[1:], scores, strict=True):
        ranked = {other: (value, rank) for rank, (other, value) in enumerate(_top(score, top), 1)}
        entry = {
            other: {"logprob": logprob, "rank": rank, "decoded_token": _name(tokenizer, other)}
            for other, (logprob, rank) in ({token: (score.logprob, score.rank)} | ranked).items()
        }
        entries.append(Raw(json.encode(entry)))
    return entries


def prompt_offsets(tokenizer: "Tokenizer", prompt: Sequence[int], text: str) -> list[int]:
    """Where each prompt token starts in `text`.

    Tokenizing may have added a special token or a leading space that `text` lacks.
    """
    detokenizer, offsets, at = Detokenizer(tokenizer.decode), [], 0
    for token in prompt:
        offsets.append(at)
        piece = detokenizer.add(token)
        at += next((len(p) for p in (piece, piece[1:]) if text.startswith(p, at)), 0)
    return offsets
