"""Drives the scheduler and the runner without a thread, so that tests can see the logits."""

import itertools
import queue
import random
from collections import defaultdict, deque
from dataclasses import replace
from types import SimpleNamespace

import torch

from tailrace.engine.core import EngineCore
from tailrace.engine.devices import cpu_device, gpu_device
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.weights import WeightLoader
from tailrace.engine.models.caches import Caches, StateLayout
from tailrace.engine.models.coded import ActivationPaths
from tailrace.engine.parallel.handshake import join
from tailrace.engine.request import Failure, Request
from tailrace.engine.sampling.params import Sampling, noise_stream
from tailrace.engine.settings import EngineSettings
from tailrace.engine.startup import load
from tests.support.batches import Sequences, spans
from tests.support.checkpoints import VOCAB
from tests.support.sampling import bits

END = 1


class Driver:
    def __init__(self, folder, kernels=None, vocab=VOCAB, gpu=None, rendezvous=None, **settings):
        settings = EngineSettings(**{"max_model_len": 256, "max_num_seqs": 16} | settings)
        device = gpu_device(settings, gpu) if gpu else cpu_device(settings, kernels)
        checkpoint, self.group, draft = Checkpoint(str(folder)), None, None
        if rendezvous:
            self.group, device, vocab = join(rendezvous, checkpoint, settings, vocab, device)
        if settings.draft_model and not (rendezvous and rendezvous.rank):
            draft = Checkpoint(str(settings.draft_model))
        self.loaded = load(checkpoint, settings, vocab, device, draft, self.group)
        self.scheduler, self.runner = self.loaded.scheduler, self.loaded.runner
        self.tokens, self.logits = defaultdict(list), defaultdict(list)

    def launch(self):
        return self.scheduler.launch((self.loaded.leader or self.runner).launch)()

    def step(self):
        if plan := self.scheduler.plan():
            result = self.launch()
            picks = range(len(result.tokens))
            if result.accepted:
                entries = zip(spans(e.length for e in plan.entries), result.accepted, strict=True)
                picks = [first + i for (first, _), kept in entries for i in range(kept + 1)]
            for i, output in zip(picks, self.scheduler.commit(result), strict=False):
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

    def serve(self, *requests, between=lambda step: None):
        """Each request's outputs. `between` is called after every step, with its number."""
        for request in requests:
            self.scheduler.add(request)
        outputs = defaultdict(list)
        for step in itertools.count():
            if self.scheduler.plan():
                for output in self.scheduler.commit(self.launch()):
                    outputs[output.request_id].append(output)
            elif not self.scheduler.paused:
                break
            between(step)
        assert self.scheduler.blocks.use.active == 0
        return outputs


class LateRunner:
    """Computes a step only when its result is wanted, by when the next has been planned."""

    steps_in_flight = 2

    def __init__(self, runner):
        self._runner, self._queued, self.depths, self.samplers = runner, deque(), [], []

    def launch(self, plan):
        self._queued.append(plan)
        self.depths.append(len(self._queued))
        return lambda: self._runner.launch(self._queued.popleft())()

    def launch_forward(self, plan):
        def launch_sampler(sampler):
            self.samplers.append(sampler)
            return lambda: self._runner.launch_forward(self._queued.popleft())(sampler)()

        self.launch(plan)
        return launch_sampler


class Staircase:
    """A grammar: modulo 7, each token is one or two above the last. It may end after `least`."""

    ready = True

    def __init__(self, least=1000, fails_at=None):
        self.seen, self._least, self._fails_at = [], least, fails_at
        self.error = None

    @property
    def choices(self):
        last = self.seen[-1] if self.seen else 0
        steps = {token for token in range(END + 1, VOCAB) if (token - last) % 7 in (1, 2)}
        return steps | {END} if len(self.seen) >= self._least else steps

    @property
    def allowed(self):
        return b"" if self.error else bits(self.choices)

    def advance(self, token):
        if token not in self.choices or len(self.seen) == self._fails_at:
            self.error = f"no way on after {len(self.seen)} tokens"
        self.seen.append(token)

    def masks_after(self, drafts):
        ahead, masks = Staircase(self._least, self._fails_at), []
        ahead.seen, ahead.error = list(self.seen), self.error
        for token in drafts:
            ahead.advance(token)
            if ahead.error:
                break
            masks.append(ahead.allowed)
        return masks


