"""The model's tokenizer. Encoding may take long: keep it off the event loop."""

import copy
import functools
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tailrace.engine.errors import RequestError, StartupError, one_line
from tailrace.service.settings import read_text
from tailrace.service.text.builtin_templates import builtin_template
from tailrace.service.text.vocabularies import TEKKEN, TIKTOKEN, load_tekken, load_tiktoken

_VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", TEKKEN, TIKTOKEN),
    *("vocab.txt", "sentencepiece.bpe.model"),
)
_JSON_FILES = (
    "tokenizer*.json",
    "vocab.json",
    "special_tokens_map.json",
    "added_tokens.json",
    TEKKEN,
    "chat_template.json",
)
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_CUT_TOKENS = 256  # Cutting a text short adds fewer tokens than this at the cut.
_PIECE, _OVERLAP = 1 << 16, 512  # In characters.
_WORD_ENDS = (re.compile(r"\w "), re.compile(r"\w\W"))  # The safer place for a cut comes first.
_MATCHING = ("single_word", "lstrip", "rstrip", "normalized")


class _Written(msgspec.Struct):
    """The part of tokenizer.json that is read here. Its vocabulary and merges are skipped."""

    added_tokens: list[dict[str, Any]] = []


class TooManyTokensError(Exception):
    """A text has at least `least` tokens, which is over the limit."""

    def __init__(self, least: int, first: Sequence[int] = ()) -> None:
        self.least = least
        self.first = first  # The text's first tokens, more of them than the limit.


class Tokenizer:
    """Encodes and decodes with a model's tokenizer files.

    `backend` does that work. `pretrained` has the chat template and the special tokens' names.
    """

    def __init__(self, folder: Path, config: Any = None) -> None:
        # Without its files transformers builds an empty tokenizer and says nothing.
        if not any((folder / name).exists() for name in _VOCABULARIES):
            raise StartupError(f"{folder / _VOCABULARIES[0]} is missing")
        try:
            self.pretrained = _load(folder, config)
            self.backend = self.pretrained.backend_tokenizer
            if not self.pretrained.chat_template:
                self.pretrained.chat_template = processor_template(folder)
        except Exception as error:  # The loaders raise many kinds, and name no file.
            _name_broken_file(folder)
            raise StartupError(
                f"the tokenizer files in {folder} can't be loaded: {one_line(error)}"
            ) from None
        if not self.pretrained.chat_template:
            self.pretrained.chat_template = builtin_template(config)
        self.backend.no_truncation()
        self.backend.no_padding()
        if getattr(self.backend.model, "dropout", None):  # It would make a text's ids random.
            self.backend.model.dropout = None
        self.size: int = max(self.backend.get_vocab().values()) + 1
        self.end_token: int | None = self.pretrained.eos_token_id
        added = self.backend.get_added_tokens_decoder()
        self._special: dict[int, str] = {i: t.content for i, t in added.items() if t.special}
        self.special = frozenset(self._special)
        self.opening = _opening(self.backend)  # What goes before a prompt, such as BOS.
        self._anchor = self.encode("a", "prompt", add_special_tokens=False)
        self.token_bytes = functools.lru_cache(1 << 16)(self._token_bytes)

    def encode(
        self, text: str, param: str, add_special_tokens: bool = True, most: int = 2**20
    ) -> list[int]:
        """Raises TooManyTokensError as soon as a long text is known to be well over `most`.

        Special tokens are only put before the text. It is to be continued, and after an EOS the
        model would begin another.
        """
        try:
            tokens = encode_in_pieces(self.backend, text, most)
        except (TypeError, UnicodeError):
            raise RequestError(f"`{param}` is not valid Unicode text", param) from None
        return [*self.opening, *tokens] if add_special_tokens else tokens

    def decode(self, tokens: Sequence[int], hidden: frozenset[int] = frozenset()) -> str:
        shown = [token for token in tokens if token not in hidden]
        if len(shown) > 1024:
            return str(self.backend.decode_batch([shown], skip_special_tokens=False)[0])
        return str(self.backend.decode(shown, skip_special_tokens=False))

    def plain_vocabulary(self) -> dict[str, int]:
        """The vocabulary without added tokens, in which models of one family often differ."""
        # A GGUF file lists them with the others, and makes one of Qwen's ordinary token "</s>".
        added = {"</s>", *(t.content for t in self.backend.get_added_tokens_decoder().values())}
        vocabulary = self.backend.get_vocab(with_added_tokens=False)
        return {text: token for text, token in vocabulary.items() if text not in added}

    def hidden_unless_in(self, texts: Iterable[str]) -> frozenset[int]:
        """The special tokens to leave out of a reply in which `texts` will be looked for."""
        if not (sought := "\n".join(texts)):
            return self.special
        return frozenset(token for token, text in self._special.items() if text not in sought)

    def _token_bytes(self, token: int) -> bytes:
        # Decoded after another token, since some decoders drop a text's first space.
        text = self.decode([*self._anchor, token])[len(self.decode(self._anchor)) :]
        piece = self.backend.id_to_token(token)
        if "\ufffd" in text and piece.startswith("<0x"):
            return bytes.fromhex(piece[3:-1])
        if "\ufffd" in text and "\ufffd" not in piece:
            return bytes(map(_BYTE_OF.__getitem__, piece))
        return text.encode()


