"""A front end's copy of the engine's state, which may lag behind a step's outputs."""

from tailrace.engine.request import Request
from tailrace.service.generation.engine_client import TokenStream
from tailrace.service.generation.output import Choice, Reply
from tailrace.service.processes.messages import ModelStatus
from tailrace.service.processes.process_client import ProcessClient
from tailrace.service.text.detokenizer import Detokenizer, StopFilter


async def test_a_held_reply_names_the_new_weights_while_a_choice_is_still_queued():
    client = ProcessClient(None, 0, ModelStatus(None, 0, weight_version="old"), False)
    running, queued = requests = [Request(name, (1,), 5) for name in "ab"]
    choices = [Choice(n, r, Detokenizer(str), StopFilter(())) for n, r in enumerate(requests)]
    reply = Reply(client, choices, 2, TokenStream(client, [running.id, queued.id]))
    assert reply.weight_version == "old"
    running.timeline.weight_version = "new"
    assert reply.weight_version == "new"
