"""Results as Markdown tables and as a chart. A ratio is the rival's time over ours, so above 1 we are faster."""

from pathlib import Path
from statistics import geometric_mean

from .contest import OURS

FASTEST = "fastest peer"


def ratios(row: dict) -> dict[str, float]:
    found = {name: ms / row["ms"][OURS] for name, ms in row["ms"].items() if name != OURS}
    return found | ({FASTEST: min(map(found.get, row["peers"]))} if len(row["peers"]) > 1 else {})


def _figure(value: float) -> str:
    return f"{value:.2f}" if value < 20 else f"{value:.0f}"


def table(rows: list[dict]) -> str:
    rivals = list(dict.fromkeys(name for row in rows for name in ratios(row)))
    notes = list(
        dict.fromkeys((kind, name) for row in rows for kind, figures in row["notes"].items() for name in figures)
    )
    lines = [["workload", "ms", "TFLOP/s", *rivals, *(": ".join(filter(None, note)) for note in notes)]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        ms, found = row["ms"][OURS], ratios(row)
        lines.append(
            [
                row["workload"],
                f"{ms:.3g}",
                f"{row['flops'] / ms / 1e9:.0f}" if row["flops"] else "",
                *(f"{found[name]:.2f}" if name in found else "" for name in rivals),
                *(_figure(row["notes"][kind][name]) if name in row["notes"][kind] else "" for kind, name in notes),
            ]
        )
    if rivals and all(row["flops"] for row in rows):
        means = (geometric_mean(ratios(row)[name] for row in rows) for name in rivals)
        lines.append(["**geometric mean**", "", "", *(f"**{mean:.2f}**" for mean in means), *[""] * len(notes)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    shown = {name: suite for name, suite in results["suites"].items() if name in ("forward", "dglu", "wgrad", "moe")}
    if not shown:
        return
    heights = [len(suite["rows"]) + 1 for suite in shown.values()]
    figure = Figure(figsize=(8.5, 0.4 * sum(heights) + 0.6), layout="constrained")
    figure.suptitle(f"Speed of fusemm over each peer, {results['gpu']}")
    panels = figure.subplots(len(shown), squeeze=False, height_ratios=heights, sharex=True)[:, 0]
    for panel, suite in zip(panels, shown.values(), strict=True):
        rows = suite["rows"]
        for shift, label in ((-0.2, "QuACK, the faster scheduler"), (0.2, "torch or transformers, the fastest")):
            found = [min(ratios(row)[x] for x in row["peers"] if ("QuACK" in x) == ("QuACK" in label)) for row in rows]
            bars = panel.barh([place + shift for place in range(len(rows))], found, 0.4, label=label)
            panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
        panel.set_yticks(range(len(rows)), [row["workload"] for row in rows])
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(suite["title"], loc="left", fontsize=10)
        panel.invert_yaxis()
        panel.margins(x=0.08)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
