"""What a call costs besides its products: routing, time on the host, and compiling."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

import torch

import fusemm

from . import host_calls
from .contest import HOST_BOUND, OURS, Contest, Entrant, Notes, alone, unchecked
from .data import Workload

CHILD = (sys.executable, "-m", "benchmarks.host_calls")
_ROOT = Path(__file__).parent.parent
_CHILDREN = 3  # For each checkout. The same code runs a few percent faster in one process than in another.
_CHOSEN_EXPERTS = 64


def routing(w: Workload) -> Contest:
    """The layer beside the same with only the experts that are chosen."""
    x = w.x[: w.tokens]
    ids = torch.randint(_CHOSEN_EXPERTS, (w.tokens, w.top_k), generator=torch.Generator().manual_seed(0)).to(w.device)
    weights = w.prob.view(w.tokens, w.top_k)

    def entrant(experts: int) -> Entrant:
        run = partial(fusemm.moe, x, w.w_down[:experts], w.w_down[:experts], ids, weights, activation="relu")
        return Entrant(run, alone)

    def derive(ms: dict[str, float]) -> Notes:
        return {f"time over that with {_CHOSEN_EXPERTS} experts": {"": ms[OURS] / ms["chosen"]}}

    return Contest(0, {OURS: entrant(w.experts), "chosen": entrant(_CHOSEN_EXPERTS)}, derive=derive, burst_ms=30)


class Checkout:
    """Child processes that time calls with the package in one folder. They end when this process does."""

    def __init__(self, package_parent: Path) -> None:
        self._folder = package_parent.resolve()
        path = os.pathsep.join(filter(None, [str(self._folder), os.environ.get("PYTHONPATH")]))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = os.environ | {"PYTHONPATH": path}
        self._children = [subprocess.Popen(CHILD, cwd=_ROOT, env=environment, **pipes) for _ in range(_CHILDREN)]
        self._turns = itertools.cycle(self._children)

    def _answer(self, child: subprocess.Popen) -> str:
        for line in child.stdout:
            if line.startswith(host_calls.ANSWER):
                return line.removeprefix(host_calls.ANSWER).strip()
        raise RuntimeError(f"the process that times {self._folder} ended with status {child.wait()}")

    def await_ready(self) -> None:
        """Waits until the children are warm, and checks that they loaded the right package."""
        for child in self._children:
            loaded = Path(self._answer(child)).resolve()
            if loaded.parent.parent != self._folder:
                raise RuntimeError(f"the package in {self._folder} was to be timed, but {loaded} was loaded")

    def time(self, name: str, count: int = 1) -> float:
        """Milliseconds a call, in the next child."""
        child = next(self._turns)
        print(name, count, file=child.stdin, flush=True)
        return float(self._answer(child))


@cache
def _checkouts(baseline: Path) -> tuple[Checkout, Checkout]:
    ours = Checkout(Path(fusemm.__file__).parent.parent)
    theirs = Checkout(baseline / "python")
    ours.await_ready()
    theirs.await_ready()
    return ours, theirs


def host(w: Workload, baseline: Path | None = None) -> Contest:
    """With a baseline, which is another checkout, each side runs in child processes that take turns."""
    if baseline is None:
        entrants = {
            OURS: Entrant(host_calls.call_of(w), unchecked),
            "torch.mm": Entrant(host_calls.yardstick_of(w), None),
        }
        return Contest(0, entrants, host_calls.host_time, **HOST_BOUND)
    ours, theirs = _checkouts(baseline)
    entrants = {
        OURS: Entrant(partial(ours.time, w.name), unchecked),
        "torch.mm": Entrant(partial(ours.time, "torch.mm"), None),
        "baseline": Entrant(partial(theirs.time, w.name), None),
    }
    return Contest(0, entrants, lambda run, count, flush: run(count), **HOST_BOUND)


def cold_start(w: Workload) -> Contest:
    """A new process's first training step: from an empty cache, and then from what that one left."""
    command = sys.executable, "-m", "benchmarks.first_step", json.dumps(asdict(w))
    ms = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in ("empty cache", "full cache"):
            printed = subprocess.check_output(command, cwd=_ROOT, env=os.environ | {"FUSEMM_CACHE_DIR": folder})
            ms[name] = float(printed.split()[-1])
    entrants = {name: Entrant(partial(ms.get, name), None) for name in ms}
    notes = {"seconds": {name: time / 1e3 for name, time in ms.items()}, "cores": {"": len(os.sched_getaffinity(0))}}
    return Contest(0, entrants, lambda run, count, flush: run(), derive=lambda ms: notes)
