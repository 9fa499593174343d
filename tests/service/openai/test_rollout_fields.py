"""vLLM's extra request fields, on every dialect that has them."""

import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import pytest
import torch
from transformers import AutoModelForCausalLM

from tailrace.service.cluster.decode_worker import _replay
from tailrace.service.openai.endpoints import COMPLETION
from tests.support.apps import Gate, hosting
from tests.support.checkpoints import byte_tokenizer
from tests.support.dialects import MESSAGES, RESPONSES, streamed, whole
from tests.support.scripted import call
from tests.support.servers import events, wait_for
from tests.support.tools import TOOLS

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ASK = [{"role": "user", "content": "héllo"}]
BODIES = {
    TEXT: {"prompt": "héllo", "max_tokens": 12},
    CHAT: {"messages": ASK, "max_tokens": 12},
    RESPONSES: {"input": ASK, "max_output_tokens": 12},
    MESSAGES: {"messages": ASK, "max_tokens": 12},
}
TOKENIZER = byte_tokenizer()
END, TURN = 1, 2
END_NOW = {"logit_bias": {END: 100}}


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def post(server, route=TEXT, **fields):
    response = server.http.post(route, json=BODIES[route] | {"seed": 3} | fields)
    assert response.status_code == 200, response.text
    return response


def choice(server, route=TEXT, **fields):
    return post(server, route, return_token_ids=True, **fields).json()["choices"][0]


@pytest.mark.parametrize("route", [TEXT, CHAT])
def test_token_ids_are_those_of_the_prompt_and_the_text_whole_or_streamed(agent, route):
    fields = {"n": 2, "ignore_eos": True, "return_token_ids": True}
    reply = post(agent, route, **fields).json()
    chunks = events(post(agent, route, **fields, stream=True))[:-1]
    parts = [chunk["choices"][0] for chunk in chunks]
    for each in reply["choices"]:
        text = each["text"] if route == TEXT else each["message"]["content"]
        assert TOKENIZER.decode(each["token_ids"], skip_special_tokens=True) == text
        own = (part for part in parts if part["index"] == each["index"])
        assert [token for part in own for token in part.get("token_ids", ())] == each["token_ids"]
    holders = [*reply["choices"], *parts] if route == TEXT else [reply, *chunks]
    prompt = [0, *ids("héllo")] if route == TEXT else ids(agent.script.prompt)
    sent = [holder["prompt_token_ids"] for holder in holders if "prompt_token_ids" in holder]
    assert sent == [prompt] * (4 if route == TEXT else 2)
    assert "token_ids" not in post(agent, route).text


@pytest.mark.parametrize("route", [RESPONSES, MESSAGES])
def test_the_other_dialects_give_the_tokens_of_a_chat(agent, route):
    fields = {"seed": 3, "allowed_token_ids": ids("ab"), "bad_words": ["aa"]}
    fields |= {"truncate_prompt_tokens": 14, "return_token_ids": True}
    chat = post(agent, CHAT, **fields).json()
    expected = chat["prompt_token_ids"], chat["choices"][0]["token_ids"]
    last = streamed(agent, route, BODIES[route] | fields)[-1 if route == RESPONSES else -2]
    for reply in (whole(agent, route, BODIES[route] | fields), last.get("response", last)):
        assert (reply["prompt_token_ids"], reply["token_ids"]) == expected


def test_bad_words_and_allowed_ids_give_what_transformers_gives(agent):
    oracle = AutoModelForCausalLM.from_pretrained(agent.state.settings.model)
    allowed, bad = ids("abcdef"), ["aa", "bb", "cc", "dd", "ee", "f", "aba", "cdc"]
    fields = {"prompt": [0, 9], "temperature": 0, "max_tokens": 24, "allowed_token_ids": allowed}
    expected = oracle.generate(
        torch.tensor([[0, 9]]),
        max_new_tokens=24,
        bad_words_ids=[*map(ids, bad)],
        prefix_allowed_tokens_fn=lambda *_: allowed,
    )
    filtered = choice(agent, **fields, bad_words=bad)["token_ids"]
    assert filtered == expected[0, 2:].tolist() != choice(agent, **fields)["token_ids"]


