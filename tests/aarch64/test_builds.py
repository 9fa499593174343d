"""What only the aarch64 builds can get wrong: the choice of a set, and registers."""

import os
import re
import subprocess

import pytest

from tests.aarch64.emulator import PROCESSORS

# The tiles that do nearly all of a prompt's arithmetic, at the height that needs most registers.
TILES = ["float_tile<6", "fp8_tile<6", "int8_tile<6", "integer_tile<6", "attend_span<6"]
PRODUCT = re.compile(r"\t(fmla|sdot|usdot|smmla)\t")
BRANCH = re.compile(r"\t(?:b|bl|b\.\w+|cbn?z|tbn?z|ret)\b.*")
VECTOR_ON_STACK = re.compile(r"\tst\w+\tq\d.*\[sp.*")


@pytest.fixture
def folder(request):
    return request.config.getoption("--aarch64")


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ("cortex-a72", "portable"),  # Raspberry Pi 4
        ("cortex-a76", "dotprod portable"),  # Raspberry Pi 5
        ("neoverse-n1", "dotprod portable"),  # Graviton 2
        (PROCESSORS["i8mm"], "i8mm dotprod portable"),
    ],
)
def test_a_processor_is_offered_the_sets_that_it_can_run(folder, processor, expected):
    code = "import sys; sys.path.append('.'); import _portable; print(*_portable.runnable_sets())"
    printed = subprocess.check_output(
        [folder.resolve() / "python", "-c", code],
        cwd=folder / "kernels",
        env=os.environ | {"QEMU_CPU": processor},
        text=True,
    )
    assert printed.strip() == expected


@pytest.mark.parametrize(("name", "tiles"), [("dotprod", TILES), ("i8mm", [*TILES, "_patches"])])
def test_main_loops_spill_no_register(folder, name, tiles):
    objects = folder.glob(f"kernels/CMakeFiles/_{name}.dir/**/*.o")
    listing = subprocess.check_output(["aarch64-linux-gnu-objdump", "-dC", *objects], text=True)
    functions = dict(re.findall(r"^\w+ <(.*)>:\n((?:.+\n)+)", listing, re.MULTILINE))
    for tile in tiles:
        found = {title: code for title, code in functions.items() if tile in title.split("(")[0]}
        loops = {
            title: max(BRANCH.split(code), key=lambda run: len(PRODUCT.findall(run)))
            for title, code in found.items()
            if PRODUCT.search(code)
        }
        assert loops, f"no function is named like {tile}"
        for title, loop in loops.items():
            assert not VECTOR_ON_STACK.findall(loop), title
