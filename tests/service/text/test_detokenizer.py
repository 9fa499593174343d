from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from tailrace.service.text.detokenizer import Detokenizer, FixedTexts, StopFilter
from tailrace.service.text.tokenizer import Tokenizer as OurTokenizer
from tests.support.checkpoints import VOCAB, byte_tokenizer

BYTES = byte_tokenizer().backend_tokenizer


def pieces(decode, tokens, context=(), fixed=None):
    detokenizer = Detokenizer(decode, context, fixed)
    return [*map(detokenizer.add, tokens), detokenizer.rest()]


def encode(text):
    return BYTES.encode(text, add_special_tokens=False).ids


def test_a_character_that_spans_tokens_arrives_whole_wherever_the_reply_is_cut():
    tokens = encode("né 🌊水!")
    assert [p for p in pieces(BYTES.decode, tokens) if p] == list("né 🌊水!")
    for cut in range(len(tokens)):
        assert "".join(pieces(BYTES.decode, tokens[:cut])) == BYTES.decode(tokens[:cut])


@given(st.text(max_size=6), st.lists(st.integers(0, VOCAB - 1), max_size=60))
def test_pieces_join_to_the_tokenizers_own_decoding(prompt, tokens):
    assert "".join(pieces(BYTES.decode, tokens, encode(prompt))) == BYTES.decode(tokens)


@pytest.fixture(scope="module")
def ours(tiny):
    return OurTokenizer(tiny())


@given(st.text(max_size=6), st.lists(st.integers(0, VOCAB - 1), max_size=60), st.booleans())
def test_fixed_texts_change_no_piece(ours, prompt, tokens, hides):
    decode = partial(ours.decode, hidden=ours.special if hides else frozenset())
    fixed = FixedTexts(ours)
    assert fixed[encode("a")[0]] == "a"
    assert pieces(decode, tokens, encode(prompt), fixed) == pieces(decode, tokens, encode(prompt))


def test_a_continuation_keeps_the_space_that_sentencepiece_drops_at_the_start():
    vocabulary = ["▁Hello", "▁world", "<0xC3>", "<0xA9>", "</s>"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(vocabulary)}, []))
    tokenizer.add_special_tokens(["</s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    assert "".join(pieces(tokenizer.decode, [1, 2, 3, 2, 3, 4, 1], [0])) == " worldéé world"
    fixed = FixedTexts(SimpleNamespace(backend=tokenizer))
    assert "".join(pieces(tokenizer.decode, [0, 1], fixed=fixed)) == "Hello world"


def test_endless_broken_bytes_are_not_held_for_ever():
    assert any(pieces(BYTES.decode, encode("é")[1:] * 200)[:-1])


def filtered(stops, parts):
    stop_filter, sent = StopFilter(stops), []
    for index, part in enumerate(parts, 1):
        sent.append(stop_filter.add(part, final=index == len(parts)))
        if stop_filter.stopped:
            break
    return sent, stop_filter.stopped is not None


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (["a E", "N", "D b"], (["a ", "", ""], True)),
        (["a E", "N", "E", "x"], (["a ", "", "EN", "Ex"], False)),
        (["a E", "N"], (["a ", "EN"], False)),
    ],
)
def test_only_what_may_be_a_stop_string_is_held_back(parts, expected):
    assert filtered(["END"], parts) == expected


@given(
    st.lists(st.text("ab", min_size=1, max_size=4), max_size=3),
    st.lists(st.text("abc", max_size=4), min_size=1),
)
def test_the_result_does_not_depend_on_how_the_text_is_split(stops, parts):
    text = "".join(parts)
    ends = (
        (end, end - len(s)) for end in range(len(text) + 1) for s in stops if text[:end].endswith(s)
    )
    first = min(ends, default=None)
    sent, stopped = filtered(stops, parts)
    assert ("".join(sent), stopped) == (text[: first[1]] if first else text, bool(first))
