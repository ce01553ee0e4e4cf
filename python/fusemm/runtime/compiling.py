"""Compiles many kernels at once, and tells the user when that takes long.

The caller and its workers take kernels from the same list, each under its entry's lock in the cache. So the caller is
never idle, and compiles whatever a worker did not, for whichever reason.
"""

import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from . import cache, worker
from .worker import Job

logger = logging.getLogger("fusemm")
_notices = logging.getLogger("fusemm.compiling")  # Apart, so that they can be hidden without the other warnings.

SETTING = "FUSEMM_COMPILE_JOBS"
_MOST_PROCESSES = 16  # By default.
_WORKER_START_SECONDS = 1.5
_SILENT_SECONDS = 1.0  # A shorter wait needs no explanation.
_SECONDS_BETWEEN_NOTICES = 30

_handed_out: set[Path] = set()  # The entries of workers that are still running.
_last_notice = -math.inf


def process_count() -> int:
    """How many may compile at once, the caller included."""
    text = os.environ.get(SETTING)
    if not text:
        return min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    if not text.strip().isdecimal() or not int(text):
        raise ValueError(f"{SETTING} must be a positive integer, got {text!r}")
    return int(text)


def _longest_first(jobs: Iterable[Job]) -> dict[Path, Job]:
    return {cache.entry(job.description): job for job in sorted(jobs, key=lambda job: -job.seconds)}


def _hand_out(jobs: Mapping[Path, Job], arch: str, at_once: int) -> None:
    """Starts a worker on the jobs, if that will save time."""
    jobs = {path: job for path, job in jobs.items() if job.travels and path not in _handed_out}
    if sum(job.seconds for job in jobs.values()) < _WORKER_START_SECONDS:
        return
    if not sys.executable or getattr(sys, "frozen", False):  # It would start the whole application again.
        return
    try:
        process = worker.start(jobs, arch, at_once)
    except Exception as error:  # Pickling fails with errors of many types.
        logger.warning("kernels are compiled one after another, since no process could be started: %s", error)
        return
    for job in jobs.values():
        logger.info("compiling in the background: %s", job.description)
    _handed_out.update(jobs)

    def await_end() -> None:
        process.wait()
        _handed_out.difference_update(jobs)

    threading.Thread(target=await_end, daemon=True).start()


@contextmanager
def _explaining(count: int) -> Iterator[None]:
    def explain() -> None:
        global _last_notice
        if time.monotonic() - _last_notice > _SECONDS_BETWEEN_NOTICES:
            _last_notice = time.monotonic()
            kernels = "a GPU kernel" if count == 1 else f"{count} GPU kernels"
            _notices.warning("fusemm is compiling %s. Later runs load them from %s", kernels, cache.directory())

    timer = threading.Timer(_SILENT_SECONDS, explain)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _unbuilt(later: Callable[[], Iterable[Job]]) -> dict[Path, Job]:
    try:
        foreseen = _longest_first(later())
    except Exception:  # It is for the later call to refuse, if it ever comes.
        return {}
    return {path: job for path, job in foreseen.items() if path not in _handed_out and not path.exists()}


def _build_all(jobs: Mapping[Path, Job], arch: str, later: Callable[[], Iterable[Job]]) -> dict[Path, bytes]:
    built: dict[Path, bytes] = {}

    def build(path: Path, job: Job, wait: bool) -> None:
        if path not in built and (payload := cache.fill(path, job.description, job.build, wait)) is not None:
            built[path] = payload

    workers = process_count() - 1
    if not cache.is_writable():  # They could hand nothing back.
        workers = 0
    foreseen = {**jobs, **_unbuilt(later)} if workers else dict(jobs)
    with _explaining(len(foreseen)):
        if workers:
            # The longest decides when all are done, even if it is a later one. So it cannot wait for a worker to start.
            longest = max(foreseen, key=lambda path: foreseen[path].seconds)
            _hand_out({path: job for path, job in foreseen.items() if path != longest}, arch, workers)
            with nullcontext() if longest in jobs else suppress(Exception):  # The later call will report its own.
                build(longest, foreseen[longest], wait=False)
        for wait in (False, True):
            for path, job in jobs.items():
                build(path, job, wait)
    return built


def fetch_all(jobs: Sequence[Job], arch: str, later: Callable[[], Iterable[Job]] = tuple) -> list[bytes]:
    """Each job's bytes. If some must be built, those of `later()` are begun too."""
    by_path = _longest_first(jobs)
    found = {path: payload for path in by_path if (payload := cache.read(path)) is not None}
    if missing := {path: job for path, job in by_path.items() if path not in found}:
        found |= _build_all(missing, arch, later)
    return [found[cache.entry(job.description)] for job in jobs]
