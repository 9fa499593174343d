"""tokenizer.json is the truth, so the oracle here is the tokenizers library on that file."""

import json
import random
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken, Regex, decoders, models, normalizers, processors, trainers
from tokenizers import Tokenizer as Library
from tokenizers import pre_tokenizers as pre

from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.service.text import tokenizer as module
from tailrace.service.text.tokenizer import Tokenizer, TooManyTokensError
from tests.support.checkpoints import edit_json

SPECIAL = ["<unk>", "<s>", "</s>", "<|end of turn|>"]
BITS = [
    *("the", " cat", " it's", "Hello", "a", "aaaa", "1", "1234567", ",", ".", "e\u0301", "é"),
    *(" ", " ", "   ", "\n", "\n\n", "\t", "海浪", "。", "🌊", "_", "</s>", "<|end of turn|>"),
]


def words(digits):
    pattern = rf"'s|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    return pre.Split(Regex(pattern + r"|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated")


def as_bytes(*steps, regex=False):
    return pre.Sequence([*steps, pre.ByteLevel(add_prefix_space=False, use_regex=regex)])


DIGITS = pre.Digits(individual_digits=True)
HAN = pre.Split(Regex("[一-龥]+"), "isolated")
MARK_SPACES = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
# The class that tokenizer_config.json names, the normalizer, the pre-tokenizer and the template.
STYLES = {
    "gpt2": ("GPT2Tokenizer", None, as_bytes(regex=True), None),
    "smollm2 and granite": ("GPT2Tokenizer", None, as_bytes(DIGITS, regex=True), None),
    "llama3 and glm": ("PreTrainedTokenizerFast", None, as_bytes(words("{1,3}")), "<s> $A"),
    "qwen": ("Qwen2Tokenizer", normalizers.NFC(), as_bytes(words("")), None),
    "deepseek": ("LlamaTokenizerFast", None, as_bytes(HAN, words("{1,3}")), None),
    "llama2 and mixtral": ("LlamaTokenizer", MARK_SPACES, None, "<s> $A"),
    "mistral": ("LlamaTokenizer", None, pre.Metaspace("▁", "first", split=False), "<s> $A"),
}


def text_of(seed, count):
    return "".join(random.Random(seed).choices(BITS, k=count))


def save(folder, style, template=None, **config):
    name, normalizer, splitter, own = STYLES[style]
    library = Library(models.BPE(unk_token="<unk>"))
    library.normalizer, library.pre_tokenizer = normalizer, splitter
    library.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=200, special_tokens=SPECIAL, show_progress=False)
    library.train_from_iterator([text_of(seed, 30) for seed in range(100)], trainer)
    if template := template or own:
        ids = [("<s>", 1), ("</s>", 2)]
        library.post_processor = processors.TemplateProcessing(template, special_tokens=ids)
    library.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": name, "bos_token": "<s>", "eos_token": "</s>"} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return library


def test_smollm2_keeps_its_rule_for_digits(real_model):
    checkpoint = Checkpoint(real_model)
    tokenizer = Tokenizer(checkpoint.folder, checkpoint.config)
    library = Library.from_file(str(checkpoint.folder / "tokenizer.json"))
    expected = [81, 1116, 33] if "SmolLM2" in real_model else library.encode("a\n\n1").ids
    assert tokenizer.encode("a\n\n1", "prompt") == expected
    assert tokenizer.encode(text := text_of(0, 500), "prompt") == library.encode(text).ids


@pytest.mark.parametrize("style", STYLES)
def test_every_style_gives_the_ids_of_its_file(tmp_path, style, monkeypatch):
    monkeypatch.setattr(module, "_PIECE", 600)
    library, tokenizer = save(tmp_path, style), Tokenizer(tmp_path)
    runs = [f"x {bit * 1500}\n y" for bit in ("1", "a", " ", "12,", "海浪。", "<|end of turn|>")]
    short, long = ([text_of(seed, count) for seed in range(20)] for count in (12, 900))
    for text in ["", "a\n\n1", *runs, *short, *long]:
        assert tokenizer.encode(text, "prompt") == library.encode(text).ids


