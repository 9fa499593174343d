"""Every route that generates text, by path. List a new dialect's endpoints here."""

from typing import Any

from tailrace.service.generation.dialect import Endpoint
from tailrace.service.openai.endpoints import CHAT, COMPLETION

ENDPOINTS: dict[str, Endpoint[Any]] = {CHAT.path: CHAT, COMPLETION.path: COMPLETION}
