"""Finds a model's files, in a folder or on the hub, and reads its configuration."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub.errors import (
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)

from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.models.families import FAMILIES
from tailrace.engine.models.faults import faults
from tailrace.engine.models.tensors import TensorFiles
from tailrace.telemetry.records import Phases

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_HUB_SECONDS = 10
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    _INDEX,
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
]


class DownloadError(StartupError):
    """The hub did not provide the model."""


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
    """Opening one fetches only small files, so a model is refused before its weights arrive."""

    def __init__(self, model: str, phases: Phases | None = None) -> None:
        self.phases = phases or Phases()
        local = Path(os.path.expanduser(model))
        if local.is_file():
            raise StartupError(f"{model} is a file; give the folder that holds config.json")
        self._repository = None if local.is_dir() else model
        self._offline = False
        self.folder = local if local.is_dir() else self._download(_SMALL_FILES)

        path = self.folder / "config.json"
        raw = read_json(path)
        self.family = raw.pop("model_type", None)
        if self.family == "deepseek_v4":
            raise StartupError(f"{path} describes DeepSeek-V4, which is not supported yet")
        if not isinstance(self.family, str) or self.family not in FAMILIES:
            raise StartupError(
                f"architecture {self.family!r} (model_type in {path}) is not supported; "
                f"these are: {', '.join(FAMILIES)}"
            )
        if self.family not in transformers.CONFIG_MAPPING:
            raise StartupError(
                f"transformers {transformers.__version__} can't read a {self.family} config; "
                "upgrade it"
            )
        quantization = raw.pop("quantization_config", None)
        self.fp8_block = _fp8_block(quantization)
        if quantization and not self.fp8_block:
            raise StartupError(
                f"{model} is already quantized, and not as block-scaled FP8; "
                "serve the unquantized model, with --weights int8"
            )
        for name in map(str, raw.get("architectures") or ()):
            if name.endswith(("Classification", "QuestionAnswering", "RewardModel")):
                raise StartupError(f"{path} describes a {name}, which does not generate text")
        try:
            self.config = transformers.AutoConfig.for_model(self.family, **raw)
            self.spec = FAMILIES[self.family](self.config)
            for fault in faults(self.spec):
                raise StartupError(f"{path} is not valid: {fault}")
        except StartupError:
            raise
        except Exception as error:  # transformers' validators raise many kinds.
            raise StartupError(f"{path} is not valid: {one_line(error)}") from None

    @property
    def dtype(self) -> torch.dtype:
        """The precision that config.json claims. The tensors may have another."""
        claimed: torch.dtype = self.config.dtype
        return claimed if claimed in (torch.float16, torch.float32) else torch.bfloat16

    def end_tokens(self) -> set[int]:
        """Those of config.json and generation_config.json. The tokenizer may name another."""
        found = [self.config.eos_token_id]
        if (path := self.folder / "generation_config.json").exists():
            found.append(read_json(path).get("eos_token_id"))
        lists = (ids if isinstance(ids, list) else [ids] for ids in found)
        return {token for ids in lists for token in ids if isinstance(token, int)}

    def tensors(self) -> TensorFiles:
        """Downloads the weights if need be. As in transformers, a whole file beats an index."""
        index = None
        if (self.folder / _INDEX).exists() and not (self.folder / _WEIGHTS).exists():
            index = self._read_index()
        files = sorted(set(index.values())) if index else [_WEIGHTS]
        if self._repository:
            self._download(files, revision=self.folder.name)
        for file in files:
            if not (self.folder / file).is_file():
                cause = f"{_INDEX} lists it" if index else "only safetensors weights are served"
                raise StartupError(f"{self.folder / file} is missing ({cause})")
        paths = {name: self.folder / file for name, file in index.items()} if index else None
        return TensorFiles([self.folder / file for file in files], paths, self.fp8_block)

    def _read_index(self) -> dict[str, str]:
        index = read_json(self.folder / _INDEX).get("weight_map")
        if not isinstance(index, dict) or not all(isinstance(f, str) for f in index.values()):
            raise StartupError(f"{self.folder / _INDEX} has no weight_map from tensors to files")
        return index

    def _download(self, files: list[str], revision: str | None = None) -> Path:
        with self.phases("download") as noted:
            folder = self._fetch(files, revision)
            sizes = [path.stat().st_size for file in files if (path := folder / file).exists()]
            noted |= {"files": len(sizes), "bytes": sum(sizes)}
        return folder

    def _fetch(self, files: list[str], revision: str | None) -> Path:
        name = self._repository
        assert name is not None
        try:
            self._offline = self._offline or not _hub_answers(name)
            folder = huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=files, local_files_only=self._offline
            )
        except HFValidationError:
            raise StartupError(f"{name} is neither a folder nor a hub name") from None
        except LocalEntryNotFoundError:
            raise DownloadError(
                f"{name} is not a folder or in the cache, and the hub is out of reach"
            ) from None
        except RepositoryNotFoundError:
            raise DownloadError(
                f"{name} is not a folder, and the hub has no such model that you may read; "
                "for a private or gated one, set HF_TOKEN"
            ) from None
        except Exception as error:  # The hub client's transports raise many kinds.
            raise DownloadError(
                f"{name} is not a folder, and it could not be downloaded: {one_line(error)}"
            ) from None
        return Path(folder)


def _fp8_block(quantization: object) -> tuple[int, int] | None:
    match quantization:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]}:
            return (rows, columns) if min(rows, columns) > 0 else None
    return None


def _hub_answers(name: str) -> bool:
    """A download's first call has no deadline, so a silent hub would hang a cached model too."""
    try:
        huggingface_hub.model_info(name, timeout=_HUB_SECONDS)
    except Exception as error:
        return getattr(error, "response", None) is not None
    return True
