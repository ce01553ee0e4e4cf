"""Writes the figures of `docs/benchmarks.md` from `benchmarks/results.json`, after merging any new runs into that file.

It needs no GPU.
"""

import argparse
import json
import textwrap
from pathlib import Path
from statistics import geometric_mean

from . import report
from .report import Results, Table
from .suites import SUITES

RECORDED = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parent.parent / "docs/benchmarks.md"
MARKER = "<!-- `make docs` writes the rest of this page from benchmarks/results.json. -->"
PACKAGES = {
    "nvidia-cutlass-dsl": "CuTeDSL",
    "torch": "torch",
    "jax": "JAX",
    "quack-kernels": "QuACK",
    "transformers": "transformers",
    "peft": "peft",
    "sonic-moe": "SonicMoE",
    "deep-gemm": "DeepGEMM",
    "vllm": "vLLM",
    "triton": "Triton",
    "nvidia-cudnn-frontend": "cuDNN frontend",
}


def save(results: Results, path: Path) -> None:
    """Writes a results file."""
    path.write_text(json.dumps(results, indent=1) + "\n")


def _place(table: Table) -> tuple[str, bool]:
    return table["gpu"], "seed" in table


def merged(recorded: Results, new: Results) -> Results:
    """A new table replaces its suite's table of the same GPU, of listed or of drawn shapes. The others stay."""
    results = dict(recorded)
    for suite, tables in new.items():
        if not all(table["commit"] for table in tables):
            raise ValueError(f"the run of {suite} does not name its commit: give it with --commit")
        places = set(map(_place, tables))
        results[suite] = tables + [table for table in recorded.get(suite, []) if _place(table) not in places]
    return results


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)


def _summary(results: Results) -> str:
    rows = [row for table in report.charted(results).values() for row in table["rows"]]
    leads = [min(row["ratios"][peer] for peer in row["peers"]) for row in rows]
    return _paragraph(
        f"Over the chart's {len(leads)} workloads we run at {geometric_mean(leads):.2f} times the fastest peer of "
        f"each, and at {min(leads):.2f} at worst."
    )


def _origin(table: Table) -> str:
    versions = ", ".join(f"{PACKAGES[name]} {version}" for name, version in table["versions"].items())
    text = f"**{table['gpu']}**, commit {table['commit']}; {versions}."
    if table["limits"] and report.has_bound(table["rows"]):
        text += " The bound is from {tflops:.0f} TFLOP/s and {terabytes:.2f} TB/s.".format(**table["limits"])
    if "seed" in table:
        text += f" Shapes drawn with `--seed {table['seed']}`."
    if "absent" in table:
        text += f" Not installed: {', '.join(table['absent'])}."
    return _paragraph(text)


def section(name: str, tables: list[Table]) -> str:
    """A suite's heading, remark and tables."""
    suite = SUITES[name]
    parts = [f"## {suite.title} (`{name}`)", _paragraph(suite.remark)]
    for table in tables:
        parts += [_origin(table), report.markdown(table)]
    return "\n\n".join(filter(None, parts))


def page(results: Results) -> str:
    """The page's text up to the marker, and then these figures."""
    written_by_hand, _ = PAGE.read_text().split(MARKER)
    parts = [written_by_hand + MARKER, "## Summary", "![Speed over each peer](benchmarks.png)", _summary(results)]
    parts += [section(name, results[name]) for name in SUITES if name in results]
    return "\n\n".join(parts) + "\n"


def publish(runs: list[Results]) -> None:
    """Merges the runs into the recorded results, and rewrites the page. The chart is drawn if a run changed it."""
    results = json.loads(RECORDED.read_text())
    for run in runs:
        results = merged(results, run)
    save(results, RECORDED)
    PAGE.write_text(page(results))
    if any(map(report.charted, runs)):
        report.chart(results, PAGE.with_suffix(".png"))


def main() -> None:
    """Publishes the runs that the arguments name."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="results.json files that `python -m benchmarks` wrote")
    parser.add_argument("--commit", help="that the runs were made at, in place of what they say")
    args = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in args.runs]
    for run in runs:
        for tables in run.values():
            for table in tables:
                table["commit"] = args.commit or table["commit"]
    try:
        publish(runs)
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
