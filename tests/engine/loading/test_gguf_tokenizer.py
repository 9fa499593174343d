"""The tokenizer's files that are made from a GGUF file's metadata.

tests/llama_cpp/test_tokens.py compares them with llama.cpp.
"""

import io
import json
import random

import pytest
import sentencepiece
import tokenizers
from transformers import AutoConfig

from tailrace.engine.errors import StartupError
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.loading.gguf.pre_tokenizers import PRE_TOKENIZERS
from tailrace.engine.loading.gguf.tokenizer import metadata_files
from tailrace.service.structured.grammars import Grammars
from tailrace.service.text.chat_template import ChatTemplate
from tailrace.service.text.conversation import Conversation, Message, Tool
from tailrace.service.text.tokenizer import Tokenizer
from tests.support.gguf_vocabularies import (
    BYTE,
    CONTROL,
    NORMAL,
    SAMPLES,
    SOURCE,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    bpe_metadata,
    ggml,
    load_tokenizer,
    trained_bpe,
    varied_texts,
)

TOKENS, TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
TEMPLATE = "tokenizer.chat_template"
TURNS = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture(scope="module")
def bpe():
    return bpe_metadata(trained_bpe(SAMPLES, 400), "gpt-2", bos_token_id=0, eos_token_id=1)


def train_pieces(space_first=True):
    """A model of the sentencepiece library, and the metadata that a converter writes for it."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(varied_texts(300)),
        model_writer=(written := io.BytesIO()),
        model_type="bpe",
        vocab_size=900,
        character_coverage=0.98,
        byte_fallback=True,
        add_dummy_prefix=space_first,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    kinds = {UNKNOWN: model.is_unknown, CONTROL: model.is_control, BYTE: model.is_byte}
    ids = range(model.vocab_size())
    return model, ggml(
        model="llama",
        tokens=[*map(model.id_to_piece, ids)],
        scores=[*map(model.get_score, ids)],
        token_type=[next((k for k, holds in kinds.items() if holds(i)), NORMAL) for i in ids],
        add_space_prefix=space_first,
    )


@pytest.fixture(scope="module")
def pieces():
    return train_pieces()[1]


def with_tokens(metadata, added):
    """`added` has each new token's type, by its text."""
    tokens, types = [*metadata[TOKENS], *added], [*metadata[TYPES], *added.values()]
    return metadata | {TOKENS: tokens, TYPES: types}


def generation(metadata):
    return json.loads(metadata_files(metadata, SOURCE)["generation_config.json"])


def chat_ids(tokenizer, folder, *texts, tools=()):
    template = ChatTemplate(tokenizer, folder, None)
    chat = Conversation([Message("user", [text]) for text in texts], tools=tools)
    return template.encode(template.render(chat), False, 10_000)


def test_a_real_tokenizer_comes_through_unchanged(real_model, tmp_path):
    folder = Checkpoint(real_model).folder
    original = Tokenizer(folder, AutoConfig.from_pretrained(folder))
    pre = "smollm" if "SmolLM" in real_model else "gpt-2"
    metadata = bpe_metadata(original.backend, pre, eos_token_id=original.end_token)
    metadata[TEMPLATE] = original.pretrained.chat_template
    # transformers has a class of its own for this model type, with other rules.
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    tokenizer = load_tokenizer(metadata, tmp_path)

    for text in varied_texts(200, ["<|im_start|>", "<|endoftext|>"]):
        ids = original.encode(text, "prompt")
        assert tokenizer.encode(text, "prompt") == ids
        assert tokenizer.decode(ids) == original.decode(ids)
    assert (tokenizer.size, tokenizer.special) == (original.size, original.special)
    assert tokenizer.plain_vocabulary() == original.plain_vocabulary()
    if metadata[TEMPLATE]:
        texts = [*SAMPLES, "<|im_end|>"]
        assert chat_ids(tokenizer, tmp_path, *texts) == chat_ids(original, folder, *texts)


@pytest.mark.parametrize("space_first", [True, False])
def test_scores_give_the_ids_of_the_sentencepiece_library(space_first, tmp_path):
    model, metadata = train_pieces(space_first)
    tokenizer = load_tokenizer(metadata, tmp_path)
    for text in varied_texts(500):
        assert tokenizer.encode(text, "prompt") == model.encode(text, add_bos=True), text
        assert tokenizer.decode(model.encode(text)) == text


