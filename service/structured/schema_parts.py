"""The form of a prepared schema: the keywords that llguidance enforces, and one table of parts."""

from collections.abc import Iterator
from typing import Any

from tailrace.service.text.conversation import Schema

# Keywords whose value is one schema, a list of schemas, or schemas by name.
ONE = ("items", "additionalProperties", "propertyNames")
SEVERAL = ("allOf", "anyOf", "oneOf", "prefixItems")
BY_NAME = ("properties", "patternProperties")

_TABLE = "#/$defs/"
_MAX_ALIASES = 32


def parts(root: Schema) -> Iterator[Schema]:
    """Every part of a prepared schema, each before those inside it."""
    found: list[Any] = [root, *root.get("$defs", {}).values()]
    for part in found:
        if isinstance(part, dict):
            yield part
            found += (part[key] for key in ONE if key in part)
            found += (inner for key in SEVERAL for inner in part.get(key, ()))
            found += (inner for key in BY_NAME for inner in part.get(key, {}).values())


def define(root: Schema, part: Schema | bool) -> Schema | bool:
    """Returns a stand-in for `part` that stays small however often it is repeated."""
    if isinstance(part, bool):
        return part
    table = root.setdefault("$defs", {})
    table[name := str(len(table))] = part
    return {"$ref": _TABLE + name}


def target(root: Schema, part: Schema) -> Schema:
    """What the `$ref` of `part` points to."""
    return root if part["$ref"] == "#" else root["$defs"][part["$ref"].removeprefix(_TABLE)]


def resolve(root: Schema, part: Any) -> Any:
    """Follows parts that are nothing but a reference. It gives up on a long chain, or a cycle."""
    for _ in range(_MAX_ALIASES):
        if not isinstance(part, dict) or part.keys() - {"$defs"} != {"$ref"}:
            break
        part = target(root, part)
    return part


def strings_of(part: Schema) -> list[str] | None:
    """The strings that `part` lists with `const` or `enum`, if it lists only strings."""
    values = [part["const"]] if "const" in part else part.get("enum")
    listed = isinstance(values, list) and all(isinstance(value, str) for value in values)
    return values if listed else None
