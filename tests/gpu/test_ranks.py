"""The GPU's collectives, graphs and self-check on several ranks. gloo stands in for NCCL."""

import re
from functools import reduce

import numpy
import pytest
import torch
import triton.language as tl

from tailrace.engine.devices import gpu_device
from tailrace.engine.models.shard import scaled, spans
from tailrace.engine.parallel import mapped
from tailrace.engine.runner import selfcheck
from tailrace.engine.settings import EngineSettings
from tailrace.kernels.gpu import collectives
from tests.gpu.linked_devices import add_assembly, linked_devices
from tests.support.engines import Driver, request
from tests.support.packages import RELEASED
from tests.support.ranks import mapped_groups, on_each, ranked

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(autouse=True)
def interpreted_peers(monkeypatch):
    add_assembly(monkeypatch)
    monkeypatch.setattr(mapped, "_TRIAL_SECONDS", 600)


def gpu_groups(devices):
    return mapped_groups(len(devices), lambda rank: gpu_device(EngineSettings(), devices[rank]))


@pytest.fixture
def small_slots(monkeypatch):
    """Two programs with slots of two tiles, so that a small message takes several rounds."""
    for name in ("_PROGRAMS", "_DEPTH"):
        monkeypatch.setattr(collectives, name, tl.constexpr(2))
    monkeypatch.setattr(collectives, "_ONE_ROUND_BYTES", 50_000)


@pytest.mark.parametrize("size", [2, 3])
def test_every_rank_gets_the_sum_in_order_of_rank_and_all_columns(small_slots, size):
    groups, scales = gpu_groups(linked_devices(size)), torch.tensor([1e4, -1e4, 1])[:size, None]
    sums = [
        (torch.randn(size, rows, 1001) * scales[..., None]).to(dtype)
        for rows, dtype in ((1, torch.bfloat16), (9, torch.float32), (59, torch.bfloat16))
    ]
    expected = [reduce(torch.add, terms.float()).to(terms.dtype) for terms in sums]
    whole, gathered = torch.randn(3, 6151), torch.zeros(size, 3, 6151)

    def work(group):
        own = whole[:, scaled(spans(6151, size)[group.rank])].contiguous()
        for terms in sums:
            group.mapped.all_reduce("all-reduce", 0, terms[group.rank])
        group.mapped.all_gather(gathered[group.rank], own)

    assert on_each(groups, work) == [None] * size
    for results, right in zip([*sums, gathered], [*expected, whole], strict=True):
        torch.testing.assert_close(results, right.expand_as(results), rtol=0, atol=0)


def test_a_kernel_gives_up_on_a_silent_rank_and_sends_it_nothing_more():
    groups, terms = gpu_groups(linked_devices(3)), torch.ones(3, 3, 1, 2)  # By rank, then layer.
    for group in groups:
        group.position.limit, group.position.step = 0.05, 41

    def sum_layers(group):
        for layer, x in enumerate(terms[group.rank]):
            group.mapped.all_reduce("combine", layer, x)

    errors = [str(on_each([group], sum_layers)[0]) for group in groups]
    assert re.fullmatch(
        r"Tailrace timeout \(combine\): tests/gpu/test_ranks.py:\d+ waited \d+\.\d s "
        r"\(limit 0.05 s\) on rank 1, step 41, layer 0, with 0 local experts. "
        r"Never arrived: the total; rank 2. Verdict: some arrived \(partial\).",
        errors[1],
    )
    assert "layer 1, with 0 local experts. Never arrived: the total; ranks 0, 1." in errors[2]
    assert terms[2].flatten().tolist() == [3, 3, 1, 1, 1, 1]


def test_a_closed_connection_ends_a_kernels_wait():
    first, second = gpu_groups(linked_devices(2))
    second.rendezvous.report("it ran out of memory")
    second.close()
    (error,) = on_each([first], lambda g: g.mapped.all_reduce("all-reduce", 3, torch.ones(1, 1)))
    assert re.fullmatch(r"Tailrace connection closed \(all-reduce\):.*out of memory", str(error))


def test_gpus_whose_stores_never_arrive_use_messages_and_say_why(monkeypatch):
    monkeypatch.setattr(mapped, "_TRIAL_SECONDS", 0)
    apart = [linked_devices(2)[rank] for rank in range(2)]
    for group in gpu_groups(apart):
        assert group.mapped is None
        assert group.path.reason.endswith("a trial sum through the other GPUs' memory failed")


@pytest.mark.parametrize("path", ["peer-memory", "gloo"])
def test_two_ranks_pass_the_self_check_and_compile_nothing_late(monkeypatch, path):
    monkeypatch.setattr(selfcheck, "_REQUESTS", [(2, 1, selfcheck._REQUESTS[1][2])])
    monkeypatch.setenv("NCCL_P2P_DISABLE", str(int(path == "gloo")))
    package, asked, gpus = RELEASED / "v1-experts", request(1, 5, 3), linked_devices(2)
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 3, "max_model_len": 32}
    with ranked(package, 2, 2, differs=lambda rank: {"gpu": gpus[rank]}, **sizes) as driver:
        tokens, ours = driver.run(asked)["r1"]
        assert driver.runner.eager_steps == 0
    assert driver.loaded.ranks[1]["collectives"]["value"] == path
    right, expected = Driver(package, package_activations="a16").run(asked)["r1"]
    assert abs(numpy.frombuffer(ours[0], "f4") - numpy.frombuffer(expected[0], "f4")).mean() < 0.05
    assert tokens == right
    if path == "gloo":
        return

    for rank in (driver, *driver.others):
        decode = rank.runner.graphs["decode", 1, "greedy"]
        assert (len(decode.pieces), decode.replays) == (1, 2)
        # The embedding, a dense layer, a layer with experts, and the logits.
        assert (decode.nodes["all_reduce_kernel"], decode.nodes["all_gather_kernel"]) == (5, 1)
    phases = [rank.group.expert_spans.read(0, 1 << 62) for rank in (driver, *driver.others)]
    assert [phase.name for phase in phases[1]] == ["expert.dispatch", "expert.combine"]
    active = driver.runner._model.spec.experts.active
    assert sum(sum(own[0].attributes["tokens_per_expert"]) for own in phases) == active
