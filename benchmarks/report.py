"""Results as Markdown tables and as a chart. A ratio is the rival's time over ours, so above 1 we are faster."""

from pathlib import Path
from statistics import geometric_mean

from .contest import OURS

UNFUSED = ("torch", "torch.compile")


def ratios(row: dict) -> dict[str, float]:
    found = {name: ms / row["ms"][OURS] for name, ms in row["ms"].items() if name != OURS}
    return found | ({"best unfused": min(found[name] for name in UNFUSED)} if set(UNFUSED) <= set(found) else {})


def table(rows: list[dict]) -> str:
    rivals = list(dict.fromkeys(name for row in rows for name in ratios(row)))
    notes = list(
        dict.fromkeys((kind, name) for row in rows for kind, figures in row["notes"].items() for name in figures)
    )
    lines = [["workload", "ms", "TFLOP/s", *rivals, *(f"{kind}: {name}" for kind, name in notes)]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        ms, found = row["ms"][OURS], ratios(row)
        lines.append(
            [
                row["workload"],
                f"{ms:.3g}",
                f"{row['flops'] / ms / 1e9:.0f}" if row["flops"] else "",
                *(f"{found[name]:.2f}" if name in found else "" for name in rivals),
                *(f"{row['notes'][kind][name]:.0f}" if name in row["notes"][kind] else "" for kind, name in notes),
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
        rows, first = suite["rows"], ratios(suite["rows"][0])
        peers = [name for name in suite["rows"][0]["peers"] if name not in UNFUSED or "best unfused" not in first]
        peers = sorted(peers + ["best unfused"] * ("best unfused" in first), key=lambda name: name != "QuACK")
        for index, name in enumerate(peers):
            places = [place + (index - (len(peers) - 1) / 2) * 0.8 / len(peers) for place in range(len(rows))]
            bars = panel.barh(places, [ratios(row)[name] for row in rows], 0.8 / len(peers), label=name)
            panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
        panel.set_yticks(range(len(rows)), [row["workload"] for row in rows])
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(suite["title"], loc="left", fontsize=10)
        panel.invert_yaxis()
        panel.margins(x=0.08)
        panel.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)
    figure.savefig(path, dpi=110)
