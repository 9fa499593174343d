"""The routes of the Messages dialect."""

from tailrace.service.anthropic import replies
from tailrace.service.anthropic.encoder import MessageEncoder, error_event
from tailrace.service.anthropic.messages import system_texts
from tailrace.service.anthropic.requests import MessagesRequest, parse
from tailrace.service.anthropic.translate import conversation_of, translate
from tailrace.service.generation.dialect import CountingEndpoint, Endpoint


def _prompt_fields(body: MessagesRequest) -> object:
    """A client may turn a text into a block, to mark it for Anthropic's cache, and back."""
    return body.tools, system_texts(body), [(each.role, each.blocks) for each in body.messages]


MESSAGES = Endpoint(
    path="/v1/messages",
    summary="Create a message",
    request_schema=MessagesRequest,
    response_schema=replies.ReplyMessage,
    error_schema=replies.MessagesError,
    error_body=replies.error_body,
    operation="chat",
    id_prefix="msg_",
    too_long=replies.too_long,
    parse=parse,
    translate=translate,
    prompt_fields=_prompt_fields,
    encoder=MessageEncoder,
    error_event=error_event,
)
COUNT_TOKENS = CountingEndpoint(
    path="/v1/messages/count_tokens",
    summary="Count the tokens of a message's prompt",
    request_schema=MessagesRequest,
    response_schema=replies.TokenCount,
    error_schema=replies.MessagesError,
    error_body=replies.error_body,
    parse=parse,
    translate=conversation_of,
    reply=replies.TokenCount,
)
