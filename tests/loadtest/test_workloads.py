import random

import pytest

from loadtest import compare, workloads
from loadtest.workloads import WORKLOADS, Timing


def test_each_workload_reports_its_own_figure():
    single, batch, prefill = WORKLOADS
    assert single.rate([Timing(0, 1, 3)]) == 127 / 2
    assert batch.rate([Timing(1, 2, 3), Timing(2, 3, 5)]) == 16 * 128 / 4
    assert prefill.rate([Timing(1, 3, 9)]) == 1024 / 2


def test_only_a_peer_far_behind_another_sits_out_the_later_turns(monkeypatch):
    def taking(seconds):
        return lambda prompts, output: [Timing(0, seconds, seconds)]

    monkeypatch.setattr(compare, "_REST_SECONDS", 0)
    seconds = {"tailrace": 3, "fastest": 1, "close": 1.1, "far": 1.5}
    engines = {name: taking(each) for name, each in seconds.items()}
    rates = compare.measure(engines, 3, WORKLOADS[2:], screened=["fastest", "close", "far"])
    turns = {name: len(values) for (_, name), values in rates.items()}
    assert turns == {"tailrace": 3, "fastest": 3, "close": 3, "far": 1}


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_workloads_run_against_a_real_server(server, workload, monkeypatch):
    monkeypatch.setattr(workloads, "_TOKEN_IDS", range(3, 259))
    before = server.steps()
    assert workload.run(workloads.over_http(server.http.base_url.port), random.Random(0)) > 0
    assert server.steps() - before >= workload.output


def test_a_refused_request_is_not_a_measurement(server):
    with pytest.raises(RuntimeError, match="HTTP 400"):
        workloads.stream(server.http.base_url.port, [999999], 1)
