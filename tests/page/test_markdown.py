"""A reply's Markdown: the route that renders it, and what the page makes of that."""

import itertools
import re
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tailrace.service.http.page import markdown, routes
from tests.page.actions import (
    MARKDOWN,
    MARKUP,
    button,
    chat,
    delta,
    finished,
    reload,
    saying,
    send,
    stand_in,
    visit,
)
from tests.support.servers import wait_for

CODE = 'if a < b:  # Small\n    print("<b>&amp;</b>")'
RICH = f"""# Title

3. **one**
4. two

```python
{CODE}
```

| Word | Count |
|---|--:|
| the | 12 |

It is \\(\\frac{{a}}{{b}}\\), for $5 or $6."""
UNSAFE = [
    "<script>document.title = 'ran'</script>",
    "<style>body { display: none }</style>",
    '<img src="x" onerror="document.title = 1"> <iframe src="/metrics"></iframe>',
    "[a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) [c](&#106;avascript:alert(1))",
    "<javascript:alert(1)> [d](data:text/html,x) [e](/metrics) [f](//localhost/x)",
    "![g](http://localhost/g.png) ![h](data:image/png;base64,AAAA)",
    '[i](http://localhost/ "x\\" onclick=\\"alert(1)")',
    '```x" class="drawer covering\ncode\n```',
    r"$\href{javascript:alert(1)}{x}$ $\style{position:fixed}{x}$ $\class{drawer}{x}$",
    r"$\text{<img src=x><a href='http://localhost'>} \color{red} x$",
]


def rendered(server, text):
    return server.http.post("/page/markdown", content=text).json()["html"]


def tags_of(html):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(html)
    return found


def clipboard(page):
    return page.evaluate("readClipboard()")


@pytest.mark.parametrize("secure", [True, False], ids=["localhost", "plain HTTP"])
def test_lists_code_tables_and_formulas_are_rendered_and_can_be_copied(new_page, hosted, secure):
    page = new_page(permissions=["clipboard-read", "clipboard-write"])
    page.add_init_script(
        "{const {clipboard} = navigator; readClipboard = () => clipboard.readText()}"
    )
    if not secure:
        page.add_init_script("delete Navigator.prototype.clipboard")
    saying(page, RICH)
    reply = chat(visit(page, hosted.url), "Show me")
    expect(reply.locator("math mfrac")).to_have_text("ab")
    expect(reply.locator(".text > p")).to_contain_text("for $5 or $6.")
    expect(reply.get_by_role("heading")).to_have_text("Title")
    expect(reply.locator("ol[start='3'] li")).to_have_text(["one", "two"])
    expect(reply.get_by_role("cell", name="12")).to_have_css("text-align", re.compile("right"))
    expect(reply.locator("pre .comment")).to_have_text("# Small")
    for name, text in [("Copy code", CODE), ("Copy", RICH)]:
        button(reply, name).click()
        wait_for(lambda text=text: clipboard(page) == text)


def test_a_long_inline_formula_scrolls_and_a_cancelled_term_is_not_boxed(new_page, hosted):
    page = new_page(viewport={"width": 360, "height": 700})
    saying(page, rf"So $\boxed{{a}} \cancel{{b}}$ and ${'x+' * 40}z$")
    reply = chat(visit(page, hosted.url), "Show me")
    expect(last := reply.locator("mi", has_text="z")).to_be_attached()
    expect(last).not_to_be_in_viewport()
    reply.locator("math").last.evaluate("formula => formula.scrollBy(10_000, 0)")
    expect(last).to_be_in_viewport()
    boxed, cancelled = reply.locator("menclose").all()
    expect(boxed).to_have_css("border-top-style", "solid")
    expect(cancelled).to_have_css("border-top-style", "none")


def test_html_from_the_model_or_the_user_stays_text(page, hosted):
    saying(page, f"*See* {MARKUP}")
    reply = chat(visit(page, hosted.url), MARKUP)
    expect(reply.locator(".text")).to_have_text(f"See {MARKUP.replace('&amp;', '&')}")
    expect(page.locator(".question")).to_have_text(MARKUP)
    expect(page.locator("#log").locator("img, b")).to_have_count(0)


