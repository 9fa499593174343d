"""The clients live in an environment of their own, which `install` makes, and run as processes."""

import os
import subprocess
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parents[2] / "build/clients/bin"
# Their settings could send traces elsewhere, or requests to another server.
_FOREIGN = ("LANGCHAIN_", "LANGSMITH_", "OPENAI_", "GUIDELLM_", "WANDB_")
_NO_REPORTING = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LANGSMITH_TRACING": "false",
}


@pytest.fixture(scope="session")
def programs():
    if not (PROGRAMS / "nginx").exists():
        pytest.fail("the clients are not installed; run `make test-clients`", pytrace=False)
    return PROGRAMS


@pytest.fixture(scope="session")
def run(programs, tmp_path_factory):
    """Runs an installed program, which must succeed, and returns what it printed."""
    folder = tmp_path_factory.mktemp("clients")
    env = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN)}
    env |= _NO_REPORTING | {"HF_DATASETS_CACHE": str(folder), "no_proxy": "127.0.0.1"}

    def run(program, *arguments, cwd=folder):
        command = [programs / program, *arguments]
        done = subprocess.run(
            command, cwd=cwd, env=env, capture_output=True, text=True, timeout=280
        )
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
        return done.stdout

    return run
