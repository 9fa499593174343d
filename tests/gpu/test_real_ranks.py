"""Ranks as processes on real GPUs. `test_ranks.py` has the same checks for the interpreter."""

import multiprocessing
import os
from functools import partial, reduce

import numpy
import pytest
import torch

from tailrace.engine.devices import gpu_device
from tailrace.engine.errors import RankError
from tailrace.engine.models.shard import scaled, spans
from tailrace.engine.parallel.group import Group
from tailrace.engine.parallel.lockstep import Follower
from tailrace.engine.parallel.rendezvous import Rendezvous
from tailrace.engine.settings import EngineSettings
from tailrace.kernels.reference.backend import ReferenceKernels
from tests.conftest import ON_GPU
from tests.support.engines import Driver, request

pytestmark = [pytest.mark.skipif(not ON_GPU, reason="it needs a GPU"), pytest.mark.timeout(400)]


def open_gpu(rank):
    from tailrace.kernels.gpu.cuda import CudaDevice

    return CudaDevice(rank % torch.cuda.device_count())


def _on_rank(work, store, size, rank):
    rendezvous = Rendezvous.on_this_host(store, rank, size)
    try:
        return work(rendezvous)
    except Exception as error:  # So that the other ranks don't wait for this one.
        rendezvous.report(repr(error))
        raise


def in_processes(size, work, folder):
    with multiprocessing.get_context("spawn").Pool(size) as pool:
        on_rank = partial(_on_rank, work, str(folder / "store"), size)
        return pool.map_async(on_rank, range(size), chunksize=1).get(300)


def sum_gather_and_time_out(rendezvous):
    rank, size, gpu = rendezvous.rank, rendezvous.size, open_gpu(rendezvous.rank)
    group = Group(rendezvous, torch.device("cpu"))  # NCCL refuses ranks that share a GPU.
    group.share_memory(gpu_device(EngineSettings(), gpu))
    assert group.mapped, group.path.reason
    group.position.limit = 60
    torch.manual_seed(0)
    for rows in (1, 40, 2000):
        terms, whole = torch.randn(size, rows, 4096).bfloat16(), torch.randn(rows, 6151)
        own = whole[:, scaled(spans(6151, size)[rank])].contiguous().to(gpu.place)
        x, out = terms[rank].to(gpu.place, copy=True), torch.zeros_like(whole, device=gpu.place)

        def step(x=x, out=out, own=own):
            group.mapped.all_reduce("all-reduce", 0, x)
            group.mapped.all_gather(out, own)

        with group.watching():
            step()
            gpu.wait(gpu.event())
            graph = gpu.capture(step)
            for _ in range(5):
                graph.replay()
            gpu.wait(gpu.event())
        for _ in range(6):
            terms = reduce(torch.add, terms.float()).bfloat16().expand_as(terms)
        assert x.cpu().equal(terms[0])
        assert out.cpu().equal(whole)

    group.position.limit, message = 1, None
    try:
        with group.watching():
            if rank != 1:
                graph.replay()
                gpu.wait(gpu.event())
    except RankError as error:
        message = str(error)
    rendezvous.all_gather("time out", None)
    return message


def test_three_ranks_sum_in_order_and_name_a_silent_one(tmp_path):
    """Ranks that share a GPU take turns on it, so this needs only one."""
    first, _, last = in_processes(3, sum_gather_and_time_out, tmp_path)
    for message in (first, last):
        assert "layer 0, with 0 local experts. Never arrived: the total; rank 1. " in message


def serve(folder, path, rendezvous):
    os.environ["NCCL_P2P_DISABLE"] = str(int(path == "nccl"))
    settings = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "deterministic": True}
    settings |= {"tensor_parallel": 2, "expert_parallel": 2}
    driver = Driver(folder, gpu=open_gpu(rendezvous.rank), rendezvous=rendezvous, **settings)
    if rendezvous.rank:
        return Follower(driver.runner, driver.group, 60).follow(print)
    driver.loaded.leader.start(print, print)
    alone = driver.run(request(1, 40, 8))["r1"]
    assert driver.run(request(2, 5, 20), request(1, 40, 8))["r1"] == alone
    driver.loaded.leader.stop(60)
    return alone, driver.loaded.ranks, len(driver.runner.graphs["decode", 1, "greedy"].pieces)


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="it needs two GPUs")
@pytest.mark.parametrize("path", ["peer-memory", "nccl"])
def test_two_gpus_give_the_references_tokens(tiny, tmp_path, path):
    if path == "peer-memory" and not torch.cuda.can_device_access_peer(0, 1):
        pytest.skip("these GPUs have no peer access")
    folder = tiny("granitemoe")
    ((tokens, logits), ranks, pieces), _ = in_processes(2, partial(serve, folder, path), tmp_path)
    assert [rank["device"] for rank in ranks] == ["cuda:0", "cuda:1"]
    assert ranks[0]["collectives"]["value"] == path, ranks[0]["collectives"]["reason"]
    assert (pieces == 1) == (path == "peer-memory")
    right, expected = Driver(folder, ReferenceKernels(), graphs="off").run(request(1, 40, 8))["r1"]
    assert abs(numpy.frombuffer(logits[0], "f4") - numpy.frombuffer(expected[0], "f4")).max() < 0.05
    assert tokens == right
