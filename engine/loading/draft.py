"""Which model drafts tokens for speculation, and how much KV cache it adds."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from tailrace.engine.errors import StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.models.caches import StateLayout
from tailrace.engine.models.shard import Shard
from tailrace.engine.models.spec import ModelSpec
from tailrace.engine.models.state import PerRow, Recent
from tailrace.kernels.interface import BLOCK_SIZE, CacheDtype, Kernels

NO_PREDICTOR = "has no multi-token-prediction layer; try --speculate ngram or draft"


@contextlib.contextmanager
def in_draft_model() -> Iterator[None]:
    """Attributes any StartupError in the block to `--draft-model`."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"--draft-model: {error}") from None


@dataclass(frozen=True, slots=True)
class DraftModel:
    """The model that drafts: a separate checkpoint, or the target model's MTP layer."""

    spec: ModelSpec
    checkpoint: Checkpoint | None  # None for the target model's own MTP layer.

    @classmethod
    def choose(
        cls, speculate: str, target: Checkpoint, shard: Shard, draft: Checkpoint | None, vocab: int
    ) -> Self | None:
        if speculate == "mtp":
            if not target.spec.mtp:
                raise StartupError(f"this {target.family} model {NO_PREDICTOR}")
            return cls(target.spec.sharded(shard).predictor, None)
        if draft and draft.spec.vocab < vocab:
            raise StartupError(
                f"--draft-model has {draft.spec.vocab} token ids, but the model has {vocab}"
            )
        states = (s for kind in draft.spec.kinds for s in kind.state(Shard())) if draft else ()
        if any(isinstance(state, PerRow | Recent) for state in states):
            raise StartupError(
                "--draft-model has recurrent layers or compressors, whose state can't be taken "
                "back after a rejected draft; choose one with plain attention, "
                "or --speculate mtp or ngram"
            )
        return cls(draft.spec, draft) if draft else None

    def added_bytes(self, kernels: Kernels[Any, Any], dtype: CacheDtype) -> tuple[int, int]:
        """What it adds to each block and to each row, apart from `ModelSpec.handed`."""
        states = 0 if self.checkpoint or self.spec.handed else BLOCK_SIZE * self.spec.hidden * 2
        layout = StateLayout(replace(self.spec, cache_dtype=dtype), kernels, slides=False)
        return layout.block_bytes + states, layout.row_bytes
