"""The real command with --engine-process. tests/processes has its features and failures."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from tests.support.clusters import answer
from tests.support.processes import FLAGS, engine_of
from tests.support.servers import serving

USAGE = {"stream": True, "stream_options": {"include_usage": True}}
BODIES = [
    {"seed": 7, "max_tokens": 24} | body
    for body in (
        {"prompt": "é a", "n": 3, "logprobs": 3, "echo": True},
        {"prompt": ["b", "c"], "repetition_penalty": 1.4, "stop": ["e", "1"], **USAGE},
        {"prompt": "d", "regex": "[a-c]{5}-[0-9]{3}", "bad_words": ["a"], **USAGE},
        {"messages": [{"role": "user", "content": "hi"}], "n": 2, "logprobs": True, **USAGE},
    )
]


def test_it_gives_the_threads_replies_and_leaves_no_process(tiny, server):
    with serving(tiny(), *FLAGS, "--max-num-seqs", "4") as apart, ThreadPoolExecutor() as pool:
        assert [*pool.map(partial(answer, apart), BODIES)] == [answer(server, b) for b in BODIES]
        apart.assert_unharmed()
        engine = engine_of(apart)
        assert psutil.Process(apart.process.pid).children() == [engine]
        assert not engine.net_connections("inet")
        assert not any(each.laddr or each.raddr for each in engine.net_connections("unix"))
        apart.process.terminate()
        assert apart.process.wait(60) == 0
        assert not engine.is_running()
