"""Whole models on the GPU back end: start-up, graphs, overlap and the self-check."""

import contextlib
from dataclasses import astuple, replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from tailrace import StartupError
from tailrace.engine.runner import selfcheck
from tailrace.engine.runner.graphs import Captured
from tailrace.engine.runner.runner import Runner
from tailrace.kernels.gpu import attention, logprobs, rowwise
from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.interface import CaptureError
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.conftest import ON_GPU
from tests.gpu.conftest import open_device
from tests.support.checkpoints import save_tiny
from tests.support.devices import GRAPH_BYTES, InterpretedDevice
from tests.support.engines import (
    Driver,
    SlowStaircase,
    Staircase,
    crowd,
    featured,
    request,
    run_overlapped,
    scorer,
    serve_overlapped,
)

pytestmark = pytest.mark.timeout(900)

SIZES = {"max_num_seqs": 16, "max_num_batched_tokens": 64}
if not ON_GPU:  # The interpreter is slow, so its steps are small.
    SIZES = {"max_num_seqs": 3, "max_num_batched_tokens": 16}


def start(folder, device=None, **settings):
    return Driver(folder, gpu=device or open_device(), **SIZES | settings)


def reference(folder):
    """The reference kernels, because a GPU host need not have the CPU extension."""
    return Driver(folder, ReferenceKernels(), graphs="off")


def shorten_the_self_check(monkeypatch):
    short = [(3, *rest) for _, *rest in selfcheck._REQUESTS[1:]]
    monkeypatch.setattr(selfcheck, "_REQUESTS", short)


def traffic():
    return crowd(25, longest=70) if ON_GPU else crowd(5, longest=14)


def tokens_of(results):
    return {name: tokens for name, (tokens, _) in results.items()}


@pytest.fixture(scope="module")
def shared(tiny):
    """A float32 engine, whose tokens equal the reference's, and a copy of its state at start."""
    driver = start(tiny(), device := open_device(), prefix_cache=False)
    runner = driver.runner
    return SimpleNamespace(
        driver=driver,
        device=device,
        graph_counts={(runner.captures[key], c.replays) for key, c in runner.graphs.items()},
        step_counts=(runner.eager_steps, runner.busy_seconds),
        tensors=[x.clone() for x in (*astuple(runner.inputs.state), *runner.caches.paged)],
    )


@pytest.fixture
def engine(shared):
    return shared.driver, shared.device


def test_warm_up_capture_and_the_self_check_leave_nothing_behind(shared):
    assert shared.graph_counts == {(1, 0)}
    assert shared.step_counts == (0, 0)
    assert not any(tensor.any() for tensor in shared.tensors)


def test_graphs_report_the_kernels_that_they_hold(engine):
    graphs = engine[0].runner.graphs
    greedy, general = (graphs["decode", 1, variant].nodes for variant in ("greedy", "general"))
    mixed = graphs["mixed", 16, None]
    assert (greedy["prepare_kernel"], greedy["attend_kernel"], greedy["choose_kernel"]) == (1, 2, 1)
    assert general - greedy == {"narrow_kernel": 4, "cutoff_kernel": 1, "perturb_kernel": 1}
    assert (len(mixed.pieces), mixed.nodes["store_kv_kernel"]) == (3, 2)
    assert not mixed.nodes.keys() & {"attend_kernel", "prepare_kernel", "scan_kernel"}


def test_replay_with_two_steps_in_flight_equals_the_reference_run_eagerly(engine, tiny):
    driver, _ = engine
    ours, theirs = run_overlapped(driver, traffic()), tokens_of(reference(tiny()).run(*traffic()))
    # A real GPU sums in another order, so one near tie among a thousand draws may go the other way.
    assert sum(ours[name] != tokens for name, tokens in theirs.items()) <= (1 if ON_GPU else 0)
    replayed = {(k.phase, k.sampling) for k, c in driver.runner.graphs.items() if c.replays}
    assert replayed >= {("mixed", None), ("decode", "general")}
    assert driver.runner.eager_steps == 0
    assert driver.runner.busy_seconds > 0


def test_penalties_masks_and_scores_equal_the_references(engine, tiny):
    def requests():
        return featured(prompt=4, reply=5, temperature=0.9)

    def scores(outputs):
        found = [*(outputs[0].prompt_scores or []), *(o.score for o in outputs if o.score)]
        return [x for s in found for x in (s.logprob, *s.top_logprobs)]

    driver, _ = engine
    ours = serve_overlapped(driver, requests())
    theirs = reference(tiny()).serve(*requests())
    for name, outputs in theirs.items():
        assert [o.token for o in ours[name]] == [o.token for o in outputs]
        assert scores(ours[name]) == pytest.approx(scores(outputs), abs=0.005)
    assert len(scores(ours["all"])) == 7 * 4 + 5 * 3
    assert driver.runner.eager_steps == 0


