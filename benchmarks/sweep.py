"""Times every GEMM of the benchmarks under each of our configs: the data behind `backends/cute/config.py`.

python -m benchmarks.sweep results.json
"""

import json
import multiprocessing
import sys
from collections.abc import Iterator
from dataclasses import astuple
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from fusemm.backends.cute import config
from fusemm.backends.cute.lowering import Lowering, Target
from fusemm.engine.program import Tiles
from fusemm.fusions.dense_swiglu import SWIGLU
from fusemm.fusions.grouped_glu import GLU
from fusemm.fusions.grouped_wgrad import WGRAD
from fusemm.layers.api import make_options
from fusemm.layers.dense import MLP
from fusemm.layers.experts import MOE
from fusemm.runtime import compiler

from . import data, timing
from .data import Workload
from .kernel_suites import DGLU_WITH_ACTIVATION, dglu_arguments

TARGET = Target("sm_90a", 132)


def _operations(w: Workload, make_saved) -> Iterator[tuple]:
    options, tokens = make_options("swiglu", "halves", False, 0), w.rows // w.top_k
    layer, arrays = MLP, {"x": w.x[:tokens], "w_up": w.w_up, "w_down": w.w_down, "options": options}
    if not w.experts:
        yield "swiglu", SWIGLU, {"a_tensor": w.x, "b_tensor": w.w_up, "ab12_dtype": "bfloat16", "c_dtype": "bfloat16"}
    else:
        layer, arrays = MOE, arrays | {"expert_ids": w.choices, "expert_weights": w.prob.view(tokens, -1)}
        shared = {"padded_offsets": w.ends, "alpha_tensor": w.prob[: w.experts], "prob_tensor": w.prob}
        if not w.name.startswith("sonic"):
            yield "glu", GLU, {"a_tensor": w.x, "b_tensor": w.w_up, "generate_c": True, **shared}
        if not w.decode and not w.name.startswith("sonic"):
            yield "dglu", DGLU_WITH_ACTIVATION, dglu_arguments(w, w.pre)
            yield "wgrad", WGRAD, {"a_tensor": w.pre.T, "b_tensor": w.x, "offsets_tensor": w.ends}
    yield f"{layer.name}.forward", layer.forward, arrays | {"save": True}
    saved = make_saved(layer.forward, arrays | {"save": True})
    yield f"{layer.name}.backward", layer.backward, arrays | saved | {"grad": w.dy[:tokens], "wanted": tuple(arrays)}


def _buffers(program, arguments, device: str) -> dict:
    made = {
        name: torch.empty_strided(b.shape, b.strides, dtype=getattr(torch, b.dtype), device=device)
        for name, b in program.allocations.items()
    }
    return {name: arguments[name] for name in program.given} | made


def _variants(step: Tiles) -> dict:
    """The step's lowering under each config that can run it."""
    found = {}
    for candidate in config.CONFIGS:
        with mock.patch.object(config, "choose", lambda plan_with, *_, c=candidate: plan_with(c)):
            try:
                found[astuple(candidate)] = Lowering([step], TARGET)
            except ValueError:
                continue
    return found


def _compile(launch) -> None:
    compiler.cached_object(launch, TARGET.arch)


def precompile(families) -> None:
    launches = {}
    for w in data.load(*families, device="cpu"):
        for _, operation, arguments in _operations(w, lambda op, given: _buffers(op.program(given)[0], given, "cpu")):
            program = operation.program(arguments)[0]
            lowerings = [Lowering(program.steps, TARGET)]
            lowerings += [
                x for step in program.steps if isinstance(step, Tiles) and step.a for x in _variants(step).values()
            ]
            launches |= {launch.signature: launch for lowering in lowerings for launch in lowering.launches}
    print(f"{len(launches)} kernels")
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(_compile, list(launches.values()), chunksize=1)


def _bound(lowering: Lowering, buffers: dict) -> list:
    buffers = buffers | {
        name: torch.empty(size, dtype=torch.uint8, device="cuda") for name, size in lowering.scratch.items()
    }

    def launch_one(function, launch):
        function(
            0,
            *(buffers[name].data_ptr() for name in launch.buffers.values()),
            *launch.sizes.values(),
            *launch.scalars.values(),
        )

    return [partial(launch_one, compiler.function(launch, TARGET.arch), launch) for launch in lowering.launches]


def sweep(w: Workload) -> Iterator[dict]:
    for name, operation, arguments in _operations(w, lambda op, given: op(given)):
        program = operation.program(arguments)[0]
        buffers = _buffers(program, arguments, "cuda")
        for number, step in enumerate(program.steps):
            chosen = Lowering([step], TARGET)
            for launch in _bound(chosen, buffers):
                launch()
            if isinstance(step, Tiles) and step.a:
                runs = {key: _bound(lowering, buffers)[0] for key, lowering in _variants(step).items()}
                rough = timing.interleave(runs, rounds=1, burst_ms=2, flush=w.decode)
                close = {key: run for key, run in runs.items() if rough[key] < 1.35 * min(rough.values())}
                times = rough | timing.interleave(close, rounds=2, burst_ms=50, flush=w.decode)
                yield {
                    "workload": w.name,
                    "step": f"{name}.{number}",
                    "problem": step.problem,
                    "chosen": str(astuple(chosen.launches[0].kernel.plan.config)),
                    "ms": {str(key): round(ms, 4) for key, ms in times.items()},
                }


def main(path: str, *families: str) -> None:
    families = families or ("dense", "grouped")
    precompile(families)
    rows, workloads = [], data.load(*families)
    while workloads:
        rows += sweep(workloads.pop(0))
        torch.cuda.empty_cache()
        Path(path).write_text(json.dumps(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
