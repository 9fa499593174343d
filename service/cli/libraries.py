"""Checks that native libraries come from safe paths, before a Python package loads them."""

import importlib
import importlib.util
import os
import stat
from pathlib import Path
from types import ModuleType

from tailrace.engine.errors import StartupError, one_line

NATIVE = ("numpy", "torch", "tokenizers", "safetensors", "llguidance", "uvloop", "httptools")
_REINSTALL = "reinstall it with `pip install --force-reinstall --no-deps {}`"


def validate(path: str) -> Path:
    """Returns the library's real path, unless the path is relative or any user can replace it.

    Whoever can replace a library can run code as the server.
    """
    if not os.path.isabs(path):
        raise StartupError(f"{path} is a relative path; take its folder out of the search path")
    if not (real := Path(path).resolve()).is_file():
        raise StartupError(f"{real} is not a file; reinstall what it belongs to")
    for part in (real, *real.parents):
        if (mode := part.stat().st_mode) & stat.S_IWOTH and not mode & stat.S_ISVTX:
            raise StartupError(f"any user can replace {real}; run `chmod o-w` on {part}")
    return real


def load(name: str) -> tuple[ModuleType, Path]:
    """Validates a module's file and the shared libraries in its package, then imports it."""
    remedy = _REINSTALL.format(name.partition(".")[0])
    try:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:
            raise StartupError(f"{name} is not installed; {remedy}")
        path = validate(spec.origin)
        for folder in spec.submodule_search_locations or ():
            for library in Path(folder).rglob("*.so*"):
                validate(str(library))
        return importlib.import_module(name), path
    except (ImportError, OSError) as error:
        raise StartupError(f"{name} can't be loaded: {one_line(error)}; {remedy}") from None


def check_search_paths() -> None:
    """Refuses relative LD_LIBRARY_PATH entries. The loader treats an empty one as `.`."""
    if folders := os.environ.get("LD_LIBRARY_PATH"):
        for folder in folders.replace(";", ":").split(":"):
            if not os.path.isabs(folder) and not folder.startswith("$"):
                raise StartupError(
                    f"LD_LIBRARY_PATH has the entry {folder!r}, so libraries may come from the "
                    "working folder; remove it, or make it absolute"
                )


def validate_loaded() -> list[Path]:
    """Validates and returns every shared library in this process, indirect dependencies too."""
    maps = Path("/proc/self/maps")
    lines = maps.read_text(errors="surrogateescape").splitlines() if maps.exists() else []
    regions = (line.split(maxsplit=5) for line in lines)
    paths = {path[0] for _, modes, _, _, _, *path in regions if path and "x" in modes}
    return [validate(path) for path in sorted(paths) if ".so" in Path(path).name]
