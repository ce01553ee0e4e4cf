"""Times rivals in turn. A GPU is limited by power, so each runs long enough to settle at its own clock."""

import random
import statistics
from collections.abc import Callable, Mapping
from typing import Any

Run = Callable[[], Any]
Timer = Callable[[Run, int], float]  # Milliseconds a call, from that many calls.

_TRIAL_CALLS = 2
_SHORTEST_BURST = 3


def interleave(
    runs: Mapping[Any, Run], timer: Timer, *, rounds: int = 5, burst_ms: float = 80.0, longest: int = 250
) -> dict[Any, float]:
    """The milliseconds that each run takes, as the median over rounds.

    In a round, each has a burst of about `burst_ms` and at most `longest` calls. Their order is shuffled, since a rival
    that draws little power speeds up the next.
    """
    for run in runs.values():
        run()
    calls = {}
    for name, run in runs.items():
        fitting = round(burst_ms / timer(run, _TRIAL_CALLS))
        calls[name] = min(max(fitting, _SHORTEST_BURST), longest)
    shuffler = random.Random(0)
    times: dict[Any, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name in shuffler.sample(list(runs), len(runs)):
            times[name].append(timer(runs[name], calls[name]))
    return {name: statistics.median(values) for name, values in times.items()}
