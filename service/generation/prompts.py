"""Renders and tokenizes a request's prompts, and checks that they fit the model."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from tailrace.engine.errors import RequestError
from tailrace.engine.request import PromptImage
from tailrace.service.generation.request import GenerationRequest, Prompt
from tailrace.service.images.prompt import PreparedImage, widened, with_layouts
from tailrace.service.text.chat_template import ChatTemplate
from tailrace.service.text.conversation import Conversation, Image
from tailrace.service.text.tokenizer import Tokenizer, TooManyTokensError

MAX_PROMPT_ENTRIES = 1 << 22  # Prompt tokens and their logprobs, over all of a request's choices.
MAX_TOKENIZED = 1 << 20
_TRUNCATE = "truncate_prompt_tokens"


class PromptTooLongError(RequestError):
    """A prompt and its reply don't fit the context. A dialect may reword it from the numbers."""

    def __init__(self, message: str, param: str = "", tokens: int = 0, limit: int = 0) -> None:
        super().__init__(message, param, "context_length_exceeded")
        self.tokens = tokens
        self.limit = limit  # The most prompt tokens that leave room for any reply.


def check_ids(tokens: Collection[int], vocab: int, param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocab:
            raise RequestError(f"token id {token} in `{param}` is outside 0 to {vocab - 1}", param)


def tokenized(encode: Callable[[int], list[int]], param: str) -> list[int]:
    """The tokens that a client asked to see or count. `encode` is given the limit on them."""
    with contextlib.suppress(TooManyTokensError):
        if len(tokens := encode(MAX_TOKENIZED)) <= MAX_TOKENIZED:
            return tokens
    raise RequestError(f"`{param}` has more than {MAX_TOKENIZED} tokens", param)


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    """One prompt, as the model will see it."""

    tokens: tuple[int, ...]
    text: str | None  # None if it came as token ids.
    # With `continue_final_message`, the end of `text` that is the assistant's reply so far.
    reply_so_far: str = ""
    images: tuple[PromptImage, ...] = ()


@dataclass(frozen=True, slots=True)
class ChatImages:
    """A chat's prepared images, and the model's tokens for them."""

    prepared: Mapping[Image, PreparedImage]
    files: Mapping[bytes, bytes]  # By digest.
    marker: str
    placeholder: int


@dataclass(frozen=True, slots=True)
class PromptBuilder:
    """Makes the prompts of one model. Keep it off the event loop."""

    tokenizer: Tokenizer
    template: ChatTemplate
    context: int
    vocab: int

    def build(
        self, asked: GenerationRequest, images: ChatImages | None = None
    ) -> list[EncodedPrompt]:
        """Without its `images`, a chat's prompt has only the template's markup for them."""
        chat = asked.input if isinstance(asked.input, Conversation) else None
        given = [asked.input] if isinstance(asked.input, Conversation) else asked.input
        scores = 0 if asked.prompt_logprobs is None else 1 + asked.prompt_logprobs
        prompts, entries, param = [], 0, "messages" if chat else "prompt"
        for each in given:
            try:
                prompt = (
                    self._truncated(each, asked, images)
                    if asked.truncate_prompt_tokens
                    else self._encode(each, asked.add_special_tokens, self.context, images)
                )
            except TooManyTokensError as error:
                raise self._too_long(asked, error.least, "at least ") from None
            if not (count := len(prompt.tokens)):
                raise RequestError("the prompt has no tokens", param)
            if count + _reply_tokens(asked) > self.context:
                is_partial = bool(chat and chat.images and not images)
                raise self._too_long(asked, count, "at least " * is_partial)
            self.check_ids(prompt.tokens, param)
            if (entries := entries + count * asked.n * (1 + scores)) > MAX_PROMPT_ENTRIES:
                raise RequestError(
                    f"over all choices, the prompts have more than {MAX_PROMPT_ENTRIES} tokens and "
                    "logprobs; split the request",
                    param,
                )
            prompts.append(prompt)
        return prompts

    def tokenize(
        self, chat: Conversation, add_special_tokens: bool, images: ChatImages | None = None
    ) -> list[int]:
        """The tokens of a chat, which need not fit the context."""
        return tokenized(
            lambda most: list(self._encode(chat, add_special_tokens, most, images).tokens),
            "messages",
        )

    def check_room(self, asked: GenerationRequest, text_tokens: int, image_tokens: int) -> None:
        """Refuses a chat whose images can't fit, judged before they are prepared."""
        if (count := text_tokens + image_tokens) + _reply_tokens(asked) > self.context:
            raise self._too_long(asked, count, "at least ")

    def check_ids(self, tokens: Collection[int], param: str) -> None:
        check_ids(tokens, self.vocab, param)

    def _truncated(
        self, given: Prompt | Conversation, asked: GenerationRequest, images: ChatImages | None
    ) -> EncodedPrompt:
        if (kept := asked.truncate_prompt_tokens or 0) > self.context:
            message = f"`{_TRUNCATE}` is {kept}, above the model's {self.context} tokens"
            raise RequestError(f"{message}; -1 keeps as many as fit", _TRUNCATE)
        if kept < 0:
            kept = max(1, self.context - _reply_tokens(asked))
        try:
            prompt = self._encode(given, asked.add_special_tokens, MAX_TOKENIZED, images)
        except TooManyTokensError:
            message = f"a text of over {MAX_TOKENIZED} tokens is too long to truncate; shorten it"
            raise RequestError(message, _TRUNCATE, "context_length_exceeded") from None
        if len(prompt.tokens) <= kept:
            return prompt
        if not isinstance(given, Conversation):  # Its text is no longer that of its tokens.
            return EncodedPrompt(prompt.tokens[-kept:], None)
        if given.images:
            raise RequestError(
                f"`{_TRUNCATE}` would cut the prompt to {kept} tokens, but one with images can't "
                "be cut; drop earlier messages instead",
                _TRUNCATE,
            )
        return replace(prompt, tokens=prompt.tokens[-kept:])

    def _encode(
        self, given: Prompt | Conversation, special: bool, most: int, images: ChatImages | None
    ) -> EncodedPrompt:
        if isinstance(given, str):
            return EncodedPrompt(
                tuple(self.tokenizer.encode(given, "prompt", special, most)), given
            )
        if not isinstance(given, Conversation):
            return EncodedPrompt(tuple(given), None)
        rendered, placed = self.template.render(given), tuple[PromptImage, ...]()
        if images:
            ordered = [images.prepared[image] for image in rendered.images]
            marked = with_layouts(rendered.marked, images.marker, ordered)
            tokens = self.template.encode(replace(rendered, marked=marked), special, most)
            tokens, placed = widened(tokens, images.placeholder, ordered)
        else:
            tokens = self.template.encode(rendered, special, most)
        return EncodedPrompt(tuple(tokens), rendered.text, rendered.reply_so_far, placed)

    def _too_long(self, asked: GenerationRequest, count: int, qualifier: str) -> RequestError:
        reply, chat = _reply_tokens(asked), isinstance(asked.input, Conversation)
        has_images = isinstance(asked.input, Conversation) and bool(asked.input.images)
        return PromptTooLongError(
            f"this model's maximum context length is {self.context} tokens, but the request needs "
            f"{qualifier}{count + reply}: {qualifier}{count} in the prompt and {reply} in the "
            f"reply; {'send fewer images, ' * has_images}shorten the prompt or lower max_tokens",
            "messages" if chat else "prompt",
            count,
            self.context - 1,
        )


def _reply_tokens(asked: GenerationRequest) -> int:
    """The room that the reply needs in the context."""
    return max(1, asked.min_tokens) if asked.max_tokens is None else asked.max_tokens
