"""Loads the tokenizers of models that ship a vocabulary in their maker's own format."""

import base64
import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, processors
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

TEKKEN, TIKTOKEN = "tekken.json", "tiktoken.model"

# How Kimi cuts a text into words. Its files state this only in their Python code, which is not run.
_UPPER, _LOWER = (
    rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_BEFORE, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_WORDS = (
    r"[\p{Han}]+",
    f"{_BEFORE}{_UPPER}*{_LOWER}+{_SUFFIX}",
    f"{_BEFORE}{_UPPER}+{_LOWER}*{_SUFFIX}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def load_tekken(folder: Path) -> Any:
    """Mistral's. If the folder has no chat template, mistral-common writes one, if installed."""
    # Imported here, since it loads mistral-common and older versions of transformers lack it.
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    template = _settings(folder).get("chat_template")
    pretrained = convert_tekken_tokenizer(str(folder / TEKKEN), template)
    bos = pretrained.bos_token
    pretrained.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"{bos} $A", special_tokens=[(bos, pretrained.bos_token_id)]
    )
    return pretrained


class _RanksConverter(TikTokenConverter):  # type: ignore[misc]
    """Reads the file itself. tiktoken would cache it by its path, and miss any change."""

    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        lines = map(bytes.split, filter(None, Path(tiktoken_url).read_bytes().splitlines()))
        return {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}


def load_tiktoken(folder: Path) -> Any:
    """Kimi's. Other tiktoken files cut words by other rules, so they are refused."""
    settings = _settings(folder)
    added = {int(number): t for number, t in settings.get("added_tokens_decoder", {}).items()}
    if not any(token["content"] == "<|im_middle|>" for token in added.values()):
        raise ValueError(f"only Kimi's {TIKTOKEN} can be read; add a tokenizer.json")
    backend = _RanksConverter(str(folder / TIKTOKEN), "|".join(_KIMI_WORDS)).converted()
    first = backend.get_vocab_size()
    if min(added) < first or max(added) > 2 * first:
        raise ValueError(f"the ids of its added tokens must follow the {first} in {TIKTOKEN}")
    tokens = (
        added.get(number, {"content": f"<|reserved_token_{number}|>", "special": True})
        for number in range(first, max(added) + 1)
    )
    backend.add_tokens(
        [AddedToken(t["content"], special=bool(t.get("special")), normalized=False) for t in tokens]
    )
    named = {key: settings.get(key) for key in ("bos_token", "eos_token", "pad_token")}
    names = {key: t["content"] if isinstance(t, dict) else t for key, t in named.items() if t}
    jinja = folder / "chat_template.jinja"
    template = jinja.read_text("utf-8") if jinja.exists() else settings.get("chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)


def _settings(folder: Path) -> dict[str, Any]:
    path = folder / "tokenizer_config.json"
    return dict(json.loads(path.read_bytes())) if path.exists() else {}
