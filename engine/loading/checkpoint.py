"""Opens a model that generates text: reads its configuration, and later its weights."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch

from tailrace.engine.errors import StartupError
from tailrace.engine.loading.config import QUANTIZATION_FILES, ModelConfig, read_config, token_ids
from tailrace.engine.loading.formats import WeightFiles
from tailrace.engine.loading.qsrt import seal as qsrt
from tailrace.engine.loading.qsrt.model import with_only_routed_coded
from tailrace.engine.loading.qsrt.package import QsrtPackage
from tailrace.engine.loading.source import METADATA_FILES as METADATA_FILES
from tailrace.engine.loading.source import Source, optional_json
from tailrace.engine.loading.source import read_json as read_json
from tailrace.engine.models.parallelism import Parallelism
from tailrace.engine.models.spec import ModelSpec
from tailrace.engine.packages.manifest import MANIFEST, MARKER, sha256
from tailrace.engine.packages.metadata import MetadataFiles
from tailrace.engine.packages.package import Package
from tailrace.engine.packages.seal import SealedFolder, listed_files, looks_sealed
from tailrace.telemetry.records import Phases

if TYPE_CHECKING:
    from tailrace.engine.loading.gguf.checkpoint import GgufCheckpoint


class Checkpoint:
    """A model's folder, GGUF file or hub repository, and the `ModelSpec` that its config describes.

    Opening one fetches only small files, so a model can be refused before its weights arrive.
    A package is fetched whole, since its seal covers every file. So is a GGUF file, which holds
    its own config.
    """

    def __init__(
        self,
        model: str | Source,
        phases: Phases | None = None,
        digest: str | None = None,
        revision: str | None = None,
    ) -> None:
        """With a `digest`, `model` must be the package that has that digest.

        `revision` is a branch, tag or commit on the hub. A `Source` has all four arguments in it.
        """
        source = model if isinstance(model, Source) else Source(model, phases, digest, revision)
        # If `model` is an adapter, the rest describes its base.
        self.adapter = source if source.is_adapter else None
        source = source.base() if self.adapter else source
        model, digest = source.model, source.digest
        self._source, self._repository = source, source.hub
        self.phases, self.commit = source.phases, source.commit
        self.location: Path = source.location
        self.package: Package | QsrtPackage | None = None
        self.gguf: GgufCheckpoint | None = None
        if source.gguf:
            self._open_gguf(source.gguf, model)
            return
        self._folder = self.location
        if looks_sealed(self.location):
            self._open_package(model, digest)
        elif qsrt.looks_like_qsrt(self.location):
            self._open_qsrt(model, digest)
        elif digest is not None:
            lacks = f"{MANIFEST} or {qsrt.MARKER}"
            raise StartupError(f"--package-digest pins a package, but {model} has no {lacks}")
        else:
            self._read_config(model)

    def _open_gguf(self, path: Path, model: str) -> None:
        from tailrace.engine.loading.gguf.checkpoint import GgufCheckpoint

        self.gguf = gguf = GgufCheckpoint(path, model)
        self.location = gguf.path
        self._describe(gguf.raw_config, gguf.config)
        self.quantized = gguf.files.quantized

    def _open_package(self, model: str, digest: str | None) -> None:
        if hub := self._repository:
            snapshot = self.location
            self.location = hub.download_without_links([MANIFEST, MARKER], snapshot)
            hub.download_without_links(listed_files(self.location, digest), snapshot)
        sealed = SealedFolder(self.location, digest)
        with self._copying(sealed.documents(METADATA_FILES)):
            self._read_config(model, sealed=True)
            if what := self.spec.uncodable:
                raise StartupError(f"{model} is a package, but its config.json has {what}")
            self.package = Package(sealed, self.family, self.spec)

    def _open_qsrt(self, model: str, digest: str | None) -> None:
        if hub := self._repository:
            hub.download([qsrt.CHECKSUMS, qsrt.MANIFEST], self.location.name)
            files = qsrt.listed_files(self.location, digest, hub.listing() or ())
            hub.download_weights(files, self.location)
        seal = qsrt.QsrtSeal(self.location, digest)
        with self._copying(seal.documents(METADATA_FILES)):
            raw = read_json(self.folder / "config.json")
            # Its quantization_config claims NVFP4, but all that is not atoms is unquantized.
            plain = raw | {"quantization_config": None}
            path = self.location / "config.json"
            self._describe(raw, read_config(plain, path, model, sealed=True))
            self.spec: ModelSpec = with_only_routed_coded(self.spec)
            self.package = QsrtPackage(seal, self.family, self.spec, self.dtype)

    @contextlib.contextmanager
    def _copying(self, verified: dict[str, bytes]) -> Iterator[None]:
        """Makes `folder` hold these files of a package. A failure in the block removes it."""
        self._metadata = MetadataFiles(verified)
        self._folder = self._metadata.folder
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(self)
            yield
            on_failure.pop_all()

    @property
    def folder(self) -> Path:
        """Where the `METADATA_FILES` are to be read."""
        return self.gguf.folder() if self.gguf else self._folder

    @property
    def fetched(self) -> bool:
        """Whether the weights are known to be on this machine without asking the hub."""
        return self._repository is None or bool(self.package or self.gguf)

    def __enter__(self) -> Self:
        """For a package or a GGUF file, `folder` is a temporary one that lasts for the block."""
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if self.gguf:
            self.gguf.close(error)
        elif self.folder != self.location:
            self._metadata.close()
            if isinstance(error, StartupError):  # Name the package's files, not their copies.
                error.args = (str(error).replace(str(self.folder), str(self.location)),)

    def _read_config(self, model: str, sealed: bool = False) -> None:
        path, raw = self.location / "config.json", read_json(self.folder / "config.json")
        beside = {name: given for name in QUANTIZATION_FILES if (given := self.metadata(name))}
        self._describe(raw, read_config(raw, path, model, beside, sealed))

    def _describe(self, raw: dict[str, Any], described: ModelConfig) -> None:
        self.config_hash = sha256(json.dumps(raw, sort_keys=True).encode())[:16]
        self.family, self.config, self.spec = described.family, described.text, described.spec
        self._scheme, self._end_tokens = described.scheme, described.end_tokens
        self.quantized = described.quantized

    @property
    def dtype(self) -> torch.dtype:
        """The precision that config.json claims. The tensors may have another."""
        if self.gguf:
            return self.gguf.files.dtype
        claimed: torch.dtype = self.package.dtype if self.package else self.config.dtype
        return claimed if claimed in (torch.float16, torch.float32) else torch.bfloat16

    def end_tokens(self) -> set[int]:
        """The EOS ids in config.json and generation_config.json. The tokenizer may add one."""
        generation = self.metadata(name := "generation_config.json")
        return {*self._end_tokens, *token_ids(generation.get("eos_token_id"), self.folder / name)}

    def metadata(self, name: str) -> dict[str, Any]:
        """One of the JSON `METADATA_FILES`, which is empty if the model has no such file."""
        return optional_json(self.folder / name)

    def tensors(self, ranks: Parallelism | None = None) -> WeightFiles | Package | QsrtPackage:
        """Opens the weights. If several `ranks` share the model, each must make this call."""
        if not self.package:
            return self.files()
        with self.phases("package.verify", digest=self.package.digest):
            self.package.open(ranks)
        return self.package

    def files(self) -> WeightFiles:
        """Downloads the weights if need be."""
        if self.gguf:
            return self.gguf.tensors()
        return self._source.safetensors(self._scheme, self.spec.names.renames)
