"""Choosing the processor. The tests hide any GPU that the host has."""

import subprocess
import sys
from pathlib import Path

import pytest

from tailrace import StartupError
from tailrace.engine.devices import choose_device
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.reader import ModelReader
from tailrace.engine.models.shard import Shard
from tailrace.engine.settings import EngineSettings, Resolved
from tests.support.checkpoints import copy_of
from tests.support.engines import Driver, request


def test_auto_falls_back_to_the_cpu_and_says_why():
    assert choose_device(EngineSettings()).resolved["device"] == Resolved(
        "cpu", "torch finds no GPU"
    )


def test_cuda_is_refused_with_the_cause():
    with pytest.raises(StartupError, match=r"--device cuda can't work: .*(driver|without CUDA)"):
        choose_device(EngineSettings(device="cuda"))


def test_a_rank_that_has_not_opened_the_packed_draft_still_splits_its_steps(tiny):
    settings = EngineSettings(speculate="draft", draft_model="packed", package_activations="split")
    with Checkpoint(str(tiny())) as checkpoint:
        model, _ = ModelReader(
            checkpoint, None, settings, choose_device(settings), Shard(), None
        ).read(64)
    assert model.paths.split


def test_random_weights_need_only_a_config_and_repeat(tiny, tmp_path):
    (copy_of(tiny(), tmp_path) / "model.safetensors").unlink()
    first, second = (Driver(tmp_path, load_format="random").run(request(1)) for _ in range(2))
    assert first == second != Driver(tiny()).run(request(1))


def test_the_checkouts_folder_does_not_shadow_an_installed_kernels_package(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").write_text("print('installed')")
    code = f"import sys; sys.path.insert(1, {str(tmp_path)!r}); import kernels"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2])
    assert output == b"installed\n"
