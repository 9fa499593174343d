"""Splits the schema of a tool's arguments into DSML parameters, each with a schema of its own.

A parameter holds a string as it is (`string="true"`), or any value as JSON (`string="false"`).
llguidance enforces a schema only on JSON, so a string is left bare only if its schema says no more
than a list or a length.
"""

import json
from dataclasses import dataclass
from typing import Any

from tailrace.service.structured.number_bounds import BOUNDS
from tailrace.service.structured.schema_parts import parts, resolve, target
from tailrace.service.text.conversation import Schema
from tailrace.service.text.tool_formats import DSML

_OF_A_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs"}
_OF_OTHER_TYPES = {
    *("properties", "patternProperties", "additionalProperties", "required"),
    *("minProperties", "maxProperties", "items", "prefixItems", "minItems", "maxItems"),
    *("multipleOf", *BOUNDS),
}
_MAX_BRANCHES = 64
# Each parameter takes a copy of the definitions that it refers to. This limits all the copies.
_MAX_COPIED_CHARACTERS = 1 << 16


@dataclass(frozen=True, slots=True)
class Lengths:
    """Every string with so many characters."""

    least: int
    most: int | None


@dataclass(frozen=True, slots=True)
class Parameter:
    """One argument, and the values that it may have in each of the two forms."""

    name: str
    required: bool
    bare: list[str | Lengths]
    as_json: Schema | None  # None if `bare` has every value.


def parameters_of(schema: Schema) -> list[Parameter] | None:
    """Takes a prepared schema. Returns None if only one JSON object can express it."""
    required, named = schema.get("required", []), schema.get("properties", {})
    possible = {name: part for name, part in named.items() if part not in (False, {"enum": []})}
    if (
        schema.keys() - _OF_A_PLAIN_OBJECT != {"x-guidance"}
        or schema.get("additionalProperties") is not False
        or not isinstance(required, list)
        or not all(isinstance(name, str) and name in possible for name in required)
        or any('"' in name or DSML in name for name in possible)
    ):
        return None
    parameters, copied = [], 0
    for name, part in possible.items():
        bare, is_all = _bare_strings(schema, part)
        as_json = None
        if not is_all:
            if (definitions := _definitions(schema, part)) is None:
                return None
            if (copied := copied + len(json.dumps(definitions))) > _MAX_COPIED_CHARACTERS:
                return None
            as_json = ({} if part is True else part) | {"$defs": definitions}
            as_json["x-guidance"] = schema["x-guidance"]
        parameters.append(Parameter(name, name in required, bare, as_json))
    return parameters


def _bare_strings(root: Schema, part: Any) -> tuple[list[str | Lengths], bool]:
    """All the strings that `part` allows, or else none. Also whether it allows nothing else."""
    bare: list[str | Lengths] = []
    branches, only_strings = [part], True
    for branch in branches:
        branch = {} if (branch := resolve(root, branch)) is True else branch
        if branch is False or len(branches) > _MAX_BRANCHES:
            return [], False
        if branch.keys() == {"anyOf"}:
            branches += branch["anyOf"]
            continue
        types = branch.get("type", ["string", "any other"])
        types = types if isinstance(types, list) else [types]
        keywords = branch.keys() - {"type", *_OF_OTHER_TYPES}
        listed = [branch["const"]] if "const" in branch else branch.get("enum")
        least, most = branch.get("minLength", 0), branch.get("maxLength")
        if "string" not in types:
            only_strings = False
        elif keywords in ({"const"}, {"enum"}) and isinstance(listed, list):
            bare += (strings := [value for value in listed if isinstance(value, str)])
            only_strings &= len(strings) == len(listed)
            if any(DSML in text for text in strings):
                return [], False
        elif keywords <= {"minLength", "maxLength"} and _is_range(least, most):
            bare.append(Lengths(least, most))
            only_strings &= types == ["string"]
        else:
            return [], False
    return bare, only_strings and bool(bare)


def _is_range(least: int, most: int | None) -> bool:
    return 0 <= least <= (2**31 if most is None else most)


def _definitions(root: Schema, part: Schema | bool) -> dict[str, Schema] | None:
    """Those that `part` needs, or None if it refers to the arguments as a whole."""
    found: dict[str, Schema] = {}
    left = [part] if isinstance(part, dict) else []
    while left:
        for inner in parts(left.pop()):
            if (reference := inner.get("$ref")) == "#":
                return None
            if reference and (name := reference.rpartition("/")[2]) not in found:
                found[name] = target(root, inner)
                left.append(found[name])
    return found
