"""Batches for calling kernels and models directly."""

import itertools
from dataclasses import replace

import torch

from tailrace.engine.plan import Admission, Entry, Grant, StepPlan
from tailrace.engine.runner.inputs import Inputs
from tailrace.engine.sampling.params import Sampling
from tailrace.kernels.interface import BLOCK_SIZE


class Sequences:
    """Rows 1 to `rows`, each with room for `length` tokens in blocks that lie scattered."""

    def __init__(self, kernels, rows, length, samplings=None, vocab=1):
        per_row = -(-length // BLOCK_SIZE)
        self.blocks = rows * per_row + 1
        self._kernels = kernels
        self._inputs = Inputs(kernels, rows, rows * length, per_row, vocab)
        order = torch.randperm(rows * per_row, generator=torch.Generator().manual_seed(0)) + 1
        grants = [Grant(row, 0, own.tolist()) for row, own in enumerate(order.split(per_row), 1)]
        samplings = samplings or [Sampling()] * rows
        admissions = [Admission(row, 0, sampling) for row, sampling in enumerate(samplings, 1)]
        self._inputs.stage(StepPlan(0, admissions, grants, [], "general"))

    def admit(self, admissions, masks):
        """Over tables that are full of what an earlier request might have left."""
        self._kernels.synchronize()
        tables = self._inputs.tables
        for table, junk in ((tables.counts, 7), (tables.biases, torch.nan), (tables.masks, 0)):
            table.fill_(junk)
        self._inputs.stage(StepPlan(0, admissions, [], [], "general", masks))

    def step(self, tokens_by_row, pick_all=False, padding=0, sampled=True):
        entries = [Entry(row, tokens, True) for row, tokens in tokens_by_row.items()]
        shape = self._inputs.stage(StepPlan(0, [], [], entries, "general"), padding, sampled)
        batch = self._inputs.batch(shape)
        self._kernels.prepare(batch)
        if pick_all:
            return replace(batch, picks=torch.arange(shape.tokens).to(batch.picks))
        return batch


def second_cache(kernels, shape, blocks):
    """One layer's cache, which follows another layer's in each block."""
    size = kernels.cache_bytes(shape)
    return kernels.cache_in(
        kernels.allocate_blocks(blocks, kernels.block_bytes(2 * size)), size, shape
    )


def spans(sizes):
    return itertools.pairwise(itertools.accumulate(sizes, initial=0))


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
