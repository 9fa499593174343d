"""Runs the GPU benchmark on the CPU with tiny models, so that its bugs cost no time on a GPU."""

import itertools
import math
import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.kernels.interface import ExpertShape
from tests.conftest import ON_GPU
from tests.gpu import benchmark, benchmark_encoder, benchmark_formats, benchmark_qsrt, measuring
from tests.gpu.shapes import SHALLOW_SHAPES, SHAPES, Attending, save_shape
from tests.gpu.strict import StrictDevice
from tests.support.instant import InstantDevice, unchecked

GRANITE = "Granite-3.1-1B-A400M"
PLAN = measuring.Plan("cpu", 4, 8, 16, turns=1, probe_bytes=1 << 20, compiled_baseline=False)
PLAN = replace(PLAN, crowd=5, long_prompt=20, square=16, seconds=math.inf)


@pytest.mark.skipif(ON_GPU, reason="`make gpu-bench` runs the real benchmark")
def test_it_prints_each_figure_and_fails_for_a_missed_target(capsys, monkeypatch):
    readings = itertools.count(step=0.001)  # So that no rate depends on the machine's speed.
    monkeypatch.setattr(measuring, "time", SimpleNamespace(perf_counter=lambda: next(readings)))
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 300}
    tiny = SHAPES["Llama-3.1-8B"] | sizes | {"num_attention_heads": 8}
    shapes = {"Llama-3.1-8B": tiny, GRANITE: SHAPES[GRANITE] | sizes}
    status = benchmark.main(PLAN, shapes)
    printed, errors = capsys.readouterr()
    assert "Traceback" not in errors
    assert len(re.findall(r"[1-9][\d,]* tokens/s", printed)) == 2 * (4 * 4 + 1)
    assert re.findall(r"--weights (\w+)", printed) == ["int8", "int4", "fp8"] * 2
    assert len(re.findall(r"target .*: (met|MISSED)", printed)) == 7 + 4
    assert status == ("MISSED" in printed)


def test_words_choose_parts_and_neither_a_failure_nor_the_deadline_hides_one(capsys):
    parts = [("broken part", lambda: 1 / 0), ("sound part", lambda: print("  a figure"))]
    assert benchmark.main(PLAN, SHAPES, ["part"], parts) == 1
    printed, errors = capsys.readouterr()
    lines = [line for line in printed.splitlines()[1:] if " took " not in line]
    assert lines == ["broken part", "sound part", "  a figure"]
    assert "ZeroDivisionError" in errors
    assert benchmark.main(replace(PLAN, seconds=-1), SHAPES, ["sound"], parts) == 0
    (rest,) = re.findall(r"sound part: not run.* ARGS=(\d+-)", capsys.readouterr().out)
    assert benchmark.main(replace(PLAN, seconds=-1), SHAPES, [rest], parts) == 0
    assert capsys.readouterr().out.splitlines()[1].startswith("sound part")
    with pytest.raises(SystemExit, match=r"no part's name contains any of \['typo'\]"):
        benchmark.main(PLAN, SHAPES, ["typo"])


@pytest.mark.parametrize(
    ("name", "billions"), [*zip(SHALLOW_SHAPES, (5.6, 3.8, 14.2, 3.6), strict=True)]
)
def test_the_shallow_shapes_are_valid_models(tmp_path, name, billions):
    spec = Checkpoint(str(save_shape(tmp_path, SHALLOW_SHAPES[name]))).spec
    assert spec.parameters(predicts=False).total == pytest.approx(billions * 1e9, rel=0.02)


@pytest.mark.skipif(ON_GPU, reason="`make gpu-bench` runs the real benchmark")
def test_it_times_one_layer_of_qsrt_experts_in_each_form(capsys, device):
    """The interpreted device takes a millisecond for each launch."""
    benchmark_qsrt.report(device, ExpertShape(2, 1, 128, 256, "silu"), [1], routings=2, turns=1)
    figures = "bf16 4,000.0 us, 1.00x; a16 6,000.0 us, 0.67x; a8 6,000.0 us, 0.67x"
    assert f"1 at a time: {figures}" in capsys.readouterr().out


