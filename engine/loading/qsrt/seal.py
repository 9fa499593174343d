"""Checks a QSRT package's marker, checksum list, manifest and descriptor against each other.

The marker's SHA-256 is the package's digest. The marker hashes the checksum list, and that list
hashes every other file.
"""

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path

from tailrace.engine.errors import PackageError
from tailrace.engine.loading.qsrt.fields import Fields
from tailrace.engine.packages.folder import PackageFolder
from tailrace.engine.packages.manifest import IGNORED, check_inside, check_pinned, sha256

MARKER, CHECKSUMS, MANIFEST = "QSRT_COMPLETE.json", "MANIFEST.sha256", "qsrt-manifest.json"
CONFIG, INDEX = "config.json", "model.safetensors.index.json"
STORAGE, SCHEMA = "qsrt_atoms_v1", "kquant_fruit_qsrt_atoms_v1"
CODE = {"encoding": "qsrt_sqg_e4m3", "codebook": "sqg_xor_cheb_t12", "profile_id": 1}
"""The descriptor, the manifest and every layer's file state these."""

# The third version only adds fields.
_MARKER_SCHEMAS = "kquant_qsrt_complete_v2", "kquant_qsrt_complete_v3"
# The hub writes its own .gitattributes, so that is ignored even if it is listed.
_IGNORED = *IGNORED, ".git", ".huggingface"
# Each identity's key in the marker, in the manifest and in the descriptor.
_IDENTITIES = (
    ("source.kind", "source.source_kind", "source_kind"),
    ("source.sha256", "source.source_sha256", "source_sha256"),
    ("producer_fingerprint", "producer.fingerprint", "producer_fingerprint"),
    ("encoder_fingerprint", "producer.encoder.fingerprint", "encoder_fingerprint"),
    ("base_manifest_sha256", "base_model.manifest_sha256", None),
)


def looks_like_qsrt(folder: Path) -> bool:
    """An unfinished package counts, and so does its config alone, which would pass for NVFP4."""
    if any(os.path.lexists(folder / name) for name in (MARKER, MANIFEST)):
        return True
    return (
        any(folder.glob("qsrt-layer-*.safetensors")) or _unverified_descriptor(folder) is not None
    )


def listed_files(folder: Path, pinned: str | None, on_hub: Collection[str] = ()) -> list[str]:
    """Lists a package's files, for a download that so far has only the small ones.

    It first refuses another format, or an unlisted file `on_hub`, so that no weights are fetched.
    """
    checksums = _Documents(folder, pinned).checksums
    for name in sorted({*on_hub} - {*checksums, CHECKSUMS, MARKER}):
        if name.partition("/")[0] not in _IGNORED:
            raise PackageError(
                name,
                f"it is on the hub, but not listed in {CHECKSUMS}; choose another --revision, or "
                "serve a folder from `hf download --local-dir` without it",
            )
    return list(checksums)


def has_listed_files(folder: Path) -> bool:
    """Whether a download has finished."""
    try:
        return all((folder / name).exists() for name in listed_files(folder, None))
    except PackageError:
        return False


class _Documents:
    """The four documents of a seal. Opening them checks them against each other."""

    def __init__(self, path: Path, pinned: str | None) -> None:
        self.folder = folder = PackageFolder(path, CHECKSUMS)
        self.digest, marker = _read_marker(folder, pinned)
        self.checksums = _read_checksums(folder, marker)
        self.quantization = self.fields(CONFIG).within("quantization_config")
        self.descriptor = descriptor = self.quantization.within("qsrt")
        _check_format(descriptor)
        self.manifest = manifest = self.fields(MANIFEST)
        manifest.only("schema", "kquant_qsrt_model_manifest_v1")
        for key, value in {"version": 1, "storage_schema": SCHEMA, **CODE}.items():
            manifest.only(key, value)
        if manifest.find("complete") is not True:
            raise manifest.fault("complete", ", so the package is unfinished; get a finished one")
        if manifest.find("codec") is not None:
            manifest.only("codec", "QSRT")
        descriptor.only("artifact_manifest", MANIFEST)
        for in_marker, in_manifest, in_descriptor in _IDENTITIES:
            manifest.agree(in_manifest, identity := marker.get(in_marker, str), MARKER)
            if in_descriptor:
                descriptor.agree(in_descriptor, identity, MARKER)

    def document(self, name: str) -> bytes:
        return self.folder.document(name, self.folder.size(name), self.checksums[name])

    def fields(self, name: str) -> Fields:
        return Fields.parse(self.document(name), self.folder.path / name)


