"""What `make gpu-check` does when a test fails, shown with a stand-in for torch."""

import os
import subprocess
import sys
from pathlib import Path

TORCH = """
class cuda:
    state = "idle"

    def current_stream():
        return cuda

    def query():
        if cuda.state == "faulted":
            raise RuntimeError("an illegal memory access was encountered")
        return cuda.state == "idle"
"""
TESTS = """
import pytest
from tests.gpu import failures
from torch import cuda

failures._IDLE_SECONDS = 0

@pytest.mark.parametrize("state", ["idle", None, "faulted", None, "hung", None])
def test_kernel(state):
    assert cuda.query()
    if state:
        cuda.state = state
        raise ValueError(f"left it {state}")
"""


def test_a_failure_shows_at_once_and_a_broken_gpu_fails_no_later_test(tmp_path):
    (tmp_path / "torch.py").write_text(TORCH)
    (tmp_path / "test_kernels.py").write_text(TESTS)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env["PYTHONPATH"] = os.pathsep.join(map(str, (tmp_path, Path(__file__).parents[2])))
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    plugins = "-p", "xdist.plugin", "-p", "tests.gpu.failures"
    command = [sys.executable, "-m", "pytest", "-v", *plugins, "-n", "1", "--dist", "worksteal"]
    shown = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    assert " 3 passed" in shown
    assert shown.count("replacing crashed worker") == 2
    assert shown.index("ValueError: left it idle") < shown.index("test_kernel[None2]")