@pytest.mark.skipif(ON_GPU, reason="`make gpu-bench` runs the real benchmark")
def test_it_times_an_encoders_kernels_and_counts_only_the_pairs_in_a_window(capsys, device):
    shape = Attending(2, 1, 16, tokens=4, reach=1)
    benchmark_encoder.report(device, {"tiny": shape}, tokens=8, launches=2, turns=1)
    timed = re.findall(r"(\w+) 1,000.0 us", capsys.readouterr().out)
    assert timed == ["equal", "mixed", "pool", "clip", "gelu"]
    assert benchmark_encoder.operations(shape, [4, 1]) == 4 * 2 * 16 * (2 + 3 + 3 + 2 + 1)


@pytest.mark.skipif(ON_GPU, reason="`make gpu-bench` runs the real benchmark")
@pytest.mark.parametrize(("experts", "launches"), [(1, 3), (2, 4)])
def test_it_times_a_layer_in_each_format(capsys, experts, launches):
    """Kernels are counted, at a millisecond each, and not run."""
    device, shape = StrictDevice(idle=True), ExpertShape(experts, 1, 128, 32, "silu")
    device.capability = 90
    benchmark_formats.report(device, shape, steps=[130], routings=2, turns=1)
    lines = dict(line.strip().split(": ") for line in capsys.readouterr().out.splitlines())
    assert list(lines) == list(benchmark_formats.FORMATS)
    assert lines["FP8, W8A16"].startswith(f"130 at a time {launches},000.0 us")
    for scales in ("block", "channel"):  # Each of the two products rounds its inputs.
        assert lines[f"FP8 by {scales}, W8A8"].startswith(f"130 at a time {launches + 2},000.0 us")


@pytest.fixture
def instant_gpu(monkeypatch):
    """`--device cuda` opens a GPU that computes nothing."""
    monkeypatch.setattr("tailrace.engine.devices._open_gpu", lambda *_: InstantDevice())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with unchecked():
        yield


def shrunk(config):
    sizes = {"hidden_size": 256, "intermediate_size": 64, "moe_intermediate_size": 32}
    sizes |= {"num_experts": 8, "n_routed_experts": 8, "q_lora_rank": 32, "o_lora_rank": 16}
    sizes |= {"num_attention_heads": 8, "vocab_size": 300}
    sizes |= {"num_key_value_heads": 8} if config["model_type"] == "deepseek_v3" else {}
    return config | sizes | {"num_hidden_layers": min(4, config["num_hidden_layers"])}


@pytest.mark.skipif(ON_GPU, reason="`make gpu-bench` runs the real benchmark")
@pytest.mark.parametrize("name", SHALLOW_SHAPES)
def test_each_shallow_shape_is_served_by_the_gpus_back_end(instant_gpu, tmp_path, name):
    folder, plan = save_shape(tmp_path, shrunk(SHALLOW_SHAPES[name])), replace(PLAN, device="cuda")
    ours = measuring.measure_tailrace(folder, plan, deterministic=True, max_num_batched_tokens=32)
    assert set(ours.rates) == {(streams, measuring.GREEDY) for streams in (1, 4, 5)}
    assert {key[0] == "cublas" for key in ours.trials} == {True, False}


@pytest.mark.skipif(ON_GPU, reason="`make gpu-bench` runs the real benchmark")
def test_it_judges_the_memory_of_a_default_start(instant_gpu, tmp_path, monkeypatch, capsys):
    free = iter([100, 11])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (next(free), 100))
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 16}  # Fewer graphs than the default's.
    monkeypatch.setattr(benchmark, "EngineSettings", partial(benchmark.EngineSettings, **sizes))
    config = shrunk(SHAPES["Llama-3.2-1B"]) | {"num_hidden_layers": 1}
    assert benchmark.memory_share(save_shape(tmp_path, config | {"max_position_embeddings": 64}))
    assert "89.0% of free memory, target 90%: met" in capsys.readouterr().out


def test_a_token_reads_only_its_own_experts(tmp_path):
    spec = Checkpoint(str(save_shape(tmp_path, SHAPES[GRANITE]))).spec
    assert spec.parameters(predicts=False).total == pytest.approx(1.33e9, rel=0.01)
    assert measuring.parameters_read(spec) == pytest.approx(430e6, rel=0.01)
