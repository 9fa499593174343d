"""Turns a model's Markdown into HTML that can't run a script, load anything or restyle the page.

The parser keeps HTML as text and writes no such markup. The sanitiser then enforces that, with a
list of what is allowed, and the page's Content-Security-Policy is a third guard.
"""

import time
from collections.abc import Sequence
from html import escape

import nh3
from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markdown_it.utils import EnvType

from tailrace.engine.errors import RequestError
from tailrace.service.http.page import formulas

MAX_CPU_SECONDS = 1.0
_SCHEMES = {"http", "https", "mailto"}
_TAGS = "p br hr h1 h2 h3 h4 h5 h6 blockquote ul ol li pre code em strong s a"
_TABLE_TAGS = "table thead tbody tr th td"


class _Renderer(RendererHTML):
    """Each public method renders the token of its name."""

    def fence(self, tokens: Sequence[Token], idx: int, *_: object) -> str:
        language = escape("".join(tokens[idx].info.split()[:1])[:24])
        return f'<pre data-language="{language}"><code>{escape(tokens[idx].content)}</code></pre>'

    def formula(self, tokens: Sequence[Token], idx: int, _: object, env: EnvType) -> str:
        _check_deadline(env)
        html = formulas.to_html(tokens[idx].content, display=tokens[idx].info)
        return f"<p>{html}</p>" if tokens[idx].block else html

    def image(self, tokens: Sequence[Token], idx: int, *_: object) -> str:
        """A link, since showing the image would send a request to a host of the model's choice."""
        address = escape(str(tokens[idx].attrs["src"]))
        return f'<a href="{address}">{escape(tokens[idx].content) or address}</a>'

    def th_open(self, tokens: Sequence[Token], idx: int, *_: object) -> str:
        side = str(tokens[idx].attrs.get("style", "left")).removeprefix("text-align:")
        return f'<{tokens[idx].tag} align="{side}">'

    td_open = th_open


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """Any other link stays text. A relative one would point into this server."""
        return url.lower().startswith(tuple(f"{scheme}:" for scheme in _SCHEMES))


def _check_deadline(env: EnvType) -> None:
    """Even a short text can be slow, such as one with wide tables of empty cells."""
    if time.thread_time() > env["deadline"]:
        raise RequestError(f"the Markdown takes more than {MAX_CPU_SECONDS:g} s to render")


def _deadline_rule(state: StateBlock | StateInline, *_: object) -> bool:
    """The parser tries this rule first at each step. It matches nothing."""
    _check_deadline(state.env)
    return False


_parser = _Parser("js-default", {"html": False, "breaks": True}, renderer_cls=_Renderer)
# Each use of a link's definition would repeat its address, so the output would have no bound.
_parser.disable("reference")
# With `alt`, the rule also runs at each line inside those blocks.
_parser.block.ruler.before(
    "table", "deadline", _deadline_rule, {"alt": ["paragraph", "blockquote", "list"]}
)
_parser.inline.ruler.before("text", "deadline", _deadline_rule)
_parser.block.ruler.before("fence", "formula", formulas.on_own_lines, {"alt": ["paragraph"]})
_parser.inline.ruler.before("escape", "formula", formulas.in_text)

_cleaner = nh3.Cleaner(
    tags={*_TAGS.split(), *_TABLE_TAGS.split(), *formulas.TAGS.split()},
    attributes={
        "*": set(),
        "a": {"href"},
        "ol": {"start"},
        "pre": {"data-language"},
        "th": {"align"},
        "td": {"align"},
        **formulas.ATTRIBUTES,
    },
    url_schemes=_SCHEMES,
    set_tag_attribute_values={"a": {"target": "_blank"}},
)


def render(text: str) -> str:
    """Raises RequestError if it takes too long."""
    return _cleaner.clean(_parser.render(text, {"deadline": time.thread_time() + MAX_CPU_SECONDS}))
