"""Prepares a client's JSON schema for llguidance, and refuses one that is too costly to compile."""

import re
from collections.abc import Sized
from typing import Any

from tailrace.engine.errors import RequestError
from tailrace.service.text.conversation import Schema, Tool

MAX_REGEX_CHARACTERS = 8192
SPACE = r"[\x20\x0A\x0D\x09]{1,16}"  # Bounded, or a model could pad its JSON for ever.

_MAX_OBJECTS = 20_000
# By keyword: the longest single value, and the total length over a whole schema. Compile time grows
# faster than linearly with these lengths.
_MAX_LENGTHS = {
    "properties": (1000, 10_000),
    "required": (1000, 10_000),
    "prefixItems": (1000, 10_000),
    "patternProperties": (64, 256),
    "pattern": (MAX_REGEX_CHARACTERS, 16 * MAX_REGEX_CHARACTERS),
}
_MAX_BOUND = 10**15  # llguidance fails on bounds at the limits of 64-bit types.
# Rust's regex syntax has no lookaround or backreferences.
_UNSUPPORTED_REGEX = re.compile(r"\(\?<?[=!]|\\[1-9]")
# Keywords whose values map names to schemas, and keywords whose values are data, not schemas.
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
_OPENS_PROPERTIES = {"patternProperties", "$ref", "allOf", "anyOf", "oneOf", "minProperties"}


def prepare_schema(schema: Schema, param: str, lenient: bool = False) -> Schema:
    """Checks a schema's size and adapts it for llguidance.

    With `lenient`, keywords that can't be enforced are skipped.
    """
    _check_size(schema, param)
    options = {"whitespace_pattern": SPACE, "lenient": lenient, "coerce_one_of": lenient}
    return dict(_sanitize(schema, lenient), **{"x-guidance": options})


def arguments_schema(function: Tool) -> Schema:
    """The prepared schema of a tool's arguments. It is lenient unless the tool is `strict`."""
    given = {key: value for key, value in (function.parameters or {}).items() if value is not None}
    schema: Schema = {"type": "object", "properties": {}} | given
    if schema["type"] != "object":
        raise RequestError(f"the parameters of {function.name!r} must be an object", "tools")
    if not schema.keys() & _OPENS_PROPERTIES:
        # Allow only the parameters that the schema names.
        schema.setdefault("additionalProperties", False)
    return prepare_schema(schema, "tools", lenient=not function.strict)


def _sanitize(node: Any, lenient: bool) -> Any:
    """Copies a schema without what llguidance fails on.

    Numeric bounds are clamped and null keywords are dropped. With `lenient`, so are patterns that
    Rust's regex syntax can't express.
    """
    if isinstance(node, list):
        return [_sanitize(item, lenient) for item in node]
    if not isinstance(node, dict):
        return node
    sanitized = {}
    for key, value in node.items():
        if key in _DATA:
            sanitized[key] = value
        elif key in _BY_NAME and isinstance(value, dict):
            sanitized[key] = {name: _sanitize(schema, lenient) for name, schema in value.items()}
        elif key in ("maximum", "exclusiveMaximum") and isinstance(value, int | float):
            sanitized[key] = min(value, _MAX_BOUND)
        elif key in ("minimum", "exclusiveMinimum") and isinstance(value, int | float):
            sanitized[key] = max(value, -_MAX_BOUND)
        elif value is not None and not (
            lenient and key == "pattern" and _UNSUPPORTED_REGEX.search(str(value))
        ):
            sanitized[key] = _sanitize(value, lenient)
    return sanitized


def _check_size(schema: Schema, param: str) -> None:
    left: list[object] = [schema]
    objects, totals = 0, dict.fromkeys(_MAX_LENGTHS, 0)
    while left:
        if isinstance(node := left.pop(), list):
            left += node
        if not isinstance(node, dict):
            continue
        left += node.values()
        if (objects := objects + 1) > _MAX_OBJECTS:
            raise RequestError(f"the schema has over {_MAX_OBJECTS} objects", param)
        for key, (each, in_all) in _MAX_LENGTHS.items():
            length = len(value) if isinstance(value := node.get(key), Sized) else 0
            totals[key] += length
            if length > each or totals[key] > in_all:
                message = f"a `{key}` is too long: the limit is {each}, and {in_all} in all"
                raise RequestError(message, param)
