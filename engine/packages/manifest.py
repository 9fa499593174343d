"""Parses and validates a package's manifest, whose JSON keys are the field names here."""

import dataclasses
import hashlib
import json
import math
import re
from dataclasses import dataclass
from typing import Any, Self, get_args, get_origin

import torch

from tailrace.engine.errors import PackageError
from tailrace.kernels.trellis import LARGEST_LEVEL, TAPS, Code

SCHEMA = "tailrace-package/1"
MANIFEST, MARKER = "tailrace-manifest.json", "tailrace-complete"
IGNORED = (".cache", ".gitattributes")  # Left behind by a download from a hub.
FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
DTYPES = FLOATS | {"I8": torch.int8, "U8": torch.uint8}


def sha256(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True, slots=True)
class FileEntry:
    """One file's size in bytes, and its hash."""

    size: int
    sha256: str


@dataclass(frozen=True, slots=True)
class TensorEntry:
    """One tensor's file, type, shape and hash."""

    file: str
    dtype: str
    shape: tuple[int, ...]
    sha256: str

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True, slots=True)
class Descriptor:
    """The shape of a layer's experts, or of one MLP."""

    experts: int
    hidden: int
    intermediate: int
    gated: bool
    biased: bool


@dataclass(frozen=True, slots=True)
class MlpEntry:
    """One coded MLP's shape, and the hashes of its atoms."""

    descriptor: Descriptor
    atoms: tuple[str, ...]  # Each atom's SHA-256, expert after expert.


@dataclass(frozen=True, slots=True)
class Contents:
    """The files, tensors and coded MLPs of a package or of one part of it, by name."""

    files: dict[str, FileEntry]
    tensors: dict[str, TensorEntry]
    mlps: dict[str, MlpEntry]

    def add(self, other: Self) -> None:
        self.files.update(other.files)
        self.tensors.update(other.tensors)
        self.mlps.update(other.mlps)


@dataclass(frozen=True, slots=True)
class Manifest:
    """Describes a package and hashes all that it holds. The manifest's SHA-256 is the digest."""

    schema: str
    family: str
    dtype: str  # The dtype of the model that was packed.
    code: Code
    contents: Contents

    @classmethod
    def parse(cls, content: bytes, path: object) -> Self:
        raw = parse_json(content, path)
        try:
            if (schema := raw.get("schema") if isinstance(raw, dict) else None) != SCHEMA:
                raise ValueError(
                    f"its schema {schema!r} is unknown; this release reads {SCHEMA!r}, "
                    "and a later one may read it"
                )
            manifest: Self = build(cls, raw, "")
            manifest._check(path)
        except ValueError as error:
            raise PackageError(path, str(error)) from None
        return manifest

    def _check(self, path: object) -> None:
        code, contents = self.code, self.contents
        for name in contents.files:
            check_inside(name, path)
            _check_name(name)
        if "config.json" not in contents.files:
            raise ValueError("it lists no config.json")
        if self.dtype not in FLOATS:
            raise ValueError(f"its dtype {self.dtype!r} is not one of {', '.join(FLOATS)}")
        if code.bits not in TAPS or not len(code.coarse) == len(code.fine) == 16:
            raise ValueError("its code must have 3 or 4 bits, and two tables of 16")
        if max(map(abs, (*code.coarse, *code.fine))) > LARGEST_LEVEL or any(
            abs(coarse + fine) > LARGEST_LEVEL for coarse in code.coarse for fine in code.fine
        ):
            raise ValueError(f"its code has levels beyond {LARGEST_LEVEL}")
        for name, tensor in contents.tensors.items():
            if tensor.file not in contents.files or not tensor.file.endswith(".safetensors"):
                raise ValueError(f"it puts {name} in {tensor.file!r}, which is no listed weights")
            if tensor.dtype not in DTYPES or min(tensor.shape, default=0) < 1:
                raise ValueError(f"{name} can't be {tensor.dtype} {list(tensor.shape)}")


def check_pinned(path: object, digest: str, pinned: str | None) -> None:
    if pinned is not None and digest != pinned:
        raise PackageError(path, f"the package's digest is {digest}, not the pinned {pinned}")


def check_inside(name: str, path: object) -> None:
    """Refuses a name, listed in the file at `path`, that leads out of the package's folder."""
    if name.startswith(("/", "\\")) or name[1:2] == ":":
        raise PackageError(path, f"it lists {name!r}, an absolute path")
    if ".." in re.split(r"[/\\]", name):
        raise PackageError(path, f"it lists {name!r}, whose `..` leaves the folder")


def _check_name(name: str) -> None:
    if name in (MANIFEST, MARKER) or not re.fullmatch(r"\w[\w.-]{0,199}", name, re.ASCII):
        raise ValueError(f"it lists {name!r}, which is not a name that a package's file may have")


def parse_json(content: bytes, path: object) -> Any:
    try:
        return json.loads(content.decode(), object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise PackageError(path, f"it is not JSON: {error}") from None
    except ValueError as error:
        raise PackageError(path, str(error)) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a repeated key, since JSON parsers disagree on which value to keep."""
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("an object in it repeats a key")
    return members


def dump(value: Any) -> bytes:
    """Serializes a dataclass as JSON. Equal values give equal bytes."""
    return json.dumps(dataclasses.asdict(value), sort_keys=True, indent=1).encode() + b"\n"


def build(kind: Any, raw: object, where: str) -> Any:
    """Converts parsed JSON to the type `kind`, refusing missing, unknown or mistyped members."""
    if dataclasses.is_dataclass(kind) and isinstance(raw, dict):
        types = {field.name: field.type for field in dataclasses.fields(kind)}
        for name in sorted(types.keys() ^ raw.keys()):
            raise ValueError(f"`{where}{name}` is {'missing' if name in types else 'unknown'}")
        members = {name: build(types[name], raw[name], f"{where}{name}.") for name in types}
        return kind(**members)  # type: ignore[operator]
    if get_origin(kind) is dict and isinstance(raw, dict):
        return {key: build(get_args(kind)[1], item, f"{where}{key}.") for key, item in raw.items()}
    if get_origin(kind) is tuple and isinstance(raw, list):
        member = get_args(kind)[0]
        return tuple(build(member, item, where) for item in raw)
    if type(raw) is not kind:
        raise ValueError(f"`{where.rstrip('.')}` has the wrong type")
    return raw