def test_they_hold_beside_a_grammar_which_may_still_end(agent):
    fields = {"regex": "[a-z]{40}", "max_tokens": 50, "allowed_token_ids": ids("ab1")}
    reply = choice(agent, **fields, bad_words=["aa", "bb"])
    assert reply["text"] in ("ab" * 20, "ba" * 20)
    assert reply["finish_reason"] == "stop"


def test_a_grammar_that_needs_a_bad_word_fails_by_name(agent):
    body = BODIES[TEXT] | {"guided_choice": ["abc"], "bad_words": ["bc"]}
    error = agent.http.post(TEXT, json=body).json()["error"]
    assert (error["code"], "`bad_words`" in error["message"]) == ("constraint_failed", True)


@pytest.mark.parametrize("more", [{}, {"regex": "[a-c]{5}[a-b]*"}])
async def test_a_worker_that_takes_a_reply_over_keeps_its_bad_words(agent, more):
    fields = {"allowed_token_ids": ids("abc"), "bad_words": ["aa", "bb", "cc"], "seed": 3} | more
    tokens, model = choice(agent, **fields)["token_ids"], agent.state.model
    for sent in range(1, 8):
        with model.request_log.track(COMPLETION) as ctx:
            prepared = await model.prepare(COMPLETION, COMPLETION.parse(BODIES[TEXT] | fields), ctx)
            _replay(prepared.choices[0], tokens[:sent])
            reply = await model.start(prepared, ctx)
            assert [delta.output.token async for delta in reply] == tokens[sent:]


GRAMMARS = {
    'root ::= [a-z]{2,5} "s"  # A greedy lexer would never reach the end.': "[a-z]{2,5}s",
    'root ::= word "!"\nword ::= [a-z]{1,4} "\\u00e9" | "<\\u0041>"': "([a-z]{1,4}é|<A>)!",
    'root ::= "(" inner ")"\ninner ::= "x" | "(" inner ")"': r"(\(+)x\)+",
    '\ufeffroot ::= start "start." [.] # "start\nstart ::= [ab]': r"[ab]start\.\.",
    '?start: NAME "=" DIGIT  // <note>\nNAME: /[ab]{2}/\n%import common.DIGIT': r"[ab]{2}=\d",
}


@pytest.mark.parametrize("grammar", GRAMMARS)
def test_a_grammar_binds_the_reply_under_each_of_its_names(agent, grammar):
    spellings = [{"guided_grammar": grammar}, {"structured_outputs": {"grammar": grammar}}]
    choices = post(agent, grammar=grammar, n=4, max_tokens=200).json()["choices"]
    for each in choices:
        assert re.fullmatch(GRAMMARS[grammar], each["text"])
        assert each["text"].count("(") == each["text"].count(")")
        assert each["finish_reason"] == "stop"
    for spelling in spellings:
        assert post(agent, **spelling, max_tokens=200).json()["choices"] == choices[:1]


def test_a_dot_in_gbnf_matches_a_line_break(agent):
    [line_break] = ids("\n")
    assert choice(agent, grammar="root ::= .{2}", logit_bias={line_break: 100})["text"] == "\n\n"


def test_a_grammar_applies_only_after_the_reasoning(agent):
    begun = [*ASK, {"role": "assistant", "content": "<think>Hm, 3?</think>"}]
    fields = {"continue_final_message": True, "grammar": 'root ::= "yes"', "max_tokens": 40}
    assert choice(agent, CHAT, messages=begun, **fields)["message"]["content"] == "yes"


def test_special_tokens_and_what_stopped_the_reply_are_shown_on_request(agent):
    def text(token, **fields):
        return choice(agent, logit_bias={token: 100}, max_tokens=2, **fields)["text"]

    shown, kept = {"skip_special_tokens": False}, {"include_stop_str_in_output": True}
    assert (text(TURN), text(TURN, **shown)) == ("", "<|turn|>" * 2)
    assert (text(END, **shown), text(END, **kept), text(END, **shown, **kept)) == ("", "", "</s>")
    [a] = ids("a")
    assert (text(a, stop_token_ids=[a]), text(a, stop_token_ids=[a], **kept)) == ("", "a")
    agent.script.reply = "one. two. three"
    assert choice(agent, stop=". t", **kept)["text"] == "one. t"
    assert choice(agent, CHAT, stop=". t", **kept)["message"]["content"] == "one. t"