class SlowStaircase(Staircase):
    """After its `n`th token, its mask is ready only when it has been asked for `delay(n)` times."""

    def __init__(self, delay, **options):
        super().__init__(**options)
        self._delay, self._left, self.wake = delay, 0, lambda: None

    @property
    def ready(self):
        if late := self._left:
            self._left -= 1
            self.wake()
        return not late

    @property
    def allowed(self):
        assert not self._left, "the engine waited for a slow mask"
        return super().allowed

    def advance(self, token):
        super().advance(token)
        self._left = self._delay(len(self.seen))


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


def featured(prompt=40, reply=30, **given):
    """A request for each of penalties, biases, `min_tokens` and a grammar, and one with all."""
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.4, "presence_penalty": -1.5}
    bias = {"logit_bias": ((END, 100.0), (9, 2.5), (VOCAB - 1, 3.0))}
    ends = {"end_tokens": frozenset({END})}
    kinds = {
        "penalized": (penalties, {"prompt_logprobs": 0}),
        "biased": ({"logit_bias": bias["logit_bias"][1:]}, {"logprobs": 0}),
        "held": (bias, {"min_tokens": reply - 2, **ends}),
        "guided": (bias, {"grammar": Staircase(reply - 2), "logprobs": 5, **ends}),
        "all": (
            penalties | bias,
            {"grammar": Staircase(1), "min_tokens": reply - 1, **ends}
            | {"logprobs": 2, "prompt_logprobs": 3},
        ),
    }
    return [
        replace(request(50 + i, prompt + i, reply, **sampling | given), id=name, **fields)
        for i, (name, (sampling, fields)) in enumerate(kinds.items())
    ]


def caches_of(decoder, sequences):
    """For one row, whose one block table keeps every block."""
    layout = StateLayout(decoder.spec, decoder.kernels, slides=False)
    return Caches(layout, decoder.kernels, sequences.blocks, rows=2, held=0)


def scorer(model, kernels, int8=False, path="a16", context=512):
    """A function from tokens to the logits at every position, computed in uneven chunks."""
    checkpoint = Checkpoint(str(model))
    spec = checkpoint.spec
    coded = checkpoint.package and checkpoint.package.coded, ActivationPaths(path)
    decoder = WeightLoader(
        checkpoint.tensors(), spec, kernels, "int8" if int8 else "auto", context, *coded
    ).load()
    buffers = decoder.allocate_buffers(150)
    kernels.reserve(150, 1, spec.vocab, context)

    def score(tokens):
        sequences = Sequences(kernels, 1, len(tokens))
        caches = caches_of(decoder, sequences)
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
    served = serve_overlapped(driver, requests, runner)
    return {name: [output.token for output in outputs] for name, outputs in served.items()}


def serve_overlapped(driver, requests, runner=None):
    """Each request's outputs from the real engine thread, which keeps its steps in flight."""
    outputs = queue.SimpleQueue()
    listener = SimpleNamespace(on_step=outputs.put, on_exit=outputs.put)
    core = EngineCore(driver.scheduler, runner or driver.runner, listener)
    for asked in requests:
        core.submit(asked)
        if isinstance(asked.grammar, SlowStaircase):
            asked.grammar.wake = core.wake
    core.start()
    served, left = defaultdict(list), len(requests)
    try:
        while left:
            if isinstance(step := outputs.get(timeout=600), Exception):
                raise step
            for output in step:
                served[output.request_id].append(output)
                left -= isinstance(output, Failure) or output.finish_reason is not None
    finally:
        core.stop()
    return served
