"""Tokenizers in their makers' own formats give the ids of their makers' libraries."""

import base64
import json
from importlib import resources

import pytest
import tiktoken
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.base import SpecialTokens
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tailrace import StartupError
from tailrace.service.openai.messages import conversation_of
from tailrace.service.openai.requests import ChatRequest, parse
from tailrace.service.text import vocabularies
from tailrace.service.text.chat_template import ChatTemplate
from tailrace.service.text.tokenizer import Tokenizer
from tailrace.service.text.turn_ends import with_turn_ends
from tests.support.checkpoints import byte_tokenizer
from tests.support.tools import HARMONY_TEMPLATE, MADE, template

SIZE = 4000
TEXTS = ["He's in theRoom, THEY'LL say\r\n\n  12345", "的 in中国the人 é🌊", " [INST] a\t\t\nb  "]


@pytest.fixture(scope="module")
def tekken():
    """The start of the vocabulary that mistral-common ships."""
    whole = json.loads((resources.files("mistral_common") / "data/tekken_240911.json").read_bytes())
    return {"config": whole["config"], "vocab": whole["vocab"][:SIZE]}


def save_tekken(folder, tekken, version):
    names = dict.fromkeys(token.value for token in SpecialTokens)
    names = [name for name in names if version == "v13" or "THINK" not in name]
    special = [{"rank": n, "token_str": text, "is_control": True} for n, text in enumerate(names)]
    sizes = {"default_vocab_size": SIZE + 100, "default_num_special_tokens": 100}
    config = tekken["config"] | sizes | {"version": version, "num_vocab_tokens": SIZE}
    path = folder / "tekken.json"
    path.write_text(json.dumps(tekken | {"config": config, "special_tokens": special}))
    return MistralTokenizer.from_file(path)


@pytest.mark.parametrize(
    ("version", "name"), [("v3", "mistral-list"), ("v11", "mistral"), ("v13", "mistral")]
)
def test_a_folder_with_only_tekken_gives_mistrals_own_ids(tekken, tmp_path, version, name):
    oracle, tokenizer = save_tekken(tmp_path, tekken, version), Tokenizer(tmp_path)
    for text in TEXTS[:2]:
        expected = oracle.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False)
        assert tokenizer.encode(text, "prompt") == expected

    chat = ChatTemplate(tokenizer, tmp_path, None)
    assert chat.tool_format.name == name
    calls = [
        {"id": f"{n}bcdefghi", "type": "function", "function": {"name": tool, "arguments": given}}
        for n, (tool, given) in enumerate(MADE)
    ]
    thought = {"reasoning_content": "Hm."} if version == "v13" else {}
    messages = [
        {"role": "system", "content": TEXTS[0]},
        {"role": "user", "content": TEXTS[2].strip()},
        {"role": "assistant", "tool_calls": calls, **thought},
        *({"role": "tool", "tool_call_id": call["id"], "content": "dry"} for call in calls),
    ]
    function = {"name": "time", "description": "Now.", "parameters": {"type": "object"}}
    body = {"messages": messages, "tools": [{"type": "function", "function": function}]}
    rendered = chat.render(conversation_of(parse(body, ChatRequest)))
    expected = oracle.encode_chat_completion(ChatCompletionRequest.from_openai(**body)).tokens
    assert chat.encode(rendered, False, 9999) == expected


def save_kimi(folder, tekken, middle="<|im_middle|>"):
    lines = (f"{token['token_bytes']} {token['rank']}\n" for token in tekken["vocab"])
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {SIZE: "[BOS]", SIZE + 1: "[EOS]", SIZE + 7: middle, SIZE + 9: "<|tool_call_end|>"}
    settings = {
        "added_tokens_decoder": {
            number: {"content": text, "special": "tool" not in text}
            for number, text in added.items()
        },
        "auto_map": {"AutoTokenizer": ["its_code.TikTokenTokenizer", None]},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "its_code.py").write_text("raise SystemExit")
    return {text: number for number, text in added.items()}


def test_kimis_vocabulary_gives_tiktokens_ids_without_its_code(tekken, tmp_path):
    added, tokenizer = save_kimi(tmp_path, tekken), Tokenizer(tmp_path)
    ranks = {base64.b64decode(token["token_bytes"]): token["rank"] for token in tekken["vocab"]}
    pattern = "|".join(vocabularies._KIMI_WORDS)
    oracle = tiktoken.Encoding("kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens=added)
    for text in (*TEXTS, " ".join(added)):
        ids = tokenizer.encode(text, "prompt")
        assert (ids, tokenizer.decode(ids)) == (oracle.encode(text, allowed_special="all"), text)
    assert tokenizer.end_token == added["[EOS]"]
    assert [added[text] in tokenizer.special for text in added] == [True, True, True, False]


def test_another_makers_tiktoken_file_is_refused(tekken, tmp_path):
    save_kimi(tmp_path, tekken, middle="<|other|>")
    with pytest.raises(StartupError, match=r"only Kimi's tiktoken\.model can be read"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("source", "declared", "ends"),
    [
        (template().replace("</s>", "\n<|end|>"), ["</s>"], ["</s>", "<|end|>"]),
        (template(call="<|tool_call>"), [], ["</s>", "<|tool_response>"]),
        (HARMONY_TEMPLATE, ["<|end|>"], ["<|call|>", "<|return|>"]),
        ("{{ raise_exception('no') }}", ["</s>"], ["</s>"]),
    ],
    ids=["phi", "gemma4", "harmony", "none"],
)
def test_the_template_shows_which_tokens_end_a_turn(tmp_path, source, declared, ends):
    pretrained = byte_tokenizer()
    texts = ["<|end|>", "<|call|>", "<|return|>", "<|tool_response>"]
    pretrained.add_tokens(texts, special_tokens=True)
    pretrained.chat_template = source
    pretrained.save_pretrained(tmp_path)
    declared, ends = (frozenset(pretrained.convert_tokens_to_ids(t)) for t in (declared, ends))
    assert with_turn_ends(declared, Tokenizer(tmp_path)) == ends
