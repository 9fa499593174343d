"""Validates a request against the loaded model, and builds one engine request for each choice.

Rendering and tokenizing may take long, so all of this runs off the event loop.
"""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tailrace.engine.errors import RequestError
from tailrace.engine.limits import Limits
from tailrace.engine.request import Request
from tailrace.engine.sampling.params import noise_stream
from tailrace.service.generation.output import Choice
from tailrace.service.generation.request import GenerationRequest, Prompt
from tailrace.service.structured.constraints import GrammarWriter, is_constrained
from tailrace.service.structured.grammars import Grammars
from tailrace.service.text.chat_template import ChatTemplate
from tailrace.service.text.conversation import Conversation, Thinking
from tailrace.service.text.detokenizer import Detokenizer, StopFilter
from tailrace.service.text.output_parser import OutputParser
from tailrace.service.text.tokenizer import Tokenizer, TooManyTokensError
from tailrace.service.text.tool_formats import END_THINK, THINK

# Limits prompt tokens plus their logprobs, summed over all of a request's choices.
MAX_PROMPT_ENTRIES = 1 << 22
MAX_BIASES = 1 << 18


@dataclass(frozen=True, slots=True)
class Prepared:
    """A validated request, ready for the engine once any grammar has been compiled."""

    choices: list[Choice]  # `n` consecutive choices for each prompt.
    n: int = 1
    grammar: str | None = None
    grammar_param: str = "tools"  # The request field that an error in the grammar names.


@dataclass(frozen=True, slots=True)
class Preprocessor:
    """Renders, tokenizes and validates requests for one model."""

    tokenizer: Tokenizer
    template: ChatTemplate
    grammars: Grammars
    limits: Limits
    vocab: int
    end_tokens: frozenset[int]

    def prepare(self, asked: GenerationRequest, request_id: str, parse_output: bool) -> Prepared:
        """With `parse_output`, a chat's reply is parsed into reasoning, text and tool calls."""
        chat = asked.input if isinstance(asked.input, Conversation) else None
        tool_policy = chat.tool_policy(self.template.tool_format) if chat else None
        constrained = is_constrained(asked.output_format, tool_policy)
        self.check_ids(dict(asked.sampling.logit_bias), "logit_bias")
        self.check_ids(asked.stop_token_ids, "stop_token_ids")
        # A grammar can finish only with an end token, so it overrides `ignore_eos`.
        model_ends = self.end_tokens if constrained or not asked.ignore_eos else ()
        end_tokens = frozenset((*model_ends, *asked.stop_token_ids))

        thinking: Thinking = "never"
        given: Sequence[Prompt]
        if isinstance(asked.input, Conversation):
            given = [rendered := self.template.render(asked.input)]
            thinking = self.template.thinking(rendered, constrained)
        else:
            given = asked.input
        prompts = self._encode(given, asked, "messages" if chat else "prompt")

        if len(prompts) * asked.n * len(asked.sampling.logit_bias) > MAX_BIASES:
            message = f"over all choices, `logit_bias` has more than {MAX_BIASES} entries"
            raise RequestError(message, "logit_bias")

        tool_markers = tool_policy.format.markers if tool_policy else ()
        markers = [THINK, END_THINK, *tool_markers] if chat else []
        hidden = self.tokenizer.hidden_unless_in([*asked.stop, *markers])
        decode = partial(self.tokenizer.decode, hidden=hidden)
        seed = secrets.randbits(64) if asked.seed is None else asked.seed
        choices: list[Choice] = []
        for text, prompt in zip(given, prompts, strict=True):
            for number in range(asked.n):
                request = Request(
                    f"{request_id}/{len(choices)}",
                    prompt,
                    self._max_tokens(asked, len(prompt)),
                    replace(asked.sampling, stream=noise_stream(seed, number)),
                    end_tokens,
                    min_tokens=asked.min_tokens,
                    logprobs=asked.logprobs,
                    prompt_logprobs=None if chat and number else asked.prompt_logprobs,
                )
                choice = Choice(
                    len(choices),
                    request,
                    Detokenizer(decode, () if chat else prompt),
                    StopFilter(asked.stop),
                    OutputParser(thinking, tool_policy) if chat and parse_output else None,
                    text if isinstance(text, str) else None,
                    scores_only=asked.max_tokens == 0,
                )
                choices.append(choice)

        if not constrained:
            return Prepared(choices, asked.n)
        answer = asked.output_format
        grammar = GrammarWriter(self.grammars.special_token).write(answer, tool_policy, thinking)
        return Prepared(choices, asked.n, grammar, answer.param if answer else "tools")

    def check_ids(self, tokens: Collection[int], param: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocab:
                message = f"token id {token} in `{param}` is outside 0 to {self.vocab - 1}"
                raise RequestError(message, param)

    def _max_tokens(self, asked: GenerationRequest, prompt_tokens: int) -> int:
        if asked.max_tokens is not None:
            return max(asked.max_tokens, 1)  # The engine samples once even to score a prompt.
        room = self.limits.context - prompt_tokens
        return min(asked.default_max_tokens or room, room)

    def _encode(
        self, given: Sequence[Prompt], asked: GenerationRequest, param: str
    ) -> list[tuple[int, ...]]:
        context = self.limits.context
        reply = max(1, asked.min_tokens) if asked.max_tokens is None else asked.max_tokens
        scores = 0 if asked.prompt_logprobs is None else 1 + asked.prompt_logprobs

        def too_long(count: int, qualifier: str = "") -> RequestError:
            return RequestError(
                f"this model's maximum context length is {context} tokens, but the request needs "
                f"{qualifier}{count + reply}: {qualifier}{count} in the prompt and {reply} in the "
                "reply; shorten the prompt or lower max_tokens",
                param,
                "context_length_exceeded",
            )

        prompts, entries = [], 0
        for prompt in given:
            try:
                if isinstance(prompt, str):
                    prompt = self.tokenizer.encode(prompt, param, asked.add_special_tokens, context)
            except TooManyTokensError as error:
                raise too_long(error.least, "at least ") from None
            if not prompt:
                raise RequestError("the prompt has no tokens", param)
            if len(prompt) + reply > context:
                raise too_long(len(prompt))
            self.check_ids(prompt, param)
            if (entries := entries + len(prompt) * asked.n * (1 + scores)) > MAX_PROMPT_ENTRIES:
                raise RequestError(
                    f"over all choices, the prompts have more than {MAX_PROMPT_ENTRIES} tokens and "
                    "logprobs; split the request",
                    param,
                )
            prompts.append(tuple(prompt))
        return prompts
