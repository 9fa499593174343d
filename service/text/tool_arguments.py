"""Converts a tool argument that a model wrote as bare text to JSON, by the tool's schema."""

import json
from typing import Any

from tailrace.engine.errors import RequestError
from tailrace.service.bounded_json import load_json
from tailrace.service.text.conversation import Schema

_TYPES = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Some templates write Python's literals.
_PYTHON = {"True": "true", "False": "false", "None": "null"}


def names_of(parameters: Schema) -> set[str]:
    """The names of the arguments that the schema lists."""
    properties = parameters.get("properties")
    return set(properties) if isinstance(properties, dict) else set()


def types_of(parameters: Schema, name: str) -> set[str]:
    """The JSON types that the schema allows for argument `name`, or none if it doesn't say.

    The schema comes from a client, so any part of it may be malformed.
    """
    found: set[str] = set()
    left, seen = [_within(parameters, "properties", name)], set()
    while left:
        if not isinstance(node := left.pop(), dict) or id(node) in seen:
            continue
        seen.add(id(node))
        found |= {"number" if kind == "integer" else str(kind) for kind in _listed(node, "type")}
        found |= {_TYPES[type(value)] for value in _listed(node, "enum")}
        found |= {_TYPES[type(node["const"])]} if "const" in node else set()
        left += [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(node, key)]
        if isinstance(path := node.get("$ref"), str):
            left.append(_within(parameters, *path.split("/")[1:]))
    return found


def as_json(text: str, types: set[str], said_to_be_json: bool = False) -> str:
    """Encodes an argument's text as JSON.

    The text becomes a string if it is not valid JSON, or if `types` allows a string but not the
    type that the text parses as. Quotes around it are part of it, unless it is `said_to_be_json`.
    """
    bare = text.strip(" \n\r\t\ufeff")
    bare = _PYTHON.get(bare, bare)
    try:
        kind = _TYPES[type(load_json(bare.encode(errors="replace")))]
    except RequestError:
        return json.dumps(text, ensure_ascii=False)
    if not said_to_be_json and (kind == "string" or ("string" in types and kind not in types)):
        return json.dumps(text, ensure_ascii=False)
    return bare


def escaped(text: str) -> str:
    """`text` as it is written inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _within(node: Any, *keys: str) -> Any:
    for key in keys:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def _listed(node: Schema, key: str) -> list[Any]:
    value = node.get(key, [])
    return value if isinstance(value, list) else [value]
