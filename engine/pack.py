"""Writes a package, and verifies one. Both walk the model with the loader that serves it."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tailrace.engine.devices import torch_pool_idle
from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.loading.checkpoint import METADATA_FILES, Checkpoint
from tailrace.engine.loading.dry_run import dry_run_loader
from tailrace.engine.loading.formats import WeightFiles
from tailrace.engine.models.sources import MlpSource, Part, Tensors
from tailrace.engine.models.spec import ModelSpec
from tailrace.engine.packages import layout
from tailrace.engine.packages.encoder import CODES, encode_mlp
from tailrace.engine.packages.manifest import (
    DTYPES,
    MANIFEST,
    MARKER,
    SCHEMA,
    Contents,
    Manifest,
    MlpEntry,
    TensorEntry,
    sha256,
)
from tailrace.engine.packages.package import Package
from tailrace.engine.packages.seal import looks_sealed
from tailrace.engine.packages.writer import PackageWriter, file_entry
from tailrace.kernels.cpu.backend import CpuKernels, runnable_sets
from tailrace.kernels.trellis import CodedWeights

Progress = Callable[[float], None]
"""Receives the fraction of the work that is done."""

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class _Recorder(Tensors):
    """Wraps a checkpoint's tensors, and keeps what the loader reads in the package's format."""

    def __init__(self, files: WeightFiles, spec: ModelSpec, bits: int, threads: int) -> None:
        self.dtype = files.dtype
        self.tensors: dict[str, Tensor] = {}
        self.mlps: dict[str, MlpEntry] = {}
        self.progress: Progress = lambda _: None
        self._files, self._bits, self._coding = files, bits, False
        self._kernels = CpuKernels(runnable_sets()[0], threads)
        # The matrices that `Packer.pack` is told to keep exact.
        kinds = spec.kinds + (spec.predictor.kinds if spec.mtp else [])
        exact = {spec.names.positions, *(name for kind in kinds for name in kind.exact)}
        self._exact = tuple(f".{name}.weight" for name in exact if name)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        """Outside the MLPs `part` is always the whole tensor, since packing uses a single rank."""
        tensor = self._files.read(name, *shape, part=part)
        if self._coding:
            return tensor
        if len(shape) == 2 and not f".{name}".endswith(self._exact):
            self.tensors[name], self.tensors[name + layout.INT8_SCALES] = layout.store_int8(tensor)
        else:
            self.tensors[name] = tensor.clone()
        return tensor

    def coded(self, source: MlpSource) -> CodedWeights:
        count = source.shape.count
        fractions = (done / count for done in range(count))
        self._coding = True
        weights = encode_mlp(
            source, self._bits, self._kernels, lambda: self.progress(next(fractions))
        )
        self._coding = False
        stored = layout.store_mlp(weights)
        self.tensors |= {f"{source.name}.{part}": tensor.clone() for part, tensor in stored.items()}
        hashes = tuple(map(sha256, stored["atoms"].flatten(0, 1).numpy()))
        self.mlps[source.name] = MlpEntry(layout.describe(source), hashes)
        return weights

    def drop_tied_head(self, spec: ModelSpec) -> None:
        """Drops a tied output head that the checkpoint stores as a copy of the embedding."""
        heads, table = (f"{h}.weight" for h in spec.names.heads), f"{spec.names.embedding}.weight"
        head = next((name for name in heads if name in self.tensors), None)
        twin = next((name for name in self.tensors if name.endswith(table)), None)
        if spec.tied_head and twin and head:
            parts = "", layout.INT8_SCALES
            if all(self.tensors[head + part].equal(self.tensors[twin + part]) for part in parts):
                del self.tensors[head], self.tensors[head + layout.INT8_SCALES]

    def write(self, writer: PackageWriter, file: str) -> Contents:
        """Writes the recorded tensors to `file`, and clears them for the next part."""
        tensors, mlps, self.tensors, self.mlps = self.tensors, self.mlps, {}, {}
        entries = {
            name: TensorEntry(
                file, _DTYPE_NAMES[x.dtype], tuple(x.shape), sha256(x.view(torch.uint8).numpy())
            )
            for name, x in tensors.items()
        }
        return Contents({file: writer.write(file, partial(save_file, tensors))}, entries, mlps)


def pack(checkpoint: Checkpoint, folder: Path, bits: int, threads: int, progress: Progress) -> str:
    """Writes a package to `folder`, resuming any unfinished one there. Returns its digest."""
    if checkpoint.package:
        raise StartupError(f"{checkpoint.location} is already a package; pack the original model")
    if what := checkpoint.spec.uncodable:
        raise StartupError(
            f"a {checkpoint.family} model has {what}, which a package can't hold; serve it with "
            "--weights int8"
        )
    if (extra := checkpoint.folder / "additional_chat_templates").is_dir():
        raise StartupError(
            f"a package can't hold {extra}; list its templates by name under `chat_template` in "
            "tokenizer_config.json, or move it away"
        )
    try:
        with (writer := PackageWriter(folder)).claimed(), torch_pool_idle():
            return _pack(checkpoint, writer, bits, threads, progress)
    except (OSError, SafetensorError) as error:
        raise StartupError(
            f"could not write {folder}: {one_line(error)}; once that is mended, the same command "
            "resumes"
        ) from None


def _pack(
    checkpoint: Checkpoint, writer: PackageWriter, bits: int, threads: int, progress: Progress
) -> str:
    spec, files = checkpoint.spec, checkpoint.files()
    paths = (checkpoint.folder / name for name in METADATA_FILES)
    metadata = {path.name: path.read_bytes() for path in paths if path.exists()}
    job = SCHEMA, asdict(CODES[bits]), sha256(metadata["config.json"])
    recorder, contents = _Recorder(files, spec, bits, threads), Contents({}, {}, {})
    parts = dry_run_loader(recorder, spec, recorder.coded).parts()
    writer.begin(json.dumps([*job, *(file_entry(path).sha256 for path in files.paths)]))

    for index, (part, read) in enumerate(parts.items()):
        recorder.progress = partial(_within_part, progress, index, len(parts))
        if not (written := writer.finished(part)):
            read()
            recorder.drop_tied_head(spec)
            writer.note(part, written := recorder.write(writer, f"packed-{part}.safetensors"))
        contents.add(written)
        recorder.progress(1)
    contents.files.update({name: writer.write(name, text) for name, text in metadata.items()})
    dtype = _DTYPE_NAMES[files.dtype]
    return writer.seal(Manifest(SCHEMA, checkpoint.family, dtype, CODES[bits], contents))


def _within_part(progress: Progress, index: int, parts: int, fraction: float) -> None:
    progress((index + fraction) / parts)


def verify_folder(folder: Path, pinned: str | None) -> str:
    """Verifies the package in `folder`, and returns its digest."""
    if not folder.is_dir():
        raise StartupError(f"{folder} is not a folder")
    if not looks_sealed(folder):
        raise StartupError(f"{folder} is not a package: it has no {MANIFEST} and no {MARKER}")
    with Checkpoint(str(folder), digest=pinned) as checkpoint:
        if checkpoint.package is None:
            raise StartupError(f"{folder} changed while it was being read")
        verify(checkpoint.package, checkpoint.spec)
        return checkpoint.package.digest


def verify(package: Package, spec: ModelSpec) -> None:
    """Checks every file, tensor and atom, and that they make up the model of the config."""
    package.sealed.check_files()
    parts = dry_run_loader(package, spec, package.coded).parts()
    for read in parts.values():
        read()
    package.check_all_used(predictors=1 << 20)
    for name in package.sealed.manifest.contents.mlps:
        # Loading checks each atom's hash, but not the whole tensor's.
        package.tensor(f"{name}.atoms")
