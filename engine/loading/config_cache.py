"""transformers' config of a model, with its attributes remembered from one start to the next.

Importing a config class takes a second: transformers scans the source of all its models, and most
config modules import much of torch.distributed. The cache has at most 256 small files, each with a
checksum. One that is missing, damaged or another config's only costs that second.
"""

import contextlib
import copy
import functools
import hashlib
import inspect
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
import transformers

from tailrace.engine.errors import StartupError

_FORMAT = 2


class _Attributes(NamedTuple):
    """All the public names that a config has."""

    literals: dict[str, Any]
    dtypes: dict[str, str]
    others: list[str]  # Methods, properties and nested objects.


class CachedConfig:
    """Has the attributes of transformers' config, which it builds only for those it can't keep."""

    def __init__(self, model_type: str, fields: dict[str, Any], use_cache: bool) -> None:
        """Raises whatever transformers does for invalid `fields`, which are never cached."""
        self._model_type, self._fields = model_type, fields
        installed = transformers.__version__, os.stat(transformers.__file__).st_mtime_ns
        key = hashlib.sha256(ascii((_FORMAT, installed, model_type, fields)).encode()).digest()
        if not (attributes := _read(key) if use_cache else None):
            attributes = _attributes_of(self.original)
            if use_cache:
                _write(key, attributes)
        self._others = attributes.others
        vars(self).update(attributes.literals)
        vars(self).update({name: getattr(torch, kind) for name, kind in attributes.dtypes.items()})

    @functools.cached_property
    def original(self) -> Any:
        """transformers' own object, for its functions that take one."""
        if self._model_type not in transformers.CONFIG_MAPPING:
            raise StartupError(
                f"transformers {transformers.__version__} can't read a {self._model_type} config; "
                "upgrade it"
            )
        return transformers.AutoConfig.for_model(self._model_type, **copy.deepcopy(self._fields))

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_others", ()):
            raise AttributeError(f"the config has no attribute {name!r}")
        return getattr(self.original, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy is transformers' own object, whose methods see any changes that are made to it."""
        return copy.deepcopy(self.original, memo)


def _attributes_of(config: Any) -> _Attributes:
    found, aliases = _Attributes({}, {}, []), config.attribute_map
    for name in {*dir(config), *aliases} - {"original"}:
        if name.startswith("_") or not _has(config, stored := aliases.get(name, name)):
            continue
        # A property is not run, since some log that they are deprecated.
        value = inspect.getattr_static(config, stored)
        if stored in (getattr(config, "per_layer_attributes", None) or ()):  # Reading one raises.
            found.others.append(name)
        elif isinstance(value, torch.dtype):
            found.dtypes[name] = str(value).removeprefix("torch.")
        elif _is_literal(value):
            found.literals[name] = value
        else:
            found.others.append(name)
    return found


def _has(config: Any, name: str) -> bool:
    return name in vars(config) or hasattr(type(config), name)


def _is_literal(value: object) -> bool:
    """Whether JSON keeps it as it is, which rules out tuples and keys that are not text."""
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError):
        return False


def _path(key: bytes) -> Path:
    return huggingface_hub.cached_assets_path("tailrace", "configs") / key[:1].hex()


def _checksum(key: bytes, content: bytes) -> bytes:
    return hashlib.sha256(key + content).hexdigest().encode()


def _read(key: bytes) -> _Attributes | None:
    try:
        checksum, _, content = _path(key).read_bytes().partition(b"\n")
    except (OSError, ValueError):
        return None
    if checksum != _checksum(key, content):
        return None
    return _Attributes(*json.loads(content))


def _write(key: bytes, attributes: _Attributes) -> None:
    content = json.dumps(attributes).encode()
    with contextlib.suppress(OSError, ValueError):  # The cache may be read-only, or not a folder.
        _path(key).write_bytes(_checksum(key, content) + b"\n" + content)
