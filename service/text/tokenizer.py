"""The model's tokenizer. Encoding may take long: keep it off the event loop."""

import functools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tailrace.engine.errors import RequestError, StartupError, one_line
from tailrace.service.settings import read_text

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_JSON_FILES = ("tokenizer*.json", "vocab.json", "special_tokens_map.json", "added_tokens.json")
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_CUT_TOKENS = 256  # Cutting a text short adds fewer tokens than this at the cut.


class TooManyTokensError(Exception):
    """A text has at least `least` tokens, which is over the limit."""

    def __init__(self, least: int) -> None:
        self.least = least


class Tokenizer:
    """Encodes and decodes with a model's tokenizer files."""

    def __init__(self, folder: Path, config: Any = None) -> None:
        # Without its files transformers builds an empty tokenizer and says nothing.
        if not any((folder / name).exists() for name in _VOCABULARIES):
            raise StartupError(f"{folder / _VOCABULARIES[0]} is missing")
        try:
            self.pretrained = AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False
            )
            self.backend = self.pretrained.backend_tokenizer
        except Exception as error:  # The loaders raise many kinds, and name no file.
            _name_broken_file(folder)
            raise StartupError(
                f"the tokenizer files in {folder} can't be loaded: {one_line(error)}"
            ) from None
        self.backend.no_truncation()
        self.backend.no_padding()
        self.size: int = max(self.backend.get_vocab().values()) + 1
        self.end_token: int | None = self.pretrained.eos_token_id
        added = self.backend.get_added_tokens_decoder()
        self._special: dict[int, str] = {i: t.content for i, t in added.items() if t.special}
        self.special = frozenset(self._special)
        self._anchor = self.encode("a", "prompt", add_special_tokens=False)
        self.token_bytes = functools.lru_cache(1 << 16)(self._token_bytes)

    def encode(
        self, text: str, param: str, add_special_tokens: bool = True, most: int = 2**20
    ) -> list[int]:
        """Encodes growing prefixes, and raises TooManyTokensError once one is well over `most`."""
        length = 8 * (most + _CUT_TOKENS)
        while True:
            try:
                # The batch form releases the GIL.
                (encoding,) = self.backend.encode_batch_fast(
                    [text[:length]], add_special_tokens=add_special_tokens
                )
            except (TypeError, UnicodeError):
                raise RequestError(f"`{param}` is not valid Unicode text", param) from None
            if length >= len(text):
                return list(encoding.ids)
            if len(encoding) > most + _CUT_TOKENS:
                raise TooManyTokensError(len(encoding) - _CUT_TOKENS)
            length *= 2

    def decode(self, tokens: Sequence[int], hidden: frozenset[int] = frozenset()) -> str:
        shown = [token for token in tokens if token not in hidden]
        if len(shown) > 1024:
            return str(self.backend.decode_batch([shown], skip_special_tokens=False)[0])
        return str(self.backend.decode(shown, skip_special_tokens=False))

    def plain_vocabulary(self) -> dict[str, int]:
        """The vocabulary without added tokens, in which models of one family often differ."""
        return dict(self.backend.get_vocab(with_added_tokens=False))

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
