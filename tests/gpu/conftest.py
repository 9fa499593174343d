"""These tests run interpreted (`make test-triton`) or on a real GPU (`make gpu-check`)."""

import gc

import pytest
import torch

from tailrace.kernels.gpu.backend import GpuKernels
from tests.conftest import ON_GPU
from tests.support.devices import InterpretedDevice

# In the interpreter bf16 takes the same paths as fp16, so per-kernel tests use it only on a GPU.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if ON_GPU else [])]
# Its ranks always use the interpreter, and it imports the web stack, which a GPU host may lack.
collect_ignore = ["test_ranks.py"] if ON_GPU else []
if not ON_GPU:
    from tests.gpu import interpreter

    interpreter.install()
torch.set_num_threads(1)  # The host's tensors are tiny, so further threads would only spin.


@pytest.fixture(scope="module", autouse=True)
def imported_objects_frozen():
    """Hides the libraries' objects from the collector, which `free_memory` runs at every start."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


def open_device():
    if not ON_GPU:
        return InterpretedDevice()
    from tailrace.kernels.gpu.cuda import CudaDevice

    return CudaDevice()


@pytest.fixture
def device():
    return open_device()


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def kernels(device, dtype):
    return GpuKernels(device, dtype, deterministic=False)


@pytest.fixture
def invariant_kernels(device, dtype):
    return GpuKernels(device, dtype, deterministic=True)
