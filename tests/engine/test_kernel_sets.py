"""Which CPU kernel set is chosen, and what happens when the best one can't be used."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

from tailrace.engine.devices import choose_device
from tailrace.engine.errors import StartupError
from tailrace.engine.settings import EngineSettings
from tailrace.kernels.cpu import choice, sets
from tailrace.kernels.cpu.backend import CpuKernels

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="these sets are x86's")
AVX2 = {"avx2", "fma"}
AVX512BW = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
AVX512 = AVX512BW | {"avx512_vnni"}
LINUX_FLAGS = {
    "amx": AVX512 | {"amx_tile", "amx_int8", "amx_bf16"},
    "avx512bf16": AVX512 | {"avx512_bf16"},
    "avx512": AVX512,
    "avx512bw": AVX512BW,
    "avxvnni": AVX2 | {"avx_vnni"},
    "avx2": AVX2,
    "portable": set(),
}


def chosen(asked="auto"):
    return choose_device(EngineSettings(device="cpu", cpu_kernels=asked)).kernels(None).name


@pytest.fixture
def processor(monkeypatch):
    """Pretends that the processor has the given sets, which all use the portable module."""

    def forget():
        for remembered in (sets.obstacle, choice.fault, choice.sound_sets):
            remembered.cache_clear()

    def pretend(*names, built=True):
        portable = sets.module_name("portable")
        monkeypatch.setattr(sets, "supported_sets", lambda: [*names, "portable"])
        monkeypatch.setattr(
            sets, "module_name", lambda name: portable if built or name == "portable" else "_absent"
        )
        forget()

    yield pretend
    forget()


@on_x86
def test_a_fresh_process_runs_the_sets_whose_flags_linux_lists():
    cpuinfo = Path("/proc/cpuinfo").read_text()
    flags = set(cpuinfo.partition("\nflags")[2].partition("\n")[0].split())
    code = (
        "from tailrace.kernels.cpu.sets import *;"
        "print(*(n for n in supported_sets() if 'refused' not in (obstacle(n) or '')))"
    )
    found = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    expected = [name for name, needed in LINUX_FLAGS.items() if needed <= flags]
    if "avx512bf16" in expected and "AuthenticAMD" not in cpuinfo:
        expected.insert(expected.index("avx512"), expected.pop(expected.index("avx512bf16")))
    # A sandbox may list AMX and refuse it, or hide a flag that the processor has.
    assert [n for n in found if n in expected] == [n for n in expected if n in found]
    assert set(found) >= set(expected) - {"amx"}


@pytest.mark.extended_sets
def test_every_set_passes_the_check_at_start(kernel_set):
    assert choice.wrong_product(kernel_set) is None
    assert chosen(kernel_set) == f"cpu-{kernel_set}"


def test_a_set_that_the_processor_lacks_is_refused(processor):
    processor()
    assert choose_device(EngineSettings()).resolved["cpu_kernels"].value == "portable"
    assert "cpu_kernels" not in choose_device(EngineSettings(cpu_kernels="portable")).resolved
    with pytest.raises(StartupError, match=r"--cpu-kernels avx2 can't work: .* runs portable$"):
        chosen("avx2")


@on_x86
def test_when_linux_refuses_the_tiles_the_next_set_is_used(processor, monkeypatch, caplog, request):
    if request.config.getoption("--emulated"):
        pytest.skip("the emulated tiles need no permission")
    monkeypatch.setattr(sets, "_TILE_DATA", 63)  # Linux refuses this feature on every processor.
    processor("amx")
    assert chosen() == "cpu-portable"
    assert "using the portable kernels, not amx: Linux refused the use of AMX (" in caplog.text
    with pytest.raises(StartupError, match="--cpu-kernels amx can't work: Linux refused"):
        chosen("amx")


def test_a_set_that_was_not_built_is_passed_over(processor, caplog):
    processor("avxvnni", built=False)
    assert chosen() == "cpu-portable"
    assert "not avxvnni: an editable install left it out" in caplog.text


@pytest.mark.parametrize("factor", [1.1, 1 + 1e-6], ids=["wrong", "unlike one row"])
def test_a_set_that_fails_the_check_is_passed_over(processor, monkeypatch, caplog, factor):
    processor("avxvnni")
    assert chosen() == "cpu-avxvnni"
    assert not caplog.text
    linear = CpuKernels.linear

    def faulty(self, out, x, matrix):
        linear(self, out, x, matrix)
        out *= factor if len(x) > 1 or factor > 1.01 else 1

    monkeypatch.setattr(CpuKernels, "linear", faulty)
    processor("avxvnni")
    assert chosen() == "cpu-portable"
    assert "not avxvnni: its bfloat16 product failed the check at start" in caplog.text
    with pytest.raises(StartupError, match="--cpu-kernels avxvnni can't work: its bfloat16"):
        chosen("avxvnni")
