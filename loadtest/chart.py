"""Charts the first table of docs/performance.md, which is the only source of its figures."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_DOCS = Path(__file__).parents[1] / "docs"
_ENGINES = {
    "Tailrace": "#0b6e99",
    "ik_llama.cpp": "#9c4f2e",
    "llama.cpp": "#c98a2b",
    "OpenVINO": "#8d8d8d",
}
_BAR = 0.2


def speed_rows(page: str) -> list[dict[str, str]]:
    """The rows of the page's speed table, each keyed by column heading."""
    table = next(part for part in page.split("\n\n") if part.startswith("| Model | Weights | Work"))
    headings, _, *rows = ([c.strip() for c in line.split("|")[1:-1]] for line in table.splitlines())
    return [dict(zip(headings, row, strict=True)) for row in rows]


def draw(rows: list[dict[str, str]]) -> Figure:
    figure = Figure((10, 3), layout="constrained")
    workloads = list(dict.fromkeys(row["Workload"] for row in rows))
    for index, workload in enumerate(workloads):
        axes = figure.add_subplot(1, len(workloads), index + 1, title=workload, xlabel="tokens/s")
        own = [row for row in rows if row["Workload"] == workload]
        for place, (engine, colour) in enumerate(_ENGINES.items()):
            rates = [float(row[engine].replace(",", "")) for row in own]
            heights = [line + (place - (len(_ENGINES) - 1) / 2) * _BAR for line in range(len(own))]
            axes.barh(heights, rates, _BAR, color=colour, label=None if index else engine)
        names = ["" if index else f"{row['Model']} {row['Weights']}" for row in own]
        axes.set_yticks(range(len(own)), names)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(_ENGINES), frameon=False)
    return figure


if __name__ == "__main__":
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tailrace"}):
        chart = draw(speed_rows((_DOCS / "performance.md").read_text(encoding="utf-8")))
        chart.savefig(_DOCS / "images/speed.svg", metadata={"Date": None, "Creator": None})
