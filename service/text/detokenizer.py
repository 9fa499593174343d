"""Turns a reply's tokens into text, piece by piece, holding back whatever may yet change."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The router runs without a tokenizer.
    from tailrace.service.text.tokenizer import Tokenizer

_BROKEN = "\ufffd"
_CONTEXT = 8  # Enough prompt tokens to reach the start of its last character.
_LONGEST_WAIT = 64  # Tokens to hold. Longer runs are no character, and cost more to decode.


class FixedTexts(dict[int, str]):
    """The text of each token that has the same wherever it stands, and "" for any other.

    A byte-level decoder only joins bytes, so that holds for its tokens of whole characters.
    """

    def __init__(self, tokenizer: "Tokenizer | None" = None) -> None:
        joins_bytes = tokenizer and type(tokenizer.backend.decoder).__name__ == "ByteLevel"
        self._tokenizer = tokenizer if joins_bytes else None

    def __missing__(self, token: int) -> str:
        tokenizer = self._tokenizer
        # Whether a special token shows is up to the request.
        text = tokenizer.decode([token], tokenizer.special) if tokenizer else ""
        return self.setdefault(token, "" if _BROKEN in text else text)


class Detokenizer:
    """Decodes a reply incrementally.

    A token's text depends on the token before it, and a character may span several tokens.
    tokenizers' `DecodeStream` does not serve: it can't flush a reply that ends inside a character,
    it raises on invalid byte-fallback sequences, and it holds invalid bytes without a limit.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        context: Sequence[int] = (),
        fixed: FixedTexts | None = None,
    ) -> None:
        """`context` is the prompt, if the reply continues its text."""
        self._decode, self._fixed = decode, FixedTexts() if fixed is None else fixed
        self._settled = list(context[-_CONTEXT:])
        # A tail that starts or ends inside a character would swallow the bytes that follow it.
        while _BROKEN in (text := decode(self._settled)):
            del self._settled[0]
        self._settled_length = len(text)
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        if not self._pending and (text := self._fixed[token]):
            self._settled, self._settled_length = [token], len(text)
            return text
        self._pending.append(token)
        text = self.rest()
        if (not text or text.endswith(_BROKEN)) and len(self._pending) < _LONGEST_WAIT:
            return ""
        if text:
            self._settled = self._pending
            self._settled_length = len(self._decode(self._settled))
        self._pending = []
        return text

    def rest(self) -> str:
        """The text of the tokens that are being held."""
        return self._decode(self._settled + self._pending)[self._settled_length :]


class StopFilter:
    """Ends the text before the first stop string, and never lets part of one through."""

    def __init__(self, stops: Sequence[str], inclusive: bool = False) -> None:
        """If `inclusive`, the text ends after the stop string instead."""
        self.inclusive, self.any = inclusive, bool(stops)
        self.stopped: str | None = None  # The stop string that ended the text.
        self._stops, self._openers = stops, frozenset(stop[0] for stop in stops)
        self._held = ""

    def __contains__(self, text: str) -> bool:
        """Whether `text`, give or take whitespace, is one of the stop strings."""
        return any(stop.strip() == text for stop in self._stops)

    def add(self, text: str, final: bool, armed: bool = True) -> str:
        """Returns the text that is safe to send. Stop strings that end in it count if `armed`."""
        seen, text = len(self._held), self._held + text
        if not final and self._openers.isdisjoint(text):  # As for most tokens.
            return text
        starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops)
        # The stop string that ends first wins, so how the text was split doesn't matter.
        found = [(at + len(stop), at, stop) for at, stop in starts if armed and at >= 0]
        if found:
            end, start, self.stopped = min(found)
            return text[: end if self.inclusive else start]
        safe = len(text)
        if not final:
            safe = min((partial_match(text, stop) for stop in self._stops), default=safe)
        self._held = text[safe:]
        return text[:safe]


def partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
