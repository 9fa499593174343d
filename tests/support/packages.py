"""Packages: making one, and changing one under a fresh seal."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

import pytest

from tailrace import StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.pack import pack

MANIFEST, MARKER = "tailrace-manifest.json", "tailrace-complete"
RELEASED = Path(__file__).parents[1] / "packages" / "released"


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def digest_of(folder):
    return sha256((folder / MANIFEST).read_bytes())


def files_of(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def offset_of(path, tensor):
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    return start + json.loads(content[8:start])[tensor]["data_offsets"][0]


def flip(path, index):
    with path.open("r+b") as file:
        byte = file.read()[index]
        file.seek(index, os.SEEK_END if index < 0 else os.SEEK_SET)
        file.write(bytes([byte ^ 1]))


def pack_into(model, folder, bits=4, progress=lambda _: None, threads=2):
    pack(Checkpoint(str(model)), folder, bits, threads, progress)
    return folder


def run(*arguments, **env):
    """A command, in this process. The GPU's tests import this module without the web stack."""
    from click.testing import CliRunner

    from tailrace.service.cli.main import main

    return CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)


def refusal(*arguments, **env):
    result = run(*arguments, **env)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.output
    return result.stderr


def assert_refused(package, file, cause):
    """By the server's loader and by `verify`, alike."""
    from tailrace import Engine

    with pytest.raises(StartupError) as raised:
        Engine(package)
    for message in (str(raised.value), refusal("verify", package)):
        assert f"{package / file}: " in message
        assert cause in message


def seal(folder, content):
    (folder / MANIFEST).write_bytes(content)
    (folder / MARKER).write_text(f"{sha256(content)}  {MANIFEST}\n")


@contextlib.contextmanager
def resealed(folder):
    """Yields the manifest. Afterwards, the files' hashes and the marker are made to fit."""
    manifest = json.loads((folder / MANIFEST).read_bytes())
    listed = dict(manifest["contents"]["files"])
    yield manifest
    for name, entry in listed.items():
        content = (folder / name).read_bytes()
        entry |= {"size": len(content), "sha256": sha256(content)}
    seal(folder, json.dumps(manifest).encode())
