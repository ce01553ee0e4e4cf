"""Results as Markdown tables and as a chart. A ratio is the rival's time over ours, so above 1 we are faster.

A results file maps each suite to its tables, the newest first. Each model of GPU has one of the listed workloads, and
may have one of drawn shapes.
"""

import math
from pathlib import Path
from statistics import geometric_mean
from typing import NotRequired, TypedDict

from .suites import SUITES

FASTEST = "fastest peer"
SHARE_OF_BOUND = "share of bound"
CHARTED = ("forward", "dglu", "wgrad", "moe")

_AVERAGED_NOTES = ("speed over", "time over frozen")
_MOST_NOTES = 6  # In one table. With more, each kind of note gets a table of its own.


class Row(TypedDict):
    """One workload's figures."""

    workload: str
    ms: float
    tflops: float | None
    ratios: dict[str, float]  # By rival, and `FASTEST` if there are several peers.
    peers: list[str]  # The rivals that do the same work. The others are yardsticks.
    notes: dict[str, float]  # Further figures, by their column's heading.
    failed: NotRequired[list[str]]  # The rivals that raised or were wrong.


class Table(TypedDict):
    """One suite's figures from one run."""

    gpu: str
    commit: str | None
    versions: dict[str, str]
    limits: dict[str, float] | None  # Of the card, if a row shows its share of the bound.
    rows: list[Row]
    means: dict[str, float]
    absent: NotRequired[list[str]]  # The suite's peers that were not installed.
    seed: NotRequired[int]  # That drew the shapes.


Results = dict[str, list[Table]]


def _headings(rows: list[Row], field: str) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row[field]))


def has_bound(rows: list[Row]) -> bool:
    return any(name.startswith(SHARE_OF_BOUND) for name in _headings(rows, "notes"))


def means(rows: list[Row]) -> dict[str, float]:
    """The geometric mean of each ratio that all rows have. A rival's needs alike rows, which count FLOPs."""
    columns = [("notes", name) for name in _headings(rows, "notes") if name.startswith(_AVERAGED_NOTES)]
    if all(row["tflops"] for row in rows):
        columns += [("ratios", name) for name in _headings(rows, "ratios")]
    shared = [(field, name) for field, name in columns if all(name in row[field] for row in rows)]
    return {name: geometric_mean(row[field][name] for row in rows) for field, name in shared}


def _cell(value: float | None, style: str) -> str:
    return "" if value is None else style.format(value)


def _note_cell(value: float | None) -> str:
    is_small = value is not None and value < 20
    return _cell(value, "{:.2f}" if is_small else "{:.0f}")


def _grid(table: Table, corner: str, columns: dict[str, list[str]]) -> str:
    """A Markdown table of the cells under each heading. Its corner is "workload", or the kind of note that it holds."""
    lines = [[corner, *columns], ["---"] * (1 + len(columns))]
    lines += [[row["workload"], *cells] for row, *cells in zip(table["rows"], *columns.values(), strict=True)]
    prefix = "" if corner == "workload" else f"{corner}: "
    averages = [_cell(table["means"].get(prefix + heading), "**{:.2f}**") for heading in columns]
    if any(averages):
        lines.append(["**geometric mean**", *averages])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown(table: Table) -> str:
    """The table alone."""
    rows = table["rows"]
    main = {"ms": [f"{row['ms']:.3g}" for row in rows], "TFLOP/s": [_cell(row["tflops"], "{:.0f}") for row in rows]}
    main |= {name: [_cell(row["ratios"].get(name), "{:.2f}") for row in rows] for name in _headings(rows, "ratios")}
    notes = _headings(rows, "notes")
    grids = {"workload": main}
    for name in notes:
        kind, _, entrant = name.partition(": ")
        cells = [_note_cell(row["notes"].get(name)) for row in rows]
        if entrant and len(notes) > _MOST_NOTES:
            grids.setdefault(kind, {})[entrant] = cells
        else:
            main[name] = cells
    parts = [_grid(table, corner, columns) for corner, columns in grids.items()]
    parts += [f"Failed on {row['workload']}: {'; '.join(row['failed'])}." for row in rows if "failed" in row]
    return "\n\n".join(parts)


def charted(results: Results) -> dict[str, Table]:
    """The newest table of listed workloads, of each suite that the chart shows."""
    listed = {name: [table for table in results.get(name, []) if "seed" not in table] for name in CHARTED}
    return {name: tables[0] for name, tables in listed.items() if tables}


def _fastest(row: Row, quack: bool) -> float:
    alike = [peer for peer in row["peers"] if peer.startswith(("QuACK", "SonicMoE")) == quack]
    return min((row["ratios"][peer] for peer in alike), default=math.nan)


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
    series = ((-0.2, True, "QuACK or SonicMoE, the fastest"), (0.2, False, "torch or transformers, the fastest"))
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
