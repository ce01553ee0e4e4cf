"""Turns a suite's contests into the rows of its table."""

import gc
import multiprocessing
import os
import sys
import traceback
from collections.abc import Collection, Sequence
from typing import Any

import torch

from . import limits
from .contest import OURS, Contest
from .data import Workload
from .report import FASTEST, Row
from .suites import SUITES

_SLOWEST_TO_COMPILE = ("model", "moe")


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _set_up(name: str, w: Workload, **options: Any) -> Contest:
    if SUITES[name].compiles_peers:
        from torch._inductor import config

        torch.compiler.reset()  # Or the shapes of earlier workloads would exhaust torch.compile's recompile limit.
        config.autotune_local_cache = False  # What warming tuned, it tuned on a shared GPU.
    _free_memory()
    return SUITES[name].set_up(w, **options)


def _warm_one(name: str, index: int) -> None:
    """A failure here shows again, in full, when the workload is timed."""
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # So that JAX gives memory back to the other processes.
    try:
        for rival, entrant in _set_up(name, SUITES[name].workloads()[index]).entrants.items():
            if rival == OURS or not name.startswith("jax"):  # XLA's tuning needs the GPU to itself.
                entrant.run()
    except Exception as error:
        print(f"warming {name} {index}: {str(error)[:80]!r}", file=sys.stderr)
    _free_memory()


def warm(names: Sequence[str], skipped: Collection[str], jobs: int) -> None:
    """Fills the disk caches of every compiler, in processes that share the GPU."""
    work = []
    for name in sorted(names, key=lambda name: name not in _SLOWEST_TO_COMPILE):
        work += [(name, index) for index, w in enumerate(SUITES[name].workloads()) if w.name not in skipped]
    with multiprocessing.get_context("spawn").Pool(jobs) as pool:
        pool.starmap(_warm_one, work, chunksize=1)


def measure(w: Workload, contest: Contest) -> Row:
    """Times a contest."""
    ms = contest.measure(flush=w.decode)
    ratios = {name: time / ms[OURS] for name, time in ms.items() if name != OURS}
    peers = [name for name in ratios if contest.entrants[name].comparable]
    if len(peers) > 1:
        ratios[FASTEST] = min(ratios[name] for name in peers)
    figures = contest.notes
    if contest.derive:
        figures = contest.derive(ms)
        ratios = {}
        peers = []
    notes = {}
    if contest.moved_bytes:
        notes["share of bound"] = limits.measure().least_ms(contest.flops, contest.moved_bytes) / ms[OURS]
    for kind, by_name in figures.items():
        notes |= {f"{kind}: {name}" if name else kind: value for name, value in by_name.items()}
    tflops = contest.flops / ms[OURS] / 1e9 if contest.flops else None
    return Row(workload=w.name, ms=ms[OURS], tflops=tflops, ratios=ratios, peers=peers, notes=notes)


def run_suite(name: str, skipped: Collection[str], **options: Any) -> tuple[list[Row], int]:
    """The rows of the workloads that ran, and the number that failed."""
    workloads = [w for w in SUITES[name].workloads() if w.name not in skipped]
    rows = []
    failures = 0
    while workloads:
        w = workloads.pop(0)  # A workload holds its tensors, so it must not stay in the list.
        try:
            rows.append(measure(w, _set_up(name, w, **options)))
        except Exception:
            traceback.print_exc()
            failures += 1
    return rows, failures
