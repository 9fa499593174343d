"""The handlers of /tokenize, /detokenize and /tokenizer_info."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from tailrace.engine.errors import RequestError
from tailrace.service.generation.prompts import check_ids, tokenized
from tailrace.service.generation.served_model import ServedModel
from tailrace.service.models import Models, Served
from tailrace.service.openai import replies
from tailrace.service.openai.messages import conversation_of
from tailrace.service.openai.requests import ChatRequest, DetokenizeRequest, TokenizeRequest
from tailrace.service.text.conversation import Conversation


@dataclass(frozen=True, slots=True)
class ChatToTokenize:
    """What a handler returns for a chat, whose images may have to be waited for."""

    model: ServedModel
    chat: Conversation
    add_special_tokens: bool
    reply: Callable[[list[int]], object]


def tokenize(models: Models, body: TokenizeRequest) -> replies.Tokenized | ChatToTokenize:
    model: Served = models.generator(body.model) if body.messages else models.named(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("give either `prompt` or `messages`", "prompt")
    text, special = body.prompt or "", body.add_special_tokens is not False

    def reply(tokens: list[int]) -> replies.Tokenized:
        return replies.Tokenized(tokens, len(tokens), model.context)

    if not isinstance(model, ServedModel):
        tokens = tokenized(
            lambda most: model.tokenizer.encode(text, "prompt", False, most), "prompt"
        )
        tokens = model.inputs.framed(tokens) if special else tokens
    elif body.messages:
        fields = msgspec.structs.asdict(body)
        del fields["prompt"]
        chat = conversation_of(ChatRequest(**fields))
        return ChatToTokenize(model, chat, bool(body.add_special_tokens), reply)
    else:
        tokens = tokenized(
            lambda most: model.tokenizer.encode(text, "prompt", special, most), "prompt"
        )
    return reply(tokens)


def detokenize(models: Models, body: DetokenizeRequest) -> replies.Detokenized:
    model = models.named(body.model)
    check_ids(body.tokens, model.vocab, "tokens")
    return replies.Detokenized(model.tokenizer.decode(body.tokens))


def tokenizer_info(models: Models) -> replies.TokenizerInfo:
    model = models.main
    named = model.tokenizer.pretrained.special_tokens_map
    return replies.TokenizerInfo(
        named.get("bos_token"),
        named.get("eos_token"),
        named.get("pad_token"),
        model.template.source if isinstance(model, ServedModel) else None,
        model.vocab,
        model.context,
    )
