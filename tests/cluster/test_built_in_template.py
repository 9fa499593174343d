"""Workers render and parse a chat for a model that has no template as one server does."""

from tests.support.apps import hosting
from tests.support.clusters import answer, assert_no_leak, router, together, transfers, worker
from tests.support.deepseek import save_v32
from tests.support.tools import HISTORY, TOOLS


def test_a_router_streams_deepseeks_thoughts_and_calls(tmp_path):
    model, flags = save_v32(tmp_path), ("--kv-transceiver", "http")
    body = {"messages": HISTORY, "tools": TOOLS, "seed": 1, "stream": True}
    bodies = [
        body | {"thinking": {"type": "enabled"}, "max_tokens": 12},
        body | {"tool_choice": "required", "parallel_tool_calls": False},
    ]
    with hosting(model) as (_, alone):
        expected = [answer(alone, each) for each in bodies]
    assert ("reasoning_content" in str(expected[0]), "tool_calls" in str(expected[1])) == (
        True,
    ) * 2
    with (
        together(*(worker(model, role, *flags) for role in ("prefill", "decode"))) as workers,
        router(workers[:1], workers[1:]) as front,
    ):
        assert [answer(front, each) for each in bodies] == expected
        assert transfers(workers[0])["finished"]
        assert_no_leak(*workers)
