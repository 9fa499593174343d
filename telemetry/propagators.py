"""Builds the propagators that OTEL_PROPAGATORS names.

The API's own loader runs when its module is imported, and raises for one that is not installed.
"""

import logging
from importlib.metadata import entry_points

from opentelemetry.propagators.composite import CompositePropagator

from tailrace.telemetry.exporters import setting

_log = logging.getLogger(__name__)
_DEFAULT = ["tracecontext", "baggage"]


def propagator() -> CompositePropagator:
    """Skips any that is not installed, with a warning. If that leaves none, uses the default."""
    names = list(dict.fromkeys(setting("OTEL_PROPAGATORS").lower().replace(",", " ").split()))
    if "none" in names:
        return CompositePropagator([])
    installed = {
        entry.name.lower(): entry for entry in entry_points(group="opentelemetry_propagator")
    }
    for name in names:
        if name not in installed:
            _log.warning(
                "OTEL_PROPAGATORS has %r, which is skipped: install its package, or use one of %s",
                name,
                ", ".join(sorted(installed)),
            )
    chosen = [name for name in names if name in installed] or _DEFAULT
    return CompositePropagator([installed[name].load()() for name in chosen])
