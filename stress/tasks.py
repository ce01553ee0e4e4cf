"""The unit of work of the stress checks: a function that runs in a process of its own and yields outcomes.

A process each means that a kernel which hangs or crashes takes no other task with it.
"""

import json
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fusemm.tools.verify import ONE_THREAD

_MARK = "outcome: "  # Begins the lines on which a child reports.


class Outcome(NamedTuple):
    """What one case of a check found."""

    check: str
    case: str
    fault: str | None
    seconds: float = 0.0  # Since the task's previous outcome. `run_in_child` fills it in.


Cases = Callable[[], Iterable[Outcome]]  # It must be picklable.
Task = Callable[[], list[Outcome]]  # It waits for children, so that threads can run many at once.


class Ended(NamedTuple):
    """What a child left: its outcomes, all else that it printed, and why it failed if it did."""

    outcomes: list[Outcome]
    log: str
    failure: str | None


def run_child(cases: Cases, wrapper: Sequence[str] = (), timeout: int = 400) -> Ended:
    """Runs `cases` in a new process, under the command `wrapper` if there is one, for `timeout` seconds at most."""
    command = [*wrapper, sys.executable, "-m", __name__, pickle.dumps(cases).hex()]
    try:
        done = subprocess.run(
            command,
            env=os.environ | ONE_THREAD,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout,
            check=False,
        )
        output = done.stdout
        failure = f"exit status {done.returncode}" if done.returncode else None
    except subprocess.TimeoutExpired as expired:
        output = expired.stdout or b""
        failure = f"no end after {timeout} s"
    outcomes = []
    log = []
    for line in output.decode(errors="replace").splitlines():
        if line.startswith(_MARK):
            outcomes.append(Outcome(*json.loads(line.removeprefix(_MARK))))
        else:
            log.append(line)
    return Ended(outcomes, "\n".join(log), failure)


def run_in_child(check: str, name: str, cases: Cases) -> list[Outcome]:
    """The outcomes of `cases`. If their process fails, that is one more, under this check and name."""
    start = time.monotonic()
    ended = run_child(cases)
    fault = f"{ended.failure}: {ended.log[-2000:]}" if ended.failure else None
    if not ended.outcomes:
        return [Outcome(check, name, fault or "it ran no case", time.monotonic() - start)]
    first, *others = ended.outcomes
    unreported = time.monotonic() - start - sum(outcome.seconds for outcome in ended.outcomes)  # Mostly starting up.
    outcomes = [first._replace(seconds=first.seconds + unreported), *others]
    if fault:
        outcomes.append(Outcome(check, f"{name}, after {len(outcomes)} cases", fault))
    return outcomes


def _serve(cases: Cases) -> None:
    start = time.monotonic()
    for outcome in cases():
        now = time.monotonic()
        print(f"\n{_MARK}{json.dumps(outcome._replace(seconds=now - start))}", flush=True)
        start = now


if __name__ == "__main__":
    _serve(pickle.loads(bytes.fromhex(sys.argv[1])))
