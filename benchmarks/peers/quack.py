"""QuACK's kernels, each at the config that won a search of QuACK's own space.

`python -m benchmarks.peers.quack` searches again and rewrites `quack_configs.json`. A run searches by itself for any
shape that is not there.
"""

import json
import multiprocessing
import os
import sys
from collections.abc import Collection
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from .. import data, timing
from ..contest import Entrant
from ..data import Workload
from . import is_installed

WINNERS = Path(__file__).parent.with_name("quack_configs.json")
FOUND_HERE = WINNERS.parent / "out" / WINNERS.name  # For other shapes. The processes of a run share it.
TILES = [(256, n, False) for n in (128, 160, 192, 208)] + [(128, 224, False), (128, 256, False), (192, 128, True)]
TILES += [(128, n, True) for n in (128, 160, 192, 208)]
SPACE = [(*tile, *cluster) for tile in TILES for cluster in ((2, 1), (1, 2))]


@cache
def gemm_config(tile_m, tile_n, pingpong, cluster_m, cluster_n, dynamic=False):
    from quack.gemm_config import GemmConfig

    return GemmConfig(
        tile_m, tile_n, pingpong=pingpong, cluster_m=cluster_m, cluster_n=cluster_n, is_dynamic_persistent=dynamic
    )


def act(choice, x, w_up, offsets=None, sources=None):
    """Gate and up are in pairs, here and below. Returns the pre-activation and the activation."""
    from quack.gemm_interface import gemm_act

    return gemm_act(x, w_up.mT, activation="swiglu", cu_seqlens_m=offsets, A_idx=sources, config=gemm_config(*choice))


def dact(choice, dy, w_down, pre, prob=None, offsets=None, sources=None):
    """Returns the gradient of the pre-activation, the weighted activation, and the gradient of any `prob`."""
    from quack.gemm_interface import gemm_dact

    return gemm_dact(
        dy,
        w_down,
        pre,
        activation="swiglu",
        colvec_scale=prob,
        colvec_reduce=prob is not None,
        cu_seqlens_m=offsets,
        A_idx=sources,
        dynamic_scheduler=False,
        config=gemm_config(*choice),
    )


def rows_gemm(choice, a, b, offsets=None):
    from quack.gemm_interface import gemm_tuned

    out = a.new_empty(len(a), b.shape[-1])
    gemm_tuned.fn(a, b, out, cu_seqlens_m=offsets, config=gemm_config(*choice))
    return out


def wgrad(choice, left, right, offsets, sources=None, transposed=False):
    """Each group's `left.T @ right`, or its transpose. Only `left` can be gathered."""
    from quack.gemm_interface import gemm_tuned

    shape = left.shape[1], right.shape[1]
    out = left.new_empty(len(offsets) - 1, *(shape[::-1] if transposed else shape))
    gemm_tuned.fn(
        left.T, right, out.mT if transposed else out, cu_seqlens_k=offsets, A_idx=sources, config=gemm_config(*choice)
    )
    return out


def _calls(w: Workload):
    """Each kernel that the benchmarks take from QuACK on this workload, still wanting its config."""
    if not w.experts:
        return {
            "dense_act": partial(act, x=w.x, w_up=w.w_up),
            "dense_dact": partial(dact, dy=w.dy, w_down=w.w_down, pre=w.pre),
            "dense_wgrad": partial(rows_gemm, a=w.pre.T, b=w.x),
        }
    calls = {"act": partial(act, x=w.x, w_up=w.w_up, offsets=w.offsets)}
    if w.decode:
        return calls
    tokens = w.tokens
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


def entrants(run, comparable, w: Workload, peer: str = "QuACK") -> dict[str, Entrant]:
    """With each of QuACK's two tile schedulers. `run` is given a function from a kernel's name to its config."""
    names = {peer: False, f"{peer}, dynamic": True} if is_installed(peer) else {}
    return {name: Entrant(partial(run, partial(_best, w, dynamic)), comparable) for name, dynamic in names.items()}


def _read(path: Path) -> dict:
    return json.loads(path.read_text()) if path.exists() else {}


@cache
def _winners() -> dict:
    return _read(FOUND_HERE) | _read(WINNERS)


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


def _fastest(runs: dict, flush: bool):
    rough = timing.interleave(runs, rounds=1, burst_ms=4, flush=flush)
    leaders = {choice: runs[choice] for choice in sorted(rough, key=rough.get)[:4]}
    close = timing.interleave(leaders, rounds=3, burst_ms=15, flush=flush)
    return min(close, key=close.get)


def search(workloads: list[Workload], kernels: Collection[str], path: Path) -> None:
    """Times every config of these kernels on each workload that has them, and records the winners."""
    jobs = compile_all([(kernel, choice) for kernel in kernels for choice in SPACE if _takes(kernel, choice)])
    winners = _read(path)
    while workloads:
        w = workloads.pop(0)  # A workload holds its tensors, so it must not stay in the list.
        for kernel, call in _calls(w).items():
            if runs := {choice: partial(call, choice) for name, choice in jobs if name == kernel}:
                winners.setdefault(w.name, {})[kernel] = _fastest(runs, flush=w.decode)
        torch.cuda.empty_cache()
    lines = ",\n".join(f' "{name}": {json.dumps(found)}' for name, found in winners.items())
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"{{\n{lines}\n}}\n")
    _winners.cache_clear()


def search_missing(workloads: list[Workload], kernels: Collection[str]) -> None:
    """For the workloads that lack a winner for one of these kernels."""

    def lacks(w: Workload, kernel: str) -> bool:
        return kernel.startswith("dense") != bool(w.experts) and kernel not in _winners().get(w.name, {})

    if missing := sorted({kernel for w in workloads for kernel in kernels if lacks(w, kernel)}):
        search([replace(w) for w in workloads if any(lacks(w, kernel) for kernel in missing)], missing, FOUND_HERE)


if __name__ == "__main__":
    search(data.load("dense", "grouped"), _small_calls(), WINNERS)
