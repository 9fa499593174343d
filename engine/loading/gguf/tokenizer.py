"""Turns a GGUF file's metadata into the tokenizer's files, which give llama.cpp's ids.

transformers' own conversion is not used. It lacks the rules of many models, SmolLM2's and
Granite's among them, and then cuts text by GPT-2's rule without a word.
"""

import json
import math
import reprlib
from pathlib import Path
from typing import Any

from tailrace.engine.loading.gguf.pre_tokenizers import PRE_TOKENIZERS
from tailrace.engine.loading.gguf.vocabulary import TOKENS, Fields, Vocabulary

_MODEL, _PRE = "tokenizer.ggml.model", "tokenizer.ggml.pre"
_MERGES, _SCORES = "tokenizer.ggml.merges", "tokenizer.ggml.scores"
_TEMPLATE = "tokenizer.chat_template"
_WAY_OUT = "the model's safetensors checkpoint, which has its own tokenizer files, would work"
_SPACE = "\u2581"  # How SentencePiece writes a space.
_LONGEST_PIECE = 512  # SentencePiece's own limit, in characters.
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}

_Json = dict[str, Any]


def metadata_files(metadata: dict[str, Any], source: Path) -> dict[str, bytes]:
    """The tokenizer's files, the chat template and generation_config.json, by their names.

    `metadata` holds plain Python values, with arrays as lists. Raises StartupError.
    """
    fields = Fields(metadata, source)
    model = fields.get(_MODEL, str)
    if model not in ("gpt2", "llama", "gemma4"):
        found = "is missing" if model is None else f"is {reprlib.repr(model)}"
        raise fields.error(_MODEL, f"{found}; gpt2, llama and gemma4 are supported, and {_WAY_OUT}")
    vocabulary = Vocabulary(fields, {"unknown": 0, "bos": 1, "eos": 2} if model == "llama" else {})
    add_bos = fields.get("tokenizer.ggml.add_bos_token", bool)
    if model == "llama":
        stages, add_bos = _sentencepiece(fields, vocabulary), add_bos is not False
    elif model == "gemma4" or fields.get(_PRE, str) == "gemma4":
        # Early files say that Gemma 4 needs no BOS. llama.cpp overrules them too.
        stages, add_bos = _gemma4(fields, vocabulary), True
    else:
        stages, usually = _byte_level(fields, vocabulary)
        add_bos = usually if add_bos is None else add_bos
    bos = vocabulary.named.get("bos") if add_bos else None

    tokenizer = stages | {"version": "1.0", "added_tokens": _added_tokens(fields, vocabulary)}
    if bos is not None:
        tokenizer["post_processor"] = _opening_with(vocabulary.tokens[bos], bos)
    settings: _Json = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # A model's class would apply its own rules.
        "clean_up_tokenization_spaces": False,
    }
    for name, key in _NAMES.items():
        # transformers would turn an ordinary token that is named here into a control token.
        token = vocabulary.named.get(name, -1)
        settings[key] = vocabulary.tokens[token] if vocabulary.added.get(token) else None

    files = {}
    templates = _templates(fields, settings["bos_token"] if add_bos else None)
    if len(templates) > 1:
        settings["chat_template"] = [{"name": n, "template": t} for n, t in templates.items()]
    elif templates:
        files["chat_template.jinja"] = templates["default"].encode()
    contents = {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": settings,
        "generation_config.json": _generation(fields, vocabulary),
    }
    for name, content in contents.items():
        files[name] = json.dumps(content, separators=(",", ":"), check_circular=False).encode()
    return files


def _byte_level(fields: Fields, vocabulary: Vocabulary) -> tuple[_Json, bool]:
    """Also returns whether such a model's prompts start with BOS, if its file doesn't say."""
    name = fields.get(_PRE, str) or "default"
    if (rule := PRE_TOKENIZERS.get(name)) is None:
        known = ", ".join(sorted(PRE_TOKENIZERS))
        cause = f"is {reprlib.repr(name)}, which is not supported; {_WAY_OUT}, as would: {known}"
        raise fields.error(_PRE, cause)
    to_bytes = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    steps = [*map(_split, rule.patterns), to_bytes]
    merges = _listed_merges(fields, vocabulary)
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": _bpe(vocabulary, merges, ignore_merges=rule.ignore_merges),
        "decoder": to_bytes,
    }, rule.add_bos


def _gemma4(fields: Fields, vocabulary: Vocabulary) -> _Json:
    stages = _pieces(vocabulary, _listed_merges(fields, vocabulary), space_first=False)
    return stages | {"pre_tokenizer": _split(r"\n+")}


def _sentencepiece(fields: Fields, vocabulary: Vocabulary) -> _Json:
    space_first = fields.get("tokenizer.ggml.add_space_prefix", bool) is not False
    return _pieces(vocabulary, _merges_by_score(fields, vocabulary), space_first)


