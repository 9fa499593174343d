"""Turns a config.json into a `ModelSpec`, or refuses it. A multimodal one gives its text model."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.loading.config_cache import CachedConfig
from tailrace.engine.loading.formats import QuantizedAs
from tailrace.engine.loading.schemes.configs import QUANTIZATION_FILES as QUANTIZATION_FILES
from tailrace.engine.loading.schemes.configs import read_scheme
from tailrace.engine.loading.schemes.scheme import Scheme
from tailrace.engine.models.families import ALIASES, FAMILIES, FIELD_CHECKS, MULTIMODAL
from tailrace.engine.models.spec import ModelSpec

# A multimodal config may have these at either level.
_INHERITED = "dtype", "torch_dtype", "quantization_config", "bos_token_id", "pad_token_id"
ENCODERS = "bert", "modernbert", "mpnet", "roberta", "xlm-roberta"
"""The values of `model_type` that are served as embedders and rerankers."""


@dataclass(frozen=True, slots=True)
class ModelConfig:
    """All that the engine takes from a config.json."""

    family: str  # The file's own `model_type`.
    text: Any  # The text model's `CachedConfig`.
    spec: ModelSpec
    end_tokens: list[int]
    scheme: Scheme | None
    quantized: QuantizedAs | None = None  # At best: the weights may turn out to be larger.


@contextlib.contextmanager
def validating(path: Path) -> Iterator[None]:
    """Blames the config at `path` for any error that is not a StartupError already."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # transformers' validators raise many kinds.
        raise StartupError(f"{path} is not valid: {one_line(error)}") from None


def read_config(
    raw: dict[str, Any],
    path: Path,
    model: str,
    beside: Mapping[str, dict[str, Any]] | None = None,
    sealed: bool = False,
) -> ModelConfig:
    """`raw` is the content of the file at `path`, and `model` is the name that the user gave.

    `beside` has the content of each of the `QUANTIZATION_FILES` that the checkpoint has. A
    `sealed` config never comes from the cache, which the seal does not cover.
    """
    family = raw.get("model_type")
    if family in ENCODERS:
        kind = "a reranker" if classifies(raw) else "an embedder"
        raise StartupError(
            f"{model} is {kind} of the {family} family, and does not generate text; "
            "`tailrace serve` takes it as its model, or after --also"
        )
    multimodal = isinstance(family, str) and family in MULTIMODAL
    fields = _text_fields(raw, path) if multimodal else dict(raw)
    text_type = _supported(fields.pop("model_type", None), path)
    # Not the config class's default, which is another model's token.
    levels = (token_ids(level.get("eos_token_id"), path) for level in (fields, raw))
    ids = list(dict.fromkeys(token for level in levels for token in level))
    fields["eos_token_id"] = ids[0] if len(ids) == 1 else ids or None
    scheme = read_scheme(raw | fields, beside or {}, model)
    fields.pop("quantization_config", None)
    for name in map(str, raw.get("architectures") or ()):
        if name.endswith(("Classification", "QuestionAnswering", "RewardModel")):
            raise StartupError(f"{path} describes a {name}, which does not generate text")
    if fields.get("is_causal") is False:
        raise StartupError(f"{path} has is_causal false, so its model does not generate text")
    if fields.get("per_layer_config") and not text_type.startswith("gemma4"):
        raise StartupError(f"{path} has a per_layer_config, which {text_type} is not served with")
    with validating(path):
        if check := FIELD_CHECKS.get(text_type):
            check(fields)
        text = CachedConfig(text_type, _with_infinities(fields), use_cache=not sealed)
        spec = FAMILIES[text_type](text)
        for fault in spec.faults():
            raise ValueError(fault)
    return ModelConfig(str(family), text, spec, ids, scheme, scheme.at_best if scheme else None)


def classifies(raw: dict[str, Any]) -> bool:
    """Whether a config.json has a head that scores a whole input."""
    return "ForSequenceClassification" in str(raw.get("architectures"))


def token_ids(given: object, path: Path) -> list[int]:
    """Reads an `eos_token_id`. Some files write a number as "2" or 2.0."""
    items = given if isinstance(given, list) else [given]
    texts = [str(item).removesuffix(".0") for item in items if item is not None]
    if not all(re.fullmatch("-?[0-9]{1,18}", text) for text in texts):
        raise StartupError(
            f"eos_token_id in {path} is {json.dumps(given)[:80]}, but must be a token's id or a "
            "list of ids"
        )
    return [int(text) for text in texts]


def _text_fields(raw: dict[str, Any], path: Path) -> dict[str, Any]:
    if not isinstance(inner := raw.get("text_config"), dict):
        raise StartupError(f"{path} describes a {raw['model_type']}, but has no text_config")
    fields = {"model_type": MULTIMODAL[raw["model_type"]]} | inner
    fields |= {name: raw[name] for name in _INHERITED if name in raw and inner.get(name) is None}
    # transformers writes its default at the level that it does not read. Taking the tie if either
    # level has it is safe, since a head that the checkpoint does hold is always used.
    if (tied := raw.get("tie_word_embeddings")) is not None:
        fields["tie_word_embeddings"] = tied or inner.get("tie_word_embeddings") or False
    return fields


def _supported(given: object, path: Path) -> str:
    if not isinstance(given, str) or (family := ALIASES.get(given, given)) not in FAMILIES:
        raise StartupError(
            f"architecture {given!r} (model_type in {path}) is not supported; "
            f"these are: {', '.join(sorted([*FAMILIES, *ALIASES, *MULTIMODAL]))}"
        )
    return family


def _with_infinities(value: Any) -> Any:
    """JSON has no infinity, so transformers writes one as {"__float__": "Infinity"}."""
    match value:
        case {"__float__": str(text)}:
            return float(text)
        case dict():
            return {key: _with_infinities(item) for key, item in value.items()}
        case list():
            return [_with_infinities(item) for item in value]
    return value
