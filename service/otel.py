"""Starting and flushing OpenTelemetry exporters, for servers, routers and follower ranks."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

from tailrace.engine.errors import StartupError, one_line

_log = logging.getLogger(__name__)
_FLUSH_SECONDS = 3


@contextlib.contextmanager
def checking_otel_variables() -> Iterator[None]:
    """Turns an error from setting up exporters into a StartupError about the OTEL_* variables."""
    try:
        yield
    except Exception as error:  # Each exporter raises its own exception types.
        raise StartupError(f"an OTEL_* variable is not valid: {one_line(error)}") from None


def flush(**shutdowns: Callable[[], None]) -> None:
    """Runs the shutdowns in parallel, and gives up on a slow collector after `_FLUSH_SECONDS`."""
    threads = {what: threading.Thread(target=work, daemon=True) for what, work in shutdowns.items()}
    for thread in threads.values():
        thread.start()
    deadline = time.monotonic() + _FLUSH_SECONDS
    for what, thread in threads.items():
        thread.join(max(0, deadline - time.monotonic()))
        if thread.is_alive():
            _log.warning("the collector did not take the last %s in %d s", what, _FLUSH_SECONDS)
