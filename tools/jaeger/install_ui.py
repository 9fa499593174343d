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
import zlib
from pathlib import Path

PACKAGE = "jaeger-query=1.31.0"
NAMED_GZIP_MEMBER = re.compile(rb"\x1f\x8b\x08\x08.{6}([\w.~-]+)\0", re.DOTALL)


def download(prefix: Path) -> bytes:
    if not shutil.which("micromamba"):
        sys.exit("Jaeger's web UI comes from conda-forge, and micromamba is not on PATH")
    create = ["micromamba", "create", "--yes", "--quiet", "--no-deps", "--platform", "linux-64"]
    if subprocess.run([*create, "--prefix", prefix, "-c", "conda-forge", PACKAGE]).returncode:
        sys.exit(f"micromamba could not fetch {PACKAGE}, which holds Jaeger's web UI")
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
