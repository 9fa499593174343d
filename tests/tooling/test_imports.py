"""Every module imports with the installed libraries, which `make test-oldest` makes the oldest."""

import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
FOLDERS = "service", "engine", "kernels", "telemetry"


def test_every_module_imports():
    files = (file for folder in FOLDERS for file in (CHECKOUT / folder).rglob("*.py"))
    names = [".".join(file.relative_to(CHECKOUT).with_suffix("").parts) for file in files]
    names = [name.removesuffix(".__init__") for name in names if "nixl" not in name]  # An extra.
    assert len(names) > 100
    program = "\n".join(f"import tailrace.{name}" for name in sorted(names))
    subprocess.run([sys.executable, "-c", program], cwd=CHECKOUT, check=True)
