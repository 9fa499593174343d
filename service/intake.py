"""Validates a request against the loaded model, and makes the engine's requests from it.

All of it may take long, and runs off the event loop.
"""

import secrets
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial

from tailrace.engine.errors import RequestError
from tailrace.engine.limits import Limits
from tailrace.engine.request import Request
from tailrace.engine.sampling.params import Sampling, noise_stream
from tailrace.service import constraints
from tailrace.service.calls import END_THINK, THINK
from tailrace.service.grammars import Grammars
from tailrace.service.parts import Splitter
from tailrace.service.reply import Choice
from tailrace.service.schemas import MAX_CHOICES, Body, ChatRequest, CompletionRequest
from tailrace.service.template import ChatTemplate, Thinking
from tailrace.service.text import Detokenizer, StopFilter
from tailrace.service.tokenizer import Tokenizer, TooManyTokensError

MAX_PROMPT_ENTRIES = 1 << 22  # Prompt tokens and their logprobs, over all of a request's choices.
MAX_BIASES = 1 << 18
_COMPLETION_TOKENS = 16  # OpenAI's default. A chat's is the rest of the context.


@dataclass(frozen=True, slots=True)
class Order:
    choices: list[Choice]
    grammar: str | None  # Yet to be compiled.
    grammar_param: str


