"""Formats a scenario's figures as text, and as a table at the top of locust's HTML report."""

import html
import math
from dataclasses import dataclass

from loadtest.goodput import Figures

_HEADINGS = [
    ("", "user"),
    ("", "users"),
    ("", "replies"),
    ("", "failed"),
    ("hung", "up"),
    ("first token", "p50/p99 ms"),
    ("gap", "p50/p99 ms"),
    ("", "tokens/s"),
    ("goodput", "tokens/s"),
    ("objectives", "met"),
    ("prompt", "cached"),
]
_STYLE = """<style>
#goodput { max-width: 1200px; margin: 2rem auto; padding: 0 24px; overflow-x: auto }
#goodput table { width: 100%; margin-bottom: 1rem; border-collapse: collapse }
#goodput :is(th, td) { padding: .4rem .6rem; border-bottom: 1px solid #ccc; text-align: right }
#goodput :is(th, td):first-child { text-align: left }
</style>"""


def _shown(value: float, form: str) -> str:
    return "-" if math.isnan(value) else format(value, form)


def _cells(row: Figures) -> list[str]:
    return [
        row.kind,
        *map(str, (row.users, row.replies, row.failed, row.hung_up)),
        *("/".join(_shown(ms, ".0f") for ms in pair) for pair in (row.first_token_ms, row.gap_ms)),
        *(_shown(rate, ".1f") for rate in (row.throughput, row.goodput)),
        *(_shown(share, ".0%") for share in (row.met, row.cached)),
    ]


def _tagged(tag: str, texts: list[str]) -> str:
    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)


@dataclass(frozen=True)
class Summary:
    """The results of one scenario: a table of figures, with notes below it."""

    title: str
    rows: list[Figures]
    notes: list[str]

    def text(self) -> str:
        table = [*zip(*_HEADINGS, strict=True), *map(_cells, self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ("  ".join(map(str.rjust, line, widths)) for line in table)
        return "\n".join([self.title, *lines, *self.notes])

    def above(self, report: str) -> str:
        """Returns locust's HTML report with this summary inserted at the top.

        Locust's own tables hold only times, so they have no place for a rate or a fraction.
        """
        head = _tagged("th", [" ".join(heading).strip() for heading in _HEADINGS])
        body = "".join(f"<tr>{_tagged('td', _cells(row))}</tr>" for row in self.rows)
        section = (
            f"{_STYLE}<section id='goodput'>{_tagged('h2', [self.title])}"
            f"<table><tr>{head}</tr>{body}</table>{_tagged('p', self.notes)}</section>"
        )
        before, tag, after = report.rpartition("<body>")
        return before + tag + section + after
