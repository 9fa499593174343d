"""Rewords refusals in the terms of the dialect that the client speaks."""

import contextlib
import re
from collections.abc import Iterator, Mapping

from tailrace.engine.errors import RequestError

_UNKNOWN_TYPE = re.compile(r"Invalid value (.*) - at `\$\.((\w+).*)\.type`", re.DOTALL)


@contextlib.contextmanager
def naming_unknown_types(advice: Mapping[str, str]) -> Iterator[None]:
    """Refuses by name an object whose `type` no schema has. `advice` is by the body's field."""
    try:
        yield
    except RequestError as error:
        if not ((found := _UNKNOWN_TYPE.fullmatch(str(error))) and found[3] in advice):
            raise
        kind, place, param = found.groups()
        message = f"`{place}` has the type {kind}, which is not supported here; {advice[param]}"
        raise RequestError(message, param, "unsupported_parameter") from None