def _pieces(vocabulary: Vocabulary, merges: list[tuple[str, str]], space_first: bool) -> _Json:
    """BPE over characters, with bytes for those that have no token.

    With `space_first`, a space goes before the text, and after each token that is matched whole.
    """
    normalizers: list[_Json] = [_replace(" ", _SPACE)]
    decoders: list[_Json] = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if space_first:
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = vocabulary.named.get("unknown")
    unk_token = None if unknown is None else vocabulary.tokens[unknown]
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": _bpe(vocabulary, merges, byte_fallback=True, fuse_unk=True, unk_token=unk_token),
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _ordinary(vocabulary: Vocabulary) -> set[str]:
    """What merges may make. If one made a control token, a caller's text could spell it."""
    controls = (vocabulary.tokens[token] for token, control in vocabulary.added.items() if control)
    return set(vocabulary.ids).difference(controls)


def _listed_merges(fields: Fields, vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """The file's merges, but for those that name no token. A repeated one keeps its first rank."""
    known, merges = _ordinary(vocabulary), []
    for merge in dict.fromkeys(listed := fields.array(_MERGES, str)):
        if (cut := merge.find(" ", 1)) < 0:
            cause = f"has {reprlib.repr(merge)} at index {listed.index(merge)}"
            raise fields.error(_MERGES, f"{cause}, not two tokens with a space between them")
        left, right = merge[:cut], merge[cut + 1 :]
        if left in known and right in known and left + right in known:
            merges.append((left, right))
    if 2 * len(merges) < len(set(listed)):
        raise fields.error(_MERGES, f"does not fit {TOKENS}: most merges name a missing token")
    return merges


def _merges_by_score(fields: Fields, vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Every way to make a token from two others, the token with the best score first.

    Among equal scores, as runs of spaces have, SentencePiece merges the leftmost pair, which then
    keeps growing. Ranking longer left parts first has that effect.
    """
    tokens, known = vocabulary.tokens, _ordinary(vocabulary)
    scores: list[float] = []
    if _SCORES in fields.metadata:
        scores = fields.array(_SCORES, float, len(tokens))
    if any(map(math.isnan, scores)):
        raise fields.error(_SCORES, "has a NaN")
    if len(set(scores)) <= 1:  # Converted from a tokenizer.json. Its ids are in the merges' order.
        scores = [-token for token in range(len(tokens))]
    ranked = []
    for text, score in zip(tokens, scores, strict=False):
        if text not in known:
            continue
        if len(text) > _LONGEST_PIECE:
            cause = f"has a token of {len(text)} characters; the limit is {_LONGEST_PIECE}"
            raise fields.error(TOKENS, cause)
        for cut in range(len(text) - 1, 0, -1):
            if (left := text[:cut]) in known and (right := text[cut:]) in known:
                ranked.append((-score, -cut, cut - len(text), left, right))
    ranked.sort()
    return [merge[3:] for merge in ranked]


def _bpe(vocabulary: Vocabulary, merges: list[tuple[str, str]], **options: object) -> _Json:
    return {"type": "BPE", **options, "vocab": vocabulary.ids, "merges": merges}


def _split(pattern: str) -> _Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _replace(old: str, new: str) -> _Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _opening_with(text: str, token: int) -> _Json:
    bos = {"SpecialToken": {"id": text, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, bos, second],
        "special_tokens": {text: {"id": text, "ids": [token], "tokens": [text]}},
    }


def _added_tokens(fields: Fields, vocabulary: Vocabulary) -> list[_Json]:
    # Phi-3's tokens swallow the whitespace after them. Only the model's name tells so.
    name = (fields.get("general.name", str) or "").lower()
    strips = "phi-3" in name or "phi3" in name
    return [
        {
            "id": token,
            "content": (text := vocabulary.tokens[token]),
            "special": is_control,
            "rstrip": strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
            "lstrip": False,
            "single_word": False,
            "normalized": False,
        }
        for token, is_control in sorted(vocabulary.added.items())
    ]


def _templates(fields: Fields, bos: str | None) -> dict[str, str]:
    """The chat templates by name. As in llama.cpp, `bos` starts a chat even if they omit it."""
    templates = {}
    for key in sorted(fields.metadata):
        if (key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")) and (text := fields.get(key, str)):
            if bos and bos not in text and "bos_token" not in text:
                text = "{{ bos_token }}" + text
            templates[key[len(_TEMPLATE) + 1 :] or "default"] = text
    if templates and "default" not in templates:
        templates["default"] = templates.get("tool_use") or next(iter(templates.values()))
    return templates


def _generation(fields: Fields, vocabulary: Vocabulary) -> _Json:
    config: _Json = {"eos_token_id": sorted(vocabulary.ends)}
    for key, name in _SAMPLING.items():
        if (value := fields.get(f"general.sampling.{key}", float)) is not None:
            # The file holds 0.6 as a float32, which reads as 0.6000000238.
            config[name] = value if isinstance(value, int) else float(f"{value:.6g}")
    return config