def encode_in_pieces(backend: Any, text: str, most: int) -> list[int]:
    """The library's ids for `text`, with no special tokens added. Raises TooManyTokensError.

    The library needs 100 to 200 bytes for each byte of text, so it is given one piece at a time.
    A piece is encoded after the end of the one before it, which shows whether the cut changed any
    token. If one did, the pieces only count tokens, and a text that may fit is encoded whole.
    """

    def encode(part: str) -> list[int]:
        # The batch form releases the GIL.
        return list(backend.encode_batch_fast([part], add_special_tokens=False)[0].ids)

    tokens: list[int] = []
    start, size, after_word, bad_cuts = 0, 8 * (most + _CUT_TOKENS), True, 0
    while start < len(text):
        size = min(size, _PIECE)
        end, at_word = _cut(text, start + size)
        overlap = text[max(0, start - _OVERLAP) : start]
        before, piece = encode(overlap) if start else [], encode(overlap + text[start:end])
        joins = piece[: len(before)] == before and before[-1:] == tokens[-1:]
        bad_cuts += not (joins and after_word)
        tokens += piece[len(before) :]
        least = len(tokens) - (bad_cuts + 1) * _CUT_TOKENS
        if least > most and (bad_cuts or end < len(text)):
            raise TooManyTokensError(least, tokens)
        start, size, after_word = end, 2 * size, at_word
    return encode(text) if bad_cuts else tokens


def _cut(text: str, near: int) -> tuple[int, bool]:
    """Where to end a piece, and whether a word ends there."""
    if near + _OVERLAP >= len(text):
        return len(text), True
    for pattern in _WORD_ENDS:
        if found := pattern.search(text, near, near + _OVERLAP):
            return found.start() + 1, True
    return near, False


def processor_template(folder: Path) -> str | None:
    """The chat template that some multimodal models keep with their processor's files."""
    if not (path := folder / "chat_template.json").exists():
        return None
    try:
        return str(json.loads(path.read_bytes())["chat_template"])
    except (ValueError, LookupError, TypeError) as error:
        raise StartupError(f"{path} holds no chat template: {one_line(error)}") from None


def token_text(given: object) -> str:
    """The tokenizer's files name a special token by its text, or by an object that holds it."""
    return str(given.get("content") if isinstance(given, dict) else given)


def _load(folder: Path, config: Any) -> Any:
    """Loads tokenizer.json as it is written, with any tokens that only the other files add.

    AutoTokenizer would rebuild it from the rules of a class, which may not be the model's.
    """
    if not (path := folder / "tokenizer.json").exists():
        if (folder / TEKKEN).exists():
            return load_tekken(folder)
        if (folder / TIKTOKEN).exists():
            return load_tiktoken(folder)
        from transformers import AutoTokenizer  # It is slow to import.

        own = copy.deepcopy(config)  # transformers chooses by its class, which a copy has.
        return AutoTokenizer.from_pretrained(folder, config=own, trust_remote_code=False)
    pretrained = PreTrainedTokenizerFast.from_pretrained(
        folder, split_special_tokens=False, fix_mistral_regex=False
    )
    backend = pretrained.backend_tokenizer
    # tokenizer_config.json may mark a token as special, but not change where it is matched.
    loaded = backend.get_added_tokens_decoder()
    for written in msgspec.json.decode(path.read_bytes(), type=_Written).added_tokens:
        token, rules = loaded.get(written["id"]), {rule: written[rule] for rule in _MATCHING}
        if token and any(getattr(token, rule) != value for rule, value in rules.items()):
            backend.add_tokens([AddedToken(token.content, special=token.special, **rules)])
    # transformers may skip special_tokens_map.json, and GPT-2's files leave these names to a class.
    mapped = folder / "special_tokens_map.json"
    names = json.loads(mapped.read_bytes()) if mapped.exists() else {}
    for name in ("bos_token", "eos_token"):
        if name in pretrained.init_kwargs:
            continue
        token = getattr(config, f"{name}_id", None)
        if names.get(name) and backend.token_to_id(token_text(names[name])) is not None:
            setattr(pretrained, name, token_text(names[name]))
        elif isinstance(token, int) and token in loaded:
            setattr(pretrained, name, loaded[token].content)
    return pretrained


def _opening(backend: Any) -> tuple[int, ...]:
    """The tokens that the post-processor puts before a text."""
    # The probe holds a token's own text, since a vocabulary may have nothing for a letter.
    probe = backend.encode(f"a{backend.id_to_token(0)}")
    marked = zip(probe.ids, probe.special_tokens_mask, strict=True)
    return tuple(token for token, _ in itertools.takewhile(lambda pair: pair[1], marked))


def _name_broken_file(folder: Path) -> None:
    for path in (*folder.glob("merges.txt"), *folder.glob("*.jinja")):
        read_text(path)
    for path in (path for pattern in _JSON_FILES for path in folder.glob(pattern)):
        read_text(path)
        try:
            json.loads(path.read_text(encoding="utf-8"))
        except json.JSONDecodeError as error:
            cause = "it has a byte-order mark; save it without" if "BOM" in error.msg else error
            raise StartupError(f"{path} can't be read as JSON: {cause}") from None
