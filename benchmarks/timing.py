"""Times rivals in turn. The card is limited by power, so each runs long enough to settle at its own clock."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

Run = Callable[[], Any]


@cache
def _flush_buffer() -> torch.Tensor:
    return torch.zeros(2**27, dtype=torch.int32, device="cuda")


def by_events(run: Run, count: int, flush: bool) -> float:
    """Median milliseconds on the device, once the first third has settled the clock.

    Reading 512 MiB before a call empties L2, and gives the host time to run ahead of a short kernel.
    """
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for number, (start, end) in enumerate(events):
        if flush or not number:
            _flush_buffer().max()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events[count // 3 :])


def by_clock(run: Run, count: int, flush: bool = False) -> float:
    """Mean milliseconds of calls back to back, for JAX, whose stream takes no events of ours."""
    import jax

    jax.block_until_ready(run())
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        result = run()
    jax.block_until_ready(result)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / count


def interleave(
    runs: Mapping[Any, Run],
    *,
    rounds: int = 5,
    burst_ms: float = 80.0,
    flush: bool = False,
    timer: Callable[[Run, int, bool], float] = by_events,
) -> dict[Any, float]:
    """The median over rounds. Their order is shuffled, since a rival that draws little power speeds up the next."""
    for run in runs.values():
        run()
    counts = {
        name: min(max(round(burst_ms / timer(run, 2, flush)), 3), 50 if flush else 250) for name, run in runs.items()
    }
    shuffler, times = random.Random(0), {name: [] for name in runs}
    for _ in range(rounds):
        for name in shuffler.sample(list(runs), len(runs)):
            times[name].append(timer(runs[name], counts[name], flush))
    return {name: statistics.median(values) for name, values in times.items()}
