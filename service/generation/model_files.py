"""What a model's files say about generating: its end tokens and its default parameters."""

import logging
from dataclasses import asdict
from typing import Any

from tailrace.engine.errors import StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.service.generation.request import ModelDefaults
from tailrace.service.text.tokenizer import Tokenizer, token_text
from tailrace.service.text.turn_ends import with_turn_ends

_log = logging.getLogger(__name__)
# A default has the same range as the request's field.
_RANGES = {
    "temperature": (0, 100),
    "top_k": (-1, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}


def end_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> frozenset[int]:
    """Every token that any of the model's files declares as an end, if the model can produce it.

    That includes the chat template, so open a `ChatTemplate` first: it may replace the model's own.
    """
    declared: dict[str, int | None] = {f"id {token}": token for token in checkpoint.end_tokens()}
    # transformers reads only one of these two, and which one depends on their other keys.
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        if given := checkpoint.metadata(name).get("eos_token"):
            text = token_text(given)
            declared[f"{text!r} in {name}"] = tokenizer.backend.token_to_id(text)
    if tokenizer.end_token is not None and tokenizer.end_token not in declared.values():
        declared[f"id {tokenizer.end_token}"] = tokenizer.end_token

    vocab = min(tokenizer.size, checkpoint.spec.vocab)
    usable = frozenset(t for t in declared.values() if t is not None and 0 <= t < vocab)
    unusable = ", ".join(what for what, token in declared.items() if token not in usable)
    cause = f"{checkpoint.location} declares an end token outside its {vocab} ids: {unusable}"
    if unusable and not usable:
        raise StartupError(f"{cause}; set eos_token_id in generation_config.json")
    if unusable:
        _log.warning("%s; the others are used", cause)
    ends = frozenset(token for token in with_turn_ends(usable, tokenizer) if token < vocab)
    if not ends:
        _log.warning(
            "%s declares no end token, so only max_tokens or a stop string ends a reply; set "
            "eos_token_id in generation_config.json",
            checkpoint.location,
        )
    return ends


def model_defaults(checkpoint: Checkpoint) -> ModelDefaults:
    """The sampling parameters in generation_config.json. A value out of range gets a warning.

    As in vLLM, they apply even if `do_sample` is missing. As in transformers, `"do_sample": false`
    means greedy.
    """
    given = checkpoint.metadata("generation_config.json")
    values: dict[str, Any] = asdict(ModelDefaults())
    for name, (least, most) in _RANGES.items():
        if (value := given.get(name)) is None:
            continue
        kind = type(values[name])
        if type(value) in (int, float) and least <= value <= most and kind(value) == value:
            values[name] = kind(max(value, 0))
        else:
            what = "a whole number" if kind is int else "a number"
            _log.warning(
                "%s in %s is %.40r, not %s from %s to %s, so %s is used",
                *(name, checkpoint.location / "generation_config.json", value),
                *(what, least, most, values[name]),
            )
    if given.get("do_sample") is False:
        values["temperature"] = 0.0
    return ModelDefaults(**values)
