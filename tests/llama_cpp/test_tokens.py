"""A GGUF file's tokenizer against llama.cpp's.

LLAMA_CPP is a checkout of llama.cpp, and LLAMA_BIN the folder with its llama-tokenize.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import gguf
import pytest

from tailrace.engine.loading.gguf.header import Header
from tailrace.engine.loading.gguf.pre_tokenizers import PRE_TOKENIZERS
from tests.support.gguf_vocabularies import (
    CONTROL,
    NORMAL,
    USER_DEFINED,
    bpe_metadata,
    ggml,
    load_tokenizer,
    trained_bpe,
    varied_texts,
)

CHECKOUT, PROGRAMS = os.environ.get("LLAMA_CPP"), os.environ.get("LLAMA_BIN")
pytestmark = pytest.mark.skipif(
    not (CHECKOUT and PROGRAMS),
    reason="set LLAMA_CPP to a checkout of llama.cpp, and LLAMA_BIN to its built programs",
)
WITH_EXPECTED_IDS = [
    *("llama-spm", "phi-3", "gemma-4", "llama-bpe", "qwen2", "qwen35", "gpt-2", "mpt", "falcon"),
    *("refact", "starcoder", "command-r", "deepseek-llm", "deepseek-coder"),
]


def published(name):
    """The path and the metadata of one of the vocabularies in llama.cpp's repository."""
    path = Path(CHECKOUT, "models", f"ggml-vocab-{name}.gguf")
    data = path.read_bytes()
    return path, Header(path, len(data), lambda at, size: bytearray(data[at : at + size])).metadata


def write(metadata, path):
    writer = gguf.GGUFWriter(path, "llama")
    adders = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32}
    for key, value in metadata.items():
        adders.get(type(value), writer.add_array)(key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def assert_agrees(tokenizer, path, texts, folder):
    """Compares ids and end tokens. One run takes all texts, with a control token between them."""
    separator = min(tokenizer.special)
    spelling = tokenizer.backend.id_to_token(separator)
    prompt = "".join(text.replace(spelling, "") + spelling for text in texts)
    (folder / "prompt").write_bytes(prompt.encode())
    command = [Path(PROGRAMS, "llama-tokenize"), "-m", path, "-f", folder / "prompt"]
    done = subprocess.run([*command, "--ids", "--no-escape", "-v"], capture_output=True, check=True)

    def by_text(ids):
        parts = [[]]
        for token in ids:
            if token == separator:
                parts.append([])
            else:
                parts[-1].append(tokenizer.backend.id_to_token(token))
        return parts

    ours, theirs = tokenizer.encode(prompt, "prompt"), json.loads(done.stdout.splitlines()[-1])
    pairs = zip(by_text(ours), by_text(theirs), strict=True)
    assert sorted((p for p in pairs if p[0] != p[1]), key=lambda p: len(p[0]))[:3] == []
    ends = json.loads((folder / "generation_config.json").read_bytes())["eos_token_id"]
    return set(ends), {int(token) for token in re.findall(rb"EOG token += (\d+)", done.stderr)}


def texts_for(tokenizer):
    added = tokenizer.backend.get_added_tokens_decoder()
    return varied_texts(500, [added[token].content for token in sorted(added)[:300]])


@pytest.mark.parametrize("name", [*WITH_EXPECTED_IDS, "baichuan", "aquila", "gpt-neox"])
def test_published_vocabularies_give_the_same_ids_and_end_tokens(name, tmp_path):
    path, metadata = published(name)
    tokenizer = load_tokenizer(metadata, tmp_path)
    texts = texts_for(tokenizer)
    if (
        name == "phi-3"
    ):  # After its tokens llama.cpp strips only ASCII whitespace; Phi-3 strips all.
        texts = [re.sub(r"[^\S\t-\r ]", "", text) for text in texts]
    ours, theirs = assert_agrees(tokenizer, path, texts, tmp_path)
    if "tokenizer.ggml.eos_token_id" not in metadata:
        theirs -= {11}  # llama.cpp's default, which is Falcon's EOS.
    assert ours == theirs
    if name in WITH_EXPECTED_IDS:
        between = "\n__ggml_vocab_test__\n"
        inputs = Path(f"{path}.inp").read_bytes().decode().removesuffix(between).split(between)
        lines = Path(f"{path}.out").read_text().splitlines()
        for text, line in zip(inputs, lines, strict=True):
            assert tokenizer.encode(text, "prompt", False) == [*map(int, line.split())], text


@pytest.fixture(scope="module")
def across_words():
    metadata = bpe_metadata(trained_bpe(varied_texts(500), 5000), "", bos_token_id=0)
    del metadata["tokenizer.ggml.merges"][::15]  # Some words are now reached only whole.
    return metadata | ggml(eos_token_id=1)


@pytest.mark.parametrize("pre", sorted(PRE_TOKENIZERS))
def test_every_pre_tokenizer_cuts_text_in_the_same_places(pre, across_words, tmp_path):
    metadata = across_words | ggml(pre=pre)
    path = write(metadata, tmp_path / "vocabulary.gguf")
    assert_agrees(load_tokenizer(metadata, tmp_path), path, varied_texts(500), tmp_path)


def test_sentencepiece_as_gemma_3_has_it(tmp_path):
    """Gemma 4's tokens with scores, no space in front, and runs of whitespace as added tokens."""
    metadata = published("gemma-4")[1]
    tokens, types = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    for token, text in enumerate(tokens):
        if types[token] == NORMAL and re.fullmatch(r"\u2581{2,}|\n+|\t+|</?(table|b|s)>", text):
            tokens[token], types[token] = text.replace("\u2581", " "), USER_DEFINED
    tokens[tokens.index("<|tool_response>")] = "<start_of_turn>"
    scores = [-float(token) for token in range(len(tokens))]
    metadata = ggml(model="llama", tokens=tokens, token_type=types, scores=scores)
    metadata |= ggml(add_space_prefix=False, bos_token_id=2, eos_token_id=1, unknown_token_id=3)
    path = write(metadata, tmp_path / "vocabulary.gguf")
    tokenizer = load_tokenizer(metadata, tmp_path)
    assert_agrees(tokenizer, path, texts_for(tokenizer), tmp_path)


@pytest.mark.parametrize(
    "controls",
    [
        "<|return|> <|call|> <|end|> <|start|> <|endoftext|>",
        "<|end|> <|eot_id|> <|eom_id|> <|eot|> <|eom|> <|end_of_text|> </s> [e~[",
        "[EOS] [EOT] [PAD] <|im_end|> <|im_middle|> <|file_sep|> <|repo_name|> <end_of_turn>",
    ],
)
def test_end_tokens_are_known_by_the_same_texts(controls, across_words, tmp_path):
    metadata = across_words | ggml(
        pre="gpt-2",
        tokens=across_words["tokenizer.ggml.tokens"] + controls.split(),
        token_type=across_words["tokenizer.ggml.token_type"] + [CONTROL] * len(controls.split()),
    )
    path = write(metadata, tmp_path / "vocabulary.gguf")
    ours, theirs = assert_agrees(load_tokenizer(metadata, tmp_path), path, [controls], tmp_path)
    assert ours == theirs
