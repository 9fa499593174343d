"""A GGUF file's tokens, checked: which are control tokens, and which end a reply."""

import re
import reprlib
from pathlib import Path
from typing import Any, TypeVar

from tailrace.engine.errors import StartupError, printable

_T = TypeVar("_T")
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
TOKENS, _TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5

# A file declares at most three end tokens. llama.cpp knows the others by their text.
_ENDS = (
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<EOT>", "_<EOT>", "[EOT]"),
    *("<|im_end|>", "<|end|>", "<|eot|>", "<|eot_id|>", "<|eom_id|>", "[e~[", "<|ifm|im_end|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
# Code models' separators end a reply too. These texts count if the file gives no id.
_SEPARATORS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
# llama.cpp's converter changes the types of these two groups of Gemma's tokens, for its own
# parsers. They get their makers' types back.
_GEMMA_CONTROLS = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)
_GEMMA_SPARE = re.compile(r"<unused\d+>")
_MARKUP = re.compile(r"<.+>|\[.+\]")


class Fields:
    """Reads a GGUF file's metadata by type. Its errors name the file and the key."""

    def __init__(self, metadata: dict[str, Any], source: Path) -> None:
        self.metadata, self._source = metadata, source

    def error(self, key: str, cause: str) -> StartupError:
        return StartupError(printable(f"{self._source}: {key} {cause}"))

    def get(self, key: str, kind: type[_T]) -> _T | None:
        if (value := self.metadata.get(key)) is not None and not _are([value], kind):
            raise self.error(key, f"is {reprlib.repr(value)}, not {_describe(value, kind)}")
        return value

    def array(self, key: str, kind: type[_T], least: int = 0) -> list[_T]:
        """An array that must be there. `least` is the number of tokens, if each has an entry."""
        if (values := self.metadata.get(key)) is None:
            raise self.error(key, "is missing")
        if not isinstance(values, list):
            raise self.error(key, f"is {reprlib.repr(values)}, not an array")
        if not _are(values, kind):
            at, value = next((i, v) for i, v in enumerate(values) if not _are([v], kind))
            cause = f"has {reprlib.repr(value)} at index {at}, not {_describe(value, kind)}"
            raise self.error(key, cause)
        if len(values) < least:
            raise self.error(key, f"has {len(values)} entries for {least} tokens")
        return values


def _are(values: list[Any], kind: type) -> bool:
    if not set(map(type, values)) <= ({int, float} if kind is float else {kind}):
        return False
    try:
        if kind is str:
            "".join(values).encode()
    except UnicodeError:
        return False
    return True


def _describe(value: object, kind: type) -> str:
    return "valid UTF-8" if kind is str and isinstance(value, str | bytes) else _KINDS[kind]


class Vocabulary:
    """The tokens of a file, less the padding that fills its last ids."""

    def __init__(self, fields: Fields, default_ids: dict[str, int]) -> None:
        """`default_ids` has the ids, by names such as "bos", for a file that gives none."""
        self._fields = fields
        self.tokens = list(fields.array(TOKENS, str))
        self.named = self._named_ids(default_ids)
        types = self._types()
        self.ids = {text: token for token, text in enumerate(self.tokens)}
        if len(self.ids) < len(self.tokens):
            first, text = next((i, t) for i, t in enumerate(self.tokens) if self.ids[t] != i)
            cause = f"has {reprlib.repr(text)} twice, as ids {first} and {self.ids[text]}"
            raise fields.error(TOKENS, cause)
        self.ends = self._ends()
        # The tokens that are matched whole in a text, and whether each is a control token.
        self.added = {
            token: kind != _USER_DEFINED and not _GEMMA_SPARE.fullmatch(self.tokens[token])
            for token, kind in enumerate(types)
            if _UNKNOWN <= kind <= _UNUSED
        }
        # Older files leave some of these as ordinary tokens.
        bos = {self.named["bos"]} if "bos" in self.named else set()
        for token in self.ends | bos | self._find(*_GEMMA_CONTROLS):
            if _MARKUP.fullmatch(self.tokens[token]) or self.tokens[token] in _ENDS:
                self.added[token] = True

    def _named_ids(self, defaults: dict[str, int]) -> dict[str, int]:
        count = len(self.tokens)
        named = {name: token for name, token in defaults.items() if token < count}
        for name in ("bos", "eos", "eot", "eom", "unknown", "padding", *_SEPARATORS):
            token = self._fields.get(key := f"tokenizer.ggml.{name}_token_id", int)
            if token is None or token in (-1, 2**32 - 1):  # Converters write -1 for "none".
                continue
            if 0 <= token < count:
                named[name] = token
            elif name in ("bos", "eos"):  # Like llama.cpp, we do without the others.
                raise self._fields.error(key, f"is {token}, but there are {count} tokens")
        return named

    def _types(self) -> list[int]:
        """Returns each token's type, after dropping or renaming the tokens that are padding."""
        tokens, named = self.tokens, set(self.named.values())
        types = [_NORMAL] * len(tokens)
        if _TYPES in self._fields.metadata:
            types = self._fields.array(_TYPES, int, len(tokens))[: len(tokens)]
        unused = [
            token
            for token, (text, kind) in enumerate(zip(tokens, types, strict=True))
            if not text or (kind == _UNUSED and token not in named)
        ]
        while unused and unused[-1] == len(tokens) - 1 and unused[-1] not in named:
            del tokens[-1], types[-1], unused[-1]
        if not tokens:
            raise self._fields.error(TOKENS, "has no tokens")
        # The library allows no gap in the ids. As control tokens, these are never shown.
        for token in unused:
            tokens[token], types[token] = f"<|unused_id_{token}|>", _UNUSED
        return types

    def _find(self, *texts: str) -> set[int]:
        return {self.ids[text] for text in texts if text in self.ids}

    def _ends(self) -> set[int]:
        ends = self._find(*_ENDS)
        if self._find("<start_of_turn>", "<|tool_response>"):
            ends -= self._find("</s>")  # To Gemma it is an HTML tag.
        ends |= {self.named[name] for name in ("eos", "eot", "eom") if name in self.named}
        for name, texts in _SEPARATORS.items():
            ends |= {self.named[name]} if name in self.named else self._find(*texts)
        if self._find("<|call|>", "<|calls|>") and self._find("<|return|>", "<|flush|>"):
            ends -= self._find("<|end|>")  # In harmony it ends one message of a reply.
        return ends
