import pytest
from transformers import AutoTokenizer

from tailrace import RequestError, StartupError
from tailrace.service.schemas import ContentPart, Message
from tailrace.service.tokenizer import Tokenizer
from tests.support.checkpoints import TEMPLATE, copy_of, edit_json

HELLO = [Message("user", "héllo")]


def test_a_template_that_writes_bos_gets_no_second_one(tiny):
    expected = AutoTokenizer.from_pretrained(tiny()).apply_chat_template(
        [{"role": "user", "content": "héllo"}], add_generation_prompt=True
    )["input_ids"]
    tokenizer = Tokenizer(tiny(), None)
    assert tokenizer.encode_chat(HELLO) == expected
    assert expected.count(0) == 1
    assert tokenizer.encode("x", "prompt")[0] == 0


def test_text_parts_give_the_same_tokens_as_the_plain_string(tiny):
    parts = [ContentPart("text", "hé"), ContentPart("text", "llo")]
    tokenizer = Tokenizer(tiny(), None)
    assert tokenizer.encode_chat([Message("user", parts)]) == tokenizer.encode_chat(HELLO)


def test_the_template_is_found_in_either_file_or_is_asked_for(tiny, tmp_path):
    (copy_of(tiny(), tmp_path) / "chat_template.jinja").unlink()
    with pytest.raises(RequestError, match="--chat-template"):
        Tokenizer(tmp_path, None).encode_chat(HELLO)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=TEMPLATE)
    assert Tokenizer(tmp_path, None).encode_chat(HELLO) == Tokenizer(tiny(), None).encode_chat(
        HELLO
    )


def test_a_given_template_wins_as_windows_saves_it(tiny, tmp_path):
    path = tmp_path / "mön modèle.jinja"
    path.write_bytes("\ufeffQ:\r\n{{ messages[0].content }}\r\n".encode())
    tokenizer = Tokenizer(tiny(), str(path))
    assert tokenizer.decode(tokenizer.encode_chat(HELLO)) == "Q:\nhéllo"


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"\n{% if %}", "line 2"), (b"hello", "not a chat template"), (b"\xff\xfe", "not UTF-8")],
)
def test_a_broken_template_is_refused_at_start(tiny, tmp_path, content, words):
    (path := tmp_path / "template").write_bytes(content)
    with pytest.raises(StartupError, match=f"{path}.*{words}"):
        Tokenizer(tiny(), str(path))


def test_a_templates_own_refusal_reaches_the_client(tiny, tmp_path):
    (path := tmp_path / "template").write_text("{{ raise_exception('roles must alternate') }}")
    with pytest.raises(RequestError, match="roles must alternate"):
        Tokenizer(tiny(), str(path)).encode_chat(HELLO)


def test_truncation_saved_with_the_tokenizer_never_cuts_a_prompt(tiny, tmp_path):
    cut = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json(copy_of(tiny(), tmp_path) / "tokenizer.json", truncation=cut)
    assert len(Tokenizer(tmp_path, None).encode("x" * 50, "prompt")) == 51


def test_a_broken_or_missing_tokenizer_is_named(tiny, tmp_path):
    (path := copy_of(tiny(), tmp_path) / "tokenizer.json").write_text("{")
    with pytest.raises(StartupError, match="tokenizer files"):
        Tokenizer(tmp_path, None)
    path.unlink()
    with pytest.raises(StartupError, match=r"tokenizer\.json is missing"):
        Tokenizer(tmp_path, None)
