"""Decodes JSON from clients, within limits on size and nesting.

The decoder holds the GIL, so a document is measured before it is decoded.
"""

import codecs
from typing import Any

import msgspec
import numpy

from tailrace.engine.errors import RequestError

MAX_DEPTH = 100
MAX_CONTAINERS = 200_000
MAX_KEYS = 300_000
MAX_VALUES = 2_000_000

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def load_json(data: bytes, param: str | None = None) -> Any:
    """Raises RequestError. `param` names the field that holds `data`, or is None for a body."""
    name = f"`{param}`" if param else "the body"
    # Drop escapes, keep only quotes and punctuation, then drop whatever lies between quotes.
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = numpy.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), numpy.uint8)
    structure = marks[~numpy.logical_xor.accumulate(marks == ord('"'))].tobytes()

    def check(count: int, limit: int, what: str) -> None:
        if count > limit:
            raise RequestError(f"{name} has {count} {what}, and the limit is {limit}", param)

    check(structure.count(b",") + 1, MAX_VALUES, "values")
    check(structure.count(b":"), MAX_KEYS, "keys")
    changes = structure.translate(_DEPTH_CHANGES, b'",:')
    check(len(changes) // 2, MAX_CONTAINERS, "arrays and objects")
    depths = numpy.frombuffer(changes, numpy.int8).cumsum()
    check(int(depths.max(initial=0)), MAX_DEPTH, "levels of nesting")
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"{name} is not valid JSON in UTF-8: {error}", param) from None
