"""The routes that change what MODEL serves. They exist only with --admin-key, and need it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tailrace.engine.errors import RequestError
from tailrace.service.generation.dialect import Described
from tailrace.service.http.asgi import json_response, receive_body
from tailrace.service.http.state import ServerState

if TYPE_CHECKING:  # The router runs without torch.
    from tailrace.service.generation.model import LocalModel
    from tailrace.service.models import ServedModels

_BODY_BYTES = 1 << 16
_Path = Annotated[str, Meta(min_length=1, max_length=4096, pattern="^[^\\x00]*$")]


class UpdateWeights(Struct, forbid_unknown_fields=True):
    model_path: _Path  # A folder on the server, or a hub name.
    weight_version: str | None = None


class WeightVersion(Struct):
    weight_version: str


class LoadAdapter(Struct):
    lora_name: str
    lora_path: _Path
    load_inplace: bool = False


class UnloadAdapter(Struct):
    lora_name: str


class AdapterState(Struct):
    lora_name: str
    loaded: bool


class Sleeping(Struct):
    is_sleeping: bool


@dataclass(frozen=True, slots=True)
class _Operation:
    route: Described
    # Blocks. It takes the body if the route has one, and otherwise the query's parameters.
    run: Callable[["LocalModel", Any], Struct]


def _update(model: "LocalModel", body: UpdateWeights) -> WeightVersion:
    return WeightVersion(model.update_weights(body.model_path, body.weight_version))


def _sleep(model: "LocalModel", query: QueryParams) -> Sleeping:
    if (level := query.get("level", "1")) not in ("1", "2"):
        raise RequestError(f"the level is {level[:40]!r}, but must be 1 or 2", "level")
    if (mode := query.get("mode", "wait")) != "wait":
        raise RequestError(f"the mode is {mode[:40]!r}, but open requests always finish", "mode")
    model.sleep(int(level))
    return Sleeping(True)


def _wake(model: "LocalModel", query: QueryParams) -> Sleeping:
    """vLLM's clients wake `weights` alone in order to update them, which needs no waking here."""
    for tag in set(tags := query.getlist("tags")) - {"weights", "kv_cache"}:
        raise RequestError(f"the tag {tag[:40]!r} is not weights or kv_cache", "tags")
    if set(tags) != {"weights"}:
        model.wake()
    return Sleeping(model.asleep)


def _is_sleeping(model: "LocalModel", _: QueryParams) -> Sleeping:
    return Sleeping(model.asleep)


def _load(model: "LocalModel", body: LoadAdapter) -> AdapterState:
    model.adapters.load(body.lora_name, body.lora_path, body.load_inplace)
    return AdapterState(body.lora_name, True)


def _unload(model: "LocalModel", body: UnloadAdapter) -> AdapterState:
    model.adapters.unload(body.lora_name)
    return AdapterState(body.lora_name, False)


def _route(
    path: str, summary: str, body: type | None, reply: type, method: Literal["GET", "POST"] = "POST"
) -> Described:
    return Described(
        path=path, method=method, summary=summary, request_schema=body, response_schema=reply
    )


_OPERATIONS = (
    _Operation(
        _route("/update_weights", "Load new weights", UpdateWeights, WeightVersion), _update
    ),
    _Operation(_route("/sleep", "Give memory back, at ?level=1 or 2", None, Sleeping), _sleep),
    _Operation(_route("/wake_up", "Take it again", None, Sleeping), _wake),
    _Operation(
        _route("/is_sleeping", "Whether the engine sleeps", None, Sleeping, "GET"),
        _is_sleeping,
    ),
    _Operation(_route("/v1/load_lora_adapter", "Add an adapter", LoadAdapter, AdapterState), _load),
    _Operation(
        _route("/v1/unload_lora_adapter", "Remove an adapter", UnloadAdapter, AdapterState), _unload
    ),
)
ADMIN = tuple(operation.route for operation in _OPERATIONS)


def _on_model(
    run: Callable[["LocalModel", Any], Struct], given: object, models: "ServedModels"
) -> Struct:
    return run(models.local_generator(), given)


def admin_routes(state: ServerState) -> list[Route]:
    """`auth.py` guards them. A client that leaves does not stop what it began."""

    async def answer(operation: _Operation, request: Request) -> Response:
        given: object = request.query_params
        if kind := operation.route.request_schema:
            try:
                given = msgspec.json.decode(
                    await receive_body(request, None, _BODY_BYTES), type=kind
                )
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise RequestError(f"the body is not valid: {error}") from None
        models, work = await state.loaded(), partial(_on_model, operation.run, given)
        # A GET must not wait for a thread behind the others.
        return json_response(await models.ask(work, blocks=operation.route.method != "GET"))

    operations = _OPERATIONS if state.settings.admin_key else ()
    return [Route(o.route.path, partial(answer, o), methods=[o.route.method]) for o in operations]
