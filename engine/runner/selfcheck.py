"""Checks a GPU at start: replays a short mixed batch, then compares each op with the reference.

Larger steps follow, up to the largest, since they use other tiles.
"""

import random
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from tailrace.engine.errors import StartupError
from tailrace.engine.kv.blocks import BlockPool
from tailrace.engine.limits import Limits
from tailrace.engine.models.adapters import Adapters, LowRank
from tailrace.engine.models.decoder import Decoder
from tailrace.engine.plan import Grid, Splice, StepPlan, StepResult
from tailrace.engine.request import Request
from tailrace.engine.runner.large_steps import LargeSteps
from tailrace.engine.runner.runner import Runner
from tailrace.engine.sampling.params import Sampling, noise_stream
from tailrace.engine.scheduler import Scheduler
from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.gpu.checked import CheckedKernels, MismatchError, row_error
from tailrace.kernels.gpu.checked_variants import VariantChecks
from tailrace.kernels.interface import BLOCK_SIZE, PADDING_ROW

# (prompt, reply, sampling): a chunked prompt beside decodes, then general and greedy decode steps.
# The first is long enough for attention to take several tiles, and to split its keys.
_REQUESTS = (
    (150, 5, Sampling(repetition_penalty=1.3, frequency_penalty=0.5, presence_penalty=0.5)),
    (5, 3, Sampling(0.9, top_k=20, top_p=0.95, stream=noise_stream(1), logit_bias=((1, 3.0),))),
    (42, 3, Sampling(1.6, top_p=0.97, min_p=0.001, stream=noise_stream(2))),
)
_STEP_TOKENS = 48
_CACHE_TOKENS = 256
_ROWS = 1 + len(_REQUESTS)  # Including the padding row.
# A replay runs the very same kernels, so it should be far closer than this.
_TOLERANCE = 0.05
_TRIAL, _TRIAL_RANK = -1, 8  # A random adapter, which all but one of the requests use.


def self_check(runner: Runner, model: Decoder, limits: Limits) -> None:
    """Raises StartupError on a mismatch. Otherwise leaves the runner as it was."""
    blocks = min(limits.blocks, runner.paging.holding(_CACHE_TOKENS, BLOCK_SIZE))
    pool = BlockPool(blocks, BLOCK_SIZE, prefix_cache=False, paging=runner.paging)
    scheduler = Scheduler(pool, limits.rows, min(limits.step_tokens, _STEP_TOKENS))
    for index, (prompt, reply, sampling) in enumerate(_REQUESTS):
        reply = min(reply, limits.context - 1)
        tokens = random.Random(index).choices(range(runner.vocab), k=prompt)
        request = Request(str(index), tuple(tokens[: limits.context - reply]), reply, sampling)
        top = min(index, limits.logprobs)
        request = replace(request, adapter=_TRIAL if model.adapters and index != 1 else 0)
        scheduler.add(replace(request, end_tokens=frozenset({0}), min_tokens=reply, logprobs=top))

    places = {id(block.norm): block.name for block in model.blocks}
    places |= {id(block.connection): block.name for block in model.blocks if block.connection}
    for last in filter(None, (model.final_norm, model.final_connection)):
        places[id(last)] = "the output head"
    checked = CheckedKernels(cast(GpuKernels, model.kernels), places, _ROWS, bool(runner.graphs))
    if model.adapters:
        _install_trial(model.adapters)
    try:
        for plan in _plans(scheduler, limits):
            scheduler.commit(_step(runner, model, checked, plan))
        for plan in _image_plans(scheduler, limits, _check_tower(runner)):
            scheduler.commit(_step(runner, model, checked, plan))
        _check_snapshots(runner, checked)
        blocks = max(blocks, _check_large_steps(runner, model, limits, places))
    except MismatchError as error:
        raise StartupError(f"the GPU self-check failed: {error}") from None

    if model.adapters:
        model.adapters.remove(_TRIAL)
    runner.reset()
    for memory in runner.caches.paged:
        memory.view(limits.blocks + 1, -1)[: blocks + 1].zero_()
    for recurrent in runner.caches.per_row:
        recurrent.zero_()


def _check_large_steps(
    runner: Runner, model: Decoder, limits: Limits, places: Mapping[int, str]
) -> int:
    """Returns the highest block that they wrote."""
    kernels, steps = cast(GpuKernels, model.kernels), LargeSteps(runner, limits)
    seen: set[Hashable] = set()
    for plan in steps.beyond(_STEP_TOKENS, _ROWS - 1):
        rows = 1 + max(entry.row for entry in plan.entries)
        checks = VariantChecks(kernels, places, rows, bool(runner.graphs), seen)
        try:
            runner.run_eagerly(plan, replace(model, kernels=cast(Any, checks)))
        except MismatchError as error:
            raise MismatchError(f"{error}, in a step of {plan.tokens:,} tokens") from None
    return steps.reached


