"""The model inside a GGUF file, presented as transformers would have saved it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.errors import StartupError
from tailrace.engine.loading.config import ModelConfig
from tailrace.engine.loading.formats import WeightFiles
from tailrace.engine.loading.gguf.configs import ARCHITECTURES
from tailrace.engine.loading.gguf.files import GgufFiles
from tailrace.engine.loading.gguf.hyperparameters import Hyperparameters
from tailrace.engine.loading.gguf.layout import find_views
from tailrace.engine.loading.gguf.views import Matrix, Vector
from tailrace.engine.models.sources import ALL, Cut, Part
from tailrace.kernels.weights import Weight, decode

# Options that any architecture's file may state, and the one value of each that is served.
_FIXED = {
    "attention.causal": True,
    "pooling_type": 0,  # Any other is an embedding model's or a reranker's.
    "attention.max_alibi_bias": 0.0,
    "attention.clamp_kqv": 0.0,
}


def hf_config(files: GgufFiles) -> dict[str, Any]:
    """The content of a config.json that describes the same model."""
    path, architecture = files.paths[0], files.architecture
    if architecture not in ARCHITECTURES:
        raise StartupError(
            f"architecture {architecture[:60]!r} (general.architecture in {path}) is not "
            f"supported; these are: {', '.join(ARCHITECTURES)}"
        )
    if (kind := files.metadata.get("general.type", "model")) != "model":
        raise StartupError(f"{path} has general.type {str(kind)[:40]!r}; give a model's file")
    if any(key.startswith("prism.hadamard.") for key in files.metadata):
        raise StartupError(f"{path} has Hadamard-rotated weights, which are not supported")
    given = Hyperparameters(files)
    for key, value in _FIXED.items():
        given.only(key, value)
    if not (embedding := files.tensors.get("token_embd.weight")):
        raise given.refusal("has no tensor token_embd.weight")
    fields = ARCHITECTURES[architecture](given) | {
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in files.tensors,
        "dtype": str(files.dtype).removeprefix("torch."),
    }
    for ours, stored in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        token = files.metadata.get(f"tokenizer.ggml.{stored}_token_id")
        known = type(token) is int and 0 <= token < fields["vocab_size"]
        fields[f"{ours}_token_id"] = token if known else None
    return fields


class GgufTensors(WeightFiles):
    """Reads a GGUF file's tensors by transformers' names, and undoes the converter's changes."""

    def __init__(self, files: GgufFiles, config: ModelConfig) -> None:
        self._files, self._views = files, find_views(files, config.spec)
        self.paths, self.quantized, self.dtype = files.paths, files.quantized, files.dtype
        self.on_read: Callable[[int], None] = lambda _: None
        files.on_read = lambda size: self.on_read(size)

    @property
    def stored_bytes(self) -> int:
        return self._files.stored_bytes

    def fingerprint(self) -> str:
        return self._files.fingerprint()

    def __contains__(self, name: str) -> bool:
        return name in self._views

    def _view(self, name: str) -> Matrix | Vector:
        if name not in self._views:
            raise StartupError(f"{self.paths[0]} has no tensor that stands for {name}")
        return self._views[name]

    def matrix(self, name: str, cut: Cut) -> Weight:
        view = self._view(name)
        return view.read(cut) if isinstance(view, Matrix) else super().matrix(name, cut)

    def read(self, name: str, *shape: int, part: Part = ()) -> Tensor:
        view = self._view(name)
        if isinstance(view, Vector):
            return view.read(shape)[part]
        step, part = -1 if view.transposed else 1, (*part, *[ALL] * (len(shape) - len(part)))
        (outputs, inputs), (rows, columns) = shape[-2:][::step], part[-2:][::step]

        def one(expert: tuple[int, int] | None) -> Tensor:
            plain = decode(view.read(Cut(outputs, inputs, rows, ALL, expert)))[:, columns]
            return plain.T if view.transposed else plain

        if len(shape) == 2:
            return one(None)
        return torch.stack([one((i, shape[0])) for i in torch.arange(shape[0])[part[0]].tolist()])
