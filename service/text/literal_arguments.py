"""Turns a call's arguments into JSON as they arrive, where a model writes them as literals.

Python's `(city='Oslo', days=[1, 2])` and Gemma's `{city:<|"|>Oslo<|"|>,days:[1,2]}` differ only in
their punctuation, so one reader takes both.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from tailrace.service.text.scanner import SPACES, Parsing, Scanner
from tailrace.service.text.tool_arguments import as_json, escaped
from tailrace.service.text.tool_formats import Literals

_CLOSERS = ("}", "]", ")")
_ESCAPE = re.compile(r"""\\(?:[\\'"/bfnrt]|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2})""")
_PARTIAL_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{0,3}|x[0-9a-fA-F]?)?")


@dataclass(slots=True)
class LiteralReader:
    """Reads the arguments of one call, from after their opening bracket."""

    scanner: Scanner
    syntax: Literals
    markers: tuple[str, ...]  # Outside a string, any of these ends the arguments.
    add: Callable[[str], None]  # Takes the JSON.

    def read(self) -> Parsing[bool]:
        """Returns False if the arguments never end. Their JSON then stays open."""
        scanner, closers, first = self.scanner, ["}"], True
        self.add("{")
        while closers:
            yield from scanner.skip(",")
            if (yield from scanner.take(*_CLOSERS)):
                self.add(closers.pop())
                first = False
                continue
            if not (yield from self._goes_on()):
                return False
            self.add("" if first else ", ")
            if closers[-1] == "}" and not (yield from self._key()):
                return False
            opener = yield from scanner.take("{", "[", "(")
            if first := bool(opener):
                self.add("{" if opener == "{" else "[")
                closers.append("}" if opener == "{" else "]")
            elif not (yield from self._value()):
                return False
        return True

    def _goes_on(self) -> Parsing[bool]:
        if (yield from self.scanner.peek(*self.markers)) in ("", *self.syntax.quotes):
            self.scanner.drop_partial(self.markers)
            return bool(self.scanner.text)
        return False

    def _key(self) -> Parsing[bool]:
        if quote := (yield from self.scanner.take(*self.syntax.quotes)):
            if not (yield from self._string(quote)):
                return False
        else:
            key = (yield from self._bare(":=,")).rstrip(SPACES)
            self.add(f'"{escaped(key)}' + '"' * bool(self.scanner.text))
        yield from self.scanner.skip()
        if not (yield from self.scanner.take(":", "=")):
            return False
        self.add(": ")
        yield from self.scanner.skip()
        return True

    def _value(self) -> Parsing[bool]:
        if quote := (yield from self.scanner.take(*self.syntax.quotes)):
            return (yield from self._string(quote))
        text = (yield from self._bare(",")).rstrip(SPACES)
        if not (yield from self.scanner.peek(",", *_CLOSERS)):
            self.add(text)
            return False
        self.add(as_json(text, set()))
        return True

    def _bare(self, ends: str) -> Parsing[str]:
        """Reads a word, a number or a constant."""
        text, stops = "", (*ends, *_CLOSERS, *self.markers)
        while (yield from self._goes_on()) and not (yield from self.scanner.peek(*stops)):
            text += self.scanner.pop(1)
        return text

    def _string(self, quote: str) -> Parsing[bool]:
        scanner, is_raw = self.scanner, quote in self.markers
        self.add('"')
        while True:
            if (yield from scanner.take(quote)):
                # LFM2.5 is shown its past calls with no escapes, so it may write 'it's'.
                space = "" if is_raw else (yield from scanner.skip())
                if is_raw or (yield from scanner.peek(",", ":", *_CLOSERS)) or not scanner.text:
                    self.add('"')
                    return True
                self.add(escaped(quote + space))
                continue
            scanner.drop_partial([quote])
            if not scanner.text:
                return False
            if scanner.text[0] == "\\" and not is_raw:
                yield from self._escape()
            else:
                self.add(escaped(scanner.pop_piece()))

    def _escape(self) -> Parsing[None]:
        scanner = self.scanner
        while _PARTIAL_ESCAPE.fullmatch(scanner.text):
            if scanner.final:
                scanner.text = ""
                return
            yield
        if found := _ESCAPE.match(scanner.text):
            self.add(scanner.pop(found.end()).replace("\\x", "\\u00").replace("\\'", "'"))
        else:  # As in Python, an unknown escape keeps its backslash.
            self.add(escaped(scanner.pop(1)))


def keywords(arguments: dict[str, object]) -> str:
    """Writes arguments as Python's keywords, with JSON for their values."""
    pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
    return ", ".join(pairs)
