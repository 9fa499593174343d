"""Reads a text that arrives in pieces. A step that needs more text yields until it has come."""

import re
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")
# A parsing step, which yields to wait for more text and finally returns a T.
Parsing = Generator[None, None, T]

SPACES = " \n\r\t"
# One character that may begin a tag, end a string or matter to JSON's nesting, or a run of others.
_PIECE = re.compile(r"""[^"'\\{}\[\]<\n]+|.""", re.DOTALL)


@dataclass(slots=True)
class Scanner:
    """The part of a reply that has come and is not yet read."""

    text: str = ""
    final: bool = False  # No more text will come.
    cut: bool = False  # The token limit ended the reply, so the model may have had more to write.

    def pop(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def pop_piece(self) -> str:
        piece = _PIECE.match(self.text)
        return self.pop(piece.end() if piece else 0)

    def unread(self, text: str) -> None:
        self.text = text + self.text

    def drop_partial(self, markers: Iterable[str]) -> None:
        """Discards the remaining text if the reply ended partway through one of `markers`."""
        if self.final and any(m != self.text and m.startswith(self.text) for m in markers):
            self.text = ""

    def more(self) -> Parsing[bool]:
        """Waits until there is text to read. Returns False at the end of the reply."""
        while not (self.text or self.final):
            yield
        return bool(self.text)

    def peek(self, *options: str) -> Parsing[str]:
        """Returns the first option that the text starts with, or "" if there is none."""
        for option in options:
            while not self.final and self.text != option and option.startswith(self.text):
                yield
            if self.text.startswith(option):
                return option
        return ""

    def take(self, *options: str) -> Parsing[str]:
        """Like `peek`, and consumes the option."""
        return self.pop(len((yield from self.peek(*options))))

    def skip(self, *fillers: str) -> Parsing[str]:
        """Consumes and returns any run of whitespace and `fillers`."""
        skipped = ""
        while taken := (yield from self.take(*fillers, *SPACES)):
            skipped += taken
        return skipped

    def first_of(self, *options: str) -> Parsing[str]:
        """Looks ahead for the option that comes first. Returns "" if the reply has none."""
        pattern, searched = re.compile("|".join(map(re.escape, options))), 0
        while not (found := pattern.search(self.text, searched)) and not self.final:
            searched = max(0, len(self.text) - max(map(len, options)))
            yield
        return found[0] if found else ""
