"""How `CudaDevice` uses torch's cuBLAS and CUDA graphs."""

import contextlib
import gc
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tailrace.kernels.gpu import cuda
from tests.conftest import ON_GPU

SETTINGS = torch.backends.cuda


def blas_settings():
    matmul = SETTINGS.matmul
    return (
        SETTINGS.preferred_blas_library().name,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction_split_k,
    )


@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no cuBLASLt")
def test_an_unsplit_product_leaves_the_process_its_own_settings(monkeypatch):
    device, before, seen = object.__new__(cuda.CudaDevice), blas_settings(), []

    def refuse(*_, **__):
        seen.append(blas_settings())
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(torch, "mm", refuse)
    x = torch.zeros(2, 2, dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="no such kernel"):
        device.multiply_unsplit(x, x, x, None)
    assert seen == [("Cublaslt", False, False)]
    assert blas_settings() == before != seen[0]


@pytest.fixture
def capturing(monkeypatch):
    """A `CudaDevice` with stand-ins for torch's graphs."""

    class Pool:
        """It lives as long as any of its graphs does."""

    class Graph:
        def __init__(self, keep_graph):
            self.capture_end = self.instantiate = self.raw_cuda_graph = lambda: None

        def capture_begin(self, pool, capture_error_mode):
            self._pool = pool or Pool()

        def pool(self):
            return self._pool

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(cuda.driver, "graph_nodes", Counter)
    device = object.__new__(cuda.CudaDevice)
    device._first_graph = device._capture_stream = None
    device.place, device._thread = torch.device("cpu"), threading.local()
    return device


def test_the_graphs_pool_outlives_the_rehearsals_graphs(capturing):
    rehearsed = weakref.ref(capturing.capture(list).graph.pool())
    gc.collect()
    assert capturing.capture(list).graph.pool() is rehearsed()


def test_no_graph_is_collected_during_a_capture(capturing):
    held, alive = [capturing.capture(list)], []
    old = weakref.ref(held[0])

    def region():
        cycle = [held.pop()]
        cycle.append(cycle)
        del cycle
        allocated = [[] for _ in range(10 * gc.get_threshold()[0])]
        alive.append(bool(allocated and old()))

    capturing.capture(region)
    assert alive == [True]
    assert gc.isenabled()


def test_each_thread_multiplies_before_its_first_capture(capturing):
    calls = []
    capturing.multiply = lambda *_: calls.append("product")

    def capture_twice():
        calls.clear()
        for _ in range(2):
            capturing.capture(lambda: calls.append("capture"))
        return calls == ["product", "product", "capture", "capture"]

    assert capture_twice()
    with ThreadPoolExecutor(1) as other:
        assert other.submit(capture_twice).result()


@pytest.mark.skipif(not ON_GPU, reason="needs cuBLAS")
def test_a_new_thread_can_capture_a_product(device):
    out, x = torch.ones(2, 16, 16, dtype=torch.bfloat16, device=device.place)
    with ThreadPoolExecutor(1) as other:
        other.submit(device.capture, lambda: device.multiply(out, x, x, None)).result().replay()
    assert (out == 16).all()


@pytest.mark.skipif(not ON_GPU, reason="needs cuBLAS")
@pytest.mark.parametrize("method", ["multiply", "multiply_unsplit"])
def test_a_graph_keeps_its_workspace_when_others_are_destroyed(device, method):
    """For so few outputs and so many inputs, cuBLAS splits its sums into the workspace."""
    x, weight = torch.ones(2, 16, 1 << 15, dtype=torch.bfloat16, device=device.place)
    out = x.new_zeros(16, 16)

    def product():
        getattr(device, method)(out, x, weight, None)

    product()
    device.capture(product)
    graph = device.capture(product)
    device.capture(product)
    device.free_memory()
    others = [x.new_zeros(1 << power) for power in range(20, 26)]
    out.zero_()
    graph.replay()
    assert (out == 1 << 15).all()
    assert not any(other.any() for other in others)
