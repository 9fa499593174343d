"""A whole DeepSeek-V4 on the GPU back end: graphs, MTP drafts and the self-check."""

from unittest import mock

import pytest
import torch

from tailrace import StartupError
from tailrace.engine.runner import selfcheck
from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.conftest import ON_GPU
from tests.gpu.conftest import open_device
from tests.gpu.test_layer_state import logits_of
from tests.support.checkpoints import KINDS, save_tiny
from tests.support.deepseek_v4 import save_predicting
from tests.support.drafts import Drafting
from tests.support.engines import Driver, request

pytestmark = pytest.mark.timeout(900)

# The interpreter is slow, so its model is one indexed layer, beside the MTP layer's plain window.
SMALLER = {"num_hidden_layers": 1, "compress_ratios": [4], "sliding_window": 5, "index_topk": 2}
SMALLER |= {"num_attention_heads": 2, "index_n_heads": 8, "hc_mult": 2, "hc_sinkhorn_iters": 2}
SMALLER |= {"n_routed_experts": 3, "num_experts_per_tok": 2}
SIZES = {"max_num_seqs": 1, "max_num_batched_tokens": 4, "max_model_len": 64}
if ON_GPU:
    SMALLER, SIZES = {}, {"max_num_seqs": 16, "max_num_batched_tokens": 64}


@pytest.fixture(scope="module", autouse=True)
def short_self_check():
    short = selfcheck._REQUESTS if ON_GPU else [(4, 2, selfcheck._REQUESTS[1][2])]
    with mock.patch.object(selfcheck, "_REQUESTS", short):
        yield


def traffic():
    return [request(1, 150 if ON_GPU else 9, 40 if ON_GPU else 7, temperature=3.0)]


def smaller():
    family, fields = KINDS["deepseek-v4"]
    return mock.patch.dict(KINDS, {"deepseek-v4": (family, fields | SMALLER)})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with smaller():
        return save_predicting(tmp_path_factory.mktemp("v4"))


@pytest.fixture(scope="module")
def started(folder):
    """An engine that has passed its self-check, and a function that runs the check again."""
    settings = SIZES | {"deterministic": True, "speculate": "mtp", "prefix_cache": False}
    with mock.patch.object(selfcheck, "self_check", wraps=selfcheck.self_check) as check:
        driver = Drafting(folder, gpu=open_device(), depth=2, **settings)
    return driver, lambda: selfcheck.self_check(*check.call_args.args, **check.call_args.kwargs)


def test_replayed_drafts_give_the_bits_of_eager_decoding_which_matches_the_reference(
    folder, started
):
    driver, settings = started[0], SIZES | {"max_num_batched_tokens": 3, "max_num_seqs": 1}
    eager = Driver(folder, gpu=open_device(), graphs="off", deterministic=True, **settings)
    expected = eager.run(*traffic())
    reference = Drafting(folder, ReferenceKernels(), graphs="off", speculate="mtp", depth=2)
    assert logits_of(expected) == pytest.approx(logits_of(reference.run(*traffic())), abs=0.005)
    assert driver.run(*traffic()) == expected
    assert driver.drafts == reference.drafts
    assert min(driver.accepted, driver.rejected) > 0
    assert driver.runner.eager_steps == 0


@pytest.mark.parametrize(
    "op",
    [
        "rotate_tail",
        "store_recent",
        "index_entries",
        "attend_compressed",
        "read_streams",
        "write_streams",
    ],
)
def test_a_wrong_kernel_is_named(started, monkeypatch, op):
    (driver, check), right = started, getattr(GpuKernels, op)

    def off_by_one(kernels, out, *arguments):
        right(kernels, out, *arguments)
        kernels.synchronize()
        out += torch.ones_like(out)

    monkeypatch.setattr(GpuKernels, op, off_by_one)
    with pytest.raises(StartupError, match=f"self-check failed: in .*, the {op} kernel"):
        check()
    driver.runner.reset()


def test_bf16_with_fp8_weights_and_split_keys_passes_the_self_check(tmp_path):
    with smaller():
        folder = save_tiny(tmp_path, "deepseek-v4", torch.bfloat16)
    driver = Driver(folder, gpu=(device := open_device()), weights="fp8", **SIZES)
    assert len(driver.run(request(1, 2, 2))["r1"][0]) == 2
    if not ON_GPU:
        launched = {name for graph in device.graphs for name in graph.nodes}
        assert launched >= {"merge_kernel", "packed_linear_kernel", "compress_kernel"}