def test_a_reply_runs_nothing_loads_nothing_and_styles_nothing(page, hosted):
    """The fixture fails on any breach of the policy, so the policy alone can't pass this."""
    stand_in(page, delta(content="\n\n".join([*UNSAFE, "**end**"])))
    text = chat(visit(page, hosted.url), "Hello").locator(".text")
    expect(text.locator("strong")).to_have_text("end")
    expect(text).to_contain_text(UNSAFE[0])
    expect(text.locator("script, style, img, iframe, [style], [onclick], .drawer")).to_have_count(0)
    links = text.locator("[href]:not(use)").evaluate_all(
        "all => all.map((a) => [a.href, a.target, a.rel])"
    )
    opened = ["_blank", "noopener noreferrer"]
    assert links == [["http://localhost/g.png", *opened], ["http://localhost/", *opened]]
    expect(page).to_have_title("Hello · Tailrace")


def test_the_sanitiser_holds_even_if_the_parser_lets_html_through(monkeypatch):
    monkeypatch.setitem(markdown._parser.options, "html", True)
    html = markdown.render(f'{UNSAFE[0]}{UNSAFE[1]}{UNSAFE[2]}<p id="log" class="x" style="top:0">')
    assert tags_of(html) == [("p", {})]


@pytest.mark.parametrize(
    ("text", "displays"),
    [
        (r"$x_1$ and \(y_2\)", ["inline", "inline"]),
        (r"So $$a*b*c$$ and \[ a^2 \]", ["block", "block"]),
        ("So:\n\\[\na\n- b\n=\nc\n\\]\nDone.", ["block"]),
        ("1. So:\n   $$\n   a\n   + b\n   $$", ["block"]),
        (r"$5 and $6, $5-$6, `$x$`, \$x\$, \[1\]", []),
        ("5$ and 6$", []),
        (r"$\def\a{xx}\a\a$ and $\frac{$ and $x^$", []),
    ],
)
def test_formulas_are_told_from_other_text(text, displays):
    tags = tags_of(markdown.render(text))
    assert [attributes["display"] for tag, attributes in tags if tag == "math"] == displays
    assert not {"em", "ul", "h1"} & {tag for tag, _ in tags}


def test_a_stream_is_formatted_as_it_arrives_with_few_calls_and_reads_well_without_them(
    page, gated
):
    server, gate = gated()
    calls, text = [], "*One* two\n\n- " + "x" * 120
    page.on("request", lambda request: request.url.endswith("/markdown") and calls.append(request))
    saying(page, text)
    gate.permits.release(12)
    reply = send(visit(page, server.url), "Go on")
    expect(reply.locator("em")).to_have_text("One")
    expect(reply).to_have_attribute("aria-busy", "true")

    page.evaluate("{ performance.now = () => 0 }")  # No pause between calls ends from here on.
    before = len(calls)
    gate.open()
    finished(reply)
    expect(reply.locator(".text li")).to_have_text("x" * 120)
    expect(reply.locator(".plain")).to_have_count(0)
    assert len(calls) - before <= 2

    page.route(MARKDOWN, lambda route: route.abort())
    reload(page)
    expect(reply.locator("em")).to_have_text("One")
    expect(chat(page, "Again").locator(".plain")).to_have_text(text)
    page.unroute(MARKDOWN)
    expect(reply.locator("em")).to_have_text("One")


def test_a_reply_past_the_limit_stays_plain_and_says_so(page, hosted):
    stand_in(page, delta(content="**a** " + "word " * (routes.MAX_MARKDOWN_BYTES // 5)))
    reply = chat(visit(page, hosted.url), "Hello")
    expect(reply.locator(".note")).to_contain_text("too long")
    expect(reply.locator(".plain")).to_contain_text("**a** word")


@pytest.mark.parametrize(
    "text",
    ["# a\n" * 200, "*a " * 200, "a\n" * 200, "> a\n" * 200, "|a|\n|-|\n" + "|b|\n" * 200],
    ids=["blocks", "one line", "paragraph", "quote", "table"],
)
def test_the_deadline_is_checked_inside_every_kind_of_block(hosted, monkeypatch, text):
    """Each reading of the clock moves it by a hundredth of the limit."""
    clock = itertools.count(step=markdown.MAX_CPU_SECONDS / 100)
    monkeypatch.setattr(markdown, "time", SimpleNamespace(thread_time=clock.__next__))
    response = hosted.http.post("/page/markdown", content=text)
    assert (response.status_code, "more than 1 s to render" in response.text) == (400, True)
    assert rendered(hosted, "a") == "<p>a</p>\n"


def test_bytes_that_are_not_utf8_are_replaced(hosted):
    assert rendered(hosted, b"a\xff") == "<p>a\ufffd</p>\n"
