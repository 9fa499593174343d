"""Finds a model's files, in a folder or on the hub, and reads its configuration."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any, Self

import torch

from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.loading.config import QUANTIZATION_FILES, read_config, token_ids
from tailrace.engine.loading.formats import WeightFiles
from tailrace.engine.loading.hub import Repository
from tailrace.engine.loading.tensors import TensorFiles
from tailrace.engine.packages.manifest import MANIFEST, MARKER, sha256
from tailrace.engine.packages.metadata import MetadataFiles
from tailrace.engine.packages.package import Package
from tailrace.engine.packages.seal import SealedFolder, listed_files, looks_sealed
from tailrace.telemetry.records import Phases

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
METADATA_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "tekken.json",
    "tiktoken.model",
]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StartupError(f"{path} is missing") from None
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} can't be read as JSON: {one_line(error)}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} should hold a JSON object")
    return content


class Checkpoint:
    """A model's folder or hub repository, and the `ModelSpec` that its config describes.

    Opening one fetches only small files, so a model can be refused before its weights arrive.
    A package is fetched whole, since its seal covers every file.
    """

    def __init__(
        self,
        model: str,
        phases: Phases | None = None,
        digest: str | None = None,
        revision: str | None = None,
    ) -> None:
        """With a `digest`, `model` must be the package that has that digest.

        `revision` is a branch, tag or commit on the hub.
        """
        self.phases = phases or Phases()
        local = Path(os.path.expanduser(model))
        if local.is_file():
            raise StartupError(f"{model} is a file; give the folder that holds config.json")
        if revision and local.is_dir():
            raise StartupError(
                f"--revision {revision} chooses among a hub model's commits, but {model} is a "
                "folder; drop the flag"
            )
        hub = None if local.is_dir() else Repository(model, self.phases, revision or None)
        small = [*METADATA_FILES, *QUANTIZATION_FILES, _INDEX, MANIFEST, MARKER]
        self._repository, self.location = hub, hub.snapshot(small, _has_weights) if hub else local
        self.commit = self.location.name if hub else None
        self.folder = self.location  # Where the METADATA_FILES are to be read.
        self.package: Package | None = None
        if looks_sealed(self.location):
            self._open_package(model, digest)
        elif digest is not None:
            raise StartupError(f"--package-digest pins a package, but {model} has no {MANIFEST}")
        else:
            self._read_config(model)

    def _open_package(self, model: str, digest: str | None) -> None:
        if hub := self._repository:
            snapshot = self.location
            self.location = hub.download_without_links([MANIFEST, MARKER], snapshot)
            hub.download_without_links(listed_files(self.location, digest), snapshot)
        sealed = SealedFolder(self.location, digest)
        self._metadata = MetadataFiles(sealed, METADATA_FILES)
        self.folder = self._metadata.folder
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(self)
            self._read_config(model)
            if what := self.spec.uncodable:
                raise StartupError(f"{model} is a package, but its config.json has {what}")
            self.package = Package(sealed, self.family, self.spec)
            on_failure.pop_all()

    @property
    def fetched(self) -> bool:
        """Whether the weights are known to be on this machine without asking the hub."""
        return self._repository is None or self.package is not None

    def __enter__(self) -> Self:
        """For a package, `folder` holds temporary verified copies, which last for the block."""
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if self.folder != self.location:
            self._metadata.close()
            if isinstance(error, StartupError):  # Name the package's files, not their copies.
                error.args = (str(error).replace(str(self.folder), str(self.location)),)

    def _read_config(self, model: str) -> None:
        path, raw = self.location / "config.json", read_json(self.folder / "config.json")
        self.config_hash = sha256(json.dumps(raw, sort_keys=True).encode())[:16]
        beside = {name: given for name in QUANTIZATION_FILES if (given := self.metadata(name))}
        described = read_config(raw, path, model, beside)
        self.family, self.config, self.spec = described.family, described.text, described.spec
        self._scheme, self._end_tokens = described.scheme, described.end_tokens
        self.quantized = described.quantized

    @property
    def dtype(self) -> torch.dtype:
        """The precision that config.json claims. The tensors may have another."""
        claimed: torch.dtype = self.package.dtype if self.package else self.config.dtype
        return claimed if claimed in (torch.float16, torch.float32) else torch.bfloat16

    def end_tokens(self) -> set[int]:
        """The EOS ids in config.json and generation_config.json. The tokenizer may add one."""
        generation = self.metadata(name := "generation_config.json")
        return {*self._end_tokens, *token_ids(generation.get("eos_token_id"), self.folder / name)}

    def metadata(self, name: str) -> dict[str, Any]:
        """One of the JSON `METADATA_FILES`, which is empty if the model has no such file."""
        return read_json(path) if (path := self.folder / name).exists() else {}

    def tensors(self, whole: bool = True) -> WeightFiles | Package:
        """Opens the weights. A package's files are hashed up front only if read `whole`."""
        if not self.package:
            return self.files()
        with self.phases("package.verify", digest=self.package.digest):
            sealed = self.package.sealed
            sealed.check_files() if whole else sealed.locate_tensors()
        return self.package

    def files(self) -> WeightFiles:
        """Downloads the weights if need be. As in transformers, a whole file beats an index."""
        index = _read_index(self.folder)
        files = sorted(set(index.values())) if index else [_WEIGHTS]
        if self._repository:
            self._repository.download_weights(files, self.folder)
        for file in files:
            if not (self.folder / file).is_file():
                cause = f"{_INDEX} lists it" if index else "only safetensors weights are served"
                raise StartupError(f"{self.folder / file} is missing ({cause})")
        paths = {name: self.folder / file for name, file in index.items()} if index else None
        return TensorFiles([self.folder / file for file in files], paths, self._scheme)


def _read_index(folder: Path) -> dict[str, str] | None:
    if (folder / _WEIGHTS).exists() or not (folder / _INDEX).exists():
        return None
    index = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(f, str) for f in index.values()):
        raise StartupError(f"{folder / _INDEX} has no weight_map from tensors to files")
    return index


def _has_weights(folder: Path) -> bool:
    if looks_sealed(folder):  # A package's weights are kept elsewhere.
        return True
    index = _read_index(folder)
    return all((folder / file).exists() for file in (set(index.values()) if index else [_WEIGHTS]))
