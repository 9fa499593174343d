"""The table of a server's routes, and the handlers of those that generate no text."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tailrace.service.generation.model import ServedModel
from tailrace.service.generation.work_pool import WorkPool
from tailrace.service.http import asgi
from tailrace.service.http.endpoints import ENDPOINTS
from tailrace.service.http.runtime import report
from tailrace.service.http.tokenizer_routes import detokenize, tokenize, tokenizer_info
from tailrace.service.openai import replies
from tailrace.service.openai.requests import (
    DetokenizeRequest,
    TokenizeRequest,
    parse,
)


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

    async def run(self, model: ServedModel, work: WorkPool, data: bytes, *arguments: str) -> object:
        assert self.answer
        if not self.body:
            return self.answer(model, *arguments)
        offload = work.for_input(len(data))
        body: object = await asgi.decode_body(data, partial(parse, kind=self.body), offload)
        return await offload(partial(self.answer, model, body))


def _card(model: ServedModel, name: str | None = None) -> replies.ModelCard:
    model.check_name(name)
    return replies.ModelCard(model.name, model.created, model.engine.limits.context)


def _models(model: ServedModel) -> replies.ModelList:
    return replies.ModelList([_card(model)])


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
    Operation("/tokenize", "Ids from text", replies.Tokenized, TokenizeRequest, tokenize),
    Operation("/detokenize", "Text from ids", replies.Detokenized, DetokenizeRequest, detokenize),
    Operation("/tokenizer_info", "The tokenizer", replies.TokenizerInfo, answer=tokenizer_info),
)
