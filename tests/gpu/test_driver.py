"""The driver checks, through the real cuda-python bindings and a fake libcuda."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ON_GPU

pytestmark = pytest.mark.skipif(ON_GPU, reason="the real driver answers in the other tests")


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("fake_libcuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)

    def ask(call, init=0, version=13000, capability=90):
        fake = {"FAKE_INIT": init, "FAKE_VERSION": version, "FAKE_CAPABILITY": capability}
        fake["FAKE_PROCESS"] = 2
        done = subprocess.run(
            [sys.executable, "-c", f"from tailrace.kernels.gpu.driver import *; print({call})"],
            env=os.environ | {k: str(v) for k, v in (fake | {"LD_LIBRARY_PATH": folder}).items()},
            capture_output=True,
            text=True,
        )
        return (done.stdout or done.stderr).splitlines()[-1]

    return ask


def test_a_usable_gpu_is_described(ask):
    assert ask("inspect_gpu('13.2')") == "Gpu(name='Fake H100', multiprocessors=132)"


@pytest.mark.parametrize(
    ("fake", "words"),
    [
        ({"init": 100}, "the NVIDIA driver sees no GPU"),
        ({"init": 803}, "cuInit with CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ({"version": 12080}, "supports CUDA 12.8, but 13.0 is needed with this torch"),
        ({"capability": 75}, "Fake H100 has compute capability 7.5, but 8.0"),
    ],
    ids=str,
)
def test_an_unusable_gpu_is_refused_with_the_cause(ask, fake, words):
    answer = ask("inspect_gpu('13.2')", **fake)
    assert "UnusableGpuError" in answer
    assert words in answer


def test_shared_memory_has_a_handle_and_maps_those_of_others(ask):
    call = "(own := SharedZeros(8)).handle == '02' * 64, own.open(own.handle), own.open('03' * 64)"
    assert ask(call) == "True 8192 12288"
    assert ask("SharedZeros(8).open('09' * 64)") == (
        "OSError: the driver answered cuIpcOpenMemHandle with CUDA_ERROR_PEER_ACCESS_UNSUPPORTED"
    )


def test_a_graphs_nodes_are_counted_by_name(ask):
    assert ask("dict(graph_nodes(7))") == str({"norm_kernel": 2, "kernel": 1, "memset": 1})
