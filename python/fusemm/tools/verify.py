"""Compares every fusion on a GPU with the host back end, and records the outcome.

Each comparison has a process of its own, since a wrong kernel may hang or crash rather than answer.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple

from ..runtime import verification
from ..runtime.device import Facts
from ..runtime.targets import ARCHITECTURES, UNVERIFIED
from .examples import EXAMPLES

CHILD = (sys.executable, "-m", "fusemm.tools.comparison")
# For children that run side by side. Each would otherwise start a thread, and a compiler, for every core.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "FUSEMM_COMPILE_JOBS": "1"}


class Report(NamedTuple):
    """What became of one child."""

    passed: bool
    text: str


def _run_child(command: Sequence[str], mainloop: str, timeout: float) -> Report:
    environment = os.environ | ONE_THREAD | {verification.SETTING: mainloop}
    try:
        done = subprocess.run(command, env=environment, timeout=timeout, capture_output=True, text=True, check=False)
    except subprocess.TimeoutExpired:
        return Report(False, f"no answer in {timeout:g} s")
    lines = done.stdout.splitlines()
    if done.returncode == 0:
        return Report(True, ", ".join(["ok", *lines]))
    lines += done.stderr.strip().splitlines()[-1:]  # The end of a traceback.
    return Report(False, "\n    ".join([f"exit status {done.returncode}", *lines]))


def verify(gpu: Facts, index: int, mainloop: str, jobs: int, timeout: float, margins: bool = False) -> bool:
    """Checks every example under one mainloop, and returns whether all passed.

    It stops at the first failure. With `margins` it goes on, and prints how much of the allowed error each one uses.
    """
    possible = ARCHITECTURES[gpu.arch].mainloops
    if mainloop not in possible:
        raise ValueError(f"--mainloop must be {' or '.join(possible)} on {gpu.name}, got {mainloop!r}")
    note = " (unverified until this passes)" if mainloop in UNVERIFIED else ""
    print(f"{gpu.name}, {mainloop} mainloop{note}")
    options = ["--margins"] if margins else []
    passed = True
    with ThreadPoolExecutor(jobs) as pool:
        labels = {}
        for label in reversed(list(EXAMPLES)):  # The layers have the most kernels to compile, and come last there.
            labels[pool.submit(_run_child, [*CHILD, label, str(index), *options], mainloop, timeout)] = label
        for number, child in enumerate(as_completed(labels), 1):
            report = child.result()
            print(f"[{number}/{len(labels)}] {labels[child]}: {report.text}", flush=True)
            if not report.passed:
                passed = False
                verification.record(gpu, mainloop, passed)  # At once, in case the user does not wait for the others.
                if not margins:
                    pool.shutdown(cancel_futures=True)
                    break
    verification.record(gpu, mainloop, passed)
    print(f"{mainloop} mainloop: {'passed' if passed else 'FAILED, and is now off on this model of GPU'}")
    return passed
