"""The state in which a prompt leaves its reply."""

from tailrace.service.text.conversation import Thinking
from tailrace.service.text.tool_formats import END_THINK, THINK


def thinking_after(template: str, prompt: str, constrained: bool) -> Thinking:
    """Whether the reply to `prompt` may open with reasoning, or is already inside it.

    A constrained reply may reason first only if the template mentions the think tags.
    """
    ending = prompt[-100:].rstrip()
    knows = THINK in template or END_THINK in template
    if knows and ending.endswith(THINK):
        return "has begun"
    return "never" if ending.endswith(END_THINK) or (constrained and not knows) else "may"