@pytest.mark.parametrize(
    ("style", "config"),
    [
        ("gpt2", {"add_bos_token": True, "add_prefix_space": True}),
        ("mistral", {"add_bos_token": False, "add_eos_token": True, "legacy": True}),
        ("qwen", {"split_special_tokens": True}),
        ("qwen", {"added_tokens_decoder": {"2": {"content": "</s>", "rstrip": True}}}),
    ],
    ids=str,
)
def test_tokenizer_config_does_not_overrule_the_file(tmp_path, style, config):
    library, text = save(tmp_path, style, **config), "the</s>  cat"
    assert Tokenizer(tmp_path).encode(text, "prompt") == library.encode(text).ids


def test_a_token_that_only_tokenizer_config_adds_is_kept(tmp_path):
    size = (library := save(tmp_path, "qwen")).get_vocab_size()
    added = {str(size): {"content": "<|tool|>", "special": True}}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added)
    library.add_special_tokens([AddedToken("<|tool|>")])
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("a<|tool|>", "prompt") == library.encode("a<|tool|>").ids
    assert size in tokenizer.special


def test_names_that_the_files_leave_out_come_from_the_config(tmp_path):
    save(tmp_path, "gpt2")
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": null}')
    pretrained = Tokenizer(tmp_path, SimpleNamespace(bos_token_id=1, eos_token_id=2)).pretrained
    assert (pretrained.bos_token, pretrained.eos_token) == (None, "</s>")


def test_dropout_saved_from_training_is_off(tmp_path):
    library, path, text = save(tmp_path, "gpt2"), tmp_path / "tokenizer.json", text_of(0, 99)
    edit_json(path, model=json.loads(path.read_text())["model"] | {"dropout": 0.5})
    assert Tokenizer(tmp_path).encode(text, "prompt") == library.encode(text).ids


@pytest.mark.parametrize(
    ("template", "opening"), [("<s> $A </s>", [1]), ("$A </s> <s>", []), ("</s> <s> $A", [2, 1])]
)
def test_a_prompt_keeps_its_bos_and_gets_no_eos(tmp_path, template, opening):
    library, tokenizer = save(tmp_path, "gpt2", template), Tokenizer(tmp_path)
    for text in ("", "the cat", "the cat</s>"):
        plain = library.encode(text, add_special_tokens=False).ids
        assert tokenizer.encode(text, "prompt") == opening + plain


class Watched:
    """Notes the length of each text that the library is given."""

    def __init__(self, backend):
        self.backend, self.lengths = backend, []

    def encode_batch_fast(self, texts, **options):
        self.lengths += map(len, texts)
        return self.backend.encode_batch_fast(texts, **options)


@pytest.mark.parametrize("unit", ["1234567,", "1", "the cat "])
def test_an_overlong_text_is_refused_from_small_pieces(tiny, unit):
    tokenizer, most = Tokenizer(tiny()), 150_000  # Each byte is a token.
    tokenizer.backend = watched = Watched(tokenizer.backend)
    with pytest.raises(TooManyTokensError) as raised:
        tokenizer.encode(unit * (9 * 2**20 // len(unit)), "prompt", most=most)
    assert most < raised.value.least <= sum(watched.lengths) < most + 70_000
    assert max(watched.lengths) < 70_000


def test_long_prose_that_fits_is_never_encoded_whole(tmp_path):
    library, tokenizer = save(tmp_path, "llama3 and glm"), Tokenizer(tmp_path)
    tokenizer.backend = watched = Watched(tokenizer.backend)
    text = "the cat, it's 1234567. " * 7000
    assert tokenizer.encode(text, "prompt") == library.encode(text).ids
    assert max(watched.lengths) < 70_000
