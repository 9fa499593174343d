"""Moves a grammar past text that the prompt already holds."""

import re
from collections.abc import Iterator, Mapping

from llguidance import LLMatcher, LLTokenizer

_CHUNK = 256  # llguidance holds the GIL while it reads text, so it gets a little at a time.


class GivenText:
    """Feeds text to the matchers of one vocabulary.

    A grammar follows bytes, so it doesn't matter that the prompt splits the text into other tokens,
    or that the text stops within a word.
    """

    def __init__(self, vocabulary: LLTokenizer, markers: Mapping[str, int]) -> None:
        """`markers` are the tokens that a grammar can match only by their id."""
        self._vocabulary, self._markers = vocabulary, markers
        longest_first = sorted(markers, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def consume(self, matcher: LLMatcher, text: str) -> int:
        """Returns how many characters of `text` the grammar took."""
        taken = 0
        for piece in self._pieces(text):
            # Where the grammar expects no marker, as in a JSON string, its spelling is plain text.
            if piece in self._markers and matcher.try_consume_tokens([self._markers[piece]]):
                taken += len(piece)
                continue
            tokens = self._vocabulary.greedy_tokenize(piece)
            read = self._vocabulary.decode_bytes(tokens[: matcher.try_consume_tokens(tokens)])
            if read != piece.encode():
                return taken + len(read.decode(errors="ignore"))
            taken += len(piece)
        return taken

    def _pieces(self, text: str) -> Iterator[str]:
        for piece in self._splitter.split(text):
            yield from (piece[at : at + _CHUNK] for at in range(0, len(piece), _CHUNK))
