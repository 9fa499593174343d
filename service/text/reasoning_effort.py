"""Maps `reasoning_effort` to the variables and the levels that one chat template knows."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from tailrace.engine.errors import RequestError
from tailrace.service.text.conversation import Conversation

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# Variables that turn thinking off, and on.
_SWITCHES: dict[str, tuple[object, object]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "thinking_budget": (0, -1),
}
_NO_LEVEL = "no_such_level"


class Efforts:
    """What one template can do about reasoning effort."""

    def __init__(self, source: str, render: Callable[..., str]) -> None:
        """`render` takes template variables. It gives a short chat's prompt, or "" on an error."""
        self._switches = {
            name: (off, on)
            for name, (off, on) in _SWITCHES.items()
            if name in source and "" != render(**{name: off}) != render(**{name: on}) != ""
        }
        self._levels: list[str] = []
        if "reasoning_effort" in source:
            thinking = {name: on for name, (_, on) in self._switches.items()}
            quoted = set(re.findall(r"""["'](\w+)["']""", source))
            if _NO_LEVEL in render(reasoning_effort=_NO_LEVEL, **thinking).lower():
                quoted |= {"low", "medium", "high"}  # It writes out any word, as gpt-oss's does.
            levels = (level for level in LEVELS if level in quoted)
            self._levels = [level for level in levels if render(reasoning_effort=level, **thinking)]

    def variables(self, chat: Conversation) -> dict[str, Any]:
        """The template's variables. Those that the caller has given by name win."""
        effort, given, thinks = chat.reasoning_effort, chat.template_kwargs, chat.wants_thinking
        if thinks is None:
            return dict(given)
        if effort and effort not in LEVELS:
            message = f"`reasoning_effort` is {effort!r}, but must be one of {', '.join(LEVELS)}"
            raise RequestError(message, "reasoning_effort")
        chosen: dict[str, Any] = {}
        if not thinks:
            chosen["reasoning_effort"] = self._nearest("none")
        elif effort and effort != "none":
            chosen["reasoning_effort"] = self._nearest(effort)
        if not self.is_overridden(given):
            chosen |= {name: pair[thinks] for name, pair in self._switches.items()}
        return chosen | dict(given)

    def is_overridden(self, given: Mapping[str, Any]) -> bool:
        """Whether the caller has turned thinking on or off by a template variable."""
        return not _SWITCHES.keys().isdisjoint(given)

    def _nearest(self, effort: str) -> str:
        """Between two levels, a high effort takes the higher and a low one the lower."""
        wanted = LEVELS.index(effort)
        lean = 0.1 if wanted >= LEVELS.index("high") else -0.1
        levels = (level for level in self._levels if level != "none" or effort == "none")
        return min(
            levels, key=lambda level: abs(LEVELS.index(level) - wanted - lean), default=effort
        )
