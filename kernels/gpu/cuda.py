"""Implements `Device` on a real GPU, with torch's streams, events and CUDA graphs."""

import contextlib
import gc
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tailrace.kernels.gpu import driver
from tailrace.kernels.gpu.device import Grid

_WAIT_SECONDS = 120
_POLL_SECONDS = 1e-4  # The next step is already queued, so the device doesn't wait for a poll.
# torch's settings for cuBLAS belong to the process, which may hold several engines.
_BLAS_SETTINGS = threading.RLock()


@contextlib.contextmanager
def _without_split_sums(dtype: torch.dtype) -> Iterator[None]:
    """Only cuBLASLt can be told not to split a sum. A program that embeds us keeps its settings."""
    cuda = torch.backends.cuda
    name = f"allow_{'bf16' if dtype == torch.bfloat16 else 'fp16'}_reduced_precision_reduction"
    with _BLAS_SETTINGS:
        library = cuda.preferred_blas_library()
        allowed = getattr(cuda.matmul, name), getattr(cuda.matmul, f"{name}_split_k")
        cuda.preferred_blas_library("cublaslt")
        setattr(cuda.matmul, name, (False, False))
        try:
            yield
        finally:
            setattr(cuda.matmul, name, allowed)
            cuda.preferred_blas_library(library)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """The collector may destroy an old graph at any time, which a capture doesn't survive."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class CudaGraph:
    """A captured CUDA graph, with its nodes counted by name."""

    def __init__(self, graph: torch.cuda.CUDAGraph) -> None:
        self.graph = graph
        self.nodes = driver.graph_nodes(graph.raw_cuda_graph())

    def replay(self) -> None:
        if self.nodes:
            self.graph.replay()


class CudaSharedMemory(driver.SharedZeros):
    """The driver's shared memory, with a tensor over it."""

    @property
    def own(self) -> Tensor:
        return torch.as_tensor(self)


class CudaDevice:
    """One of the GPUs in CUDA_VISIBLE_DEVICES, on torch's default stream."""

    peer_seconds = 0.0

    def __init__(self, index: int = 0) -> None:
        """Raises UnusableGpuError, before allocating anything, if the GPU can't be used.

        Triton launches on a thread's current device. So only this thread may use an `index` above
        0, which is how a follower works.
        """
        found = driver.inspect_gpu(torch.version.cuda, index)
        self.place = torch.device("cuda", index)
        torch.cuda.set_device(self.place)
        self.name, self.multiprocessors = found.name, found.multiprocessors
        major, minor = torch.cuda.get_device_capability(self.place)
        self.capability = 10 * major + minor
        # A graph has the address of cuBLAS's workspace, which torch may free while the graph lives:
        # after each product, or when any other graph is destroyed. So the workspace must come from
        # the graphs' pool, where only another graph can reuse it. The first graph keeps that pool
        # alive, and no product runs on the capture stream outside a capture.
        self._first_graph: torch.cuda.CUDAGraph | None = None
        self._capture_stream = torch.cuda.Stream(self.place)  # type: ignore[no-untyped-call]
        self._thread = threading.local()
        self._set_up_cublas()
        torch.cuda.synchronize(self.place)

    def _set_up_cublas(self) -> None:
        """A thread's first product creates its cuBLAS handle, which a capture doesn't survive."""
        if not hasattr(self._thread, "has_cublas"):
            out, x = torch.zeros(2, 16, 16, dtype=torch.float16, device=self.place)
            for bias in (None, x[0]):
                self.multiply(out, x, x, bias)
            self._thread.has_cublas = True

    def launch(
        self, kernel: Any, grid: Grid, arguments: Sequence[object], constants: Mapping[str, object]
    ) -> Hashable:
        compiled = kernel[grid](*arguments, **constants)
        return str(compiled.hash)

    def multiply(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        with _BLAS_SETTINGS:
            if bias is not None:
                torch.addmm(bias, x, weight.T, out=out)
            elif out.dtype == x.dtype:
                torch.mm(x, weight.T, out=out)
            else:
                torch.mm(x, weight.T, out_dtype=out.dtype, out=out)

    def multiply_unsplit(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        with _without_split_sums(x.dtype):
            self.multiply(out, x, weight, bias)

    def pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def share_zeros(self, size: int) -> CudaSharedMemory:
        return CudaSharedMemory(size)

    def copy(self, to: Tensor, source: Tensor) -> None:
        to.copy_(source, non_blocking=True)

    def event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record()
        return event

    def wait(self, event: torch.cuda.Event) -> None:
        deadline = time.monotonic() + (limit := _WAIT_SECONDS + self.peer_seconds)
        while not event.query():  # type: ignore[no-untyped-call]
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.name} did not finish a step within {limit:g} s")
            time.sleep(_POLL_SECONDS)

    def capture(self, region: Callable[[], None]) -> CudaGraph:
        self._set_up_cublas()  # After a sleep, another thread than the loader captures.
        pool = self._first_graph.pool() if self._first_graph else None
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        # torch.cuda.graph would empty the allocator's cache for each of hundreds of piecewise
        # graphs.
        with (
            torch.cuda.stream(self._capture_stream),
            _without_collections(),
            warnings.catch_warnings(),
        ):
            # A graph may be empty, as the piece between an indexer and its attention is.
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                region()
            finally:
                graph.capture_end()
        graph.instantiate()
        self._first_graph = self._first_graph or graph
        return CudaGraph(graph)

    def free_memory(self) -> int:
        torch.cuda.synchronize(self.place)
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.place)[0]
