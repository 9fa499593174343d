"""The model's tokenizer and chat template. Encoding may take long: keep it off the event loop."""

from collections.abc import Sequence
from pathlib import Path

import jinja2
from transformers import AutoTokenizer

from tailrace.engine.errors import RequestError, StartupError, one_line
from tailrace.service.schemas import Message
from tailrace.service.settings import read_text

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Tokenizer:
    def __init__(self, folder: Path, chat_template: str | None) -> None:
        # Without its files transformers builds an empty tokenizer and says nothing.
        if not any((folder / name).exists() for name in _VOCABULARIES):
            raise StartupError(f"{folder / _VOCABULARIES[0]} is missing")
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self._tokenizer.backend_tokenizer
        except Exception as error:  # The loaders raise many kinds, some of them bare.
            raise StartupError(
                f"the tokenizer files in {folder} can't be loaded: {one_line(error)}"
            ) from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self.size: int = max(self._backend.get_vocab().values()) + 1
        self.end_token: int | None = self._tokenizer.eos_token_id
        if chat_template:
            self._use_template(Path(chat_template).expanduser())

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def encode(self, text: str, param: str, add_special_tokens: bool = True) -> list[int]:
        try:
            # The batch form releases the GIL.
            (encoding,) = self._backend.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        except (TypeError, UnicodeError):
            raise RequestError(f"`{param}` is not valid Unicode text", param) from None
        return list(encoding.ids)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        if not self.has_chat_template:
            raise RequestError(
                "this model has no chat template; use /v1/completions, or serve it with "
                "--chat-template FILE",
                "messages",
            )
        turns = [_turn(index, message) for index, message in enumerate(messages)]
        try:
            text = self._render(turns)
        except Exception as error:  # A template is a program, and may raise anything.
            message = f"the chat template refused these messages: {one_line(error)}"
            raise RequestError(message, "messages") from None
        # The template writes any special tokens itself.
        return self.encode(text, "messages", add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=True))

    def _render(self, turns: list[dict[str, str]]) -> str:
        return str(
            self._tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        )

    def _use_template(self, path: Path) -> None:
        self._tokenizer.chat_template = read_text(path)
        probe = "a user's first words"
        try:
            text = self._render([{"role": "user", "content": probe}])
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"{path}, line {error.lineno}: {one_line(error)}") from None
        except Exception:
            return  # It may rightly insist on other turns, such as a system message.
        if probe not in text:
            raise StartupError(f"{path} is not a chat template: it never writes a user's message")


def _turn(index: int, message: Message) -> dict[str, str]:
    at, content = f"messages[{index}]", message.content
    if message.tool_calls:
        raise RequestError(f"{at}: tool calls are not supported", "messages")
    if content is None and message.role != "assistant":
        raise RequestError(f"{at} has no content", "messages")
    if isinstance(content, list):
        for part in content:
            if part.type != "text" or part.text is None:
                raise RequestError(f"{at}: only text parts with a `text` are supported", "messages")
        content = "".join(part.text or "" for part in content)
    role = "system" if message.role == "developer" else message.role
    turn = {"role": role, "content": content or ""}
    return {**turn, "name": message.name} if message.name else turn
