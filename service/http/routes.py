"""The routes that ask about the models without running one, and their handlers."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tailrace.service.generation.dialect import CountingEndpoint, Described
from tailrace.service.generation.work_pool import WorkPool
from tailrace.service.http import asgi
from tailrace.service.http.endpoints import COUNTING
from tailrace.service.http.runtime import report
from tailrace.service.http.tokenizer_routes import (
    ChatToTokenize,
    detokenize,
    tokenize,
    tokenizer_info,
)
from tailrace.service.models import Models, Served, names_of
from tailrace.service.openai import replies
from tailrace.service.openai.requests import DetokenizeRequest, TokenizeRequest, parse


@dataclass(frozen=True, slots=True)
class Operation:
    """A route and its handler, which takes the models, then the body or any path parameter."""

    route: Described
    answer: Callable[..., object]
    parse: Callable[[object], object] | None = None  # Set if the route takes a body.

    async def run(self, models: Models, work: WorkPool, data: bytes, *given: str) -> object:
        if not self.parse:
            answer = self.answer(models, *given)
            return await answer if inspect.isawaitable(answer) else answer
        offload = work.for_input(len(data))
        body = await asgi.decode_body(data, self.parse, offload)
        answer = await offload(partial(self.answer, models, body))
        if isinstance(answer, ChatToTokenize):
            special = answer.add_special_tokens
            return answer.reply(await answer.model.tokenize(answer.chat, special, offload))
        return answer


def _get(path: str, summary: str, response: Any) -> Described:
    return Described(path=path, method="GET", summary=summary, response_schema=response)


def _post(path: str, summary: str, body: type, response: type, answer: Any) -> Operation:
    route = Described(path=path, summary=summary, request_schema=body, response_schema=response)
    return Operation(route, answer, partial(parse, kind=body))


def _card(model: Served, name: str) -> replies.ModelCard:
    """`name` is the model's, or one of its adapters'."""
    parent = None if name in ("", model.name) else model.name
    facts = model.created, model.context, model.task, model.takes_images
    return replies.ModelCard(name or model.name, *facts, parent=parent)


def _cards(models: Models) -> replies.ModelList:
    return replies.ModelList([_card(m, name) for m in models.all for name in names_of(m)])


def _count(endpoint: CountingEndpoint, models: Models, body: Any) -> ChatToTokenize:
    model, chat = models.generator(body.model), endpoint.translate(body)
    return ChatToTokenize(model, chat, False, lambda tokens: endpoint.reply(len(tokens)))


PROBES = (
    _get(asgi.HEALTH, "Whether the engine makes progress", replies.Status),
    _get(asgi.READY, "Whether requests are being taken", replies.Status),
)
QUERIES = (
    Operation(
        _get("/v1/models", "The served models", replies.ModelList),
        _cards,
    ),
    Operation(
        _get("/v1/models/{name:path}", "One served model", replies.ModelCard),
        lambda models, name: _card(models.named(name), name),
    ),
    Operation(
        _get("/v1/runtime", "What is running and why", dict[str, Any]),
        lambda models: models.ask(report),
    ),
    _post("/tokenize", "Ids from text", TokenizeRequest, replies.Tokenized, tokenize),
    _post("/detokenize", "Text from ids", DetokenizeRequest, replies.Detokenized, detokenize),
    Operation(_get("/tokenizer_info", "The tokenizer", replies.TokenizerInfo), tokenizer_info),
    *(Operation(each, partial(_count, each), each.parse) for each in COUNTING),
)
