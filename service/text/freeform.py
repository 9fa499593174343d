"""Turns the JSON arguments of a call to a freeform tool back into the one text that it takes."""

import json
import re

_HEAD = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_LONGEST_HEAD = 128
# Whole characters of a JSON string. The first half of a surrogate pair waits for the second.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}(?:\\u\w{4}|(?=[^\\]|\\[^u])))*'
)


class FreeformInput:
    """Decodes `{"input": "…"}` as it arrives. The tool's grammar allows no other arguments."""

    def __init__(self) -> None:
        self._held, self._begun = "", False

    def add(self, arguments: str) -> str:
        self._held += arguments
        if not self._begun:
            if not (head := _HEAD.match(self._held, endpos=_LONGEST_HEAD)):
                return ""
            self._held, self._begun = self._held[head.end() :], True
        whole = _CHARACTERS.match(self._held)
        assert whole
        self._held = self._held[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False)).encode(errors="replace").decode()
