"""Finds the tokens that end an assistant's turn, which a model's other files may not declare."""

import contextlib

from tailrace.service.text.tokenizer import Tokenizer
from tailrace.service.text.tool_formats import HERMES, format_of

_PROBE = "probe_text"
_QUESTION, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}


def with_turn_ends(declared: frozenset[int], tokenizer: Tokenizer) -> frozenset[int]:
    """Adds the token that the chat template writes after a reply, and those that follow calls.

    It removes any that its format uses inside a reply, as gpt-oss's does `<|end|>`.
    """
    pretrained, form, endings = tokenizer.pretrained, HERMES, []
    # There may be no template, or one that refuses these chats.
    with contextlib.suppress(Exception):
        form = format_of(pretrained.get_chat_template(tools=[])) or HERMES
        for chat in ([_QUESTION, _ANSWER, _QUESTION], [_QUESTION, _ANSWER]):
            rendered = pretrained.apply_chat_template(chat, tokenize=False)
            endings.append(rendered.partition(_PROBE)[2].lstrip())
    added = {t.content: n for n, t in tokenizer.backend.get_added_tokens_decoder().items()}
    found = [max(filter(ending.startswith, added), key=len, default="") for ending in endings]
    ends = {added[text] for text in (*found, *form.end_tokens) if text in added}
    inside = {added[text] for text in (*form.markers, *form.thoughts.markers) if text in added}
    return (declared | ends) - inside