def _install_trial(adapters: Adapters) -> None:
    """Its updates are about a third the size of their inputs."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    updates = {
        module: LowRank(draw(_TRIAL_RANK, inputs) * inputs**-0.5, draw(outputs, _TRIAL_RANK), 0.1)
        for module, (outputs, inputs) in adapters.modules.items()
    }
    adapters.install(_TRIAL, adapters.pack(updates))


def _recurrent_state(runner: Runner) -> list[torch.Tensor]:
    """The check's rows of each per-row state."""
    return [state[:_ROWS].flatten(1) for state in runner.caches.per_row]


def _check_snapshots(runner: Runner, checked: CheckedKernels) -> None:
    """Saves row 1's state in the first blocks, and restores it into the padding row."""
    if (rows := runner.caches.rows) is not None:
        count, memory = runner.paging.snapshot, runner.caches.paged[0]
        blocks = torch.arange(1, 1 + count, dtype=torch.int32, device=rows.device)
        checked.copy_blocks(memory, blocks, rows[1].view(count, -1), to_blocks=True)
        checked.copy_blocks(memory, blocks, rows[PADDING_ROW].view(count, -1), to_blocks=False)


def _check_tower(runner: Runner) -> Grid | None:
    """Encodes a tile into the image cache's first slots, and returns its size."""
    if not (images := runner.images):
        return None
    layers, encoding = enumerate(images.tower.weights.layers), images.dummy_encoding()
    places = {id(n): f"the vision tower's layer {i}" for i, each in layers for n in each.norms}
    checked = CheckedKernels(cast(GpuKernels, images.tower.kernels), places, 0, False)
    images.encode(encoding, cast(Any, checked))
    return encoding.grid


def _image_plans(scheduler: Scheduler, limits: Limits, tile: Grid | None) -> Iterator[StepPlan]:
    """Yields the step of a prompt that starts with the tile's tokens."""
    if tile and (count := min(tile.tokens, limits.step_tokens - 1, limits.context - 2)) > 0:
        scheduler.add(Request("image", (0,) * (count + 1), 1))
        for plan in iter(scheduler.plan, None):
            plan.entries[0].splices = [Splice(0, count, 0, width=tile.width)]
            yield plan


def _plans(scheduler: Scheduler, limits: Limits) -> Iterator[StepPlan]:
    """Yields the check's steps, then under speculation a verify step of each variant.

    The drafts are arbitrary, since a wrong draft changes no reply.
    """
    yield from iter(scheduler.plan, None)
    for *_, sampling in _REQUESTS[:2] if limits.drafts and limits.context > 3 else ():
        scheduler.add(Request("drafted", (0,), 3, sampling))
        for index, plan in enumerate(iter(scheduler.plan, None)):
            plan.entries[0].drafts = [0] * (index == 1)
            yield plan


def _step(runner: Runner, model: Decoder, checked: CheckedKernels, plan: StepPlan) -> StepResult:
    state, recurrent = runner.inputs.state, _recurrent_state(runner)
    changing = (state.lengths, state.last_tokens, runner.inputs.tables.counts[:_ROWS], *recurrent)
    before = [tensor.clone() for tensor in changing]
    result = runner.launch(plan)()
    logits = runner.logits[: plan.tokens if plan.verifies else len(result.tokens)]
    replayed, lengths = logits.clone(), state.lengths.clone()
    advanced = [tensor.clone() for tensor in recurrent]

    for tensor, saved in zip(changing, before, strict=True):
        tensor.copy_(saved)
    runner.run_eagerly(plan, replace(model, kernels=cast(Any, checked)))

    graph = f"the graph for {key}" if (key := runner.key(plan)) else "an eager step"
    if result.tokens and (error := row_error(replayed, logits)) > _TOLERANCE:
        raise MismatchError(f"{graph} gives logits that differ from its kernels' by {error:.0%}")
    if not lengths.equal(state.lengths):
        raise MismatchError(f"{graph} leaves other lengths than its kernels do")
    if any(row_error(*pair) > _TOLERANCE for pair in zip(advanced, recurrent, strict=True)):
        raise MismatchError(f"{graph} leaves another recurrent state than its kernels do")
    drawn = StepResult(plan.number, checked.draw(replayed, runner.vocab) if result.tokens else [])
    if result.tokens != (drawn.verified(plan) if plan.verifies else drawn).tokens:
        raise MismatchError(f"{graph} draws other tokens from its logits than the reference")
    return result