@dataclass(frozen=True, slots=True)
class Intake:
    tokenizer: Tokenizer
    template: ChatTemplate
    grammars: Grammars
    limits: Limits
    vocab: int
    end_tokens: frozenset[int]

    def order(self, body: Body, request_id: str, split: bool) -> Order:
        """With `split`, a chat's text is parted into reasoning, content and calls."""
        chat = body if isinstance(body, ChatRequest) else None
        answer = constraints.answer_of(body)
        calling = constraints.calling_of(chat, self.template.call_format) if chat else None
        constrained = constraints.is_constrained(answer, calling)
        pattern = self._pattern(body, self.end_tokens if constrained or not body.ignore_eos else ())
        wanted = _wanted_tokens(body, pattern)

        thinking: Thinking = "never"
        given: Sequence[str | list[int]]
        if isinstance(body, ChatRequest):
            given = [rendered := self.template.render(body)]
            thinking = self.template.thinking(rendered, constrained)
        else:
            given = _prompts(body)
        prompts = self._encode(given, body, pattern, wanted)

        if len(prompts) * (body.n or 1) * len(pattern.sampling.logit_bias) > MAX_BIASES:
            message = f"over all choices, `logit_bias` has more than {MAX_BIASES} entries"
            raise RequestError(message, "logit_bias")

        stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
        markers = [THINK, END_THINK, *(calling.format.markers if calling else ())] if chat else []
        hidden = self.tokenizer.hidden_unless_in([*stops, *markers])
        decode = partial(self.tokenizer.decode, hidden=hidden)
        seed = secrets.randbits(64) if body.seed is None else body.seed
        default = self.limits.context if chat else max(_COMPLETION_TOKENS, pattern.min_tokens)
        choices: list[Choice] = []
        for text, prompt in zip(given, prompts, strict=True):
            room = min(default, self.limits.context - len(prompt))
            for number in range(body.n or 1):
                request = Request(
                    f"{request_id}/{len(choices)}",
                    prompt,
                    room if wanted is None else max(wanted, 1),
                    replace(pattern.sampling, stream=noise_stream(seed, number)),
                    pattern.end_tokens,
                    min_tokens=pattern.min_tokens,
                    logprobs=pattern.logprobs,
                    prompt_logprobs=None if chat and number else pattern.prompt_logprobs,
                )
                choice = Choice(
                    len(choices),
                    request,
                    Detokenizer(decode, () if chat else prompt),
                    StopFilter(stops),
                    Splitter(thinking, calling) if chat and split else None,
                    text if isinstance(text, str) else None,
                    scores_only=wanted == 0,
                )
                choices.append(choice)

        writer = constraints.GrammarWriter(self.grammars.special_token)
        grammar = writer.write(answer, calling, thinking) if constrained else None
        return Order(choices, grammar, answer.param if answer else "tools")

    def check_ids(self, tokens: Iterable[int], param: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocab:
                message = f"token id {token} in `{param}` is outside 0 to {self.vocab - 1}"
                raise RequestError(message, param)

    def _pattern(self, body: Body, end_tokens: Set[int] | tuple[()]) -> Request:
        """What all of its requests to the engine have in common."""
        self.check_ids(body.logit_bias or (), "logit_bias")
        self.check_ids(body.stop_token_ids or (), "stop_token_ids")
        sampling = Sampling(
            temperature=1.0 if body.temperature is None else body.temperature,
            top_k=max(0, body.top_k or 0),
            top_p=1.0 if body.top_p is None else body.top_p,
            min_p=body.min_p or 0.0,
            repetition_penalty=body.repetition_penalty or 1.0,
            frequency_penalty=body.frequency_penalty or 0.0,
            presence_penalty=body.presence_penalty or 0.0,
            logit_bias=tuple((body.logit_bias or {}).items()),
        )
        logprobs, prompt_logprobs = self._logprobs(body)
        return Request(
            "",
            (),
            0,
            sampling,
            frozenset((*end_tokens, *(body.stop_token_ids or ()))),
            min_tokens=body.min_tokens or 0,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
        )

    def _logprobs(self, body: Body) -> tuple[int | None, int | None]:
        """How many alternatives to list for the reply's tokens and for the prompt's."""
        most = self.limits.logprobs
        for name in ("logprobs", "top_logprobs", "prompt_logprobs"):
            if type(value := getattr(body, name)) is int and not 0 <= value <= most:
                message = f"`{name}` is {value}, but must be from 0 to {most} (--max-logprobs)"
                raise RequestError(message, name)
        if body.logprobs is None or body.logprobs is False:
            if body.top_logprobs:
                raise RequestError("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
            return None, body.prompt_logprobs
        top = body.top_logprobs or (0 if body.logprobs is True else body.logprobs)
        if isinstance(body, CompletionRequest) and body.echo:
            return top, max(top, body.prompt_logprobs or 0)
        return top, body.prompt_logprobs

    def _encode(
        self, given: Sequence[str | list[int]], body: Body, pattern: Request, wanted: int | None
    ) -> list[tuple[int, ...]]:
        chat, context = isinstance(body, ChatRequest), self.limits.context
        param = "messages" if chat else "prompt"
        # A template writes any special tokens itself.
        special = not chat if body.add_special_tokens is None else body.add_special_tokens
        reply = max(1, pattern.min_tokens) if wanted is None else wanted
        scores = 0 if pattern.prompt_logprobs is None else 1 + pattern.prompt_logprobs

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
                    prompt = self.tokenizer.encode(prompt, param, special, context)
            except TooManyTokensError as error:
                raise too_long(error.least, "at least ") from None
            if not prompt:
                raise RequestError("the prompt has no tokens", param)
            if len(prompt) + reply > context:
                raise too_long(len(prompt))
            self.check_ids(prompt, param)
            if (
                entries := entries + len(prompt) * (body.n or 1) * (1 + scores)
            ) > MAX_PROMPT_ENTRIES:
                raise RequestError(
                    f"over all choices, the prompts have more than {MAX_PROMPT_ENTRIES} tokens and "
                    "logprobs; split the request",
                    param,
                )
            prompts.append(tuple(prompt))
        return prompts


def _wanted_tokens(body: Body, pattern: Request) -> int | None:
    wanted, scored = body.max_completion_tokens or body.max_tokens, pattern.prompt_logprobs
    scoring = isinstance(body, CompletionRequest) and (body.echo or scored is not None)
    if wanted == 0 and not scoring:
        message = "`max_tokens` must be at least 1, except in a completion with `echo`"
        raise RequestError(message, "max_tokens")
    if wanted is not None and pattern.min_tokens > wanted:
        message = f"`min_tokens` is {pattern.min_tokens}, above `max_tokens` {wanted}"
        raise RequestError(message, "min_tokens")
    return wanted


def _prompts(body: CompletionRequest) -> Sequence[str | list[int]]:
    if isinstance(body.prompt, str):
        return [body.prompt]
    batch = [prompt for prompt in body.prompt if not isinstance(prompt, int)]
    if batch and len(batch) < len(body.prompt):
        raise RequestError("`prompt` mixes token ids with whole prompts", "prompt")
    if (count := len(batch) * (body.n or 1)) > MAX_CHOICES:
        message = f"the prompts times `n` are {count} choices, and the limit is {MAX_CHOICES}"
        raise RequestError(message, "prompt")
    return batch or [[token for token in body.prompt if isinstance(token, int)]]
