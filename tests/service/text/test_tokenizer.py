import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from tailrace import StartupError
from tailrace.service.text.tokenizer import Tokenizer, TooManyTokensError
from tests.support.checkpoints import copy_of, edit_json

TEXT = "né 🌊 \ufffd!"


@pytest.fixture
def sentencepiece(tmp_path):
    pieces = ["▁", "a", "▁a", "n", "!", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Backend(
        models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    backend.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    return tmp_path


def test_tokens_bytes_join_to_the_text(tiny, sentencepiece):
    for tokenizer in (Tokenizer(tiny()), Tokenizer(sentencepiece)):
        tokens = tokenizer.encode(f" a{TEXT}", "prompt", add_special_tokens=False)
        assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == f" a{TEXT}"


def test_a_long_text_is_refused_from_its_beginning(tiny):
    with pytest.raises(TooManyTokensError) as raised:
        Tokenizer(tiny()).encode("x" * 5_000_000, "prompt", most=100)
    assert 100 < raised.value.least < 5000


def test_a_long_text_of_few_tokens_is_read_whole(tiny):
    tokenizer = Tokenizer(tiny())
    tokenizer.backend.add_tokens(["=" * 60])
    assert len(tokenizer.encode("=" * 60 * 99, "prompt", most=100)) == 100


def test_truncation_saved_with_the_tokenizer_never_cuts_a_prompt(tiny, tmp_path):
    cut = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json(copy_of(tiny(), tmp_path) / "tokenizer.json", truncation=cut)
    assert len(Tokenizer(tmp_path).encode("x" * 50, "prompt")) == 51


def test_a_broken_or_missing_tokenizer_is_named(tiny, tmp_path):
    (path := copy_of(tiny(), tmp_path) / "tokenizer.json").write_text("{")
    with pytest.raises(StartupError, match=f"{path} can't be read as JSON"):
        Tokenizer(tmp_path)
    path.unlink()
    with pytest.raises(StartupError, match=r"tokenizer\.json is missing"):
        Tokenizer(tmp_path)
