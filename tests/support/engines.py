"""Drives the scheduler and the runner without a thread, so that tests can see the logits."""

import itertools
import queue
import random
from collections import defaultdict
from types import SimpleNamespace

import torch

from tailrace.engine.core import Core
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.decoder import Activations
from tailrace.engine.models.weights import WeightLoader
from tailrace.engine.request import Request
from tailrace.engine.sampling.params import Sampling, noise_stream
from tailrace.engine.settings import EngineSettings
from tailrace.engine.startup import load
from tailrace.engine.targets import cpu_target, gpu_target
from tests.support.batches import Sequences
from tests.support.checkpoints import VOCAB


class Driver:
    def __init__(self, folder, kernels=None, vocab=VOCAB, gpu=None, **settings):
        settings = EngineSettings(**{"max_model_len": 256, "max_num_seqs": 16} | settings)
        target = gpu_target(settings, gpu) if gpu else cpu_target(settings, kernels)
        self.loaded = load(Checkpoint(str(folder)), settings, vocab, target)
        self.scheduler, self.runner = self.loaded.scheduler, self.loaded.runner
        self.tokens, self.logits = defaultdict(list), defaultdict(list)

    def step(self):
        if plan := self.scheduler.plan():
            for i, output in enumerate(self.scheduler.commit(self.runner.launch(plan)())):
                self.tokens[output.request_id].append(output.token)
                self.logits[output.request_id].append(self.runner.logits[i].cpu().numpy().tobytes())
        return plan

    def run(self, *requests):
        """Each request's tokens, and the bits of the logits that they were drawn from."""
        for request in requests:
            self.scheduler.add(request)
        while self.step():
            pass
        assert self.scheduler.blocks.use.active == 0
        return {r.id: (self.tokens.pop(r.id), self.logits.pop(r.id)) for r in requests}


def request(seed, prompt=20, max_tokens=20, **sampling):
    tokens = tuple(random.Random(seed).choices(range(VOCAB), k=prompt))
    return Request(f"r{seed}", tokens, max_tokens, Sampling(stream=noise_stream(seed), **sampling))


def crowd(count, longest=70):
    """Requests of many lengths, greedy and not, none of them with the capture's parameters."""
    styles = [
        {"temperature": 1.3},
        {},
        {"temperature": 0.4, "top_k": 5},
        {"temperature": 2.0, "top_p": 0.5},
        {"temperature": 1.0, "min_p": 0.2, "top_k": 120, "top_p": 0.99},
    ]
    sizes = random.Random(count)
    return [
        request(100 + i, sizes.randint(1, longest), sizes.randint(2, longest), **styles[i % 5])
        for i in range(count)
    ]


def scorer(model, kernels, int8=False):
    """A function from tokens to the logits at every position, computed in uneven chunks."""
    checkpoint = Checkpoint(str(model))
    spec = checkpoint.spec
    decoder = WeightLoader(checkpoint.tensors(), spec, kernels, int8).load(512)
    buffers = Activations.allocate(kernels, spec, 150)
    kernels.reserve(150, 1, spec.vocab)

    def score(tokens):
        sequences = Sequences(kernels, 1, len(tokens))
        caches = kernels.allocate_cache(spec.cache_shape, sequences.blocks)
        logits = torch.zeros(len(tokens), spec.vocab, device=kernels.device)
        cuts = sorted({0, *range(150, len(tokens), 150), *range(len(tokens) - 3, len(tokens) + 1)})
        for start, end in itertools.pairwise(cuts):
            batch = sequences.step({1: tokens[start:end]}, pick_all=True)
            for attend in decoder.trunk(batch, caches, buffers):
                attend(batch)
            decoder.score(logits[start:end], batch, buffers)
        kernels.synchronize()
        return logits.cpu()

    return score


def run_overlapped(driver, requests, runner=None):
    """Each request's tokens from the real engine thread, which keeps its steps in flight."""
    outputs = queue.SimpleQueue()
    listener = SimpleNamespace(on_step=outputs.put, on_exit=outputs.put)
    core = Core(driver.scheduler, runner or driver.runner, listener)
    for asked in requests:
        core.submit(asked)
    core.start()
    tokens, left = defaultdict(list), len(requests)
    try:
        while left:
            if isinstance(step := outputs.get(timeout=600), Exception):
                raise step
            for output in step:
                tokens[output.request_id].append(output.token)
                left -= output.finish_reason is not None
    finally:
        core.stop()
    return tokens
