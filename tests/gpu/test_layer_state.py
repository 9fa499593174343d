"""Whole models with recurrent layers, windows and shared caches on the GPU back end."""

from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch

from tailrace import StartupError
from tailrace.engine.plan import Drafts
from tailrace.engine.runner import selfcheck
from tailrace.engine.step import DraftOffer
from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.conftest import ON_GPU
from tests.gpu.conftest import open_device
from tests.support.checkpoints import KINDS, VOCAB, save_tiny
from tests.support.drafts import always_draft
from tests.support.engines import Driver, request

pytestmark = pytest.mark.timeout(900)

# The interpreter is slow, so its models are the smallest that have every kind of layer.
SMALLER = {
    "qwen3.5": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    "nemotron-h": {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3, "mamba_num_heads": 2},
    "gemma4": {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "sliding_window": 5}
    | {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}
    | {"num_attention_heads": 2, "num_key_value_heads": 1},
}
SIZES = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "max_model_len": 96}
if ON_GPU:
    SMALLER, SIZES = {}, {"max_num_seqs": 16, "max_num_batched_tokens": 64}


@pytest.fixture(autouse=True)
def short_self_check(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(selfcheck, "_REQUESTS", [(3, 2, selfcheck._REQUESTS[1][2])])


def saved(folder, kind, dtype=torch.float32):
    family, fields = KINDS[kind]
    with mock.patch.dict(KINDS, {kind: (family, fields | SMALLER.get(kind, {}))}):
        return save_tiny(folder, kind, dtype)


def crib(replies):
    """A drafter that knows the replies, but gets every third token wrong."""

    def guess(sequence, depth):
        right = enumerate(replies[sequence.request.id][0])
        tokens = [(token + (at % 3 == 0)) % VOCAB for at, token in right]
        return tokens[sequence.generated :][:depth]

    return SimpleNamespace(
        name="crib",
        cost_ratio=0,
        offer=lambda sequence: DraftOffer(3),
        draft=lambda step, depths: Drafts([guess(*pair) for pair in depths.items()]),
        fill=lambda sequence: None,
    )


def test_a_speculating_delta_net_gives_the_bits_of_plain_eager_decoding(tmp_path):
    def traffic():
        return [request(1, 9, 8, temperature=1.0), request(2, 2, 4)]

    folder, settings = saved(tmp_path, "qwen3.5", torch.bfloat16), SIZES | {"deterministic": True}
    alone = settings | {"max_num_seqs": 1, "max_num_batched_tokens": 5}
    expected = Driver(folder, gpu=open_device(), graphs="off", **alone).run(*traffic())
    driver = Driver(folder, gpu=open_device(), speculate="ngram", **settings)
    assert not driver.runner.caches.rows.any()
    driver.scheduler.strategy.drafter = crib(expected)
    always_draft(driver.scheduler, depth=3)
    assert driver.run(*traffic()) == expected
    assert min(driver.scheduler.stats.tokens[kind] for kind in ("accepted", "rejected")) > 1
    assert driver.runner.eager_steps == 0


def logits_of(results):
    return numpy.frombuffer(b"".join(row for _, rows in results.values() for row in rows), "f4")


@pytest.mark.parametrize(("kind", "prompt"), [("nemotron-h", 34), ("gemma4", 66)])
def test_replay_matches_the_reference_and_a_warm_cache_changes_no_bit(tmp_path, kind, prompt):
    """The cache holds a snapshot for Mamba-2. Gemma 4 has freed a block behind its window."""
    folder, first = saved(tmp_path, kind), request(1, prompt, 2)
    driver = Driver(folder, gpu=open_device(), deterministic=True, **SIZES)
    cold = driver.run(first, request(2, 3, 2))
    expected = Driver(folder, ReferenceKernels(), graphs="off").run(
        request(1, prompt, 2), request(2, 3, 2)
    )
    assert logits_of(cold) == pytest.approx(logits_of(expected), abs=0.005)
    assert driver.run(again := request(1, prompt, 2))["r1"] == cold["r1"]
    assert (again.timeline.cached_tokens, driver.runner.eager_steps) == (prompt - 2, 0)


def start_mamba(folder):
    sizes = SIZES | {"max_num_seqs": 1, "max_num_batched_tokens": 3}
    return Driver(saved(folder, "nemotron-h"), gpu=open_device(), **sizes)


def test_a_snapshot_that_is_not_restored_is_refused_and_named(tmp_path, monkeypatch):
    right = GpuKernels.copy_blocks
    monkeypatch.setattr(GpuKernels, "copy_blocks", lambda *given, **_: right(*given[:4], True))
    with pytest.raises(StartupError, match="in a snapshot of recurrent state, the copy_blocks"):
        start_mamba(tmp_path)


def test_a_graph_that_does_not_advance_the_state_is_refused_and_named(tmp_path, monkeypatch):
    scan, capture = GpuKernels.scan, GpuKernels.capture

    def capture_without_keeping(kernels, region):
        with mock.patch.object(GpuKernels, "scan", lambda *given: scan(*given[:-1], False)):
            return capture(kernels, region)

    monkeypatch.setattr(GpuKernels, "capture", capture_without_keeping)
    with pytest.raises(StartupError, match="mixed steps of size 3 leaves another recurrent state"):
        start_mamba(tmp_path)
