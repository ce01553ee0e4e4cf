"""Fills the disk cache for an architecture. It needs no GPU."""

import multiprocessing
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from typing import Any

from ..backends.cute import compiler
from ..backends.cute.lowering import Launch, Lowering, always
from ..backends.cute.plan import Config
from ..backends.cute.sm80 import kernel as portable
from ..backends.cute.sm90 import cost_model as config
from ..backends.cute.sm90.cost_model import Choice
from ..engine import operation
from ..runtime.targets import ARCHITECTURES, PORTABLE, Target
from .examples import EXAMPLES, on_host, select


def launches_of(action: Callable[[], Any], target: Target, configs: Iterable[Config] = ()) -> list[Launch]:
    """What the host calls in `action` would launch on a GPU, and under each of `configs`: one for each kernel."""
    with operation.recording() as programs:
        action()
    preferences = [always(None), *(always(Choice(option)) for option in configs)]
    lowerings = [Lowering(program.steps, target, prefer=prefer) for prefer in preferences for program in programs]
    return [*{launch.signature: launch for lowering in lowerings for launch in lowering.launches}.values()]


def _compile(launch: Launch, arch: str) -> None:
    compiler.cached_object(launch, arch)


def in_parallel(launches: Iterable[Launch], arch: str, jobs: int) -> Iterator[Launch]:
    """Yields each kernel's launch once it is compiled."""
    distinct = {launch.signature: launch for launch in launches}.values()
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        work = {pool.submit(_compile, launch, arch): launch for launch in distinct}
        for done in as_completed(work):
            done.result()
            yield work[done]


def in_another_process(launches: list[Launch], arch: str) -> None:
    """Workers import their parent's main module again, so their parent must not be a user's script."""
    if launches:
        script = "import pickle, sys, fusemm.tools.precompile as p; [*p.in_parallel(*pickle.load(sys.stdin.buffer))]"
        work = pickle.dumps((launches, arch, min(os.cpu_count() or 1, 16)))
        subprocess.run([sys.executable, "-c", script], input=work, check=False)  # What it misses compiles on use.


def precompile(arch: str, only: list[str] | None, mainloops: list[str] | None, jobs: int) -> None:
    """Every config is compiled, since sizes choose among them."""
    possible, launches = ARCHITECTURES[arch].mainloops, dict[Any, tuple[str, Launch]]()
    if set(mainloops or ()) - set(possible):
        raise ValueError(f"--mainloop must be {' or '.join(possible)} on {arch}")
    for mainloop in mainloops or possible[: 1 if arch == "sm_90a" else None]:
        for label in select(only):
            configs = portable.CONFIGS if mainloop == PORTABLE else config.CONFIGS
            found = launches_of(partial(EXAMPLES[label], on_host), Target(arch, 132, mainloop), configs)
            launches |= {launch.signature: (label, launch) for launch in found}
    for number, done in enumerate(in_parallel((launch for _, launch in launches.values()), arch, jobs), 1):
        print(f"[{number}/{len(launches)}] {launches[done.signature][0]}", flush=True)
