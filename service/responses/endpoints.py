"""The routes of the Responses dialect."""

from tailrace.service.generation.dialect import Endpoint, StoreEndpoint
from tailrace.service.responses import replies, store
from tailrace.service.responses.encoder import ResponseEncoder, error_event
from tailrace.service.responses.requests import ResponseRequest, parse
from tailrace.service.responses.translate import translate

RESPONSES = Endpoint(
    path="/v1/responses",
    summary="Create a response",
    request_schema=ResponseRequest,
    response_schema=replies.Response,
    error_body=replies.error_body,
    operation="chat",
    id_prefix=replies.ID_PREFIX,
    recall=store.recall,
    too_long=replies.too_long,
    parse=parse,
    translate=translate,
    # The input is hashed in one form, so a text and the chat that continues it share a prefix.
    prompt_fields=lambda body: (body.tools, body.instructions, body.items),
    encoder=ResponseEncoder,
    error_event=error_event,
)
STORED_RESPONSES = (
    StoreEndpoint(
        path="/v1/responses/{id}",
        method="GET",
        summary="A stored response",
        response_schema=replies.Response,
        answer=store.retrieve,
    ),
    StoreEndpoint(
        path="/v1/responses/{id}",
        method="DELETE",
        summary="Delete a stored response",
        response_schema=replies.DeletedResponse,
        answer=store.delete,
    ),
    StoreEndpoint(
        path="/v1/responses/{id}/input_items",
        method="GET",
        summary="The input of a stored response",
        response_schema=replies.ItemList,
        answer=store.list_input,
    ),
)
