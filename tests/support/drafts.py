"""Speculation whose drafts don't depend on the clock."""

import random
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import Driver

DRAFTERS = ("ngram", "draft", "mtp")


def save_blurred(source, folder):
    """A draft model that often agrees with its source."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors, seeded = load_file(source / "model.safetensors"), torch.Generator().manual_seed(0)
    blurred = {n: t + 0.06 * torch.randn(t.shape, generator=seeded) for n, t in tensors.items()}
    save_file(blurred, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def always_draft(scheduler, depth=None):
    """Makes the scheduler draft even when that is slower than plain decoding.

    Each sequence gets `depth` drafts, or by default a number that varies by row and position.
    """

    def choose(offers, batch, room):
        depths = {}
        for sequence, offer in offers.items():
            varied = random.Random(len(sequence.tokens) + sequence.row).randrange(8)
            if drafts := min(depth or varied, offer.most, room):
                depths[sequence], room = drafts, room - drafts
        return depths

    scheduler.strategy.depths.choose = choose


class Drafting(Driver):
    """Keeps what was drafted, by request and by the number of tokens that it followed."""

    def __init__(self, *given, depth=None, **settings):
        super().__init__(*given, **settings)
        always_draft(self.scheduler, depth)
        self.drafts, self.caught_up, drafter = {}, 0, self.scheduler.strategy.drafter
        draft = drafter.draft

        def recorded(step, depths):
            drafts = draft(step, depths)
            self.caught_up += drafts.caught_up
            for sequence, tokens in zip(depths, drafts.tokens, strict=True):
                self.drafts[sequence.request.id, len(sequence.tokens)] = tokens
            return drafts

        drafter.draft = recorded

    @property
    def accepted(self):
        return self.scheduler.stats.tokens["accepted"]

    @property
    def rejected(self):
        return self.scheduler.stats.tokens["rejected"]

    @property
    def replayed(self):
        return {(key.phase, key.sampling) for key, c in self.runner.graphs.items() if c.replays}