def test_without_real_scores_the_ids_rank_the_merges(tmp_path):
    model, metadata = train_pieces()
    tokenizer = load_tokenizer(metadata | ggml(scores=[-1000.0] * 900), tmp_path)
    for text in SAMPLES:
        assert tokenizer.encode(text, "prompt", False) == model.encode(text)


def test_gemma_4_merges_characters_and_always_starts_with_bos(tmp_path):
    tokens = ["<eos>", "<bos>", "<|channel>", "<0xC3>", "<0xA9>", "a", "▁", "\n", "▁a", "\n\n"]
    types = [CONTROL, CONTROL, USER_DEFINED, BYTE, BYTE, *[NORMAL] * 5]
    metadata = ggml(model="gemma4", tokens=tokens, token_type=types, merges=["▁ a", "\n \n"])
    tokenizer = load_tokenizer(metadata | ggml(bos_token_id=1, add_bos_token=False), tmp_path)
    assert tokenizer.encode(text := "a a\n\n<|channel>é", "prompt") == [1, 5, 8, 9, 2, 3, 4]
    assert tokenizer.decode([5, 8, 9, 2, 3, 4]) == text
    assert tokenizer.special == {0, 1, 2}


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "He|'|S| getX| 12345|.|\n| 水a"),
        ("default", "He|'|S| getX| |123|45|.|\n| 水a"),
        ("smollm", "He|'|S| getX| |1|2|3|4|5|.|\n| 水a"),
        ("llama-bpe", "He|'S| getX| |123|45|.\n| 水a"),
        ("qwen2", "He|'S| getX| |1|2|3|4|5|.\n| 水a"),
        ("gpt-4o", "He'S| get|X| |123|45|.\n| 水a"),
        ("tekken", "He|'S| get|X| |1|2|3|4|5|.\n| 水a"),
        ("deepseek-v3", "He|'S| getX| |123|45|.\n| |水|a"),
        ("kimi-k2", "He'S| getX| |123|45|.\n| |水|a"),
    ],
)
def test_the_named_pre_tokenizer_cuts_the_words(pre, words, bpe, tmp_path):
    backend = load_tokenizer(bpe | ggml(pre=pre), tmp_path).backend
    cut = backend.pre_tokenizer.pre_tokenize_str(text := words.replace("|", ""))
    assert "|".join(text[start:end] for _, (start, end) in cut) == words


def test_no_pre_tokenizer_loses_text(bpe):
    for pre in PRE_TOKENIZERS:
        written = metadata_files(bpe | ggml(pre=pre), SOURCE)["tokenizer.json"]
        backend = tokenizers.Tokenizer.from_buffer(written)
        assert backend.decode(backend.encode(text := "".join(SAMPLES)).ids) == text, pre


@pytest.mark.parametrize(("pre", "whole"), [("llama-bpe", True), ("glm4", True), ("dbrx", False)])
def test_some_models_take_a_word_whole_that_no_merge_makes(pre, whole, bpe, tmp_path):
    tokenizer = load_tokenizer(with_tokens(bpe, {"sluice": NORMAL}) | ggml(pre=pre), tmp_path)
    assert (tokenizer.encode("sluice", "prompt", False) == [400]) == whole


@pytest.mark.parametrize(
    ("values", "opening"),
    [
        ({}, []),
        ({"add_bos_token": True, "add_eos_token": True}, [0]),
        ({"pre": "llama-bpe"}, [0]),
        ({"pre": "llama-bpe", "add_bos_token": False}, []),
    ],
)
@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_prompts_and_chats_start_with_one_bos_if_the_file_asks(
    values, opening, start, bpe, tmp_path
):
    tokenizer = load_tokenizer(bpe | ggml(**values) | {TEMPLATE: start + TURNS}, tmp_path)
    letter = bpe[TOKENS].index("a")
    assert tokenizer.encode("a", "prompt") == [*opening, letter]
    assert chat_ids(tokenizer, tmp_path, "a") == [*([0] if start else opening), letter, 1]


