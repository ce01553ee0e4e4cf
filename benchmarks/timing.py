"""The benchmarks' clocks."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch

from fusemm.tools import timing
from fusemm.tools.timing import Run


@cache
def _flush_buffer() -> torch.Tensor:
    return torch.zeros(2**27, dtype=torch.int32, device="cuda")


def graphed(run: Run) -> Run:
    """The call as a CUDA graph, which takes no host time between its kernels."""
    run()
    graph = torch.cuda.CUDAGraph()
    # The outer block restores the stream if the capture fails, so that the next rival can still run.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
        result = run()

    def replay(inputs: Run = run) -> Any:  # The default keeps alive the tensors that the graph reads.
        graph.replay()
        return result

    return replay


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
    runs: Mapping[Any, Run], *, flush: bool = False, timer: Callable[..., float] = by_events, **options: Any
) -> dict[Any, float]:
    return timing.interleave(runs, partial(timer, flush=flush), longest=50 if flush else 1500, **options)
