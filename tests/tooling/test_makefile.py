"""What `make` asks pip for, in a copy of the project whose programs only record their calls."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import serving

CHECKOUT = Path(__file__).parents[2]
CPU_INDEX = "--index-url https://download.pytorch.org/whl/cpu"
GPU_ONLY = {"cuda-bindings", "triton"}
BUILD = "pip install --no-deps --editable ."
# Records a call of pip with the requirements that it was given, and runs any other for real.
PYTHON = f"""#!/bin/sh
[ "$2" = pip ] || exec "{sys.executable}" "$@"
for last; do :; done
shift
echo "$@" $([ -f "$last" ] && cat "$last") >>calls
"""
PROGRAM = '#!/bin/sh\necho "${0##*/}" "$@" >>calls\n'


@pytest.fixture
def make(tmp_path):
    """Runs make, and returns the calls that it made."""
    for name in (
        "Makefile",
        "pyproject.toml",
        "tools/requirements.py",
        "kernels/cpu/CMakeLists.txt",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(CHECKOUT / name, tmp_path / name)
    (programs := tmp_path / ".venv/bin").mkdir(parents=True)
    for name, script in {"python": PYTHON, "tailrace": PROGRAM, "pytest": PROGRAM}.items():
        (programs / name).write_text(script)
        (programs / name).chmod(0o755)

    def make(*words, **variables):
        (calls := tmp_path / "calls").write_text("")
        # Without the settings of a make that runs this test.
        env = {"PATH": os.environ["PATH"], **variables}
        subprocess.run(["make", *words], cwd=tmp_path, env=env, check=True, capture_output=True)
        return calls.read_text().splitlines()

    return make


def packages(call):
    return {re.split("[>~=]", word)[0] for word in call.partition(".txt")[2].split()}


def test_serve_installs_what_a_gpu_needs_and_no_development_tool(make):
    dependencies, build, serve = make("serve", "MODEL=m")
    assert packages(dependencies) > {"torch", *GPU_ONLY}
    assert not packages(dependencies) & {"nixl", "pytest"}
    assert "--index-url" not in dependencies
    assert (build, serve) == (BUILD, "tailrace serve m")
    assert make("serve", "MODEL=m") == [serve]


def test_torch_cpu_takes_torch_from_its_cpu_index_first_and_then_nothing_for_a_gpu(make):
    torch, dependencies, build, serve = make("serve", "MODEL=m", "TORCH=cpu")
    assert torch.startswith(f"pip install {CPU_INDEX} ")
    assert packages(torch) == {"torch"}
    assert "transformers" in packages(dependencies)
    assert not re.search("triton|cuda|nvidia|nixl|--index-url|--upgrade", dependencies)
    assert (build, serve) == (BUILD, "tailrace serve m")


def test_torch_may_come_from_the_environment(make):
    torch, dependencies, *_ = make("serve", TORCH="cpu")
    assert CPU_INDEX in torch
    assert not packages(dependencies) & GPU_ONLY


def test_torch_cpu_is_remembered(make, tmp_path):
    make("serve", "TORCH=cpu")
    (tmp_path / ".venv/dependencies").unlink()
    dependencies, _ = make("serve")
    assert not packages(dependencies) & GPU_ONLY


@pytest.mark.parametrize("choice", [[], ["TORCH=cpu"]], ids=["default", "cpu"])
def test_testing_after_serving_adds_the_tools_and_keeps_torch_and_the_kernels(make, choice):
    make("serve", *choice)
    dependencies, tests = make("test")
    assert packages(dependencies) > {"pytest", "nixl", *GPU_ONLY}
    assert not re.search("--upgrade|--force-reinstall|--ignore-installed", dependencies)
    assert tests.startswith("pytest ")
    assert make("serve", "MODEL=m") == ["tailrace serve m"]


def test_the_cluster_suite_alone_keeps_each_file_in_one_process(make):
    *_, cluster, ranks = make("test-cluster", "test-ranks")
    assert cluster.endswith("--dist loadfile tests/cluster")
    assert ranks.endswith("--dist worksteal tests/ranks")


def test_an_unknown_torch_is_refused_before_anything_is_installed(make, tmp_path):
    with pytest.raises(subprocess.CalledProcessError) as refused:
        make("serve", "TORCH=rocm")
    assert b"TORCH=rocm is not known: use TORCH=cpu" in refused.value.stderr
    assert not (tmp_path / "calls").read_text()


def test_a_server_needs_none_of_what_torch_cpu_leaves_out(tiny):
    code = (
        "import sys; sys.modules.update(triton=None, cuda=None, nixl=None);"
        "from tailrace.service.cli.main import main; main()"
    )
    with serving(tiny(), program=[sys.executable, "-c", code]) as server:
        server.assert_unharmed()


def test_every_suite_is_in_test_all_and_all_but_three_are_in_ci():
    makefile, ci = ((CHECKOUT / name).read_text() for name in ("Makefile", ".ci/run"))
    suites = set(re.findall(r"^(test[\w-]*):", makefile, re.MULTILINE)) - {"test-all"}
    recipe = makefile.partition("\ntest-all:")[2].partition("\n\n")[0]
    assert set(re.findall(r"\btest[\w-]*", recipe)) == suites
    assert "check" in recipe.split()
    assert re.search("^export CI=true", ci, re.MULTILINE)
    left_out = suites - set(re.findall(r"stage make (\S+)", ci))
    assert left_out == {"test-clients", "test-granite", "test-llama-cpp"}
