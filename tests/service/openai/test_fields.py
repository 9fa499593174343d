"""Choices, batches, penalties, logprobs and the tokenizer's routes, against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import TEMPLATE, VOCAB, byte_tokenizer
from tests.support.servers import events

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": "héllo"}]
TOKENIZER = byte_tokenizer()
END = 1


def complete(server, route=TEXT, **fields):
    response = server.http.post(route, json={"seed": 3} | fields)
    assert response.status_code == 200, response.text
    return events(response)[:-1] if fields.get("stream") else response.json()


@pytest.fixture(scope="module")
def oracle(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny()).requires_grad_(False)


def test_three_choices_differ_and_repeat_and_count_the_prompt_once(server):
    fields = {"messages": MESSAGES, "n": 3, "max_tokens": 12, "ignore_eos": True}
    whole = complete(server, CHAT, **fields)
    texts = [choice["message"]["content"] for choice in whole["choices"]]
    *chunks, last = complete(
        server, CHAT, **fields, stream=True, stream_options={"include_usage": True}
    )
    streamed = [chunk["choices"][0] for chunk in chunks]
    for index, text in enumerate(texts):
        own = [choice for choice in streamed if choice["index"] == index]
        assert "".join(choice["delta"]["content"] for choice in own) == text
        assert [choice["finish_reason"] for choice in own] == [None] * 12 + ["length"]
    single = complete(server, CHAT, **fields | {"n": 1})
    assert (len(set(texts)), single["choices"][0]) == (3, whole["choices"][0])
    assert last["usage"] == whole["usage"]
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (
        single["usage"]["prompt_tokens"],
        36,
    )


@pytest.mark.parametrize("prompts", [["a", "bc", "def"], [[5], [6, 7], [8]]], ids=str)
def test_a_batch_equals_its_prompts_one_by_one(server, prompts):
    batch = complete(server, prompt=prompts, n=2)
    singles = [complete(server, prompt=prompt, n=2) for prompt in prompts]
    assert [(c["index"], c["text"]) for c in batch["choices"]] == list(
        enumerate(choice["text"] for single in singles for choice in single["choices"])
    )
    assert batch["usage"]["total_tokens"] == sum(s["usage"]["total_tokens"] for s in singles)


def test_a_repetition_penalty_gives_what_transformers_gives(server, oracle):
    def ours(**fields):
        body = {"prompt": [0, 9], "temperature": 0, "max_tokens": 40, "ignore_eos": True}
        return complete(server, **body, **fields)["choices"][0]["text"]

    ids = oracle.generate(
        torch.tensor([[0, 9]]), max_new_tokens=40, repetition_penalty=1.7, eos_token_id=VOCAB
    )
    assert ours(repetition_penalty=1.7) == TOKENIZER.decode(ids[0, 2:], skip_special_tokens=True)
    texts = [ours(), *(ours(**{f"{kind}_penalty": -2}) for kind in ("presence", "frequency"))]
    assert len({*texts, ours(repetition_penalty=1.7)}) == 4


def test_min_tokens_holds_back_end_tokens_and_stop_strings(server):
    def ended(**fields):
        reply = complete(server, prompt="a", max_tokens=40, **fields)
        return reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]

    letter = TOKENIZER.convert_tokens_to_ids("x")
    assert ended(logit_bias={END: 100}) == (1, "stop")
    assert ended(logit_bias={END: 100}, min_tokens=40) == (40, "length")
    assert ended(logit_bias={letter: 100}, stop="x", min_tokens=5) == (6, "stop")
    assert ended(logit_bias={letter: 100}, stop="xxx", min_tokens=5) == (6, "stop")
    assert ended(max_completion_tokens=3, ignore_eos=True) == (3, "length")
    by_id = {"logit_bias": {letter: 100}, "stop_token_ids": [letter], "ignore_eos": True}
    assert (ended(**by_id), ended(**by_id, min_tokens=7)) == ((1, "stop"), (8, "stop"))


def test_a_stop_string_may_be_a_special_token(server):
    reply = complete(server, prompt="a", logit_bias={2: 100}, stop="<|turn|>")
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("", 1)


def test_echoed_logprobs_match_transformers_cold_and_warm(server, oracle):
    prompt = [(7 * i * i + 11) % VOCAB for i in range(100)]
    body = {
        "prompt": prompt,
        "echo": True,
        "logprobs": 1,
        "max_tokens": 1,
        "logit_bias": {END: 100},
    }
    cold, warm = (complete(server, **body)["choices"][0]["logprobs"] for _ in range(2))
    exact = oracle(torch.tensor([prompt])).logits[0].log_softmax(1)
    assert cold == warm
    assert {len(values) for values in cold.values()} == {101}
    assert (cold["token_logprobs"][0], cold["top_logprobs"][0], cold["tokens"][-1]) == (
        None,
        None,
        "</s>",
    )
    expected = exact[range(100), [*prompt[1:], END]].tolist()
    assert cold["token_logprobs"][1:] == pytest.approx(expected, abs=5e-3)
    best = [max(top.values()) for top in cold["top_logprobs"][1:]]
    assert best == pytest.approx(exact.amax(1).tolist(), abs=5e-3)


def test_a_greedy_token_equals_the_largest_of_its_top_exactly(server):
    scores = complete(server, prompt="a", temperature=0, logprobs=2)["choices"][0]["logprobs"]
    assert scores["token_logprobs"] == [max(top.values()) for top in scores["top_logprobs"]]
    assert {len(top) for top in scores["top_logprobs"]} == {2}


def test_zero_tokens_scores_the_prompt_and_offsets_point_into_the_text(server):
    reply = complete(server, prompt="a é</s>b", echo=True, logprobs=0, max_tokens=0)
    (choice,) = reply["choices"]
    assert (choice["text"], reply["usage"]["completion_tokens"]) == ("a é</s>b", 0)
    assert choice["logprobs"]["tokens"] == [
        "<s>",
        "a",
        " ",
        r"bytes:\xc3",
        r"bytes:\xa9",
        "</s>",
        "b",
    ]
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2, 2, 3, 7]
    body = {"prompt": "ab", "echo": True, "logprobs": 0, "regex": "xyz"}
    (whole,) = complete(server, **body)["choices"]
    assert (whole["text"], whole["logprobs"]["text_offset"]) == ("abxyz", [0, 0, 1, 2, 3, 4, 5])
    assert [c["choices"][0]["text"] for c in complete(server, **body, stream=True)] == [
        "abx",
        "y",
        "z",
        "",
    ]


def test_a_chats_logprobs_are_raw_and_spell_its_bytes(server, oracle):
    fields = {"model": "tiny", "messages": MESSAGES, "temperature": 0.3, "frequency_penalty": 2}
    fields |= {"logprobs": True, "top_logprobs": 3, "extra_body": {"regex": "né🌊"}}
    *entries, _ = server.openai.chat.completions.create(**fields).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "né🌊"
    prompt = TOKENIZER.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    reply = TOKENIZER.encode("né🌊", add_special_tokens=False)
    exact = oracle(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    for entry, token, row in zip(entries, reply, exact, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=5e-3)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(
            row.topk(3).values.tolist(), abs=5e-3
        )
    assert complete(server, CHAT, messages=MESSAGES, max_tokens=1)["choices"][0]["logprobs"] is None


def test_prompt_logprobs_list_each_token_with_its_rank(server, oracle):
    prompt = TOKENIZER.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    entries = complete(server, CHAT, messages=MESSAGES, max_tokens=1, n=2, prompt_logprobs=2)[
        "prompt_logprobs"
    ]
    assert (
        entries
        == complete(server, prompt=prompt, prompt_logprobs=2)["choices"][0]["prompt_logprobs"]
    )
    assert entries[0] is None
    for entry, token, row in zip(
        entries[1:], prompt[1:], oracle(torch.tensor([prompt])).logits[0], strict=False
    ):
        assert set(map(int, entry)) == {token, *row.topk(2).indices.tolist()}
        assert abs(entry[str(token)]["rank"] - (row >= row[token]).sum()) <= 1  # A near tie.


def test_the_tokenizers_routes_agree_with_transformers_and_add_one_bos(server):
    def post(route, **body):
        return server.http.post(route, json=body).json()

    chat = TOKENIZER.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert (post("/tokenize", messages=MESSAGES)["tokens"], chat.count(0)) == (chat, 1)
    assert complete(server, CHAT, messages=MESSAGES, max_tokens=1)["usage"]["prompt_tokens"] == len(
        chat
    )
    for special in (True, False):
        ids = post("/tokenize", prompt="é 🌊", add_special_tokens=special)["tokens"]
        assert ids == TOKENIZER.encode("é 🌊", add_special_tokens=special)
        assert post("/detokenize", tokens=ids) == {"prompt": "<s>" * special + "é 🌊"}
    info = server.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("</s>", TEMPLATE)
