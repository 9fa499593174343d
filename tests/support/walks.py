"""Follows grammars without a model, over the tiny models' vocabulary of single bytes."""

import json
import random

from tailrace.service.structured.constraints import GrammarWriter, OutputFormat
from tailrace.service.structured.grammars import Grammars
from tailrace.service.text.conversation import Tool, ToolPolicy
from tailrace.service.text.events import CallArguments
from tailrace.service.text.output_parser import OutputParser, ParserOptions
from tailrace.service.text.tool_formats import DSML, HERMES

END = 1
_END_VALUE = f"</{DSML}parameter>".encode()


def one_call(schema, strict, form):
    return ToolPolicy(form, [Tool("f", None, schema, strict)], True, False)


def parsed_arguments(text, schema, form):
    """What the client gets of a call that a grammar bound."""
    options = ParserOptions(format=form, constrained=True)
    events = OutputParser("never", one_call(schema, None, form), options).add(text, final=True)
    return json.loads("".join(e.text for e in events if isinstance(e, CallArguments)))


class Walker:
    def __init__(self, tokenizer):
        self.grammars = Grammars(tokenizer, {END})
        tokens = set(range(tokenizer.size)) - tokenizer.special
        self._token_of = {tokenizer.token_bytes(token): token for token in sorted(tokens)}

    def answer(self, schema, lenient=False):
        answer = OutputFormat.json(schema, "response_format", lenient)
        return GrammarWriter(self.grammars.special_token).write(answer, None, "never")

    def call(self, schema, strict=None, form=HERMES):
        """The grammar for one required call."""
        policy = one_call(schema, strict, form)
        return GrammarWriter(self.grammars.special_token, form).write(None, policy, "never")

    def accepts(self, grammar, text, given=""):
        (matcher,) = self.grammars.matchers(grammar, "response_format", 1, list, given)
        for token in [*(self._token_of[bytes([byte])] for byte in text.encode()), END]:
            if not int.from_bytes(matcher.allowed, "little") >> token & 1:
                return False
            matcher.advance(token)
        return True

    def texts(self, grammar, count, seed=0):
        rng = random.Random(seed)
        matchers = self.grammars.matchers(grammar, "response_format", count, list)
        return [self._walk(matcher, rng) for matcher in matchers]

    def values(self, schema, count, lenient=False):
        return [json.loads(text) for text in self.texts(self.answer(schema, lenient), count)]

    def arguments(self, schema, count):
        calls = (text.removeprefix("<tool_call>") for text in self.texts(self.call(schema), count))
        return [json.loads(call.removesuffix("</tool_call>"))["arguments"] for call in calls]

    def _walk(self, matcher, rng):
        """Takes random allowed bytes, with a liking for those that bring the end nearer."""
        text = b""
        while len(text) < 5000:
            mask = int.from_bytes(matcher.allowed, "little")
            assert mask, f"a dead end after {text}: {matcher.error}"
            allowed = [byte for byte, token in self._token_of.items() if mask >> token & 1]
            if mask >> END & 1 and (not allowed or rng.random() < 0.5):
                return text.decode()
            liked = [byte for byte in allowed if byte in b'"]},.@:']
            if text.rfind(b'string="true">') > text.rfind(_END_VALUE):  # In a bare DSML string.
                begun = max(n for n in range(len(_END_VALUE)) if text.endswith(_END_VALUE[:n]))
                closer = _END_VALUE[begun : begun + 1]
                if closer in allowed and (begun or rng.random() < 0.2):
                    allowed = [closer]
                liked = []
            if not liked or rng.random() < 0.5:
                liked = [byte for byte in allowed if not byte.isspace()] or allowed
            text += (byte := rng.choice(liked))
            matcher.advance(self._token_of[byte])
        raise AssertionError(f"no end after {text}")
