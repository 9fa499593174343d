"""The handlers of /tokenize, /detokenize and /tokenizer_info."""

import msgspec

from tailrace.engine.errors import RequestError
from tailrace.service.generation.model import ServedModel
from tailrace.service.openai import replies
from tailrace.service.openai.messages import conversation_of
from tailrace.service.openai.requests import (
    ChatRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from tailrace.service.text.tokenizer import TooManyTokensError

MAX_TOKENIZED = 1 << 20


def tokenize(model: ServedModel, body: TokenizeRequest) -> replies.Tokenized:
    model.check_name(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("give either `prompt` or `messages`", "prompt")
    param = "messages" if body.messages else "prompt"
    try:
        if body.messages:
            fields = msgspec.structs.asdict(body)
            del fields["prompt"]
            rendered = model.template.render(conversation_of(ChatRequest(**fields)))
            tokens = model.template.encode(rendered, bool(body.add_special_tokens), MAX_TOKENIZED)
        else:
            special = body.add_special_tokens is not False
            tokens = model.tokenizer.encode(body.prompt or "", param, special, MAX_TOKENIZED)
    except TooManyTokensError:
        tokens = None
    if tokens is None or len(tokens) > MAX_TOKENIZED:
        raise RequestError(f"`{param}` has more than {MAX_TOKENIZED} tokens", param)
    return replies.Tokenized(tokens, len(tokens), model.engine.limits.context)


def detokenize(model: ServedModel, body: DetokenizeRequest) -> replies.Detokenized:
    model.check_name(body.model)
    model.prompts.check_ids(body.tokens, "tokens")
    return replies.Detokenized(model.tokenizer.decode(body.tokens))


def tokenizer_info(model: ServedModel) -> replies.TokenizerInfo:
    named = model.tokenizer.pretrained.special_tokens_map
    return replies.TokenizerInfo(
        named.get("bos_token"),
        named.get("eos_token"),
        named.get("pad_token"),
        model.template.source,
        model.engine.vocab,
        model.engine.limits.context,
    )
