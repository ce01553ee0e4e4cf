"""Turns a suite's contests into the rows of its table."""

import gc
import multiprocessing
import os
import random
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from . import limits, peers
from .contest import Contest
from .data import Workload
from .peers import quack
from .report import FASTEST, SHARE_OF_BOUND, Row
from .suites import SUITES

_SLOWEST_TO_COMPILE = ("model", "moe")


class Selection(NamedTuple):
    """Which workloads of each suite to run."""

    only: Collection[str] = ()  # Parts of their names.
    skipped: Collection[str] = ()
    seed: int | None = None  # Draws shapes in place of the listed ones.

    def workloads(self, suite: str) -> list[Workload]:
        found = [w for w in SUITES[suite].workloads(self.seed) if w.name not in self.skipped]
        return [w for w in found if not self.only or any(part in w.name for part in self.only)]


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


def _try_warming(what: str, action: Callable[[], Any]) -> Any:
    """A failure here shows again, in full, when the workload is timed."""
    try:
        return action()
    except Exception as error:
        print(f"warming {what}: {str(error)[:80]!r}", file=sys.stderr)


def _warm_one(name: str, w: Workload) -> None:
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # So that JAX gives memory back to the other processes.
    os.environ["FUSEMM_COMPILE_JOBS"] = "1"  # They already fill the cores.
    contest = _try_warming(f"{name} {w.name}", lambda: _set_up(name, replace(w)))
    if contest:
        rivals = [contest.ours] if name.startswith("jax") else list(contest.entrants)  # XLA tunes on an idle GPU.
        random.shuffle(rivals)  # Or processes whose workloads share kernels would all wait for the same one.
        for rival in rivals:
            _try_warming(f"{name} {w.name} {rival}", contest.entrants.pop(rival).run)
    del contest
    _free_memory()


def search_peer_configs(names: Sequence[str], selection: Selection) -> None:
    """Finds QuACK's best configs for the shapes that have none on record."""
    if peers.is_installed("QuACK"):
        for name in names:
            quack.search_missing(selection.workloads(name), SUITES[name].quack_kernels)


def warm(names: Sequence[str], selection: Selection, jobs: int) -> None:
    """Fills the disk caches of every compiler, in processes that share the GPU."""
    names = sorted((name for name in names if SUITES[name].warms), key=lambda name: name not in _SLOWEST_TO_COMPILE)
    work = [(name, w) for name in names for w in selection.workloads(name)]
    # Unlike a `Pool`'s, these processes may start compilers of their own.
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        for name, w in work:
            pool.submit(_warm_one, name, w)


def measure(w: Workload, contest: Contest) -> Row:
    """Times a contest."""
    ms, figures = contest.measure(flush=w.decode)
    ours = ms[contest.ours]
    ratios = {} if contest.derive else {name: time / ours for name, time in ms.items() if name != contest.ours}
    rivals = [name for name in ratios if contest.entrants[name].comparable]
    if len(rivals) > 1:
        ratios[FASTEST] = min(ratios[name] for name in rivals)
    notes = {}
    if contest.moved_bytes:
        notes[SHARE_OF_BOUND] = limits.measure().least_ms(contest.flops, contest.moved_bytes) / ours
    for kind, by_name in figures.items():
        notes |= {f"{kind}: {name}" if name else kind: value for name, value in by_name.items()}
    tflops = contest.flops / ours / 1e9 if contest.flops else None
    row = Row(workload=w.name, ms=ours, tflops=tflops, ratios=ratios, peers=rivals, notes=notes)
    if failed := [name for name in contest.entrants if name not in ms]:
        row["failed"] = failed
    return row


def run_suite(name: str, selection: Selection, **options: Any) -> tuple[list[Row], int]:
    """The rows of the workloads that ran, and the number in which anything failed."""
    workloads = selection.workloads(name)
    rows = []
    failures = 0
    while workloads:
        w = workloads.pop(0)  # A workload holds its tensors, so it must not stay in the list.
        print(f"{name}: {w.name}", file=sys.stderr)
        try:
            rows.append(measure(w, _set_up(name, w, **options)))
            failures += "failed" in rows[-1]
        except Exception:
            traceback.print_exc()
            failures += 1
    return rows, failures
