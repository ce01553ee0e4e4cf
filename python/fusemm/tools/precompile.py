"""Fills the disk cache for an architecture. It needs no GPU."""

import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from typing import Any

from ..backends.cute import config
from ..backends.cute.lowering import Launch, Lowering
from ..backends.cute.targets import ARCHITECTURES, Target
from ..engine import operation
from ..runtime import compiler
from .examples import EXAMPLES, on_host, select


def launches_of(action: Callable[[], Any], target: Target, ranks: Iterable[int] = (0,)) -> list[Launch]:
    """What the host calls in `action` would launch on a GPU, one for each kernel."""
    with operation.recording() as programs:
        action()
    lowerings = [Lowering(program.steps, target, rank=rank) for rank in ranks for program in programs]
    return [*{launch.signature: launch for lowering in lowerings for launch in lowering.launches}.values()]


def _compile(launch: Launch, arch: str) -> None:
    compiler.cached_object(launch, arch)


def precompile(arch: str, only: list[str] | None, mainloops: list[str] | None, jobs: int) -> None:
    """Every config is compiled, since sizes choose among them."""
    possible, launches = ARCHITECTURES[arch].mainloops, dict[Any, tuple[str, Launch]]()
    if set(mainloops or ()) - set(possible):
        raise ValueError(f"--mainloop must be {' or '.join(possible)} on {arch}")
    for mainloop in mainloops or possible[: 1 if arch == "sm_90a" else None]:
        for label in select(only):
            found = launches_of(
                partial(EXAMPLES[label], on_host), Target(arch, 132, mainloop), range(len(config.CONFIGS) + 1)
            )
            launches |= {launch.signature: (label, launch) for launch in found}
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        work = {pool.submit(_compile, launch, arch): label for label, launch in launches.values()}
        for number, done in enumerate(as_completed(work), 1):
            done.result()
            print(f"[{number}/{len(work)}] {work[done]}", flush=True)
