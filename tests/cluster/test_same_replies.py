"""A client can't tell a router from one server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.clusters import (
    TEXT,
    TRANSCEIVERS,
    answer,
    assert_no_leak,
    router,
    server,
    together,
    transfers,
    worker,
)
from tests.support.engines import request
from tests.support.gguf_files import save_llama
from tests.support.predictors import save_pair, tiny_pair
from tests.support.ranks import ranked
from tests.support.transfers import transferred


def bodies(tag, chat=True):
    """No two share a prefix, so each needs a transfer."""
    common = {"seed": 7, "max_tokens": 12, "temperature": 0.9, "top_p": 0.95}
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    made = [
        {"prompt": f"a{tag} {TEXT[:200]}", "n": 3, "logprobs": 3},
        {"prompt": f"b{tag} {TEXT[:200]}", "n": 2, "logprobs": 2, "echo": True, **usage},
        {
            "prompt": [f"c{tag} {TEXT[:200]}", f"d{tag} {TEXT[:150]}"],
            "repetition_penalty": 1.4,
            **usage,
        },
        {"prompt": f"e{tag} {TEXT[:200]}", "echo": True, "logprobs": 1, "max_tokens": 0},
        {"prompt": f"f{tag} {TEXT[:200]}", "regex": "[a-z]{5}-[0-9]{3}", "min_tokens": 2},
        {"messages": [{"role": "user", "content": f"g{tag} {TEXT[:160]}"}], "n": 2}
        | {"logprobs": True, "top_logprobs": 2, **usage},
    ]
    return [common | body for body in made[: None if chat else -1]]


def assert_same(model, *flags, chat=True, most_computed=4 * 32):
    """One decode worker pulls from a prefill worker of each transceiver in turn."""
    senders = (worker(model, "prefill", "--kv-transceiver", t, *flags) for t in TRANSCEIVERS)
    with together(server(model, *flags), worker(model, "decode", *flags), *senders) as started:
        alone, decode, *prefills = started
        for name, prefill in zip(TRANSCEIVERS, prefills, strict=True):
            asked, computed = bodies(name, chat), decode.runtime()["tokens"]["prompt"]
            with router([prefill], [decode]) as gateway, ThreadPoolExecutor(3) as pool:
                assert gateway.runtime()["cluster"]["pairs"][0]["transceiver"] == name
                routed = list(pool.map(lambda body, gateway=gateway: answer(gateway, body), asked))
            assert routed == [answer(alone, body) for body in asked]
            assert_no_leak(prefill, decode)
            # Each scored choice needs its own, and the list has two prompts.
            assert transfers(prefill)["finished"] == len(asked) + 2
            assert decode.runtime()["tokens"]["prompt"] - computed < most_computed
        assert transfers(decode)["failed"] == 0
        assert transfers(decode)["bytes"] == sum(transfers(p)["bytes"] for p in prefills) > 0
        return decode.runtime()


def test_a_real_model(real_model):
    flags = "--weights", "int8", "--kv-cache-tokens", "4096", "--max-model-len", "512"
    assert_same(real_model, *flags, chat="SmolLM2" in real_model)


def test_deepseek_with_mtp(trained):
    runtime = assert_same(trained, "--speculate", "mtp")
    assert runtime["family"].startswith("deepseek")
    assert runtime["tokens"]["accepted"] + runtime["tokens"]["rejected"] > 0


def test_deepseek_v4_with_mtp(predicting_v4):
    runtime = assert_same(predicting_v4, "--speculate", "mtp", most_computed=12 * 32)
    assert runtime["family"] == "deepseek_v4"


def test_a_gguf_file_with_a_draft_model_and_an_int8_cache(tmp_path):
    for kind in ("Q8_0", "Q4_0"):
        save_llama(tmp_path / f"tiny-{kind}.gguf", kind)
    flags = "--speculate", "draft", "--draft-model", f"{tmp_path}:Q4_0", "--kv-cache-dtype", "int8"
    runtime = assert_same(f"{tmp_path}:Q8_0", *flags)
    assert (runtime["settings"]["weights"]["value"], runtime["kv_cache"]["dtype"]) == (
        "Q8_0",
        "int8",
    )


def test_a_recurrent_model(tiny):
    """Each of its 12 choices goes on from its prompt's last block boundary."""
    assert assert_same(tiny("qwen3.5"), most_computed=12 * 32)["kv_cache"]["row_state_bytes"]


def test_two_ranks_on_each_side(tmp_path):
    model = save_pair(tmp_path, *tiny_pair("deepseek-v32"))
    flags = "--speculate", "mtp", "--tensor-parallel", "2"
    assert len(assert_same(model, *flags)["ranks"]) == 2


@pytest.mark.parametrize("drafter", ["draft", "mtp"])
@pytest.mark.parametrize("ranks", [{"tensor": 3}, {"expert": 2}], ids=str)
def test_ranks_whose_caches_differ(trained, drafters, drafter, ranks):
    """A draft model's cache is on rank 0 alone."""
    settings = ranks | drafters[drafter] | {"graphs": "off", "prefix_cache": False}
    with ranked(trained, **settings) as prefill, ranked(trained, **settings) as decode:
        asked = request(1, 150, 10, temperature=0.8)
        assert transferred(asked, prefill, decode)[0] == prefill.run(asked)[asked.id]


@pytest.mark.parametrize("kind", ["llama", "qwen3.5", "nemotron-h", "gemma4", "deepseek-v4"])
def test_heads_and_state_that_ranks_divide(tiny, kind):
    with ranked(tiny(kind), 2) as prefill, ranked(tiny(kind), 2) as decode:
        asked = request(1, 150, 10, temperature=0.8)
        assert transferred(asked, prefill, decode)[0] == prefill.run(asked)[asked.id]
