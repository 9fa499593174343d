"""The state in which a prompt leaves its reply. The parser and the grammar both start from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tailrace.service.text.conversation import Thinking, ToolPolicy
from tailrace.service.text.detokenizer import partial_match
from tailrace.service.text.harmony import FINAL
from tailrace.service.text.output_parser import OutputParser, ParserOptions, Unwrap
from tailrace.service.text.scanner import SPACES
from tailrace.service.text.think_tags import ThinkTags
from tailrace.service.text.tool_formats import END_RESPONSE, RESPONSE, ToolFormat


def thinking_after(tags: ThinkTags, template: str, prompt: str, constrained: bool) -> Thinking:
    """Whether the reply to `prompt` may open with reasoning, or is already inside it.

    A constrained reply may reason first only if the template mentions the think tags.
    """
    ending, knows = prompt[-100:].rstrip(), tags.appear_in(template)
    if knows and ending.endswith(tags.open):
        return "has begun"
    return "never" if ending.endswith(tags.close) or (constrained and not knows) else "may"


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyStart:
    """Where a chat's reply begins: what the template opened, and what the client wrote of it."""

    format: ToolFormat
    thinking: Thinking  # The state before `given`.
    given: str
    constrained: bool
    knows_thoughts: bool
    unwrap: Unwrap

    @classmethod
    def of(
        cls, form: ToolFormat, template: str, prompt: str, reply_so_far: str, constrained: bool
    ) -> Self:
        """`reply_so_far` is the assistant's message that the prompt leaves open, if any."""
        before, given, tags = prompt.removesuffix(reply_so_far), reply_so_far, form.thoughts
        thinking = thinking_after(tags, template, before, constrained)
        knows = tags.appear_in(template)
        if form.channels:  # A message's header gives its state.
            thinking, given = "may", FINAL * before.endswith(FINAL) + given
        elif (
            not prompt.endswith(given) and tags.close in given
        ):  # The template rewrote the thoughts.
            thinking, given = "has begun", tags.close + given.rpartition(tags.close)[2]
        elif knows and thinking == "never" and given.lstrip(SPACES).startswith(tags.open):
            thinking = "may"  # Qwen3's template writes empty thoughts before those given.
        elif before.endswith(tags.close):
            # The whitespace that follows thoughts is no part of the answer, whoever closed them.
            thinking, given = "has begun", tags.close + given
        unwrap: Unwrap = "never"
        if form.wraps_answer and RESPONSE in template and END_RESPONSE in template:
            unwrap = "always" if RESPONSE + END_RESPONSE in before else "after thoughts"
        return cls(
            format=form,
            thinking=thinking,
            given=given,
            constrained=constrained,
            knows_thoughts=knows,
            unwrap=unwrap,
        )

    def parser(
        self, tool_policy: ToolPolicy | None, stops: Sequence[str], formatted: bool, verbatim: bool
    ) -> OutputParser:
        """A parser for one choice. `formatted` says that an output format binds the answer.

        With `verbatim` it only finds where the answer starts, and leaves all markup in place.
        """
        stops_at_space = any(stop[0] in SPACES for stop in stops)
        options = ParserOptions(
            format=self.format,
            given=self.given,
            constrained=self.constrained,
            space_before_thoughts=self.knows_thoughts or not stops_at_space,
            unwrap="never" if formatted or verbatim else self.unwrap,
            keep_think_tags=verbatim,
        )
        return OutputParser(self.thinking, None if verbatim else tool_policy, options)

    def for_grammar(self, tool_policy: ToolPolicy | None) -> tuple[Thinking, str]:
        """Where the grammar starts, and the text that it must consume before the first token.

        That text leaves out what no grammar binds: thoughts, and words before a call.
        """
        thinking, text, tags = self.thinking, self.given, self.format.thoughts
        if self.format.channels:
            return thinking, text
        if thinking == "may" and text.lstrip(SPACES).startswith(tags.open):
            thinking = "has begun"
        if thinking == "has begun":
            thoughts, closed, text = text.partition(tags.close)
            if not (text := text.lstrip(SPACES)):
                return thinking, closed or _unfinished(thoughts, [tags.close])
        elif tags.open.startswith(text.lstrip(SPACES)):
            return thinking, text
        if self.unwrap != "never" and text.startswith(RESPONSE):
            text = text.removeprefix(RESPONSE).lstrip(SPACES)
        if tool_policy:
            starts = tool_policy.format.starts
            if found := [at for at in map(text.find, starts) if at >= 0]:
                text = text[min(found) :]
            elif tool_policy.required and not tool_policy.format.bare:
                text = _unfinished(text, starts)
        return "never", text


def _unfinished(text: str, markers: Sequence[str]) -> str:
    """The longest ending of `text` that begins one of `markers`."""
    return text[min(partial_match(text, marker) for marker in markers) :]