def test_a_truncated_prompt_is_its_last_tokens(agent):
    cut = choice(agent, prompt="a long prompt", truncate_prompt_tokens=6, echo=True)
    assert cut == choice(agent, prompt=ids("prompt"), echo=True)
    longest = choice(
        agent, prompt="ab" * 3000, truncate_prompt_tokens=-1, max_tokens=4090, **END_NOW
    )
    assert longest["prompt_token_ids"] == ids("ababab")


def test_only_requests_with_the_same_salt_share_a_prefix(agent):
    def cached(salt):
        usage = post(agent, prompt="salted " * 10, max_tokens=1, cache_salt=salt).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [*map(cached, ["a", "b", None, "a", "b", None])] == [0, 0, 0, 64, 64, 64]


def test_a_lower_priority_number_leaves_the_queue_first(tiny):
    with hosting(tiny(), max_num_seqs=1, graphs="off") as (state, server):
        gate, started = Gate(state), []
        gate.fails = lambda plan: started.extend(e.tokens[0] for e in plan.entries if e.tokens)
        with ThreadPoolExecutor(4) as pool:
            for token, priority in {10: 0, 11: 5, 12: 0, 13: -5}.items():
                pool.submit(post, server, prompt=[token], priority=priority, ignore_eos=True)
                streams = state.model.engine_client._streams
                wait_for(lambda s=streams, count=token - 9: len(s) == count and gate.steps)
            gate.open()
    assert started == [10, 13, 12, 11]


def test_a_request_id_names_the_reply_and_its_log_line_and_stays_text(agent, caplog):
    given = "run 7/é\r\nx-evil: %41"
    with caplog.at_level(logging.INFO, "tailrace.service.generation.request_log"):
        for route, prefix in {TEXT: "cmpl-", CHAT: "chatcmpl-", MESSAGES: "msg_"}.items():
            response = post(agent, route, request_id=given)
            header = response.headers["x-request-id"]
            assert response.json()["id"] == unquote(header) == prefix + given
            assert "x-evil" not in response.headers
            wait_for(lambda p=prefix: any(r.fields["id"] == p + given for r in caplog.records))


def test_requests_with_one_id_do_not_collide(agent):
    agent.script.reply = call("time", {})
    fields = {"request_id": "same", "tools": TOOLS, "max_tokens": 200}
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: choice(agent, CHAT, **fields), range(4)))
    assert len({reply["message"]["tool_calls"][0]["id"] for reply in replies}) == 4
    stored = {}
    for agent.script.reply in ("first", "second"):
        stored[post(agent, RESPONSES, request_id="same").json()["id"]] = agent.script.reply
    assert len(stored) == 2
    for name, text in stored.items():
        assert text in json.dumps(agent.http.get(f"{RESPONSES}/{name}").json()["output"])


@pytest.mark.parametrize("weights", ["auto", "int8"])
def test_sampling_and_scoring_give_the_same_logprobs_to_the_bit(tiny, weights):
    with hosting(tiny(), weights=weights, max_num_seqs=4, max_num_batched_tokens=32) as (_, server):
        fields = {"n": 3, "max_tokens": 150, "ignore_eos": True, "temperature": 0.7, "logprobs": 2}
        for sampled in post(server, **fields, return_token_ids=True).json()["choices"]:
            tokens = sampled["prompt_token_ids"] + sampled["token_ids"]
            scored = choice(server, prompt=tokens, echo=True, max_tokens=0, logprobs=2)
            assert scored["token_ids"] == []
            for name in ("token_logprobs", "top_logprobs"):
                assert scored["logprobs"][name][-150:] == sampled["logprobs"][name]


def test_every_dialect_names_the_version_of_the_weights(tiny):
    with hosting(tiny(), max_num_seqs=1, graphs="off") as (state, server):
        assert post(server).json()["weight_version"] == "0"
        state.model.update_weights(tiny(), "step 9")
        for route in BODIES:
            assert post(server, route).json()["weight_version"] == "step 9"
            assert '"weight_version":"step 9"' in post(server, route, stream=True).text
