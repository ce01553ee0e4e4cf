"""Results as Markdown tables and as a chart. A ratio is the rival's time over ours, so above 1 we are faster.

A results file maps each suite to its tables, one for each model of GPU, the newest first.
"""

from pathlib import Path
from statistics import geometric_mean
from typing import TypedDict

from .suites import SUITES

FASTEST = "fastest peer"
CHARTED = ("forward", "dglu", "wgrad", "moe")


class Row(TypedDict):
    """One workload's figures."""

    workload: str
    ms: float
    tflops: float | None
    ratios: dict[str, float]  # By rival, and `FASTEST` if there are several peers.
    peers: list[str]  # The rivals that do the same work. The others are yardsticks.
    notes: dict[str, float]  # Further figures, by their column's heading.


class Table(TypedDict):
    """One suite's figures from one run."""

    gpu: str
    commit: str | None
    versions: dict[str, str]
    limits: dict[str, float] | None  # Of the card, if a row shows its share of the bound.
    rows: list[Row]
    means: dict[str, float]


Results = dict[str, list[Table]]


def _headings(rows: list[Row], field: str) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row[field]))


def means(rows: list[Row]) -> dict[str, float]:
    """The geometric mean of each ratio that all rows have. Only rows that count FLOPs are alike enough for one."""
    if not all(row["tflops"] for row in rows):
        return {}
    shared = [name for name in _headings(rows, "ratios") if all(name in row["ratios"] for row in rows)]
    return {name: geometric_mean(row["ratios"][name] for row in rows) for name in shared}


def _cell(value: float | None, style: str) -> str:
    return "" if value is None else style.format(value)


def _note_cell(value: float | None) -> str:
    is_small = value is not None and value < 20
    return _cell(value, "{:.2f}" if is_small else "{:.0f}")


def markdown(table: Table) -> str:
    """The table alone."""
    rivals = _headings(table["rows"], "ratios")
    notes = _headings(table["rows"], "notes")
    lines = [["workload", "ms", "TFLOP/s", *rivals, *notes]]
    lines.append(["---"] * len(lines[0]))
    for row in table["rows"]:
        cells = [row["workload"], f"{row['ms']:.3g}", _cell(row["tflops"], "{:.0f}")]
        cells += [_cell(row["ratios"].get(name), "{:.2f}") for name in rivals]
        cells += [_note_cell(row["notes"].get(name)) for name in notes]
        lines.append(cells)
    if table["means"]:
        cells = [_cell(table["means"].get(name), "**{:.2f}**") for name in rivals]
        lines.append(["**geometric mean**", "", "", *cells, *[""] * len(notes)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def charted(results: Results) -> dict[str, Table]:
    """The newest table of each suite that the chart shows."""
    return {name: results[name][0] for name in CHARTED if name in results}


def _fastest(row: Row, quack: bool) -> float:
    return min(row["ratios"][peer] for peer in row["peers"] if ("QuACK" in peer) == quack)


def chart(results: Results, path: Path) -> None:
    """Draws the chart, if any of its suites is among the results."""
    shown = charted(results)
    if not shown:
        return
    from matplotlib.figure import Figure

    heights = [len(table["rows"]) + 1 for table in shown.values()]
    figure = Figure(figsize=(8.5, 0.4 * sum(heights) + 0.6), layout="constrained")
    figure.suptitle("Speed of fusemm over each peer")
    panels = figure.subplots(len(shown), squeeze=False, height_ratios=heights, sharex=True)[:, 0]
    series = ((-0.2, True, "QuACK, the faster scheduler"), (0.2, False, "torch or transformers, the fastest"))
    for panel, (name, table) in zip(panels, shown.items(), strict=True):
        rows = table["rows"]
        for shift, quack, label in series:
            places = [place + shift for place in range(len(rows))]
            bars = panel.barh(places, [_fastest(row, quack) for row in rows], 0.4, label=label)
            panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
        panel.set_yticks(range(len(rows)), [row["workload"] for row in rows])
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(f"{SUITES[name].title}, {table['gpu']}", loc="left", fontsize=10)
        panel.invert_yaxis()
        panel.margins(x=0.08)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
