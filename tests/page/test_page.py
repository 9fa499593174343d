"""The live page in Chromium, against the real application with a tiny model."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.apps import Gate, hosting
from tests.support.checkpoints import copy_of
from tests.support.servers import wait_for

CHAT = "**/v1/chat/completions"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b> &amp; é"
DONE = "data: [DONE]\n\n"


def amend(page, **fields):
    """Adds fields to the page's requests. Returns the bodies as the page wrote them."""
    bodies = []

    def forward(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(bodies[-1] | fields))

    page.route(CHAT, forward)
    return bodies


def stand_in(page, *chunks, end=DONE):
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + end
    page.route(CHAT, lambda route: route.fulfill(body=body, content_type="text/event-stream"))


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator("article").last


def finished(reply):
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def said(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def test_a_chat_sends_its_controls_and_its_earlier_turns(page, hosted):
    bodies = amend(page, guided_choice=["Yes."])
    page.goto(hosted.url)
    controls = {"Temperature": 0, "Top p": 0.55, "Top k": 7, "Max tokens": 20, "Seed": 0}
    for label, value in {"System prompt": "Be brief.", **controls}.items():
        page.get_by_label(label).fill(str(value))
    expect(finished(send(page, "One?")).locator(".text")).to_have_text("Yes.")
    finished(send(page, "Two?"))
    system = {"role": "system", "content": "Be brief."}
    assert bodies[1]["messages"] == [system, *said("One?", "Yes.", "Two?")]
    names = ("temperature", "top_p", "top_k", "max_tokens", "seed")
    assert [bodies[1][name] for name in names] == list(controls.values())

    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)
    page.get_by_label("Seed").clear()
    finished(send(page, "Three?"))
    assert bodies[2]["messages"] == [system, *said("Three?")]
    assert "seed" not in bodies[2]


def test_a_reply_shows_the_servers_own_split_and_trace_id(page, hosted):
    exchanged = []

    def relay(route):
        exchanged.append(response := route.fetch())
        route.fulfill(response=response)

    page.route(CHAT, relay)
    page.goto(hosted.url)
    page.get_by_label("Max tokens").fill("30")
    reply = finished(send(page, "Hello"))
    timing = json.loads(re.findall(r"data: (\{.*)", exchanged[0].text())[-1])["timing"]
    expect(reply.locator(".trace")).to_have_text(exchanged[0].headers["x-trace-id"])
    expect(reply.locator(".slowest")).to_have_class(f"{timing['slowest_cause']} slowest")

    parts = {cause: seconds for cause, seconds in timing["seconds"].items() if seconds}
    expect(reply.locator(".legend li")).to_have_count(len(parts))
    scale = reply.locator(".bar").bounding_box()["width"] / sum(parts.values())
    for cause, seconds in parts.items():
        width = reply.locator(f".bar .{cause}").evaluate("e => e.getBoundingClientRect().width")
        assert width == pytest.approx(seconds * scale, abs=1)


def test_markup_from_the_model_or_the_user_stays_text(page, hosted):
    amend(page, guided_choice=[MARKUP])
    page.goto(hosted.url)
    expect(finished(send(page, MARKUP)).locator(".text")).to_have_text(MARKUP)
    expect(page.locator(".question")).to_have_text(MARKUP)
    expect(page.locator("img, b")).to_have_count(0)


def test_reasoning_is_shown_apart_and_not_sent_back(page, hosted):
    stand_in(page, delta(reasoning_content=MARKUP), delta(content=MARKUP + "!"))
    page.goto(hosted.url)
    reply = finished(send(page, "Hm?"))
    expect(reply.locator(".thoughts")).to_be_visible()
    expect(reply.locator(".thoughts")).to_have_text(MARKUP)
    expect(page.locator("img, b")).to_have_count(0)
    with page.expect_request(CHAT) as sent:
        send(page, "So?")
    assert sent.value.post_data_json["messages"] == said("Hm?", MARKUP + "!", "So?")


@pytest.mark.parametrize("how", ["Stop", "New chat", "Escape"])
def test_stopping_cancels_the_request_on_the_server(page, tiny, how):
    with hosting(tiny(), threads=1) as (state, server):
        gate = Gate(state)
        gate.permits.release(5)
        amend(page, guided_choice=["a" * 100])
        page.goto(server.url)
        reply = send(page, "Go on")
        expect(reply.locator(".text")).to_contain_text("aa")
        expect(page.get_by_role("button", name="Send")).to_be_disabled()
        expect(page.locator("li.running")).to_have_text("running 1")
        expect(page.locator("li.active_blocks")).to_have_text(re.compile("active [1-9]"))
        if how == "Escape":
            page.keyboard.press(how)
        else:
            page.get_by_role("button", name=how).click()
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        expect(page.get_by_label("Message")).to_be_focused()
        expect(page.get_by_text("stopped")).to_have_count(0 if how == "New chat" else 1)
        expect(page.get_by_role("alert")).to_have_count(0)
        wait_for(lambda: server.runtime()["requests"]["cancelled"] == 1)
        gate.open()
        server.wait_until_idle()


