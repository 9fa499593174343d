"""Prepares a client's JSON schema for llguidance, and refuses one that is too costly to compile.

This needs no compiler. What only llguidance can judge, such as a pattern, is left to
`schema_relaxation.py`.
"""

from collections.abc import Sized
from typing import Any

from tailrace.engine.errors import RequestError
from tailrace.service.structured.number_bounds import (
    BOUNDS,
    has_small_divisor,
    is_exact,
    narrow_bounds,
)
from tailrace.service.structured.references import REFERENCES, find_targets
from tailrace.service.structured.schema_parts import (
    BY_NAME,
    ONE,
    SEVERAL,
    define,
    parts,
    resolve,
    strings_of,
)
from tailrace.service.structured.unions import TaggedUnions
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
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_UNREACHABLE_COUNT = 2**31  # No reply is this long.
_PLAIN = {"type", "const", "enum", "required", "pattern", "multipleOf", *BOUNDS, *_COUNTS}
# Keywords that no grammar enforces, with the values under which they demand nothing.
_UNENFORCEABLE: dict[str, tuple[object, ...]] = {
    "uniqueItems": (False,),
    "not": (False,),
    "contains": (),
    "if": (),
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "unevaluatedItems": (True, {}),
    "unevaluatedProperties": (True, {}),
}
_COMBINERS = {*REFERENCES, "allOf", "anyOf", "oneOf", "if", "dependencies", "dependentSchemas"}
_OPENS_PROPERTIES = {
    *("patternProperties", "propertyNames", "unevaluatedProperties", "minProperties"),
    *("const", "enum", "allOf", "anyOf", "oneOf", *REFERENCES),
}
_TYPES = ["null", "boolean", "number", "string", "array", "object"]
_TYPE_OF = dict(zip((type(None), bool, float, str, list, dict), _TYPES, strict=True))
_TYPE_OF[int] = "integer"
# The formats that llguidance knows. Any other is only an annotation.
_FORMATS = (
    *("date-time", "date", "time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
_UUID = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"


def prepare_schema(schema: Schema, param: str, lenient: bool = False) -> Schema:
    """Checks a schema's size and adapts it for llguidance.

    With `lenient`, keywords that can't be enforced are skipped. Without, they raise RequestError.
    """
    _check_size(schema, param)
    options = {"whitespace_pattern": SPACE, "lenient": lenient}
    return _Translator(schema, param, lenient).translate() | {"x-guidance": options}


def arguments_schema(function: Tool) -> Schema:
    """The prepared schema of a tool's arguments. It is lenient unless the tool is `strict`."""
    given = {key: value for key, value in (function.parameters or {}).items() if value is not None}
    types = given.pop("type", "object")
    if "object" not in (types if isinstance(types, list) else [types]):
        raise RequestError(f"the parameters of {function.name!r} must be an object", "tools")
    schema: Schema = {"type": "object", "properties": {}} | given
    if not schema.keys() & {"additionalProperties", *_OPENS_PROPERTIES}:
        # Allow only the parameters that the schema names.
        schema["additionalProperties"] = False
        named, required = schema["properties"], schema.get("required")
        if isinstance(named, dict) and isinstance(required, list):
            more = (name for name in required if isinstance(name, str) and name not in named)
            schema["properties"] = named | dict.fromkeys(more, True)
    return prepare_schema(schema, "tools", lenient=not function.strict)


class _Translator:
    """Copies a schema of any draft into the form of `schema_parts.py`, without its annotations."""

    def __init__(self, schema: Schema, param: str, lenient: bool) -> None:
        self._param, self._lenient = param, lenient
        self._root: Schema = {}
        self._targets = find_targets(schema)
        self._referred_to = {id(target) for target in self._targets.values()}
        self._references: dict[int, Any] = {id(schema): {"$ref": "#"}}
        self._left = [(schema, self._root)]  # Not recursion, since references form long chains.
        self._names_left = _MAX_LENGTHS["properties"][1]

    def translate(self) -> Schema:
        while self._left:
            self._fill(*self._left.pop())
        unions = TaggedUnions(self._root)
        for part in list(parts(self._root)):
            if "propertyNames" in part and not self._restrict_names(part):
                self._skip("propertyNames", "only a list, a pattern or a length of names can be")
            if "oneOf" in part:
                self._rewrite_union(part, unions.require_tag(part["oneOf"]))
            if self._lenient and "$ref" in part and resolve(self._root, part).keys() == {"$ref"}:
                del part["$ref"]  # A cycle of references, which would be a dead end.
        return self._root

    def _skip(self, keyword: str, cause: str) -> None:
        if not self._lenient:
            message = f"`{keyword}` in `{self._param}` can't be enforced: {cause}"
            way_out = "set `strict` to false"
            if self._param not in ("response_format", "tools"):  # No other field has `strict`.
                way_out = "send the schema in `response_format`, which skips what it can't enforce"
            raise RequestError(f"{message}. Remove it, or {way_out}", self._param)

    def _copy(self, given: object, keyword: str) -> Any:
        """Returns the translation of a part, which is filled in later."""
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            self._skip(keyword, "a schema must be an object or a boolean")
            return True
        if given.get("not") in (True, {}):
            return False
        if id(given) not in self._references:
            copy: Schema = {}
            self._left.append((given, copy))
            if id(given) not in self._referred_to:
                return copy
            self._references[id(given)] = define(self._root, copy)
        return dict(self._references[id(given)])

    def _fill(self, given: Schema, part: Schema) -> None:
        for key, value in _in_latest_draft(given).items():
            if key in REFERENCES:
                self._refer(part, key, self._targets.get((id(given), key)))
            elif key in ONE:
                part[key] = self._copy(value, key)
            elif key in SEVERAL and isinstance(value, list):
                part[key] = [self._copy(inner, key) for inner in value]
            elif key in BY_NAME and isinstance(value, dict):
                part[key] = {name: self._copy(inner, key) for name, inner in value.items()}
            elif key in SEVERAL or key in BY_NAME:
                self._skip(key, f"it must be {'an array' if key in SEVERAL else 'an object'}")
            elif key in _UNENFORCEABLE and value not in _UNENFORCEABLE[key]:
                self._skip(key, "a grammar can't express it")
            elif key in ("const", "enum") and not is_exact(value):
                self._skip(key, "it has an integer that a 64-bit float can't hold exactly")
                listed = value if key == "enum" and isinstance(value, list) else [value]
                part.setdefault("type", sorted({_TYPE_OF[type(each)] for each in listed}))
            elif key == "multipleOf" and not has_small_divisor(given):
                self._skip(key, "it has too many digits")
            elif key in _COUNTS and type(value) in (int, float) and value % 1 == 0:
                if key.startswith("min") or value < _UNREACHABLE_COUNT:
                    part[key] = int(value)
            elif key in _PLAIN or (key == "format" and value in _FORMATS):
                part[key] = value
        if self._lenient and isinstance(part.get("required"), list):
            for name, inner in part.get("properties", {}).items():
                if inner is False and name in part["required"]:  # No object would be valid.
                    part["properties"][name] = True
        if not narrow_bounds(part):
            for key in filter(part.__contains__, BOUNDS):
                self._skip(key, "no 64-bit float within ±2^63 lies between the bounds")
                del part[key]

    def _refer(self, part: Schema, keyword: str, target: Schema | bool | None) -> None:
        if target is None:
            self._skip(keyword, "it must point to a part of the same schema")
        elif (reference := self._copy(target, keyword)) is False:
            part["enum"] = []
        elif reference is not True:
            part.update(reference)

    def _rewrite_union(self, part: Schema, tagged: bool) -> None:
        if (tagged or self._lenient) and "anyOf" not in part:
            entries = [("anyOf" if key == "oneOf" else key, value) for key, value in part.items()]
        else:
            # llguidance proves some unions disjoint, but follows their references only if it has
            # met another keyword first.
            entries = [("type", _TYPES), *part.items()]
        part.clear()
        part.update(entries)

    def _restrict_names(self, part: Schema) -> bool:
        """Rewrites `propertyNames` in keywords that llguidance has, if it can."""
        names = resolve(self._root, part.pop("propertyNames"))
        if isinstance(names, bool):
            names = {} if names else {"enum": []}
        if names.get("type", "string") != "string":
            return False
        if not (keywords := names.keys() - {"type"}):
            return True
        if part.get("patternProperties"):
            return False
        named, patterns = part.get("properties", {}), {}
        value = define(self._root, part.get("additionalProperties", True))
        if keywords in ({"enum"}, {"const"}) and (listed := strings_of(names)) is not None:
            if len(listed) > min(self._names_left, _MAX_LENGTHS["properties"][0]):
                self._names_left = 0
                return False
            self._names_left -= len(listed)
            named = {name: named.get(name, value) for name in listed}
        elif named or (pattern := _pattern_of(names, keywords)) is None:
            return False
        else:
            patterns = {pattern: value}
        # llguidance reads these together only if no `$ref` or union stands between them.
        closed = {"properties": named, "patternProperties": patterns, "additionalProperties": False}
        for key, inner in closed.items():
            part.pop(key, None)
            part[key] = inner
        return True


def _pattern_of(names: Schema, keywords: set[str]) -> str | None:
    if keywords - {"format"} == {"pattern"} and isinstance(names["pattern"], str):
        return names["pattern"]
    if keywords <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return _UUID if keywords == {"format"} and names["format"] == "uuid" else None


def _in_latest_draft(given: Schema) -> Schema:
    """One part's keywords, under the names that llguidance enforces and without null values."""
    names = {}
    if isinstance(given.get("items"), list):
        names = {"items": "prefixItems", "additionalItems": "items"}
    if not given.keys() & _COMBINERS:
        # With no other schema beside it, whatever this part doesn't evaluate is additional.
        names["unevaluatedProperties"] = "additionalProperties"
        names["unevaluatedItems"] = "unevaluatedItems" if "contains" in given else "items"
    part: Schema = {}
    for key, value in given.items():
        if value is not None or key == "const":
            name = names.get(key, key)
            if name not in part or not key.startswith("unevaluated"):
                part[name] = value
    return part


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