class QsrtSeal(_Documents):
    """A package whose documents agree with each other, and with its files' names and sizes."""

    def __init__(self, path: Path, pinned: str | None) -> None:
        super().__init__(path, pinned)
        self.sizes = {name: self.folder.size(name) for name in self.checksums}
        self.folder.check_nothing_else({*self.checksums, CHECKSUMS, MARKER, *_IGNORED})
        self.layers = self._read_layers()  # The name of each layer's file of atoms.
        self.index = self._read_index()  # The name of the file that holds each other tensor.

    def documents(self, names: Collection[str]) -> dict[str, bytes]:
        """The verified content of those of these files that the package has."""
        return {name: self.document(name) for name in sorted(self.checksums.keys() & names)}

    def _read_layers(self) -> dict[int, str]:
        layers, files = self.manifest.within("layers"), {}
        for key in layers.members:
            if not re.fullmatch("0|[1-9][0-9]{0,5}", key):
                raise PackageError(layers.path, f"its `layers` has {key!r}, which is no number")
            layer = layers.within(key)
            files[int(key)] = name = self._listed(layer, "qsrt_atoms", layer.get("qsrt_atoms", str))
            layer.agree("sha256", self.checksums[name], CHECKSUMS)
            self.folder.check_size(name, layer.get("bytes", int))
        return files

    def _read_index(self) -> dict[str, str]:
        index = self.fields(INDEX)
        if not (files := index.get("weight_map", dict)):
            raise index.fault("weight_map", ", which names no tensor")
        return {tensor: self._listed(index, "weight_map", file) for tensor, file in files.items()}

    def _listed(self, fields: Fields, key: str, name: object) -> str:
        if not isinstance(name, str) or name not in self.checksums:
            cause = f"its `{fields.prefix}{key}` names {name!r}, which {CHECKSUMS} does not list"
            raise PackageError(fields.path, cause)
        return name


def _read_marker(folder: PackageFolder, pinned: str | None) -> tuple[str, Fields]:
    unfinished = (
        "the completion marker is missing, so this QSRT package is unfinished; copy it again, whole"
    )
    try:
        content = folder.read(MARKER, folder.size(MARKER, unfinished))
        marker = Fields.parse(content, folder.path / MARKER)
        marker.only("schema", *_MARKER_SCHEMAS)
    except PackageError:
        # Other schemas are sealed in other ways, and their name says more than a marker's fault.
        if descriptor := _unverified_descriptor(folder.path):
            _check_format(descriptor)
        raise
    check_pinned(marker.path, digest := sha256(content), pinned)
    return digest, marker


def _read_checksums(folder: PackageFolder, marker: Fields) -> dict[str, str]:
    content, path = folder.read(CHECKSUMS, folder.size(CHECKSUMS)), folder.path / CHECKSUMS
    if sha256(content) != marker.get("checksum_manifest_sha256", str):
        raise PackageError(path, f"its SHA-256 differs from that in {MARKER}, so one has changed")
    checksums: dict[str, str] = {}
    for number, line in enumerate(content.decode(errors="replace").splitlines(), 1):
        if not (entry := re.fullmatch("([0-9a-f]{64})  (.+)", line)):
            raise PackageError(path, f"its line {number} is not a SHA-256, two spaces and a path")
        digest, name = entry.groups()
        check_inside(name, path)
        if name in checksums or name in (CHECKSUMS, MARKER):
            raise PackageError(path, f"it lists {name!r}, which is already hashed")
        if not name.isprintable() or {"", "."} & set(name.split("/")):
            raise PackageError(path, f"it lists {name!r}, which is not a plain relative path")
        checksums[name] = digest
    for name in sorted({CONFIG, INDEX, MANIFEST} - checksums.keys()):
        raise PackageError(path, f"it lists no {name}")
    marker.agree("package_manifest_sha256", checksums[MANIFEST], CHECKSUMS)
    marker.agree("model_index_sha256", checksums[INDEX], CHECKSUMS)
    return {name: digest for name, digest in checksums.items() if name not in _IGNORED}


def _check_format(descriptor: Fields) -> None:
    for key, value in {"schema": SCHEMA, "storage_format": STORAGE, **CODE}.items():
        descriptor.only(key, value)


def _unverified_descriptor(folder: Path) -> Fields | None:
    """What an unchecked config.json says. It may only decide how the folder is refused."""
    if os.path.isfile(path := folder / CONFIG):
        with contextlib.suppress(OSError, PackageError):
            config = Fields.parse(path.read_bytes(), path)
            for key in ("quantization_config.qsrt", "text_config.quantization_config.qsrt"):
                if config.find(key) is not None:
                    return config.within(key)
    return None