def test_a_step_that_fails_is_shown_and_its_turn_can_be_sent_again(page, tiny):
    with hosting(tiny(), threads=1) as (state, server):
        gate = Gate(state)
        gate.fails = lambda plan: plan.number == 3
        gate.open()
        bodies = amend(page, guided_choice=["a" * 20])
        page.goto(server.url)
        expect(finished(send(page, "Go on")).get_by_role("alert")).to_contain_text("fell off")
        page.keyboard.press("Enter")
        expect(finished(page.locator("article").nth(1)).locator(".text")).to_have_text("a" * 20)
        assert bodies[1]["messages"] == said("Go on")


@pytest.mark.parametrize(
    ("last", "error"),
    [([], "without [DONE]"), ([{"error": {"message": MARKUP}}], MARKUP)],
    ids=["cut", "error event"],
)
def test_a_stream_that_breaks_keeps_its_text_and_says_so(page, hosted, last, error):
    stand_in(page, delta(content="So far"), *last, end="")
    page.goto(hosted.url)
    reply = finished(send(page, "Hello"))
    expect(reply.locator(".text")).to_have_text("So far")
    expect(reply.get_by_role("alert")).to_contain_text(error)


def test_a_model_without_a_chat_template_gets_the_servers_error(page, tiny, tmp_path):
    (copy_of(tiny(), tmp_path) / "chat_template.jinja").unlink()
    with hosting(tmp_path, threads=1) as (_, server):
        page.goto(server.url)
        alert = finished(send(page, "Hello")).get_by_role("alert")
        expect(alert).to_contain_text("HTTP 400: this model has no chat template")


def test_the_page_asks_for_the_key_until_it_is_right_and_stores_it_nowhere(page, tiny):
    with hosting(tiny(), threads=1, api_key="sesame") as (_, server):
        amend(page, guided_choice=["Open."])
        assert page.goto(server.url).status == 401
        for status, key in [("needs its API key", "barley"), ("key is wrong", "sesame")]:
            expect(page.get_by_role("status")).to_contain_text(status)
            page.keyboard.type(key + "\n")
        expect(page.get_by_role("status")).to_contain_text("tiny")
        expect(page.get_by_label("API key")).to_be_hidden()
        expect(finished(send(page, "Hello")).locator(".text")).to_have_text("Open.")
        stored = page.evaluate("JSON.stringify([localStorage, sessionStorage, document.cookie])")
        assert "sesame" not in stored + page.url


def test_the_status_follows_a_server_that_is_loading_and_then_goes_away(page, tiny):
    with hosting(tiny(), load=False) as (_, server):
        page.goto(server.url)
        expect(page.get_by_role("status")).to_contain_text("still loading")
    expect(page.get_by_role("status")).to_contain_text("can't be reached")


def test_the_charts_turn_counts_into_rates(page, hosted):
    runtime = hosted.runtime()
    page.route("**/v1/runtime", lambda route: route.fulfill(json=runtime))
    page.clock.install(time=0)
    page.clock.pause_at(3600)  # The clock runs until this call, and can't be set back.
    page.goto(hosted.url)
    expect(page.locator("li.generated")).to_have_text("generated 0")
    runtime["tokens"]["generated"] += 250
    runtime["tokens"]["prompt"] += 1200
    runtime["requests"]["waiting"] = 3
    page.clock.run_for(1000)
    expect(page.locator("li.generated")).to_have_text("generated 250")
    expect(page.locator("li.prompt")).to_have_text("computed 1,200")
    expect(page.locator("li.waiting")).to_have_text("waiting 3")
    expect(page.locator("polyline.waiting")).to_have_attribute(
        "points", re.compile(r"^98\.3\d*,100 100,0$")
    )


@pytest.mark.parametrize("prefix", ["/llm", "/llm/"])
def test_the_page_works_under_a_proxys_prefix(page, hosted, prefix):
    def proxy(route):
        path = route.request.url.removeprefix(hosted.url)
        if path.split("/")[1] == "llm":
            route.fulfill(response=route.fetch(url=hosted.url + (path.removeprefix("/llm") or "/")))
        else:
            route.fulfill(status=404)

    page.route("**/*", proxy)
    page.goto(hosted.url + prefix)
    page.get_by_label("Max tokens").fill("3")
    expect(page.get_by_role("status")).to_contain_text("tiny")
    expect(finished(send(page, "Hello")).locator(".bar")).to_be_visible()


def test_nothing_overflows_a_narrow_screen(page, hosted):
    page.set_viewport_size({"width": 320, "height": 600})
    amend(page, guided_choice=["w" * 200])
    page.goto(hosted.url)
    expect(finished(send(page, "m" * 200)).locator(".trace")).to_be_in_viewport()
    for selector in ("html", "#scroll", "aside"):
        assert page.locator(selector).evaluate("e => e.scrollWidth <= e.clientWidth")
