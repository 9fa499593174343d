"""Says what a starting server is doing: a status line on a terminal, and log lines elsewhere."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, ClassVar

from tqdm import tqdm

from tailrace.engine.loading.imports import quick_imports
from tailrace.service.logs import log_at_once
from tailrace.service.settings import HttpSettings
from tailrace.telemetry.records import Attributes, Phases

_log = logging.getLogger(__name__)
_LOG_SECONDS = 5  # Between a log's lines about one phase.
_BYTES_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}B of {total_fmt}B, {remaining} to go"

# By the phase's span name. The first two report bytes, and are silent if they have none to handle.
_COUNTED = {"download": "downloading", "weights.load": "reading the weights"}
_UNCOUNTED = {
    "ranks.join": "waiting for the other ranks",
    "tokenizer.load": "loading the tokenizer",
    "package.verify": "verifying the package",
    "kernels.compile": "compiling kernels",
    "buffers.allocate": "allocating the KV cache",
    "graph.capture": "capturing graphs",
    "self_check": "checking the kernels",
    "role.prepare": "hashing the weights",
}


class StartupProgress(Phases):
    """Times the phases of a start, and shows each one while it runs."""

    shows_progress: ClassVar[bool] = True

    def __init__(self, settings: HttpSettings) -> None:
        super().__init__()
        self._settings = settings
        wanted = settings.log_format == "text" and settings.log_level == "info"
        self._terminal = wanted and sys.stderr.isatty()
        self._lock = threading.Lock()  # Files are downloaded on several threads.
        self._phase = self._logged_phase = ""
        self._logged_at, self._logged_bytes, self._bytes = 0.0, 0, (0, 0)
        self._bar: Any = None

    @contextlib.contextmanager
    def __call__(self, name: str, **attributes: str | int | None) -> Iterator[Attributes]:
        self._phase, self._logged_at, self._logged_bytes, self._bytes = name, 0, 0, (0, 0)
        label = _UNCOUNTED.get(name)
        if label and not self._terminal and name != self._logged_phase:  # Each graph is a phase.
            _log.info(label)
        self._logged_phase = name
        try:
            with self._status(label), super().__call__(name, **attributes) as noted:
                yield noted
            if self._logged_at and self._bytes[0] > self._logged_bytes:
                self._log_bytes()
        finally:
            with self._lock:
                self._phase = ""
                if self._bar is not None:
                    self._bar.close()
                    self._bar = None

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """Surrounds and shows the slow imports, which come before logging is set up."""
        label, settings = "importing torch and transformers", self._settings
        if not self._terminal and settings.log_level == "info":
            log_at_once(label, settings.log_format, _log.name)
        with self._status(label), quick_imports():
            yield

    @contextlib.contextmanager
    def _status(self, label: str | None) -> Iterator[None]:
        """Shows `label` on a terminal for the length of the block."""
        with tqdm(bar_format=f"{label} ...", leave=False, disable=not (label and self._terminal)):
            yield

    def advance(self, done: int, total: int) -> None:
        with self._lock:
            if self._phase not in _COUNTED or not total:
                return
            self._bytes = done, total
            if self._terminal:
                self._draw_bytes()
            elif not self._logged_at or time.monotonic() - self._logged_at >= _LOG_SECONDS:
                self._log_bytes()

    def _draw_bytes(self) -> None:
        done, total = self._bytes
        if self._bar is None:
            label = _COUNTED[self._phase]
            self._bar = tqdm(
                desc=label,
                total=total,
                unit_scale=True,
                bar_format=_BYTES_BAR,
                leave=False,
                miniters=1,
            )
        self._bar.total = total  # A download learns each file's size as it reaches that file.
        self._bar.update(done - self._bar.n)

    def _log_bytes(self) -> None:
        done, total = self._bytes
        self._logged_at, self._logged_bytes = time.monotonic(), done
        _log.info(_COUNTED[self._phase], extra={"fields": {"bytes": done, "total_bytes": total}})
