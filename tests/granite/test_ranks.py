"""A real mixture of experts on two ranks."""

import pytest

from loadtest.servers import resident
from tests.granite.test_granite import GRANITE
from tests.support.servers import serving

pytestmark = pytest.mark.timeout(1800)

FLAGS = "--device", "cpu", "--kv-cache-tokens", "4096", "--max-num-seqs", "2"
CHAT = {
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
}


def reply(server):
    return server.http.post("/v1/chat/completions", json=CHAT).json()["choices"]


@pytest.fixture(scope="module")
def alone():
    """Its reply, its weights' bytes, and its other resident bytes."""
    with serving(GRANITE, *FLAGS) as server:
        weights = server.runtime()["weight_bytes"]
        return reply(server), weights, resident(server.process.pid) - weights


@pytest.mark.parametrize("kind", ["tensor", "expert"])
def test_each_rank_holds_at_most_60_percent_and_the_reply_is_the_same(alone, kind, note):
    expected, weights, other = alone
    with serving(GRANITE, *FLAGS, f"--{kind}-parallel", "2") as server:
        assert reply(server) == expected
        for rank in server.runtime()["ranks"]:
            counted, measured = (
                rank["weight_bytes"] / weights,
                (resident(rank["pid"]) - other) / weights,
            )
            note(
                f"{kind} rank {rank['rank']}: {counted:.1%} of the weights, {measured:.1%} resident"
            )
            assert max(counted, measured) <= 0.6
