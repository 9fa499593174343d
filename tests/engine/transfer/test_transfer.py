"""Blocks from another engine give the very bits of blocks that were computed here."""

from dataclasses import replace

import pytest

from tailrace.engine.kv.transfers import RevokedError
from tailrace.engine.transfer import buffers
from tests.support.drafts import Drafting
from tests.support.engines import Driver, featured, request
from tests.support.transfers import ManualPrefill, deliver, transferred


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    monkeypatch.setitem(buffers._BUFFER_BYTES, "cpu", 45_000)


def pair(folder, kind=Driver, **settings):
    return kind(folder, graphs="off", **settings), kind(folder, graphs="off", **settings)


@pytest.mark.parametrize(
    "kind", ["llama", "mistral", "gpt2", "deepseek-v3", "deepseek-v32", "glm5"]
)
def test_every_kind_of_cache_arrives_whole(tiny, kind):
    prefill, decode = pair(tiny(kind), prefix_cache=False, max_num_batched_tokens=50)
    for length in (33, 64, 65, 150):
        asked = request(length, length, 12, temperature=1.0, repetition_penalty=1.3)
        computed = decode.scheduler.stats.tokens["prompt"]
        assert transferred(asked, prefill, decode)[0] == prefill.run(asked)[asked.id]
        assert decode.scheduler.stats.tokens["prompt"] == computed + 1


def test_only_blocks_that_are_not_cached_are_pulled(tiny):
    prefill, decode = pair(tiny())
    whole = request(1, 200)
    transferred(replace(whole, prompt=whole.prompt[:100]), prefill, decode)
    reply, transfer = transferred(whole, prefill, decode)
    assert (transfer.first, len(transfer.blocks)) == (3, 4)
    assert reply == Driver(tiny()).run(whole)[whole.id]
    again = replace(whole, source=(manual := ManualPrefill()))
    assert (decode.run(again)[whole.id], manual.transfers) == (reply, [])


def test_the_choices_of_a_prompt_share_one_transfer(tiny):
    prefill, decode = pair(tiny())
    manual, asked = ManualPrefill(), request(1, 100)
    for name in "abc":
        decode.scheduler.add(replace(asked, id=name, source=manual))
    assert decode.scheduler.plan() is None
    deliver(manual.transfers[0], prefill, decode)
    decode.run()
    assert len(manual.transfers) == 1
    assert [decode.tokens[name] for name in "abc"] == [prefill.run(asked)[asked.id][0]] * 3


@pytest.mark.parametrize("drafter", ["draft", "mtp"])
def test_the_draft_cache_comes_too(trained, drafters, drafter):
    settings = drafters[drafter] | {"max_num_batched_tokens": 80, "depth": 3}
    prefill, decode = pair(trained, Drafting, **settings)
    alone, asked = Drafting(trained, graphs="off", **settings), request(1, 200, 30, temperature=0.7)
    assert transferred(asked, prefill, decode)[0] == alone.run(asked)[asked.id]
    assert decode.caught_up == 0 < alone.caught_up
    shared = [at for at, drafts in alone.drafts.items() if drafts and at in decode.drafts]
    assert len(shared) > 3
    assert [decode.drafts[at] for at in shared] == [alone.drafts[at] for at in shared]


def test_streams_go_on_during_a_transfer_and_during_the_prefill_that_replaces_it(tiny):
    decode = Driver(tiny(), max_num_batched_tokens=16)
    long, stream = replace(request(1, 200), source=(manual := ManualPrefill())), request(2, 5, 40)
    for asked in (long, stream):
        decode.scheduler.add(asked)
    for steps in range(1, 15):
        if steps == 5:
            for page in decode.runner.pages._pages:  # What half a transfer might leave.
                page[manual.transfers[0].blocks[:3]] = 0x3C003C003C003C00
            decode.scheduler.finish_transfer(manual.transfers[0], None)
        decode.step()
        assert (len(decode.tokens[stream.id]), decode.tokens[long.id]) == (steps, [])
    decode.run()
    assert decode.tokens[long.id] == Driver(tiny()).run(request(1, 200))[long.id][0]


@pytest.mark.parametrize("ending", ["cancel", "pause", "preemption"])
def test_a_transfer_that_has_lost_its_blocks_takes_no_write(tiny, ending):
    prefill, decode = pair(tiny(), kv_cache_tokens=256)
    scheduler, stream, long = decode.scheduler, request(1, 30, 10), request(2, 220, 5)
    scheduler.add(stream)
    scheduler.add(replace(long, source=(manual := ManualPrefill())))
    decode.step()
    (transfer,) = manual.transfers
    if ending != "preemption":
        getattr(scheduler, ending)(long.id)
    while decode.step():
        pass
    assert len(decode.tokens[stream.id]) == 10
    with pytest.raises(RevokedError), transfer.held():
        pass
    scheduler.finish_transfer(transfer, None)
    scheduler.resume(long.id)
    assert decode.step() is None
    if ending != "cancel":
        deliver(manual.transfers[1], prefill, decode)
    decode.run()
    assert decode.tokens[long.id] == ([] if ending == "cancel" else prefill.run(long)[long.id][0])


def test_waiting_for_a_transfer_is_no_stall(tiny):
    scheduler = Driver(tiny(), graphs="off").scheduler
    scheduler.add(replace(request(1, 100), source=(manual := ManualPrefill())))
    assert scheduler.owes_a_step
    scheduler.plan()
    assert not scheduler.owes_a_step
    scheduler.finish_transfer(manual.transfers[0], None)
    assert scheduler.owes_a_step


@pytest.mark.parametrize("cut", [1, 9, 28])
def test_a_reply_resumes_with_its_penalties_and_masks(tiny, cut):
    driver = Driver(tiny(), graphs="off")
    whole, resumed = driver.serve(*featured(temperature=0.9)), []
    for asked in featured(temperature=0.9):
        reply = tuple(output.token for output in whole[asked.id][:cut])
        for token in reply if asked.grammar else ():
            asked.grammar.advance(token)
        resumed.append(replace(asked, reply=reply))
    assert driver.serve(*resumed) == {name: outputs[cut:] for name, outputs in whole.items()}
