"""What a client sees when the engine fails under it."""

import httpx
import pytest

from tailrace.service.app import create_app
from tailrace.service.served import ServedModel
from tailrace.service.settings import Settings
from tests.support.servers import events


@pytest.fixture
async def client(tiny, monkeypatch):
    model = ServedModel(Settings(model=str(tiny()), max_num_seqs=1))
    launch = model.engine.runner.launch

    def failing(plan):
        if plan.number == 3:
            raise RuntimeError("the device fell off")
        return launch(plan)

    monkeypatch.setattr(model.engine.runner, "launch", failing)
    transport = httpx.ASGITransport(create_app(model))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        yield client
    model.close()


async def test_a_fault_after_three_tokens_is_an_error_event(client):
    body = {"prompt": "a", "stream": True, "ignore_eos": True}
    *chunks, last = events(await client.post("/v1/completions", json=body))
    assert len(chunks) == 3
    assert last["error"]["message"] == "the engine failed: the device fell off"


async def test_a_whole_reply_is_a_500_and_then_nothing_is_admitted(client):
    body = {"prompt": "a", "ignore_eos": True}
    assert (await client.post("/v1/completions", json=body)).status_code == 500
    assert (await client.post("/v1/completions", json=body | {"stream": True})).status_code == 503
    assert (await client.get("/health")).status_code == 503
