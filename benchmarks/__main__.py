"""Runs the suites, prints their tables, and writes `results.json`, `tables.md` and `chart.png`."""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import sys
import traceback
from importlib.metadata import version
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU with torch here.

import torch
import torch._inductor.config

from . import data, extension_suites, layer_suites, limits, model_suite, report
from .contest import OURS


def _all():
    return data.load("dense", "grouped")


def _large_grouped():
    return [w for w in data.load("grouped") if not w.decode]


# Name: title, the function that sets up one workload's contest, and the workloads.
SUITES = {
    "forward": ("SwiGLU GEMM, pre-activation stored", "kernel_suites.forward", _all),
    "dglu": ("dSwiGLU GEMM", "kernel_suites.dglu", _large_grouped),
    "wgrad": ("Weight gradient", "kernel_suites.wgrad", _large_grouped),
    "scaled": ("Block-scaled inputs beside our bf16", "format_suites.scaled", _all),
    "decode": ("Decoding with quantised weights", "format_suites.decode", lambda: [w for w in _all() if w.decode]),
    "fp8": ("SwiGLU GEMM from plain FP8", "format_suites.fp8", lambda: data.load("dense")[:3]),
    "growth": ("Ten times the rows", "layer_suites.growth", layer_suites.growth_workloads),
    "portable": ("The portable mainloop, plain GEMM", "kernel_suites.portable", lambda: data.load("dense")[:3]),
    "host": ("Host time of a call", "layer_suites.host", layer_suites.host_workloads),
    "mlp": ("Dense MLP, forward and backward", "layer_suites.mlp", lambda: data.load("dense")),
    "moe": ("MoE layer, forward and backward", "layer_suites.moe", _large_grouped),
    "published": ("MoE layer on SonicMoE's shapes", "layer_suites.published", lambda: data.load("published")),
    "model": ("Four Qwen3-30B-A3B decoder layers in transformers", "model_suite.model", model_suite.workloads),
    "custom": ("A user's gated activation", "extension_suites.custom", lambda: data.load("dense")),
    "splines": ("Spline sampling of a 192-cubed volume", "extension_suites.splines", extension_suites.spline_workloads),
    "jax-forward": ("SwiGLU GEMM under jax.jit", "jax_suites.forward", _all),
    "jax-ragged-dot": ("ragged_dot", "jax_suites.ragged_dot", lambda: data.load("grouped")),
    "jax-moe": ("MoE layer under jax.jit", "jax_suites.moe", _large_grouped),
}


def _contest(suite: str, w: data.Workload):
    module, function = SUITES[suite][1].split(".")
    torch.compiler.reset()  # Or the shapes of earlier workloads would exhaust torch.compile's recompile limit.
    torch._inductor.config.autotune_local_cache = False  # What warming tuned, it tuned on a shared GPU.
    gc.collect()
    torch.cuda.empty_cache()
    return getattr(importlib.import_module(f".{module}", __package__), function)(w)


def _warm(job: tuple[str, int]) -> None:
    """Fills the disk caches of every compiler. A failure here shows again, in full, when it is timed."""
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # So that JAX gives memory back to the other processes.
    try:
        for name, entrant in _contest(job[0], SUITES[job[0]][2]()[job[1]]).entrants.items():
            if name == OURS or not job[0].startswith("jax"):  # XLA's tuning needs the GPU to itself.
                entrant.run()
    except Exception as error:
        print(f"warming {job}: {str(error)[:80]!r}", file=sys.stderr)
    gc.collect()
    torch.cuda.empty_cache()


def _measure(suite: str, w: data.Workload) -> dict:
    contest = _contest(suite, w)
    peers = [name for name, entrant in contest.entrants.items() if entrant.comparable and name != OURS]
    ms, notes = contest.measure(w.decode), contest.notes
    if contest.moved_bytes:
        notes = {
            "share of bound": {"": limits.measure().least_ms(contest.flops, contest.moved_bytes) / ms[OURS]}
        } | notes
    if contest.derive:
        ms, notes = {OURS: ms[OURS]}, contest.derive(ms)
    return {"workload": w.name, "flops": contest.flops, "ms": ms, "peers": peers, "notes": notes}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"of {', '.join(SUITES)}; all by default")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("out"))
    parser.add_argument("--jobs", type=int, default=0, help="compile first, in this many processes that share the GPU")
    parser.add_argument("--skip", nargs="+", default=[], metavar="WORKLOAD")
    args = parser.parse_args()
    names, failures = args.suites or list(SUITES), 0
    if unknown := set(names) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")
    if args.jobs:
        jobs = [(name, index) for name in names for index, w in enumerate(SUITES[name][2]()) if w.name not in args.skip]
        jobs.sort(key=lambda job: job[0] not in ("model", "moe"))  # The slowest first.
        with multiprocessing.get_context("spawn").Pool(args.jobs) as pool:
            pool.map(importlib.import_module("benchmarks.__main__")._warm, jobs, chunksize=1)
    packages = ("nvidia-cutlass-dsl", "torch", "jax", "quack-kernels", "transformers")
    results = {
        "gpu": torch.cuda.get_device_name(),
        "versions": {name: version(name) for name in packages},
        "limits": limits.measure()._asdict(),
        "suites": {},
    }
    args.out.mkdir(parents=True, exist_ok=True)
    text = "{gpu}: {tflops:.0f} TFLOP/s and {terabytes:.2f} TB/s\n\n".format(gpu=results["gpu"], **results["limits"])
    print(text, end="")
    for name in names:
        title, _, load = SUITES[name]
        rows, workloads = [], [w for w in load() if w.name not in args.skip]
        while workloads:
            try:
                rows.append(_measure(name, workloads.pop(0)))
            except Exception:
                traceback.print_exc()
                failures += 1
        if rows:
            results["suites"][name] = {"title": title, "rows": rows}
            section = f"### {title} (`{name}`)\n\n{report.table(rows)}\n"
            print(section)
            text += section + "\n"
            (args.out / "tables.md").write_text(text)
            (args.out / "results.json").write_text(json.dumps(results, indent=1))
    report.chart(results, args.out / "chart.png")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
