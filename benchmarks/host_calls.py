"""The calls whose host time is measured. They use only the released API, so that any checkout can run them.

As a child process, `python -m benchmarks.host_calls` warms them all, prints where its fusemm lies, and then answers
each line "NAME COUNT" with the milliseconds of that call.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import fusemm

from . import data
from .data import Workload

ANSWER = "answer: "  # Begins the child's own lines, since libraries may print too.


def call_of(w: Workload) -> Callable[[], Any]:
    """The call that the workload is named for."""
    a = w.x[..., None]
    b = w.w_up.permute(1, 2, 0)
    first_b = b[..., :1]
    x = w.x
    weight = w.w_up[0]
    ends = w.ends
    alpha = w.prob[: w.experts]
    prob = w.prob[:, None, None]
    tokens = w.rows // w.top_k
    calls = {
        "gemm_swiglu_wrapper": partial(fusemm.gemm_swiglu_wrapper_sm100, a, first_b),
        "grouped_gemm_glu_wrapper": partial(
            fusemm.grouped_gemm_glu_wrapper_sm100, a, None, ends, alpha, b, prob_tensor=prob, generate_c=True
        ),
        "linear": partial(fusemm.linear, x, weight),
        "linear-autograd": partial(fusemm.linear, x, weight.detach().requires_grad_()),
        "moe": partial(fusemm.moe, x[:tokens], w.w_up, w.w_down, w.choices, w.prob.view(tokens, w.top_k)),
    }
    return calls[w.name]


def yardstick_of(w: Workload) -> Callable[[], Any]:
    """`torch.mm` at the workload's sizes."""
    return partial(torch.mm, w.x, w.w_up[0].T)


def host_time(run: Callable[[], Any], count: int, flush: bool = False) -> float:
    """Milliseconds until a call returns. The queue never fills, and any synchronisation raises."""
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    start = time.perf_counter()
    for _ in range(count):
        run()
    elapsed = time.perf_counter() - start
    torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()  # Or another process's turn would begin on a busy GPU.
    return elapsed * 1e3 / count


def serve() -> None:
    """The child's side."""
    workloads = data.load("host")
    calls = {w.name: call_of(w) for w in workloads} | {"torch.mm": yardstick_of(workloads[0])}
    for call in calls.values():
        call()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # Cores differ in speed, so all children share one.
    print(f"{ANSWER}{fusemm.__file__}", flush=True)
    for line in sys.stdin:
        name, count = line.split()
        print(f"{ANSWER}{host_time(calls[name], int(count))}", flush=True)


if __name__ == "__main__":
    serve()
