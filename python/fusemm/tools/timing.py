"""Times rivals in turn. A GPU is limited by power, so each runs long enough to settle at its own clock."""

import random
import statistics
from collections.abc import Callable, Mapping
from typing import Any

Run = Callable[[], Any]
Timer = Callable[[Run, int], float]  # Milliseconds a call, from that many calls.


def interleave(
    runs: Mapping[Any, Run], timer: Timer, *, rounds: int = 5, burst_ms: float = 80.0, longest: int = 250
) -> dict[Any, float]:
    """The median over rounds. Their order is shuffled, since a rival that draws little power speeds up the next."""
    for run in runs.values():
        run()
    counts = {name: min(max(round(burst_ms / timer(run, 2)), 3), longest) for name, run in runs.items()}
    shuffler, times = random.Random(0), {name: list[float]() for name in runs}
    for _ in range(rounds):
        for name in shuffler.sample(list(runs), len(runs)):
            times[name].append(timer(runs[name], counts[name]))
    return {name: statistics.median(values) for name, values in times.items()}
