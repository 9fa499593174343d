"""Writes a package, and verifies one. Both walk the model with the loader that serves it."""

import json
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tailrace.engine.calibration import Calibration, Chunks, spread
from tailrace.engine.devices import torch_pool_idle
from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.loading.checkpoint import METADATA_FILES, Checkpoint
from tailrace.engine.loading.dry_run import dry_run_loader
from tailrace.engine.loading.formats import WeightFiles
from tailrace.engine.loading.qsrt import seal as qsrt
from tailrace.engine.loading.qsrt.package import QsrtPackage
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
from tailrace.engine.packages.moments import Moments, Samples
from tailrace.engine.packages.package import Package
from tailrace.engine.packages.seal import looks_sealed
from tailrace.engine.packages.writer import PackageWriter, file_entry
from tailrace.kernels.cpu.backend import CpuKernels
from tailrace.kernels.cpu.choice import sound_sets
from tailrace.kernels.trellis import CodedWeights

Progress = Callable[[float], None]
"""Receives the fraction of the work that is done."""

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_QUANTIZATION_FIELDS = "quantization_config", "compression_config"


class _Recorder(Tensors):
    """Wraps a checkpoint's tensors, and keeps what the loader reads in the package's format."""

    def __init__(
        self, files: WeightFiles, spec: ModelSpec, bits: int, threads: int, pool: Executor
    ) -> None:
        self.dtype = files.dtype
        self.tensors: dict[str, Tensor] = {}
        self.mlps: dict[str, MlpEntry] = {}
        self.progress: Progress = lambda _: None
        self.samples: dict[str, Samples] = {}  # By MLP. The others are coded without feedback.
        self._files, self._bits, self._pool, self._coding = files, bits, pool, False
        self._kernels = CpuKernels(sound_sets()[0], threads)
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
        samples = self.samples.pop(source.name, None)
        moments = Moments(samples, source.shape, self._kernels, self._pool) if samples else None
        self._coding = True
        weights = encode_mlp(
            source, self._bits, self._kernels, lambda: self.progress(next(fractions)), moments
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


def pack(
    checkpoint: Checkpoint,
    folder: Path,
    bits: int,
    threads: int,
    progress: Progress,
    calibration: Chunks = (),
) -> str:
    """Writes a package to `folder`, resuming any unfinished one there. Returns its digest.

    With `calibration`, the chunks of a text's tokens, the MLPs are coded with error feedback.
    """
    if checkpoint.package:
        raise StartupError(f"{checkpoint.location} is already a package; pack the original model")
    if checkpoint.adapter:
        raise StartupError(
            f"{checkpoint.adapter.model} has an adapter, which a package can't hold; merge it into "
            "its base first, or pack the base and serve it with --lora"
        )
    if what := checkpoint.spec.uncodable:
        how = "as it is" if checkpoint.quantized else "with --weights int8"
        raise StartupError(
            f"a {checkpoint.family} model has {what}, which a package can't hold; serve it {how}"
        )
    if (extra := checkpoint.folder / "additional_chat_templates").is_dir():
        raise StartupError(
            f"a package can't hold {extra}; list its templates by name under `chat_template` in "
            "tokenizer_config.json, or move it away"
        )
    # Each of torch's products runs on one thread, so that its sums don't depend on --threads.
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    try:
        with (writer := PackageWriter(folder)).claimed(), torch_pool_idle(), pool:
            return _pack(checkpoint, writer, bits, threads, pool, progress, spread(calibration))
    except (OSError, SafetensorError) as error:
        raise StartupError(
            f"could not write {folder}: {one_line(error)}; once that is mended, the same command "
            "resumes"
        ) from None


def _pack(
    checkpoint: Checkpoint,
    writer: PackageWriter,
    bits: int,
    threads: int,
    pool: Executor,
    progress: Progress,
    chunks: Chunks,
) -> str:
    spec, files = checkpoint.spec, checkpoint.files()
    paths = (checkpoint.folder / name for name in METADATA_FILES)
    metadata = {path.name: path.read_bytes() for path in paths if path.exists()}
    job = [SCHEMA, asdict(CODES[bits]), sha256(metadata["config.json"])]
    metadata["config.json"] = _without_quantization(metadata["config.json"])
    if chunks:
        job.append({"calibration": sha256(json.dumps(chunks).encode())})
    calibration = Calibration(files, spec, chunks, threads) if chunks else None
    recorder, contents = _Recorder(files, spec, bits, threads, pool), Contents({}, {}, {})
    parts = dry_run_loader(recorder, spec, recorder.coded).parts()
    writer.begin(json.dumps([*job, *(file_entry(path).sha256 for path in files.paths)]))

    for index, (part, read) in enumerate(parts.items()):
        recorder.progress = partial(_within_part, progress, index, len(parts))
        if not (written := writer.finished(part)):
            recorder.samples = calibration.samples(part) if calibration else {}
            read()
            recorder.drop_tied_head(spec)
            writer.note(part, written := recorder.write(writer, f"packed-{part}.safetensors"))
        contents.add(written)
        recorder.progress(1)
    contents.files.update({name: writer.write(name, text) for name, text in metadata.items()})
    dtype = _DTYPE_NAMES[files.dtype]
    return writer.seal(Manifest(SCHEMA, checkpoint.family, dtype, CODES[bits], contents))


def _without_quantization(config: bytes) -> bytes:
    """Removes what a config says of the source's format, which earlier releases would refuse.

    They accept block-scaled FP8, so such a config stays as it is, and with it the digest.
    """
    fields = json.loads(config)
    match fields.get("quantization_config"):
        case {"quant_method": "fp8", "weight_block_size": [int(), int()]}:
            return config
    levels = [level for level in (fields, fields.get("text_config")) if isinstance(level, dict)]
    removed = [level.pop(name, None) for level in levels for name in _QUANTIZATION_FIELDS]
    return json.dumps(fields, indent=2).encode() if any(removed) else config


def _within_part(progress: Progress, index: int, parts: int, fraction: float) -> None:
    progress((index + fraction) / parts)


def verify_folder(folder: Path, pinned: str | None) -> str:
    """Verifies the package in `folder`, and returns its digest."""
    if not folder.is_dir():
        raise StartupError(f"{folder} is not a folder")
    if not (looks_sealed(folder) or qsrt.looks_like_qsrt(folder)):
        raise StartupError(
            f"{folder} is not a package: it has no {MANIFEST} and no {MARKER}, nor {qsrt.MARKER}"
        )
    with Checkpoint(str(folder), digest=pinned) as checkpoint:
        if checkpoint.package is None:
            raise StartupError(f"{folder} changed while it was being read")
        verify(checkpoint.package, checkpoint.spec)
        return checkpoint.package.digest


def verify(package: Package | QsrtPackage, spec: ModelSpec) -> None:
    """Checks every file, tensor and atom, and that they make up the model of the config."""
    package.open()
    parts = dry_run_loader(package, spec, package.coded).parts()
    for read in parts.values():
        read()
    package.check_unread(predictors=1 << 20)
    if isinstance(package, Package):
        for name in package.sealed.manifest.contents.mlps:
            # Loading checks each atom's hash, but not the whole tensor's.
            package.tensor(f"{name}.atoms")
