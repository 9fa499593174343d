"""Shortens the imports of torch and transformers, which are most of a small model's start."""

import contextlib
import ctypes
import gc
import importlib
import importlib.util
import os
import threading
from collections.abc import Iterator
from pathlib import Path

# A process loads one shared library at a time. transformers imports these, which have libraries of
# their own, so they go first. What is left of its import is Python alone.
_WITH_LIBRARIES = "numpy", "regex", "yaml", "jinja2", "PIL.Image", "huggingface_hub.file_download"
# In the order and modes in which torch loads them. Neither calls into Python.
_TORCH_LIBRARIES = ("libtorch_global_deps.so", os.RTLD_GLOBAL), ("libtorch.so", os.RTLD_LOCAL)


@contextlib.contextmanager
def quick_imports() -> Iterator[None]:
    """Surrounds the first import of the engine, in a process that is Tailrace's own.

    Imports make a million objects that last as long as the process, so the garbage collector is
    off meanwhile, and never walks them afterwards.
    """
    gc.disable()
    try:
        for name in _WITH_LIBRARIES:
            with contextlib.suppress(ImportError):  # transformers reports one that it needs.
                importlib.import_module(name)
        (loader := threading.Thread(target=_load_torch_libraries, name="tailrace-torch")).start()
        importlib.import_module("transformers")
        loader.join()
        yield
    finally:
        gc.freeze()
        gc.enable()


def _load_torch_libraries() -> None:
    """An import would hold the GIL for this. torch reports any library that fails to load."""
    spec = importlib.util.find_spec("torch")
    # With a search path, torch first loads its own CUDA libraries, to keep others from being found.
    if not (spec and spec.origin) or os.environ.get("LD_LIBRARY_PATH"):
        return
    for name, mode in _TORCH_LIBRARIES:
        path = Path(spec.origin).with_name("lib") / name
        ctypes.CDLL(None).dlopen(os.fsencode(path), mode | os.RTLD_NOW)
