"""Compares every fusion on a GPU with the host back end, and records the verdict.

Each comparison has a process of its own, since a wrong kernel may hang or crash rather than answer.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from ..runtime import verification
from ..runtime.device import Facts
from ..runtime.targets import ARCHITECTURES, UNVERIFIED
from .examples import EXAMPLES

CHILD = (sys.executable, "-m", "fusemm.tools.comparison")


def _failure(command: Sequence[str], mainloop: str, timeout: float) -> str | None:
    environment = os.environ | {verification.SETTING: mainloop}
    try:
        done = subprocess.run(command, env=environment, timeout=timeout, capture_output=True, text=True, check=False)
    except subprocess.TimeoutExpired:
        return f"no answer in {timeout:g} s"
    last_words = (done.stdout.strip() or done.stderr.strip()).rpartition("\n")[2]
    return f"exit status {done.returncode}: {last_words}" if done.returncode else None


def verify(gpu: Facts, index: int, mainloop: str, jobs: int, timeout: float) -> bool:
    """Stops starting children at the first failure."""
    possible, passed = ARCHITECTURES[gpu.arch].mainloops, True
    if mainloop not in possible:
        raise ValueError(f"--mainloop must be {' or '.join(possible)} on {gpu.name}, got {mainloop!r}")
    print(f"{gpu.name}, {mainloop} mainloop{' (unverified until this passes)' * (mainloop in UNVERIFIED)}")
    with ThreadPoolExecutor(jobs) as pool:
        checks = {pool.submit(_failure, [*CHILD, label, str(index)], mainloop, timeout): label for label in EXAMPLES}
        for number, check in enumerate(as_completed(checks), 1):
            print(f"[{number}/{len(checks)}] {checks[check]}: {check.result() or 'ok'}", flush=True)
            if check.result():
                passed = False
                verification.record(gpu, mainloop, passed)
                pool.shutdown(cancel_futures=True)
                break
    verification.record(gpu, mainloop, passed)
    print(f"{mainloop} mainloop: {'passed' if passed else 'FAILED, and is now off on this model of GPU'}")
    return passed
