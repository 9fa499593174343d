"""What tests/conftest.py shares between xdist's workers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.shared_folders import SharedFolders

CHECKOUT = Path(__file__).parents[2]
TEST = """
def test_it(note, shared_folders, worker_id):
    folder = shared_folders.get("model", lambda folder: (folder / "by").write_text(worker_id))
    note(f"note: {worker_id} read what {(folder / 'by').read_text()} wrote")
"""


def test_workers_fill_a_folder_once_and_the_notes_of_each_reach_the_report(tmp_path):
    (tmp_path / "test_it.py").write_text(TEST)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env |= {"PYTHONPATH": str(CHECKOUT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = "-p xdist.plugin -p tests.conftest -n 2 --dist each --basetemp runs test_it.py"
    command = [sys.executable, "-m", "pytest", *options.split()]
    report = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
    writer = (tmp_path / "runs/shared/model/by").read_text()
    notes = [line for line in report.splitlines() if line.startswith("note: ")]
    assert notes == [f"note: {reader} read what {writer} wrote" for reader in ("gw0", "gw1")]


def test_a_folder_is_filled_afresh_after_a_failure_and_never_after_a_success(tmp_path):
    def fail(folder):
        (folder / "half").touch()
        raise OSError("disk full")

    folders = SharedFolders(tmp_path)
    with pytest.raises(OSError, match="disk full"):
        folders.get("model", fail)
    folders.get("model", lambda folder: (folder / "whole").touch())
    assert os.listdir(folders.get("model", fail)) == ["whole"]
