"""Finds what a JSON schema's references point to."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urljoin

from tailrace.service.text.conversation import Schema

# A dynamic reference is read as a plain one, which it is unless another document extends this one.
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")

_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
_ROOT = "https://schema.invalid/"  # Only a base for relative addresses. Nothing is ever fetched.
_MAX_ADDRESS = 2048


def find_targets(schema: Schema) -> dict[tuple[int, str], Schema | bool]:
    """Maps the `id()` of each part that refers to another, and its keyword, to that other part.

    References that lead outside the schema, or to nothing, are left out.
    """
    named: dict[str, Schema] = {_ROOT: schema}
    parts = list(_parts(schema, named))
    targets = {}
    for part, base in parts:
        for keyword in REFERENCES:
            if isinstance(reference := part.get(keyword), str):
                target = _look_up(_join(base, reference), named)
                if isinstance(target, dict | bool):
                    targets[id(part), keyword] = target
    return targets


def _parts(schema: Schema, named: dict[str, Schema]) -> Iterator[tuple[Schema, str]]:
    """Yields each part with its base address, and adds to `named` those that have an address."""
    id_keyword = "id" if "draft-04" in str(schema.get("$schema")) else "$id"
    left: list[tuple[object, str]] = [(schema, _ROOT)]
    while left:
        part, base = left.pop()
        if isinstance(part, list):
            left += ((item, base) for item in part if isinstance(item, dict))
        if not isinstance(part, dict):
            continue
        if isinstance(name := part.get(id_keyword), str):
            address = _join(base, name)
            named.setdefault(address.removesuffix("#"), part)
            base = address.partition("#")[0]
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(name := part.get(keyword), str):
                named.setdefault(f"{base}#{name}", part)
        yield part, base
        for keyword, value in part.items():
            if keyword in _BY_NAME and isinstance(value, dict):
                left.append((list(value.values()), base))
            elif keyword not in _DATA and isinstance(value, dict | list):
                left.append((value, base))


def _join(base: str, reference: str) -> str:
    if reference.startswith("#"):  # urljoin would lose a base such as `urn:name`.
        return base + reference
    try:
        return urljoin(base, reference[:_MAX_ADDRESS])[:_MAX_ADDRESS]
    except ValueError:
        return reference[:_MAX_ADDRESS]


def _look_up(address: str, named: dict[str, Schema]) -> object:
    document, _, pointer = address.partition("#")
    if address in named or pointer[:1] not in ("", "/"):
        return named.get(address)
    part: Any = named.get(document)
    for step in unquote(pointer).split("/")[1:]:
        try:
            name = step.replace("~1", "/").replace("~0", "~")
            part = part[int(name) if isinstance(part, list) else name]
        except (LookupError, TypeError, ValueError):
            return None
    return part
