"""The tuner, with a made-up cost for each tile, and the use of what it saves."""

import json
import math

import pytest
import torch

from tailrace.kernels.gpu import tuned
from tailrace.kernels.gpu.backend import GpuKernels
from tailrace.kernels.interface import ExpertShape
from tests.conftest import ON_GPU
from tests.gpu import tune

pytestmark = pytest.mark.skipif(ON_GPU, reason="`make gpu-tune` runs the real tuner")

ATTENTION = tune.attention, 2, 1, 16, 1, 3, 1
EXPERTS = tune.layer, ExpertShape(2, 1, 16, 16, "silu"), "bf16", 1


@pytest.fixture
def launched(device, monkeypatch, tmp_path):
    """The constants of each product's launch. One with eight warps writes nothing."""
    monkeypatch.setattr(tuned, "FILE", tmp_path / "tiles.json")
    tuned.FILE.write_text('{"another chip": {"key": [1]}}')
    launches, launch = [], device.launch

    def noting(kernel, grid, arguments, constants):
        if "num_stages" in constants:
            launches.append(constants)
        return launch(
            kernel, (0,) if constants.get("num_warps") == 8 else grid, arguments, constants
        )

    monkeypatch.setattr(device, "launch", noting)
    return launches


@pytest.mark.parametrize("case", [ATTENTION, EXPERTS], ids=["attention", "experts"])
def test_a_faster_tile_is_saved_for_the_chip_and_used_unless_deterministic(device, launched, case):
    def cost(*_, **__):
        products = launched[-2:] if case is EXPERTS else launched[-1:]
        return math.prod(1 / constants["num_stages"] for constants in products)

    def stages_of(deterministic):
        launched.clear()
        case[0](GpuKernels(device, torch.bfloat16, deterministic), *case[1:])[1]()
        return {constants["num_stages"] for constants in launched}

    tune.tune(device, case, math.inf, cost)
    assert json.loads(tuned.FILE.read_text())["another chip"] == {"key": [1]}
    assert stages_of(deterministic=False) == {7}
    assert 7 not in stages_of(deterministic=True)
    device.name = "a third chip"
    assert 7 not in stages_of(deterministic=False)


def test_a_faster_tile_with_a_wrong_result_is_rejected(device, launched, capsys):
    tune.tune(device, ATTENTION, math.inf, lambda *_, **__: 1 / launched[-1]["num_warps"])
    assert "warps=8, stages=5) is rejected: AssertionError" in capsys.readouterr().out
    assert json.loads(tuned.FILE.read_text())[device.name] == {}


def test_equal_times_keep_the_default_and_the_deadline_stops_the_search(device, launched):
    tune.tune(device, ATTENTION, math.inf, lambda k, work, **_: tune.seconds(k, work, 1, 1))
    assert json.loads(tuned.FILE.read_text())[device.name] == {}
    timed = []
    tune.tune(device, ATTENTION, -math.inf, lambda *_, **__: timed.append(1) or 1)
    assert len(timed) == 1


def test_a_w8a8_tile_is_saved_after_a_broken_case(device, launched, capsys, monkeypatch):
    def cost(*_, **__):
        return 1 / min(launched[-1]["num_stages"], 4)

    monkeypatch.setattr(tune, "SECONDS", math.inf)
    device.capability, mlp = 90, ExpertShape(1, 1, 16, 16, "silu")
    w8a8 = tune.layer, mlp, "FP8 by block, W8A8", 257
    launch = device.launch  # Its tall tile has eight warps, and so must not count as faulty.
    device.launch = lambda k, grid, given, c: launch(k, grid, given, c | {"num_warps": 4})
    named = {"broken MLP": (tune.layer, mlp, "typo", 1), "sound MLP": w8a8, "other": None}
    assert tune.main(device, named, ["MLP"], cost) == 1
    assert capsys.readouterr().err.count("Traceback") == 1
    ((key, tile),) = json.loads(tuned.FILE.read_text())[device.name].items()
    assert (" from fp8 on 8-bit fp8" in key, tile) == (True, [128, 128, 128, 8, 4])
    assert {case[2] for _, case in tune.cases() if case[0] is tune.layer} < set(tune.FORMATS)
