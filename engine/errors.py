"""The errors that Tailrace raises, and functions that make text safe to quote in them."""

from tailrace.telemetry.records import Attributes


class StartupError(Exception):
    """The model, the settings or the machine rule out serving. The message is one line."""


class PackageError(StartupError):
    """A package is malformed, or does not match its manifest."""

    def __init__(self, file: object, cause: str) -> None:
        super().__init__(printable(f"{file}: {cause}"))
        self.cause = cause


class RequestError(ValueError):
    """A request that can't be served as it stands."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class EngineError(RuntimeError):
    """A valid request was not completed, because the engine failed or was closed."""


class RankError(EngineError):
    """The group of ranks has ended.

    `facts` holds the message's details as attributes, for a span and the log.
    """

    def __init__(self, message: str, facts: Attributes | None = None) -> None:
        super().__init__(message)
        self.facts = facts or {}


class BusyError(EngineError):
    """The queue is full. The same request may succeed later."""


def printable(text: str) -> str:
    """Escapes a name from a file, so that it can't control the terminal or forge a log line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def one_line(error: BaseException) -> str:
    """Another library's error message on one line, for quoting in ours."""
    return " ".join(str(error).split()) or type(error).__name__
