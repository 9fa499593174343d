"""These tests run interpreted (`make test-triton`) or on a real GPU (`make gpu-check`)."""

import pytest
import torch

from tailrace.kernels.gpu.backend import GpuKernels
from tests.conftest import ON_GPU
from tests.support.devices import InterpretedDevice

# Interpreted, bf16 takes the same paths as fp16, so the slow tests of each kernel leave it out.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if ON_GPU else [])]
collect_ignore = ["test_ranks.py"] * ON_GPU  # Its ranks are threads, on stand-in devices.
if not ON_GPU:
    from tests.gpu import interpreter

    interpreter.multiply_rows_alike()
    interpreter.add_bfloat16()
    interpreter.check_bounds()
    interpreter.skip_idle_work()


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
