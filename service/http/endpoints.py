"""Every route that generates text, by path. List a new dialect's endpoints here."""

from typing import Any

from tailrace.service.generation.dialect import Endpoint
from tailrace.service.openai.endpoints import CHAT, COMPLETION
from tailrace.service.openai.replies import error_body

ENDPOINTS: dict[str, Endpoint[Any]] = {CHAT.path: CHAT, COMPLETION.path: COMPLETION}


def error_body_for(
    path: str, status: int, message: str, param: str | None = None, code: str | None = None
) -> object:
    """An error's body in the dialect of the route at `path`. Any other path gets OpenAI's."""
    build = ENDPOINTS[path].error_body if path in ENDPOINTS else error_body
    return build(status, message, param, code)