def test_a_grammar_gets_every_step_and_its_masks_follow_the_forward_pass(engine, tiny):
    (driver, device), queued = engine, []

    class Watched(Staircase):
        def advance(self, token):
            queued.append(set() if ON_GPU else {name for name, _ in device.queue})
            super().advance(token)

    def requests(grammar):
        return [replace(request(1, 3, 5, temperature=0.9), grammar=grammar), request(2, 2, 5)]

    before = driver.runner.replayed_steps
    ours = run_overlapped(driver, requests(Watched()))
    assert driver.runner.replayed_steps - before == 5
    assert ours == tokens_of(reference(tiny()).run(*requests(Staircase())))
    assert ON_GPU or all("attend_kernel" in q and "choose_kernel" not in q for q in queued)
    assert run_overlapped(driver, requests(SlowStaircase(lambda n: n % 3))) == ours


@contextlib.contextmanager
def no_synchronisation(device):
    if ON_GPU:
        torch.cuda.set_sync_debug_mode("error")
        try:
            with (
                mock.patch.object(device, "wait", side_effect=AssertionError("a step waited")),
                mock.patch.object(device, "pinned", side_effect=AssertionError("a step pinned")),
            ):
                yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    else:
        before = device.clock, device.waits, device.pinned_count
        yield
        assert (device.clock, device.waits, device.pinned_count) == before


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_launching_a_step_waits_for_nothing(engine):
    (driver, device), scheduler = engine, engine[0].scheduler
    asked = request(1, 9, 2, temperature=1.0, presence_penalty=1.0, logit_bias=((5, 1.0),))
    scheduler.add(replace(asked, min_tokens=1, logprobs=1, prompt_logprobs=1))
    with no_synchronisation(device):
        steps = [driver.runner.launch(scheduler.plan()) for _ in range(2)]
    reasons = [output.finish_reason for step in steps for output in scheduler.commit(step())]
    assert reasons == [None, "length"]


@pytest.fixture(scope="module")
def half(tmp_path_factory):
    """A tiny model in 16-bit floats."""
    return save_tiny(
        tmp_path_factory.mktemp("half"), "qwen3", torch.bfloat16 if ON_GPU else torch.float16
    )


@pytest.mark.parametrize("weights", ["auto", "int8"] if ON_GPU else ["int8"])
def test_deterministic_bits_ignore_graphs_the_crowd_chunks_and_the_cache(
    half, weights, monkeypatch
):
    def subject():
        return request(7, prompt=35, max_tokens=6, temperature=0.9, top_k=80, top_p=0.95)

    if not ON_GPU:  # It is slow to interpret, and the `shared` fixture runs all of it.
        shorten_the_self_check(monkeypatch)
    settings = {"deterministic": True, "weights": weights}
    eager = start(half, graphs="off", max_num_seqs=1, max_num_batched_tokens=7, **settings)
    expected = eager.run(subject()) | eager.run(*traffic())
    replayed, again = start(half, **settings), subject()
    assert replayed.run(*traffic(), subject()) == expected
    assert replayed.run(again)["r7"] == expected["r7"]
    assert again.timeline.cached_tokens == 32
    assert (replayed.runner.eager_steps, eager.runner.graphs) == (0, {})


@pytest.mark.parametrize("kind", ["llama-tied-biased", "mistral", "qwen3", "gpt2"])
def test_logits_match_transformers(tiny, device, dtype, kind):
    tokens = list(request(0, prompt=200 if ON_GPU else 56).prompt)
    with torch.no_grad():
        oracle = AutoModelForCausalLM.from_pretrained(tiny(kind))
        exact = oracle(torch.tensor([tokens])).logits[0].log_softmax(1)
    ours = scorer(tiny(kind), GpuKernels(device, dtype, False))(tokens).log_softmax(1)
    limit = {torch.float32: 1e-5, torch.float16: 1e-4, torch.bfloat16: 5e-3}[dtype]
    assert (exact.exp() * (exact - ours)).sum(1).mean() < limit


@pytest.fixture
def start_small(tiny, monkeypatch):
    shorten_the_self_check(monkeypatch)
    return lambda *device, **settings: start(tiny(), *device, max_num_seqs=2, **settings)


