import re
from pathlib import Path

import pytest

from loadtest.chart import draw, speed_rows

ROWS = speed_rows((Path(__file__).parents[2] / "docs/performance.md").read_text(encoding="utf-8"))
PEERS = "ik_llama.cpp", "llama.cpp", "OpenVINO"


def number(text):
    return float(re.sub(r"[^\d.]", "", text))


def test_each_ratio_is_to_the_fastest_peer():
    assert len(ROWS) == 6
    for row in ROWS:
        fastest = max(number(row[name]) for name in PEERS)
        assert number(row["Ratio"]) == pytest.approx(number(row["Tailrace"]) / fastest, rel=0.01)


def test_the_bars_are_the_tables_figures():
    bars = [bar.get_width() for axes in draw(ROWS).axes for bar in axes.patches]
    figures = [number(row[name]) for row in ROWS for name in ("Tailrace", *PEERS)]
    assert sorted(bars) == sorted(figures)
