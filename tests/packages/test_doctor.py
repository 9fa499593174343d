"""`tailrace doctor` finds each fault, and says how to mend it."""

import json
import os
import shutil
import socket
import subprocess

import pytest

from tailrace import StartupError
from tailrace.engine import host
from tailrace.kernels.cpu.backend import CpuKernels, runnable_sets
from tailrace.service.cli import libraries
from tests.engine.loading.test_hub import NAME, hub  # noqa: F401 (a fixture)
from tests.support.checkpoints import copy_of
from tests.support.deepseek_v4 import FLASH, FLASH_BYTES
from tests.support.hubs import files_of
from tests.support.packages import RELEASED, digest_of, run
from tests.support.servers import TAILRACE

PACKAGE = RELEASED / "v1-experts"
CHECKS = ["libraries", "kernels", "device", "package", "model", "memory", "port", "collector"]


def parsed(output, status):
    rows = [line.split(maxsplit=2) for line in output.splitlines()]
    assert [check for _, check, _ in rows] == CHECKS
    assert status == any(verdict == "FAIL" for verdict, _, _ in rows)
    return {check: f"{verdict} {text}" for verdict, check, text in rows}


def doctor(*arguments, **env):
    result = run("doctor", *arguments, **{"TAILRACE_PORT": "0", "LD_LIBRARY_PATH": None} | env)
    return parsed(result.stdout, result.exit_code)


def test_it_names_the_kernel_set_that_the_flag_chooses():
    assert "portable is used, from " in doctor("--cpu-kernels", "portable")["kernels"]


def failure(found):
    ((check, text),) = [pair for pair in found.items() if pair[1].startswith("FAIL")]
    return f"{check}: {text}"


@pytest.mark.parametrize("collector", ["http/protobuf", "grpc"], indirect=True)
def test_a_sound_launch_passes_every_check(collector):
    found = doctor(PACKAGE, "--package-digest", digest_of(PACKAGE), "--speculate", "mtp")
    assert all(text.startswith("ok") for text in found.values()), found
    assert f"{digest_of(PACKAGE)} is intact, and pinned" in found["package"]
    assert os.path.isabs(path := found["kernels"].partition("from ")[2])
    assert f"_{runnable_sets()[0]}." in path
    assert collector.headers
    assert not collector.spans


def test_without_a_model_it_checks_the_machine():
    verdicts = [text.split()[0] for text in doctor().values()]
    assert verdicts == ["ok", "ok", "ok", "skip", "skip", "skip", "ok", "skip"]


def test_a_library_that_does_not_load(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libgomp.so.1: no such file')")
    env = os.environ | {"PYTHONPATH": str(tmp_path), "TAILRACE_PORT": "0", "LD_LIBRARY_PATH": ""}
    done = subprocess.run([TAILRACE, "doctor", PACKAGE], env=env, capture_output=True, text=True)
    found = parsed(done.stdout, done.returncode)
    assert "torch can't be loaded: libgomp.so.1: no such file; reinstall it" in failure(found)
    assert (found["memory"], found["port"][:2]) == ("skip mend `libraries` first", "ok")


@pytest.mark.parametrize("writable", ["planted", "planted/lib", "planted/lib/libx.so.1"])
def test_a_library_that_anyone_could_replace_is_not_loaded(tmp_path, monkeypatch, writable):
    (tmp_path / "planted/lib").mkdir(parents=True)
    (tmp_path / "planted/__init__.py").write_text("raise SystemExit('it ran')")
    (tmp_path / "planted/lib/libx.so.1").touch()
    (tmp_path / writable).chmod(0o777)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(libraries, "NATIVE", ("planted",))
    assert f"; run `chmod o-w` on {tmp_path / writable}" in failure(doctor())


def test_relative_library_paths():
    assert "libraries may come from the working folder" in failure(doctor(LD_LIBRARY_PATH="/lib:"))
    with pytest.raises(StartupError, match="is a relative path"):
        libraries.validate("lib/_avx2.so")


def test_a_kernel_that_computes_wrongly(monkeypatch):
    monkeypatch.setattr(CpuKernels, "mix_coded", lambda *_: None)
    assert "set's a16 trellis product disagrees with the reference; reinstall" in failure(doctor())


def test_a_missing_gpu():
    message = failure(doctor("--device", "cuda"))
    assert message.startswith("device: FAIL --device cuda can't work")
    assert message.endswith("or use --device cpu")


def test_a_model_that_does_not_fit(tiny, monkeypatch):
    assert doctor(tiny())["memory"].startswith("ok weights of")
    monkeypatch.setattr("tailrace.engine.host.available_memory", lambda: 1 << 20)
    assert "1 MiB is available, but the weights need" in failure(doctor(tiny()))


def test_a_checkpoint_that_is_not_whole(tiny, tmp_path):
    os.truncate(copy_of(tiny(), tmp_path) / "model.safetensors", 5000)
    assert "model.safetensors is not a whole safetensors file" in failure(doctor(tmp_path))


def test_weights_that_do_not_suit_the_config_or_the_flags(tiny, packed, tmp_path):
    model = copy_of(tiny("mixtral"), tmp_path, intermediate_size=101)
    assert "but config.json implies [101, 72]" in failure(doctor(model))
    package = packed(tiny("deepseek-v3"))
    assert "has no multi-token-prediction layer" in failure(doctor(package, "--speculate", "mtp"))


def test_a_changed_package(tmp_path):
    path = shutil.copytree(PACKAGE, tmp_path / "package") / "packed-layer-2.safetensors"
    path.write_bytes(path.read_bytes()[::-1])
    message = failure(doctor(path.parent))
    assert message.startswith(f"package: FAIL {path}: it has changed")
    assert "copy the package again" in message
    path.unlink()
    assert failure(doctor(path.parent)).startswith(f"package: FAIL {path}: it is missing")


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --port" in failure(doctor("--port", taken.getsockname()[1]))


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc", "smoke signals"])
def test_a_collector_that_takes_nothing(protocol):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        otlp = {"ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "TIMEOUT": "1"}
        env = {f"OTEL_EXPORTER_OTLP_{k}": v for k, v in (otlp | {"PROTOCOL": protocol}).items()}
        message = failure(doctor(**env))
    mend = "use http/protobuf or grpc" if " " in protocol else "start it, or mend OTEL_EXPORTER"
    assert message.startswith("collector: FAIL")
    assert mend in message
    assert "(?)" not in message


@pytest.mark.parametrize("ranks", [4, 8])
def test_it_sizes_deepseek_v4_flash_from_the_config_alone(tiny, hub, monkeypatch, ranks):  # noqa: F811
    """The hub has no weights, and the host 80 GiB for each rank."""
    files = {name: data for name, data in files_of(tiny()).items() if name.startswith("tokenizer")}
    monkeypatch.setattr(host, "available_memory", lambda: ranks * 80 << 30)
    flags = "--tensor-parallel", ranks, "--expert-parallel", ranks, "--speculate", "mtp"
    with hub(files | {"config.json": json.dumps(FLASH).encode()}):
        found = doctor(NAME, *flags, "--device", "cpu", "--max-model-len", 1 << 20)
    assert found["model"].startswith("ok deepseek_v4 as mxfp4+fp8")
    weights = float(found["memory"].removeprefix("ok weights of ").partition(" GiB")[0])
    assert 1 < ranks * weights * 2**30 / FLASH_BYTES < 1.1, "a little is on every rank"
    assert "a KV cache of 1,048,576 tokens" in found["memory"]
    assert found["memory"].endswith(f"fit in 80.0 GiB, on each of {ranks} ranks")