def test_the_self_checks_memory_goes_back_to_the_driver(start_small, monkeypatch):
    device, calls = open_device(), []
    monkeypatch.setattr(selfcheck, "self_check", lambda *_: calls.append("check"))
    monkeypatch.setattr(device, "free_memory", lambda: calls.append("release") or 1 << 30)
    start_small(device, max_num_batched_tokens=2, graphs="off")
    assert calls[-2:] == ["check", "release"]


def test_a_wrong_kernel_is_refused_and_its_layer_named(start_small, monkeypatch):
    attend = attention.attend

    def wrong_in_the_second_layer(launch, out, qkv, cache, heads, batch, scratch):
        attend(launch, out, qkv, cache, heads, batch, scratch)
        if cache.storage_offset():
            launch.device.copy(out[0], out[-1] if len(out) > 1 else qkv[0, : out.shape[1]])

    monkeypatch.setattr(attention, "attend", wrong_in_the_second_layer)
    with pytest.raises(StartupError, match=r"failed: in layer 1's attention, the attend"):
        start_small()


def test_a_wrong_rank_is_refused_and_named(start_small, monkeypatch):
    rank = logprobs.rank

    def without_the_rank(launch, out, *arguments):
        rank(launch, out, *arguments)
        launch.device.copy(out[0, 1:2], out[0, :1])

    monkeypatch.setattr(logprobs, "rank", without_the_rank)
    with pytest.raises(StartupError, match="self-check failed: in the logprobs, the rank kernel"):
        start_small()


@pytest.mark.parametrize(
    ("stale", "words"), [(True, "gives logits that differ"), (False, "draws other tokens")]
)
def test_a_stale_graph_or_the_wrong_sampler_is_refused_and_named(
    start_small, monkeypatch, stale, words
):
    capture = Runner.capture

    def capture_and_swap(runner, *_):
        capture(runner)
        nothing = Captured([SimpleNamespace(replay=lambda: None)])
        graphs = runner.graphs
        graphs["decode", 2, "general"] = nothing if stale else graphs["decode", 2, "greedy"]

    monkeypatch.setattr(Runner, "capture", capture_and_swap)
    with pytest.raises(StartupError, match=f"the graph for general decode steps of size 2 {words}"):
        start_small()


def test_kernel_detail_turns_graphs_off_and_times_each_launch(start_small):
    driver = start_small(trace_detail="kernel")
    driver.scheduler.add(request(1, prompt=3, max_tokens=1))
    cost = driver.runner.launch(driver.scheduler.plan())().cost
    names = [name for name, _ in cost.laps]
    assert (cost.graph, names.count("attend_kernel"), names[-1]) == (None, 2, "choose_kernel")
    assert 0 < sum(seconds for _, seconds in cost.laps) <= cost.seconds + 1e-9


def test_a_kernel_compiled_after_the_warm_up_is_an_error(device):
    kernels = GpuKernels(device, torch.float16, False)
    x, ids = torch.zeros(2, 4, 40, device=device.place), torch.zeros(4, device=device.place).int()
    with pytest.raises(CaptureError, match="warmed up"):
        kernels.capture(lambda: kernels.select(*x, ids))
    kernels.select(*x, ids)
    kernels.freeze()
    kernels.select(x[0, :1], x[1], ids[1:2])
    with pytest.raises(CaptureError, match=f"{rowwise.select_kernel.fn.__name__} was compiled"):
        kernels.select(*x.view(2, 8, 20)[:, :4], ids)


@pytest.mark.skipif(ON_GPU, reason="needs a GPU of a known, small size")
def test_the_cache_takes_what_weights_and_graphs_leave_of_the_allowed_share(
    start_small, monkeypatch
):
    monkeypatch.setattr("tailrace.engine.limits._HEADROOM", 0)
    device = InterpretedDevice(memory=32 * GRAPH_BYTES)
    driver = start_small(device, max_model_len=None, gpu_memory_utilization=0.5)
    used = 32 * GRAPH_BYTES - device.free_memory()
    assert len(device.graphs) == 2 * 3 + 3
    assert used == pytest.approx(16 * GRAPH_BYTES, rel=0.01)
    assert driver.loaded.limits.blocks * driver.loaded.memory.block > 4 * GRAPH_BYTES


@pytest.mark.skipif(ON_GPU, reason="needs a GPU of a known, small size")
def test_too_little_gpu_memory_names_the_setting(start_small):
    with pytest.raises(StartupError, match="not enough GPU memory within --gpu-memory-utilization"):
        start_small(InterpretedDevice(memory=1 << 20))
