"""From the settings to a drafter: what it needs in memory, and its weights."""

from dataclasses import dataclass
from typing import Any, Self

from tailrace.engine.errors import StartupError
from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.limits import Limits
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.decoder import Decoder, block_bytes
from tailrace.engine.models.spec import ModelSpec
from tailrace.engine.parallel.lockstep import Leader
from tailrace.engine.runner.runner import Runner
from tailrace.engine.speculation.drafter import Drafter
from tailrace.engine.speculation.model import ModelDrafter
from tailrace.engine.speculation.ngrams import NgramDrafter
from tailrace.engine.speculation.speculator import Speculator
from tailrace.kernels.interface import BLOCK_SIZE, Kernels

NO_PREDICTOR = "has no multi-token-prediction layer; try --speculate ngram or draft"


@dataclass(frozen=True, slots=True)
class DraftModel:
    spec: ModelSpec
    checkpoint: Checkpoint | None  # None for a layer of the target's own.

    @classmethod
    def choose(
        cls, speculate: str, target: Checkpoint, draft: Checkpoint | None, vocab: int
    ) -> Self | None:
        if speculate == "mtp":
            if not target.spec.predicts:
                raise StartupError(f"a {target.family} model {NO_PREDICTOR}")
            return cls(target.spec.predictor, None)
        if draft and draft.spec.vocab < vocab:
            raise StartupError(
                f"--draft-model has {draft.spec.vocab} token ids, but the model has {vocab}"
            )
        return cls(draft.spec, draft) if draft else None

    def block_bytes(self, kernels: Kernels[Any, Any]) -> int:
        states = 0 if self.checkpoint else BLOCK_SIZE * self.spec.hidden * 2
        return block_bytes(kernels, self.spec) + states


def speculator(
    model: Decoder,
    draft: Decoder | None,
    runner: Runner,
    pool: BlockPool,
    limits: Limits,
    leader: Leader | None = None,
) -> Speculator:
    drafter: Drafter = NgramDrafter(limits.drafts)
    if draft and runner.drafts:
        share, lead = _pass_size(draft.spec) / _pass_size(model.spec), int(bool(draft.merge))
        run = leader.draft if leader and draft.spread else runner.drafts.run
        drafter = ModelDrafter(run, pool, limits, draft.spec.context, share, lead)
    return Speculator(drafter, pool, limits.picks)


def _pass_size(spec: ModelSpec) -> int:
    return spec.layer_parameters + spec.vocab * spec.hidden
