"""Prints a set of pyproject.toml's requirements for pip: torch, serve, serve-cpu or dev.

The Makefile installs them apart from the package, so that it can leave out those for the GPU, and
so that adding the development tools does not compile the kernels again.
"""

import re
import sys
import tomllib
from pathlib import Path

GPU_ONLY = {"cuda-bindings", "triton"}


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    serve = project["dependencies"]
    sets = {
        "torch": [each for each in serve if name_of(each) == "torch"],
        "serve": serve,
        "serve-cpu": [each for each in serve if name_of(each) not in GPU_ONLY],
        "dev": serve + project["optional-dependencies"]["dev"],
    }
    print(*sets[sys.argv[1]], sep="\n")