@pytest.mark.parametrize("kind", ["bpe", "pieces"])
def test_token_types_decide_what_is_matched_shown_and_protected(kind, request, tmp_path):
    metadata = request.getfixturevalue(kind)
    first = len(metadata[TOKENS])
    added = {"<|role|>": CONTROL, "[PAD1]": UNUSED, "<think>": USER_DEFINED, "<unused7>": CONTROL}
    # A merge of these two would spell a control token.
    added |= {"<|role": NORMAL, "|>": NORMAL, "[PAD6]": UNUSED, "": NORMAL}
    metadata = with_tokens(metadata, added) | {TEMPLATE: "<|role|>{{ messages[0].content }}"}
    if kind == "pieces":
        metadata |= ggml(scores=metadata["tokenizer.ggml.scores"] + [0.0] * len(added))
    else:
        metadata |= ggml(merges=[*metadata["tokenizer.ggml.merges"], "<|role |>"])
    tokenizer = load_tokenizer(metadata, tmp_path)

    assert tokenizer.size == first + 6
    assert tokenizer.encode("<|role|><think>", "prompt", False) == [first, first + 2]
    assert first + 1 not in tokenizer.encode("[PAD1]", "prompt")
    assert tokenizer.decode(range(first, first + 4), tokenizer.special) == "<think><unused7>"
    assert chat_ids(tokenizer, tmp_path, "<|role|>").count(first) == 1
    assert ["<|role", "|>"] not in json.loads(tokenizer.backend.to_str())["model"]["merges"]

    grammars = Grammars(tokenizer, {tokenizer.end_token})
    assert grammars.special_token("<|role|>") == first
    [matcher] = grammars.matchers("start: /[^a]+/", "grammar", 1, lambda: None)
    allowed = int.from_bytes(matcher.allowed, "little")
    ids = [first, first + 1, metadata[TOKENS].index("a"), metadata[TOKENS].index("e")]
    assert [allowed >> token & 1 for token in ids] == [0, 0, 0, 1]


def test_phi_3_drops_the_whitespace_after_its_tokens(pieces, tmp_path):
    metadata = pieces | {"general.name": "Phi3"}
    tokenizer = load_tokenizer(metadata, tmp_path)
    assert tokenizer.encode("</s> \n a", "prompt") == tokenizer.encode("</s>a", "prompt")
    assert tokenizer.encode("<s> \n a", "prompt") != tokenizer.encode("<s>a", "prompt")


def test_an_ordinary_token_that_is_named_stays_ordinary(bpe, tmp_path):
    comma = bpe[TOKENS].index(",")
    tokenizer = load_tokenizer(bpe | ggml(bos_token_id=comma, padding_token_id=comma), tmp_path)
    assert tokenizer.special == {0, 1}


@pytest.mark.parametrize(
    ("added", "ids", "ends"),
    [
        ("<|user|> <|tool|> <|system|>", {"eot_token_id": 400, "eom_token_id": 401}, [400, 401]),
        ("<|im_start|> <|im_end|> <|end|> </s> <|fim_pad|>", {}, [401, 402, 403, 404]),
        ("<|end|> <|return|> <|call|>", {"eot_token_id": 400}, [401, 402]),
        ("</s> <start_of_turn> <end_of_turn>", {}, [402]),
        ("<|user|>", {"eot_token_id": 999, "eom_token_id": 2**32 - 1}, []),
    ],
)
def test_end_tokens_are_declared_or_known_by_their_text(added, ids, ends, bpe, tmp_path):
    metadata = with_tokens(bpe, dict.fromkeys(added.split(), NORMAL)) | ggml(**ids)
    assert generation(metadata) == {"eos_token_id": [1, *ends]}
    assert load_tokenizer(metadata, tmp_path).special == {0, 1, *ends}


