import json

import pytest

REQUESTS, PROMPT, OUTPUT = 8, 48, 24


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_a_benchmark_has_no_errors_and_the_lengths_it_asked_for(
    run, real_server, real_model, tmp_path, route
):
    run(
        "guidellm",
        "run",
        f"--backend=kind=openai_http,target={real_server.url},request_format={route}",
        f"--tokenizer=kind=huggingface_auto,model={real_model}",
        f"--data=kind=synthetic_text,prompt_tokens={PROMPT},output_tokens={OUTPUT}",
        "--profile=kind=concurrent,streams=4",
        f"--constraint=kind=max_requests,count={REQUESTS}",
        f"--output=kind=json,path={tmp_path / 'report.json'}",
        "--disable-progress",
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert requests["errored"] == requests["incomplete"] == []

    template = 0
    if "chat" in route:
        empty = {"messages": [{"role": "user", "content": ""}]}
        template = real_server.http.post("/tokenize", json=empty).json()["count"]
    lengths = [(each["prompt_tokens"], each["output_tokens"]) for each in requests["successful"]]
    assert lengths == [(template + PROMPT, OUTPUT)] * REQUESTS
    assert all(each["time_to_first_token_ms"] is not None for each in requests["successful"])
