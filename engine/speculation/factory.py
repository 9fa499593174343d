"""Builds the scheduler's speculation strategy, with the drafter that suits the loaded models."""

from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.limits import Limits
from tailrace.engine.models.decoder import Decoder
from tailrace.engine.models.spec import ModelSpec
from tailrace.engine.parallel.lockstep import Leader
from tailrace.engine.runner.runner import Runner
from tailrace.engine.speculation.draft_model import ModelDrafter, WindowDrafter
from tailrace.engine.speculation.drafter import Drafter
from tailrace.engine.speculation.ngrams import NgramDrafter
from tailrace.engine.speculation.speculator import Speculator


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
        cost_ratio, lead = _pass_size(draft.spec) / _pass_size(model.spec), int(bool(draft.merge))
        run = leader.draft if leader and draft.parallel else runner.drafts.run
        given, handed = (run, pool, limits, draft.spec.context, cost_ratio), draft.spec.handed
        drafter = WindowDrafter(*given, handed.window) if handed else ModelDrafter(*given, lead)
    return Speculator(drafter, pool, limits.picks)


def _pass_size(spec: ModelSpec) -> int:
    return spec.layer_parameters.total + spec.vocab * spec.hidden
