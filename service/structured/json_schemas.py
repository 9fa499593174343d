"""Readies a client's JSON schema for llguidance, and refuses one that would cost too much."""

import re
from collections.abc import Sized
from typing import Any

from tailrace.engine.errors import RequestError
from tailrace.service.text.conversation import Schema, Tool

LONGEST_REGEX = 8192
SPACE = r"[\x20\x0A\x0D\x09]{1,16}"  # Bounded, or a model could pad its JSON for ever.

_MOST_OBJECTS = 20_000
# Each, and in a whole schema. Compiling takes time that grows faster than they do.
_LONGEST = {
    "properties": (1000, 10_000),
    "required": (1000, 10_000),
    "prefixItems": (1000, 10_000),
    "patternProperties": (64, 256),
    "pattern": (LONGEST_REGEX, 16 * LONGEST_REGEX),
}
_LARGEST_BOUND = 10**15  # llguidance fails on the limits of 64-bit types.
_BEYOND_RUST = re.compile(r"\(\?<?[=!]|\\[1-9]")  # Lookaround and backreferences.
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
_OPENS_PROPERTIES = {"patternProperties", "$ref", "allOf", "anyOf", "oneOf", "minProperties"}


def prepared(schema: Schema, param: str, lenient: bool = False) -> Schema:
    """With `lenient`, what can't be enforced is skipped."""
    _check_size(schema, param)
    options = {"whitespace_pattern": SPACE, "lenient": lenient, "coerce_one_of": lenient}
    return dict(_tamed(schema, lenient), **{"x-guidance": options})


def arguments_of(function: Tool) -> Schema:
    given = {key: value for key, value in (function.parameters or {}).items() if value is not None}
    schema: Schema = {"type": "object", "properties": {}} | given
    if schema["type"] != "object":
        raise RequestError(f"the parameters of {function.name!r} must be an object", "tools")
    if not schema.keys() & _OPENS_PROPERTIES:
        schema.setdefault("additionalProperties", False)  # A function takes only what it names.
    return prepared(schema, "tools", lenient=not function.strict)


def _tamed(node: Any, lenient: bool) -> Any:
    if isinstance(node, list):
        return [_tamed(item, lenient) for item in node]
    if not isinstance(node, dict):
        return node
    tamed = {}
    for key, value in node.items():
        if key in _DATA:
            tamed[key] = value
        elif key in _BY_NAME and isinstance(value, dict):
            tamed[key] = {name: _tamed(schema, lenient) for name, schema in value.items()}
        elif key in ("maximum", "exclusiveMaximum") and isinstance(value, int | float):
            tamed[key] = min(value, _LARGEST_BOUND)
        elif key in ("minimum", "exclusiveMinimum") and isinstance(value, int | float):
            tamed[key] = max(value, -_LARGEST_BOUND)
        elif value is not None and not (
            lenient and key == "pattern" and _BEYOND_RUST.search(str(value))
        ):
            tamed[key] = _tamed(value, lenient)
    return tamed


def _check_size(schema: Schema, param: str) -> None:
    left: list[object] = [schema]
    objects, totals = 0, dict.fromkeys(_LONGEST, 0)
    while left:
        if isinstance(node := left.pop(), list):
            left += node
        if not isinstance(node, dict):
            continue
        left += node.values()
        if (objects := objects + 1) > _MOST_OBJECTS:
            raise RequestError(f"the schema has over {_MOST_OBJECTS} objects", param)
        for key, (each, in_all) in _LONGEST.items():
            length = len(value) if isinstance(value := node.get(key), Sized) else 0
            totals[key] += length
            if length > each or totals[key] > in_all:
                message = f"a `{key}` is too long: the limit is {each}, and {in_all} in all"
                raise RequestError(message, param)
