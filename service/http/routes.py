"""The table of a server's routes, and the handlers of those that generate no text."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from tailrace.engine.errors import RequestError
from tailrace.service.generation.model import ServedModel
from tailrace.service.http import asgi
from tailrace.service.http.endpoints import ENDPOINTS
from tailrace.service.http.runtime import report
from tailrace.service.openai import replies
from tailrace.service.openai.requests import (
    ChatRequest,
    DetokenizeRequest,
    TokenizeRequest,
    parse,
)
from tailrace.service.openai.translate import conversation_of
from tailrace.service.text.tokenizer import TooManyTokensError

MAX_TOKENIZED = 1 << 20


@dataclass(frozen=True, slots=True)
class Operation:
    """One route: its OpenAPI description and, for the routes in `QUERIES`, its handler.

    The route is a POST if it has a `body` type, and otherwise a GET. `answer` takes the model, then
    the parsed body or any path parameter.
    """

    path: str
    summary: str
    response: Any
    body: type | None = None
    answer: Callable[..., object] | None = None

    async def run(self, model: ServedModel, data: bytes, *arguments: str) -> object:
        assert self.answer
        if not self.body:
            return self.answer(model, *arguments)
        body: object = await asgi.decode_body(data, partial(parse, kind=self.body))
        return await asyncio.to_thread(self.answer, model, body)


def _card(model: ServedModel, name: str | None = None) -> replies.ModelCard:
    model.check_name(name)
    return replies.ModelCard(model.name, model.created, model.engine.limits.context)


def _models(model: ServedModel) -> replies.ModelList:
    return replies.ModelList([_card(model)])


def _tokenize(model: ServedModel, body: TokenizeRequest) -> replies.Tokenized:
    model.check_name(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("give either `prompt` or `messages`", "prompt")
    text, param, special = body.prompt or "", "prompt", body.add_special_tokens is not False
    if body.messages:
        fields = msgspec.structs.asdict(body)
        del fields["prompt"]
        text = model.template.render(conversation_of(ChatRequest(**fields)))
        param, special = "messages", bool(body.add_special_tokens)
    try:
        tokens = model.tokenizer.encode(text, param, special, MAX_TOKENIZED)
    except TooManyTokensError:
        tokens = None
    if tokens is None or len(tokens) > MAX_TOKENIZED:
        raise RequestError(f"`{param}` has more than {MAX_TOKENIZED} tokens", param)
    return replies.Tokenized(tokens, len(tokens), model.engine.limits.context)


def _detokenize(model: ServedModel, body: DetokenizeRequest) -> replies.Detokenized:
    model.check_name(body.model)
    model.preprocessor.check_ids(body.tokens, "tokens")
    return replies.Detokenized(model.tokenizer.decode(body.tokens))


def _tokenizer_info(model: ServedModel) -> replies.TokenizerInfo:
    named = model.tokenizer.pretrained.special_tokens_map
    return replies.TokenizerInfo(
        named.get("bos_token"),
        named.get("eos_token"),
        named.get("pad_token"),
        model.template.source,
        model.engine.vocab,
        model.engine.limits.context,
    )


GENERATING = tuple(
    Operation(each.path, each.summary, each.response_schema, each.request_schema)
    for each in ENDPOINTS.values()
)
HEALTH = Operation(asgi.HEALTH, "Whether the engine makes progress", replies.Status)
READY = Operation(asgi.READY, "Whether requests are being taken", replies.Status)
QUERIES = (
    Operation("/v1/models", "The served model, in a list", replies.ModelList, answer=_models),
    Operation("/v1/models/{name:path}", "The served model", replies.ModelCard, answer=_card),
    Operation("/v1/runtime", "What is running and why", dict[str, Any], answer=report),
    Operation("/tokenize", "Ids from text", replies.Tokenized, TokenizeRequest, _tokenize),
    Operation("/detokenize", "Text from ids", replies.Detokenized, DetokenizeRequest, _detokenize),
    Operation("/tokenizer_info", "The tokenizer", replies.TokenizerInfo, answer=_tokenizer_info),
)
