"""QuACK's kernels, each at the config that won a search of QuACK's own space.

`python -m benchmarks.quack_peer` searches again and rewrites `quack_configs.json`.
"""

import json
import multiprocessing
import os
import sys
from functools import cache, partial
from pathlib import Path

import torch

from . import data, timing
from .contest import Entrant
from .data import Workload

WINNERS = Path(__file__).with_name("quack_configs.json")
TILES = [(256, n, False) for n in (128, 160, 192, 208)] + [(128, 224, False), (128, 256, False), (192, 128, True)]
TILES += [(128, n, True) for n in (128, 160, 192, 208)]
SPACE = [(*tile, *cluster) for tile in TILES for cluster in ((2, 1), (1, 2))]


@cache
def _config(tile_m, tile_n, pingpong, cluster_m, cluster_n, dynamic=False):
    from quack.gemm_config import GemmConfig

    return GemmConfig(
        tile_m, tile_n, pingpong=pingpong, cluster_m=cluster_m, cluster_n=cluster_n, is_dynamic_persistent=dynamic
    )


def act(choice, x, w_up, offsets=None, sources=None):
    """Gate and up are in pairs, here and below. Returns the pre-activation and the activation."""
    from quack.gemm_interface import gemm_act

    return gemm_act(x, w_up.mT, activation="swiglu", cu_seqlens_m=offsets, A_idx=sources, config=_config(*choice))


def dact(choice, dy, w_down, pre, prob, offsets, sources=None):
    """Returns the gradient of the pre-activation, the weighted activation, and the gradient of `prob`."""
    from quack.gemm_interface import gemm_dact

    return gemm_dact(
        dy,
        w_down,
        pre,
        activation="swiglu",
        colvec_scale=prob,
        colvec_reduce=True,
        cu_seqlens_m=offsets,
        A_idx=sources,
        dynamic_scheduler=False,
        config=_config(*choice),
    )


def rows_gemm(choice, a, b, offsets):
    from quack.gemm_interface import gemm_tuned

    out = a.new_empty(len(a), b.shape[-1])
    gemm_tuned.fn(a, b, out, cu_seqlens_m=offsets, config=_config(*choice))
    return out


def wgrad(choice, left, right, offsets, sources=None, transposed=False):
    """Each group's `left.T @ right`, or its transpose. Only `left` can be gathered."""
    from quack.gemm_interface import gemm_tuned

    shape = left.shape[1], right.shape[1]
    out = left.new_empty(len(offsets) - 1, *(shape[::-1] if transposed else shape))
    gemm_tuned.fn(
        left.T, right, out.mT if transposed else out, cu_seqlens_k=offsets, A_idx=sources, config=_config(*choice)
    )
    return out


def _calls(w: Workload):
    """Each kernel that the benchmarks take from QuACK on this workload, still wanting its config."""
    if not w.experts:
        return {"dense_act": partial(act, x=w.x, w_up=w.w_up)}
    calls = {"act": partial(act, x=w.x, w_up=w.w_up, offsets=w.offsets)}
    if w.decode:
        return calls
    tokens = w.rows // w.top_k
    hidden = w.pre[:, : w.intermediate].contiguous()
    sources = (w.choices.flatten().argsort(stable=True) // w.top_k).int()
    backward = partial(dact, w_down=w.w_down, pre=w.pre, prob=w.prob, offsets=w.offsets)
    return calls | {
        "dact": partial(backward, dy=w.dy),
        "wgrad": partial(wgrad, left=w.pre, right=w.x, offsets=w.offsets),
        "gather_act": partial(calls["act"], x=w.x[:tokens], sources=sources),
        "gather_dact": partial(backward, dy=w.dy[:tokens], sources=sources),
        "gather_wgrad_down": partial(wgrad, left=w.dy[:tokens], right=hidden, offsets=w.offsets, sources=sources),
        "gather_wgrad_up": partial(
            wgrad, left=w.x[:tokens], right=w.pre, offsets=w.offsets, sources=sources, transposed=True
        ),
        "down": partial(rows_gemm, a=hidden, b=w.w_down.mT, offsets=w.offsets),
        "dx": partial(rows_gemm, a=w.pre, b=w.w_up, offsets=w.offsets),
    }


def _best(w: Workload, dynamic: bool, kernel: str):
    return (*_winners()[w.name][kernel], dynamic)


def entrants(run, comparable, w: Workload) -> dict[str, Entrant]:
    """With each of QuACK's two tile schedulers. `run` is given a function from a kernel's name to its config."""
    names = {"QuACK": False, "QuACK, dynamic": True}
    return {name: Entrant(partial(run, partial(_best, w, dynamic)), comparable) for name, dynamic in names.items()}


@cache
def _winners():
    return json.loads(WINNERS.read_text())


@cache
def _small_calls():
    return _calls(Workload("small", 1024, 512, 512)) | _calls(Workload("small", 1024, 512, 512, experts=4, top_k=2))


def _compiles(job) -> bool:
    """Fills QuACK's disk cache. It refuses some configs for some kernels."""
    try:
        _small_calls()[job[0]](job[1])
    except Exception as error:
        print(f"QuACK refuses {job}: {str(error)[:90]!r}", file=sys.stderr)
        return False
    return True


def compile_all(jobs):
    with multiprocessing.get_context("spawn").Pool(os.cpu_count()) as pool:
        return [job for job, ok in zip(jobs, pool.map(_compiles, jobs, chunksize=1), strict=True) if ok]


def _takes(kernel: str, choice) -> bool:
    _, tile_n, _, _, cluster_n = choice
    if kernel.startswith("gather") and cluster_n > 1:
        return False
    return not kernel.endswith("act") or tile_n % 32 == 0


def search() -> None:
    """Times every config of every kernel on every workload, and records the winners."""
    jobs = compile_all([(kernel, choice) for kernel in _small_calls() for choice in SPACE if _takes(kernel, choice)])
    winners = {}
    workloads = data.load("dense", "grouped")
    while workloads:
        w = workloads.pop(0)
        for kernel, call in _calls(w).items():
            runs = {choice: partial(call, choice) for name, choice in jobs if name == kernel}
            rough = timing.interleave(runs, rounds=1, burst_ms=4, flush=w.decode)
            close = timing.interleave(
                {c: runs[c] for c in sorted(rough, key=rough.get)[:4]}, rounds=3, burst_ms=15, flush=w.decode
            )
            choice = winners.setdefault(w.name, {})[kernel] = min(close, key=close.get)
            print(f"{w.name:22}{kernel:18}{choice!s:28}{close[choice]:.3f} ms")
        torch.cuda.empty_cache()
    WINNERS.write_text(
        "{\n" + ",\n".join(f' "{name}": {json.dumps(found)}' for name, found in winners.items()) + "\n}\n"
    )


if __name__ == "__main__":
    search()
