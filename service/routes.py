"""What each route does."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from tailrace.engine.errors import RequestError
from tailrace.service import asgi, wire
from tailrace.service.runtime import report
from tailrace.service.schemas import (
    CHAT_PATH,
    TEXT_PATH,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from tailrace.service.served import ServedModel
from tailrace.service.tokenizer import TooManyTokensError

MAX_TOKENIZED = 1 << 20


@dataclass(frozen=True, slots=True)
class Operation:
    """A POST if it has a body. `answer` takes the model, and any body or part of the path."""

    path: str
    summary: str
    response: Any
    body: type | None = None
    answer: Callable[..., object] | None = None

    async def run(self, model: ServedModel, data: bytes, *arguments: str) -> object:
        assert self.answer
        if not self.body:
            return self.answer(model, *arguments)
        return await asyncio.to_thread(self.answer, model, await asgi.decode_body(data, self.body))


def _card(model: ServedModel, name: str | None = None) -> wire.ModelCard:
    model.check_name(name)
    return wire.ModelCard(model.name, model.created, model.engine.limits.context)


def _models(model: ServedModel) -> wire.ModelList:
    return wire.ModelList([_card(model)])


def _tokenize(model: ServedModel, body: TokenizeRequest) -> wire.Tokenized:
    model.check_name(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("give either `prompt` or `messages`", "prompt")
    text, param, special = body.prompt or "", "prompt", body.add_special_tokens is not False
    if body.messages:
        fields = msgspec.structs.asdict(body)
        del fields["prompt"]
        text = model.template.render(ChatRequest(**fields))
        param, special = "messages", bool(body.add_special_tokens)
    try:
        tokens = model.tokenizer.encode(text, param, special, MAX_TOKENIZED)
    except TooManyTokensError:
        tokens = None
    if tokens is None or len(tokens) > MAX_TOKENIZED:
        raise RequestError(f"`{param}` has more than {MAX_TOKENIZED} tokens", param)
    return wire.Tokenized(tokens, len(tokens), model.engine.limits.context)


def _detokenize(model: ServedModel, body: DetokenizeRequest) -> wire.Detokenized:
    model.check_name(body.model)
    model.intake.check_ids(body.tokens, "tokens")
    return wire.Detokenized(model.tokenizer.decode(body.tokens))


def _tokenizer_info(model: ServedModel) -> wire.TokenizerInfo:
    named = model.tokenizer.pretrained.special_tokens_map
    return wire.TokenizerInfo(
        named.get("bos_token"),
        named.get("eos_token"),
        named.get("pad_token"),
        model.template.source,
        model.engine.vocab,
        model.engine.limits.context,
    )


CHAT = Operation(CHAT_PATH, "Reply to a chat", wire.ChatCompletion, ChatRequest)
TEXT = Operation(TEXT_PATH, "Continue prompts", wire.TextCompletion, CompletionRequest)
HEALTH = Operation(asgi.HEALTH, "Whether the engine makes progress", wire.Status)
READY = Operation(asgi.READY, "Whether requests are being taken", wire.Status)
QUERIES = (
    Operation("/v1/models", "The served model, in a list", wire.ModelList, answer=_models),
    Operation("/v1/models/{name:path}", "The served model", wire.ModelCard, answer=_card),
    Operation("/v1/runtime", "What is running and why", dict[str, Any], answer=report),
    Operation("/tokenize", "Ids from text", wire.Tokenized, TokenizeRequest, _tokenize),
    Operation("/detokenize", "Text from ids", wire.Detokenized, DetokenizeRequest, _detokenize),
    Operation("/tokenizer_info", "The tokenizer", wire.TokenizerInfo, answer=_tokenizer_info),
)
