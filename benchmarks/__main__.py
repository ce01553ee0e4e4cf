"""Runs the suites, prints their tables, and writes `results.json`, `tables.md` and `chart.png`."""

import argparse
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU with torch here.

import torch

from . import limits, measuring, peers, publish, report
from .measuring import Selection
from .report import Results, Row, Table
from .suites import SUITES


def _commit() -> str | None:
    """The checkout's, marked if files have changed since. None outside a repository."""
    if not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, check=False)
    return done.stdout.strip() or None


def _versions() -> dict[str, str]:
    versions = {}
    for package in publish.PACKAGES:
        with suppress(metadata.PackageNotFoundError):  # A suite needs only its own peers.
            versions[package] = metadata.version(package)
    return {package: version for package, version in versions.items() if version}


def _table(suite: str, rows: list[Row], args: argparse.Namespace) -> Table:
    table = Table(
        gpu=torch.cuda.get_device_name(),
        commit=args.commit,
        versions=_versions(),
        limits=limits.measure()._asdict() if report.has_bound(rows) else None,
        rows=rows,
        means=report.means(rows),
    )
    if absent := [peer for peer in SUITES[suite].peers if not peers.is_installed(peer)]:
        table["absent"] = absent
    if args.seed is not None:
        table["seed"] = args.seed
    return table


def _choose_workloads(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Sets `args.selection`, and `args.suites` if none was named."""
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    args.selection = Selection(args.only, args.skip, args.seed)
    if fixed := [name for name in args.suites if args.seed is not None and not SUITES[name].workloads.drawn]:
        parser.error(f"--seed draws no shapes for {', '.join(fixed)}")
    args.suites = args.suites or [name for name in SUITES if args.selection.workloads(name)]
    names = [w.name for suite in args.suites for w in args.selection.workloads(suite)]
    if unmatched := [part for part in args.only if not any(part in name for name in names)]:
        parser.error(f"--only matches no workload with {', '.join(unmatched)}; --list shows them")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"of {', '.join(SUITES)}; all by default")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("out"))
    parser.add_argument("--jobs", type=int, default=0, help="compile first, in this many processes that share the GPU")
    parser.add_argument("--only", nargs="+", default=[], metavar="PART", help="workloads with one of these in the name")
    parser.add_argument("--skip", nargs="+", default=[], metavar="WORKLOAD")
    parser.add_argument("--seed", type=int, help="draw real models' shapes with it, in place of the listed ones")
    parser.add_argument("--list", action="store_true", help="only print the workloads; needs no GPU")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="another checkout, for the host suite to time too")
    parser.add_argument("--publish", action="store_true", help="merge the run into the recorded results")
    parser.add_argument("--commit", default=_commit(), help="to record with the run; by default git's")
    args = parser.parse_args()
    _choose_workloads(parser, args)
    if args.baseline and "host" not in args.suites:
        parser.error("--baseline is for the host suite")
    if args.baseline and not (args.baseline / "python/fusemm").is_dir():
        parser.error(f"--baseline must be a checkout of fusemm, but {args.baseline} has no python/fusemm")
    if args.publish and not args.commit:
        parser.error("--publish needs --commit outside a git repository")
    if not args.list and not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")
    return args


def main() -> int:
    """Runs the suites that the arguments name. The exit status is 0 only if every workload ran."""
    args = _arguments()
    if args.list:
        for name in args.suites:
            print(f"{name}:", *(w.name for w in args.selection.workloads(name)))
        return 0
    measuring.search_peer_configs(args.suites, args.selection)
    if args.jobs:
        measuring.warm(args.suites, args.selection, args.jobs)
    args.out.mkdir(parents=True, exist_ok=True)
    results: Results = {}
    sections = []
    failures = 0
    for name in args.suites:
        options = {"baseline": args.baseline} if name == "host" else {}
        rows, failed = measuring.run_suite(name, args.selection, **options)
        failures += failed
        if not rows:
            continue
        results[name] = [_table(name, rows, args)]
        sections.append(publish.section(name, results[name]))
        print(sections[-1], end="\n\n", flush=True)
        # After each suite, so that a run that is cut short leaves what it measured.
        (args.out / "tables.md").write_text("\n\n".join(sections) + "\n")
        publish.save(results, args.out / "results.json")
    report.chart(results, args.out / "chart.png")
    if failures:
        print(f"{failures} workloads failed{', so nothing is published' if args.publish else ''}", file=sys.stderr)
        return 1
    if args.publish:
        publish.publish([results])
    return 0


if __name__ == "__main__":
    sys.exit(main())
