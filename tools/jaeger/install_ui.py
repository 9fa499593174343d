"""Puts Jaeger's web UI into the folder given.

Jaeger's Go module comes without the UI. conda-forge's jaeger-query 1.31 takes no OTLP, but it
embeds a UI that works with Jaeger 2, as gzip members that carry their file names. The program is
only read, never run, so the x86-64 Linux package serves every host.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import venv
import zlib
from pathlib import Path

PACKAGE = "jaeger-query=1.31.0"
NAMED_GZIP_MEMBER = re.compile(rb"\x1f\x8b\x08\x08.{6}([\w.~-]+)\0", re.DOTALL)
INSTALL_WITH_RATTLER = """
import asyncio, sys, rattler

async def main(package, prefix):
    records = await rattler.solve(["conda-forge"], [package], platforms=["linux-64", "noarch"])
    await rattler.install(records, prefix, show_progress=False)

asyncio.run(main(*sys.argv[1:]))
"""


def download(prefix: Path) -> bytes:
    if shutil.which("micromamba"):
        create = ["micromamba", "create", "--yes", "--quiet", "--no-deps", "--platform", "linux-64"]
        commands = [[*create, "--prefix", str(prefix), "-c", "conda-forge", PACKAGE]]
    else:  # rattler is a conda client that pip can install.
        venv.create(home := prefix.with_name("rattler"), with_pip=True)
        python = str(home / "bin/python")
        commands = [
            [python, "-m", "pip", "install", "--quiet", "py-rattler~=0.28.0"],
            [python, "-c", INSTALL_WITH_RATTLER, PACKAGE, str(prefix)],
        ]
    if any(subprocess.run(command).returncode for command in commands):
        sys.exit(f"{PACKAGE}, which holds Jaeger's web UI, could not be fetched from conda-forge")
    return (prefix / "bin/jaeger-query").read_bytes()


def unpack(program: bytes, folder: Path) -> None:
    starts = {found[1].decode(): found.start() for found in NAMED_GZIP_MEMBER.finditer(program)}

    def read(name: str) -> bytes:
        return zlib.decompressobj(wbits=31).decompress(program[starts[name] :])

    for path in map(folder.joinpath, json.loads(read("asset-manifest.json")).values()):
        if path.suffix != ".map":
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(read(path.name))


if __name__ == "__main__":
    target = Path(sys.argv[1])
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        unpack(download(Path(scratch, "conda")), Path(scratch, "ui"))
        Path(scratch, "ui").rename(target)
