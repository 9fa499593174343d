"""schemathesis, on the server's own OpenAPI document."""

import subprocess
from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.specs.openapi.checks import response_schema_conformance

from tests.support.servers import TAILRACE, events, serving

pytestmark = [pytest.mark.timeout(1200), pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny(), "--max-model-len", "640", "--log-level", "warning") as running:
        yield running
        running.assert_unharmed()
        assert running.runtime()["requests"]["failed"] == 0


def test_no_request_gets_a_500_and_every_reply_fits_the_document(server, tmp_path):
    checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
    options = ["--checks", checks, "--max-examples", "150", "--seed", "1", "--mode", "all"]
    options += ["--request-timeout", "120", "--suppress-health-check", "all"]
    command = [TAILRACE.with_name("schemathesis"), "run", f"{server.url}/openapi.json", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_nor_do_a_few_odd_fields_in_a_request_that_is_otherwise_good(server, path):
    """A wholly made-up request is nearly always refused before it reaches the engine."""
    operation = schemathesis.openapi.from_url(f"{server.url}/openapi.json")[path]["POST"]
    good = {"prompt": "hi", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 8}
    statuses = Counter()

    @settings(max_examples=400, suppress_health_check=list(HealthCheck))
    @given(operation.as_strategy(), st.randoms())
    def send(case, random):
        names = random.sample(sorted(case.body), min(3, len(case.body)))
        case.body = good | {name: case.body[name] for name in names}
        response = server.http.post(path, json=case.body)
        statuses[response.status_code] += 1
        assert response.status_code < 500, response.text
        if response.status_code == 200 and case.body.get("stream"):
            assert events(response)[-1] == "[DONE]"
        else:
            case.validate_response(response, checks=[response_schema_conformance])

    send()
    assert statuses[200] > 40, statuses
