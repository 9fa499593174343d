"""The fields of a QSRT package's JSON documents, with errors that name the file and the field."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from tailrace.engine.errors import PackageError
from tailrace.engine.packages.manifest import parse_json

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Fields:
    """A JSON object in the file at `path`. A key with dots reaches into nested objects.

    Fields that nothing asks for are ignored, since later builders add their own.
    """

    path: Path
    members: dict[str, Any]
    prefix: str = ""  # The object's own key.

    @classmethod
    def parse(cls, content: bytes, path: Path) -> Self:
        if not isinstance(members := parse_json(content, path), dict):
            raise PackageError(path, "it should hold a JSON object")
        return cls(path, members)

    def find(self, key: str) -> Any:
        """The value, or None if there is none."""
        value: Any = self.members
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def get(self, key: str, kind: type[_T]) -> _T:
        if type(value := self.find(key)) is not kind:
            raise self.fault(key, "" if value is None else ", which has the wrong type")
        return value

    def within(self, key: str) -> Self:
        return type(self)(self.path, self.get(key, dict), f"{self.prefix}{key}.")

    def only(self, key: str, *served: object) -> None:
        """Refuses any other value, as one that describes another format."""
        if not any(_same(self.find(key), value) for value in served):
            raise self.fault(key, f"; only {' or '.join(map(_shown, served))} is served")

    def agree(self, key: str, expected: object, other: str) -> None:
        """Refuses any value but the one that `other` has or implies."""
        if not _same(self.find(key), expected):
            raise self.fault(key, f", which disagrees with {_shown(expected)} in {other}")

    def fault(self, key: str, why: str) -> PackageError:
        found = "missing" if (value := self.find(key)) is None else _shown(value)
        return PackageError(self.path, f"its `{self.prefix}{key}` is {found}{why}")


def _same(one: object, other: object) -> bool:
    return type(one) is type(other) and one == other  # In Python, True equals 1.


def _shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 100 else f"{text[:100]}..."
