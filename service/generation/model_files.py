"""What a model's files say about generating: its end tokens and its default parameters."""

from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.service.generation.request import ModelDefaults
from tailrace.service.text.tokenizer import Tokenizer


def end_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> frozenset[int]:
    named = {*checkpoint.end_tokens(), tokenizer.end_token}
    return frozenset(t for t in named if t is not None and 0 <= t < tokenizer.size)


def model_defaults(checkpoint: Checkpoint) -> ModelDefaults:
    return ModelDefaults()