def test_sampling_defaults_lose_their_float32_noise(bpe):
    given = {"temp": 0.6000000238418579, "top_k": 20, "penalty_repeat": 1.0499999523162842}
    metadata = bpe | {f"general.sampling.{key}": value for key, value in given.items()}
    expected = {"eos_token_id": [1], "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
    assert generation(metadata) == expected


def test_a_named_template_is_used_for_tools(bpe, tmp_path):
    for_tools = "{{ (tools or []) | tojson }}<tool_call></tool_call>" + TURNS
    metadata = bpe | {TEMPLATE: TURNS, f"{TEMPLATE}.tool_use": for_tools}
    tokenizer = load_tokenizer(metadata | {f"{TEMPLATE}s": ["tool_use"]}, tmp_path)
    assert tokenizer.decode(chat_ids(tokenizer, tmp_path, "a")) == "a<|stop|>"
    text = tokenizer.decode(chat_ids(tokenizer, tmp_path, "a", tools=[Tool("gauge")]))
    assert text.endswith('"gauge"}}]<tool_call></tool_call>a<|stop|>')

    del metadata[TEMPLATE]
    tokenizer = load_tokenizer(metadata, tmp_path)
    assert "</tool_call>a" in tokenizer.decode(chat_ids(tokenizer, tmp_path, "a"))


def test_a_repeated_merge_keeps_its_first_rank_and_a_stray_one_is_ignored(tmp_path):
    merges = ["a b", "b c", "a b", "c d"]
    metadata = ggml(model="gpt2", tokens=["a", "b", "c", "ab", "bc"], merges=merges)
    assert load_tokenizer(metadata, tmp_path).encode("abc", "prompt") == [3, 2]


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        ("bpe", {"model": "t5"}, "model is 't5'; gpt2, llama and gemma4 are supported"),
        ("bpe", {"model": None}, "model is missing"),
        ("bpe", {"pre": "new\x1b"}, r"pre is 'new\\x1b', which is not .*safetensors.* qwen2"),
        ("bpe", {"tokens": "abc"}, "tokens is 'abc', not an array"),
        ("bpe", {"tokens": ["a", 7]}, "tokens has 7 at index 1, not text"),
        ("bpe", {"tokens": ["a", "\udcff"]}, "tokens has .* at index 1, not valid UTF-8"),
        ("bpe", {"tokens": ["a", "b", "a"]}, "tokens has 'a' twice, as ids 0 and 2"),
        ("bpe", {"token_type": [1]}, "token_type has 1 entries for 400 tokens"),
        ("bpe", {"eos_token_id": 400}, "eos_token_id is 400, but there are 400 tokens"),
        ("bpe", {"add_bos_token": "yes"}, "add_bos_token is 'yes', not true or false"),
        ("bpe", {"merges": None}, "merges is missing"),
        ("bpe", {"merges": ["a b", "ab"]}, "merges has 'ab' at index 1, not two tokens"),
        ("bpe", {"merges": ["no such"]}, "merges does not fit tokenizer.ggml.tokens"),
        ("pieces", {"tokens": []}, "tokens has no tokens"),
        ("pieces", {"scores": [0.0]}, "scores has 1 entries for 900 tokens"),
        ("pieces", {"scores": [float("nan")] * 900}, "scores has a NaN"),
        ("pieces", {"tokens": [*"abc", "d" * 10**6]}, "tokens has a token of 1000000 characters"),
    ],
)
def test_bad_metadata_is_refused_by_key_and_file(kind, values, message, request):
    metadata = request.getfixturevalue(kind) | ggml(**values)
    if kind == "pieces" and values.get("tokens"):
        del metadata[TYPES]
    with pytest.raises(StartupError, match=f"^{SOURCE}: tokenizer.ggml.{message}"):
        metadata_files(metadata, SOURCE)


def test_damaged_metadata_is_refused_or_gives_a_working_tokenizer(bpe, pieces, tmp_path):
    rng = random.Random(0)
    junk = [None, True, -1, 0, 1, 3, 4, 5, 300, 2**64, 0.5, float("inf"), float("nan"), b"\xff"]
    junk += ["", " ", "a", "a b", "\udc80", "\0", "</s>", "<0xZZ>", "llama", "gemma4", [], [[]]]
    names = ["bos", "eos", "eot", "unknown", "padding", "fim_pad"]
    optional = [f"tokenizer.ggml.{name}_token_id" for name in names]
    optional += ["tokenizer.ggml.add_bos_token", "general.name", "general.sampling.temp"]
    optional += [TEMPLATE, f"{TEMPLATE}.rag"]
    refusals = []
    for attempt in range(400):
        metadata = dict(rng.choice([bpe, pieces]))
        for key in rng.sample([*metadata, *metadata, *optional], rng.randint(1, 2)):
            if isinstance(items := metadata.get(key), list) and items and rng.random() < 0.8:
                at = rng.choice([0, 1, 2, -1, rng.randrange(len(items))]) % len(items)
                put = rng.choice([[], [rng.choice(items)], [rng.choice(junk)], [rng.choice(junk)]])
                metadata[key] = [*items[:at], *put, *items[at + 1 :]]
            else:
                metadata[key] = rng.choice(junk)
        try:
            tokenizer = load_tokenizer(metadata, tmp_path / str(attempt))
        except StartupError as error:
            refusals.append(str(error))
            continue
        ids = tokenizer.encode("".join(SAMPLES), "prompt")
        assert max(ids) < tokenizer.size <= len(metadata[TOKENS])
        assert tokenizer.decode(ids)
    assert 50 < len(refusals) < 350
    for message in refusals:
        assert message.startswith((f"{SOURCE}: tokenizer.", f"{SOURCE}: general."))
        assert message.isprintable()
