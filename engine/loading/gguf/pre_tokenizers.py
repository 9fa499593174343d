"""How byte-level BPE cuts a text into words, for each name in `tokenizer.ggml.pre`.

A GGUF file holds only the name. Where llama.cpp's rule for a name differs from the model maker's,
these follow llama.cpp, so that a file gives the same ids in both servers.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class PreTokenizer:
    """What a name in `tokenizer.ggml.pre` stands for."""

    patterns: tuple[str, ...]  # Each cuts the pieces that the one before it left.
    ignore_merges: bool = False  # A word that is in the vocabulary is one token.
    add_bos: bool = False  # Unless the file says otherwise.


_SUFFIX = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_BEFORE = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
# llama.cpp knows the case of ASCII letters only.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_OPERATORS = r"\p{P}$+<=>^~|"
_HAN_AND_KANA = r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+"
_ASIAN = r"[\x{0800}-\x{9FA5}\x{AC00}-\x{D7FF}&&\S]+"


def _words(number: str, letter: str = r"\p{L}") -> PreTokenizer:
    """GPT-4's rule, in which models vary the numbers and what counts as a letter."""
    signs = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return PreTokenizer((f"{_SUFFIX}|{_BEFORE}[{letter}]+|{number}|{signs}|{_SPACES}",))


def _cased_words(number: str, suffix: str = "") -> PreTokenizer:
    """GPT-4o's rule, in which a capital after a small letter starts a word."""
    words = f"{_BEFORE}{_UPPER}*{_LOWER}+{suffix}|{_BEFORE}{_UPPER}+{_LOWER}*{suffix}"
    return PreTokenizer((rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",))


def _like_llama3(rule: PreTokenizer) -> PreTokenizer:
    return replace(rule, ignore_merges=True, add_bos=True)


_DEEPSEEK_V3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10D0}-\x{10FF}\x{16E40}-\x{1DFFF}]]+",
    r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3001}\x{3002}]+",
    r"\s+\z",
    _ASIAN,
    r"\p{N}+",
)
_HAN = (
    r"\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}\x{20000}-\x{2EBEF}\x{2F800}-\x{2FA1F}"
)
_KIMI = (
    rf"[{_HAN}]+|{_BEFORE}[\p{{L}}&&[^{_HAN}]]+(?:{_SUFFIX})?|{_DIGITS}|"
    rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_DIGITS_FROM_THE_RIGHT = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"

_RULES = {
    "default": PreTokenizer((f"[{_OPERATORS}]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": PreTokenizer((f"[{_OPERATORS}`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo exaone4 gigachat granite-docling mellum trillion a.x-4.0": PreTokenizer(
        (_GPT2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer(
        (_DIGIT, _GPT2)
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0": _like_llama3(_words(_DIGITS)),
    "dbrx smaug-bpe chatglm-bpe": _words(_DIGITS),
    "glm4 glm5": replace(_words(_DIGITS), ignore_merges=True),
    "qwen2 deepseek-r1-qwen hunyuan stablelm2 megrez kormo solar-open grok-2": _words(_DIGIT),
    "qwen35": _words(_DIGIT, r"\p{L}\p{M}"),
    "gpt-4o llama4 minimax-m2 kanana2": _cased_words(_DIGITS, f"(?:{_SUFFIX})?"),
    "tekken pixtral": _like_llama3(_cased_words(_DIGIT)),
    "tekken-num3": _like_llama3(_cased_words(_DIGITS_FROM_THE_RIGHT)),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer(
        (_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3)
    ),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT)),
    "kimi-k2": PreTokenizer((_KIMI,)),
    "minicpm5": PreTokenizer((_DIGITS, *_words(r"\p{N}+").patterns), ignore_merges=True),
}
PRE_TOKENIZERS = {name: rule for names, rule in _RULES.items() for name in names.split()}
