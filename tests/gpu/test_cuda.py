"""How `CudaDevice` uses torch's cuBLAS and CUDA graphs."""

import contextlib
import gc
import weakref
from collections import Counter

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


@pytest.mark.skipif(ON_GPU, reason="stands in for torch's graphs")
def test_the_graphs_pool_outlives_the_rehearsals_graphs(monkeypatch):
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
    rehearsed = weakref.ref(device.capture(list).graph.pool())
    gc.collect()
    assert device.capture(list).graph.pool() is rehearsed()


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
