"""Expert and latent models in bf16 on the GPU back end: graphs, and the self-check."""

import functools
from unittest import mock

import pytest
import torch

from tailrace import StartupError
from tailrace.engine.runner import selfcheck
from tailrace.kernels.gpu.backend import GpuKernels
from tests.conftest import ON_GPU
from tests.gpu.conftest import open_device
from tests.support.checkpoints import KINDS, save_tiny
from tests.support.devices import InterpretedDevice
from tests.support.engines import Driver, crowd, request

pytestmark = pytest.mark.timeout(900)

# The interpreter is slow, so its models and steps are the smallest that reach every path: a dense
# layer, a shared indexer, and contexts several times as long as `index_topk`.
SMALLER = {
    "granitemoe": {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 24},
    "glm5": {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "index_topk": 2}
    | {"num_attention_heads": 2, "num_key_value_heads": 2, "index_n_heads": 8}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1},
}
CASES = [("granitemoe", "auto"), ("glm5", "int8")]
SIZES = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "max_model_len": 64}
if ON_GPU:
    CASES += [("granitemoe", "int8"), ("glm5", "auto"), ("deepseek-v3", "auto")]
    SMALLER, SIZES = {}, {"max_num_seqs": 16, "max_num_batched_tokens": 64}


def traffic():
    if ON_GPU:
        return crowd(25, longest=110)
    return [request(1, 5, 3, temperature=1.3, top_k=40), request(2, 1, 2)]


@pytest.fixture(scope="module", autouse=True)
def short_self_check():
    short = selfcheck._REQUESTS if ON_GPU else [(3, 2, selfcheck._REQUESTS[1][2])]
    with mock.patch.object(selfcheck, "_REQUESTS", short):
        yield


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Starts an engine without its self-check. Returns it, and a function that runs the check."""

    @functools.cache
    def folder(kind):
        family, fields = KINDS[kind]
        with mock.patch.dict(KINDS, {kind: (family, fields | SMALLER.get(kind, {}))}):
            return save_tiny(tmp_path_factory.mktemp(kind), kind, torch.bfloat16)

    @functools.cache
    def start(kind, weights, device=open_device, **changes):
        settings = SIZES | {"weights": weights, "deterministic": True} | changes
        with mock.patch.object(selfcheck, "self_check") as skipped:
            driver = Driver(folder(kind), gpu=device(), prefix_cache=False, **settings)

        def check():
            try:
                selfcheck.self_check(*skipped.call_args.args, **skipped.call_args.kwargs)
            finally:
                driver.runner.reset()

        return driver, check

    return start


@pytest.mark.parametrize(("kind", "weights"), CASES)
def test_replay_passes_the_self_check_and_gives_the_bits_of_each_request_run_eagerly(
    start, kind, weights
):
    replayed, check = start(kind, weights)
    check()
    eager, _ = start(kind, weights, graphs="off", max_num_seqs=1, max_num_batched_tokens=3)
    assert replayed.run(*traffic()) == eager.run(*traffic())
    assert (replayed.runner.eager_steps, eager.runner.replayed_steps) == (0, 0)


@pytest.mark.parametrize(
    ("case", "op", "written", "calls_before", "block"),
    [
        (CASES[0], "route", 0, 0, 1),
        (CASES[0], "route", 1, 0, 1),
        (CASES[0], "mix", 0, 1, 3),
        (CASES[1], "scatter", 0, 0, 0),
        (CASES[1], "rotate", 0, 0, 0),
        (CASES[1], "linear_heads", 0, 0, 0),
        (CASES[1], "index", 0, 0, 0),
        (CASES[1], "attend_latent", 0, 1, 2),
    ],
)
def test_a_wrong_kernel_is_named_with_its_layer(
    start, monkeypatch, case, op, written, calls_before, block
):
    driver, check = start(*case)
    place = driver.runner._model.blocks[block].name
    assert place.startswith(f"layer {block // 2}'s ")
    right, calls = getattr(GpuKernels, op), []

    def last_column_only(kernels, *arguments):
        right(kernels, *arguments)
        calls.append(out := arguments[written])
        if len(calls) > calls_before:
            for column in range(out.shape[1] - 1):
                kernels._queue.copy(out[:, column], out[:, -1])

    monkeypatch.setattr(GpuKernels, op, last_column_only)
    with pytest.raises(StartupError, match=f"self-check failed: in {place}, the {op} kernel"):
        check()


@pytest.mark.skipif(ON_GPU, reason="stands in for cuBLAS")
def test_the_self_check_rounds_as_a_graph_does_so_that_no_expert_swaps(start, monkeypatch):
    class RoundsDifferentlyInGraphs(InterpretedDevice):
        def multiply(self, out, x, weight, bias):
            super().multiply(out, x, weight, bias)
            if self._sink is not self.queue:
                self._sink.append(("multiply", lambda: out.mul_(1.01)))

    monkeypatch.setattr(selfcheck, "_TOLERANCE", 0)
    _, check = start(
        "granitemoe", "auto", RoundsDifferentlyInGraphs, deterministic=False, max_num_seqs=1
    )
    check()
