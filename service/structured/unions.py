"""Makes a tagged `oneOf` enforceable.

A grammar can offer alternatives, but can't check that only one of them matches. That holds by
itself when each alternative has its own value of a tag, and the tag is always written.
"""

from typing import Any

from tailrace.service.structured.schema_parts import resolve
from tailrace.service.text.conversation import Schema

_MAX_STEPS = 200_000  # For a whole schema, whose unions may share their alternatives.


class TaggedUnions:
    """Finds the tags of one prepared schema's unions."""

    def __init__(self, root: Schema) -> None:
        self._root, self._steps = root, _MAX_STEPS

    def require_tag(self, alternatives: list[Any]) -> bool:
        """Makes each alternative require its tag, and returns whether they have one.

        A tag with a default is optional in the schema, yet pydantic can't read a value without it.
        """
        groups = [self._objects(alternative) for alternative in alternatives]
        if not (groups and all(groups)):
            return False
        objects = [part for group in groups for part in group]
        tags = [name for name in objects[0]["properties"] if self._separates(name, groups)]
        if not tags:
            return False
        tag = max(tags, key=lambda name: all(name in part.get("required", ()) for part in objects))
        for part in objects:
            if tag not in part.get("required", ()):
                part["required"] = [*part.get("required", ()), tag]
        return True

    def _objects(self, alternative: Any) -> list[Schema]:
        """The objects of an alternative, which may be a union itself. Empty if it allows more."""
        objects, left = [], [alternative]
        while left:
            if not (isinstance(part := resolve(self._root, left.pop()), dict) and self._spend(1)):
                return []
            required = part.get("required", [])
            if part.get("type") == "object" and "properties" in part and isinstance(required, list):
                self._spend(len(required))
                objects.append(part)
            elif inner := part.get("oneOf") or part.get("anyOf"):
                self._spend(len(inner))
                left += inner
            else:
                return []
        return objects

    def _separates(self, name: str, groups: list[list[Schema]]) -> bool:
        owners: dict[object, int] = {}
        for number, group in enumerate(groups):
            for part in group:
                if not isinstance(tag := resolve(self._root, part["properties"].get(name)), dict):
                    return False
                values = [tag["const"]] if "const" in tag else tag.get("enum")
                if not (isinstance(values, list) and self._spend(1 + len(values))):
                    return False
                for value in values:
                    if isinstance(value, dict | list) or owners.setdefault(value, number) != number:
                        return False
        return True

    def _spend(self, steps: int) -> bool:
        self._steps -= steps
        return self._steps > 0
