"""Stored responses: what is kept of one, reading it, and continuing from it.

A record holds the whole chat so far, so it outlives the responses that came before it.
"""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec
from msgspec import Raw, Struct

from tailrace.engine.errors import RequestError
from tailrace.service.generation.reply_store import ReplyStore
from tailrace.service.responses import items
from tailrace.service.responses.replies import ID_PREFIX, DeletedResponse, ItemList, Response
from tailrace.service.responses.requests import ResponseRequest, is_reference
from tailrace.service.wire.bodies import objects_in

_ITEM_ID = re.compile(r"([a-z]+)_([0-9a-f]{32})_\d+")
_INPUT = "in"  # The kind in the id of an input item that came without one.
_MAX_REFERRED_BYTES = 16 << 20
_PAGE, _LARGEST_PAGE = 20, 100


class _Record(Struct):
    input: list[Raw]
    output: list[Raw]
    response: Raw


def item_id(kind: str, response_id: str, index: int) -> str:
    """It names its response, so that a reference to the item needs no index of its own."""
    return f"{kind}_{response_id.removeprefix(ID_PREFIX)}_{index}"


def record_of(body: ResponseRequest, response: Response) -> bytes:
    fields = {"input": body.items, "output": response.output, "response": response}
    return msgspec.json.encode(fields)


def recall(fields: object, store: ReplyStore) -> bytes | None:
    """Writes the earlier turns and the items referred to into `input`, if there are any.

    Any other fault of the body is left to its validation.
    """
    if not isinstance(fields, dict):
        return None
    previous, given = fields.get("previous_response_id"), fields.get("input") or []
    references = [item for item in objects_in(fields, "input") if is_reference(item)]
    continues = isinstance(previous, str) and previous
    if not ((continues or references) and isinstance(given, str | list)):
        return None
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    found = _referred(store, [str(item.get("id")) for item in references])
    given = [
        found[str(item.get("id"))] if isinstance(item, dict) and is_reference(item) else item
        for item in given
    ]
    if continues:
        record = _read(store, str(previous), "previous_response_id", "previous_response_not_found")
        given = [*record.input, *record.output, *given]
    return msgspec.json.encode(fields | {"input": given})


def _referred(store: ReplyStore, ids: list[str]) -> dict[str, Raw]:
    @cache
    def items_of(response_id: str, of_input: bool) -> dict[str | None, Raw]:
        if store.get(response_id) is None:
            return {}
        record = _read(store, response_id)
        every = _input_items(record, response_id) if of_input else map(_decoded, record.output)
        return {item.id: Raw(msgspec.json.encode(item)) for item in every}

    found, size = {}, 0
    for wanted in ids:
        named = _ITEM_ID.fullmatch(wanted)
        if not (named and (item := items_of(ID_PREFIX + named[2], named[1] == _INPUT).get(wanted))):
            raise RequestError(_missing("item", wanted, store), "input", "not_found")
        if (size := size + len(item)) > _MAX_REFERRED_BYTES:
            message = f"the items that `input` refers to have over {_MAX_REFERRED_BYTES} bytes"
            raise RequestError(message, "input")
        found[wanted] = item
    return found


def retrieve(store: ReplyStore, response_id: str, query: Mapping[str, str]) -> Raw:
    if query.get("stream", "false").lower() != "false":
        message = "a stored response can't be streamed; leave out `stream`"
        raise RequestError(message, "stream", "unsupported_parameter")
    return _read(store, response_id).response


def delete(store: ReplyStore, response_id: str, _: Mapping[str, str]) -> DeletedResponse:
    if not store.delete(response_id):
        raise RequestError(_missing("response", response_id, store), None, "not_found")
    return DeletedResponse(response_id)


def list_input(store: ReplyStore, response_id: str, query: Mapping[str, str]) -> ItemList:
    order, limit = query.get("order", "desc"), query.get("limit", str(_PAGE))
    if order not in ("asc", "desc"):
        raise RequestError(f"`order` is {order!r}, but must be 'asc' or 'desc'", "order")
    if not (re.fullmatch("[0-9]{1,3}", limit) and 1 <= int(limit) <= _LARGEST_PAGE):
        raise RequestError(f"`limit` is {limit!r}, but must be from 1 to {_LARGEST_PAGE}", "limit")
    listed = _input_items(_read(store, response_id), response_id)[:: 1 if order == "asc" else -1]
    if after := query.get("after"):
        if after not in (ids := [item.id for item in listed]):
            raise RequestError(f"the response's input has no item {after!r}", "after")
        listed = listed[ids.index(after) + 1 :]
    page = listed[: int(limit)]
    first, last = (page[0].id, page[-1].id) if page else (None, None)
    return ItemList(page, first, last, len(listed) > len(page))


def _decoded(item: Raw) -> Any:
    return msgspec.json.decode(item, type=items.Item)


def _input_items(record: _Record, response_id: str) -> list[Any]:
    """Each gets the fields that a request may leave out, and an id that no other has."""
    listed, seen = [*map(_decoded, record.input)], set()
    for index, item in enumerate(listed):
        if not item.id or item.id in seen:
            item.id = item_id(_INPUT, response_id, index)
        seen.add(item.id)
        item.status = item.status or "completed"
        if isinstance(item, items.ReasoningItem):
            item.summary = item.summary or []
        elif isinstance(item, items.MessageItem):
            parts = item.content if isinstance(item.content, list) else [item.content or ""]
            item.content = [_listed_part(part, item.role == "assistant") for part in parts]
    return listed


def _listed_part(part: str | items.Part, is_output: bool) -> items.Part:
    if isinstance(part, items.InputImage | items.RefusalText):
        return part
    text = part if isinstance(part, str) else part.text
    return items.OutputText(text=text, annotations=[]) if is_output else items.InputText(text=text)


def _read(
    store: ReplyStore, response_id: str, param: str | None = None, code: str = "not_found"
) -> _Record:
    if (record := store.get(response_id)) is None:
        raise RequestError(_missing("response", response_id, store), param, code)
    return msgspec.json.decode(record, type=_Record)


def _missing(kind: str, wanted: str, store: ReplyStore) -> str:
    return (
        f"the {kind} {wanted!r} was not found: unless `store` is false, responses are kept in "
        f"memory for {store.seconds:g} s (--response-store-seconds), up to "
        f"{store.capacity / 2**20:g} MiB in all (--response-store-mb); send the whole chat as "
        "`input`"
    )
