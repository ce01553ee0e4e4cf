"""Times GEMMs under every config, and fits the constants of `sm90/cost_model.py` to the times.

python -m benchmarks.sweep measure times.json --families other    # on a GPU
python -m benchmarks.sweep fit times.json                         # anywhere; prints the constants and what they lose
"""

import argparse
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, astuple, replace
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import least_squares

from fusemm.backends.cute.sm90 import cost_model
from fusemm.backends.cute.sm90.config import Config
from fusemm.backends.cute.sm90.cost_model import Costs
from fusemm.backends.cute.sm90.plan import plans
from fusemm.backends.cute.spec import Choice
from fusemm.formats.format import FORMATS
from fusemm.fusions.dense_swiglu import SWIGLU
from fusemm.fusions.grouped_glu import GLU
from fusemm.fusions.grouped_wgrad import WGRAD
from fusemm.layers.dense import MLP
from fusemm.layers.experts import MOE
from fusemm.layers.options import make_options
from fusemm.program.call import scale_view
from fusemm.program.steps import FusedStep, Operand
from fusemm.runtime import device
from fusemm.runtime.targets import Target
from fusemm.tools import precompile, timing, tuning
from fusemm.tools.synthetic import SyntheticGemm, by_events

from . import data
from .data import Workload
from .kernel_suites import DGLU_WITH_ACTIVATION, dglu_arguments

TARGET = Target("sm_90a", 132)


def _operations(w: Workload) -> Iterator[tuple]:
    options = make_options("swiglu", "halves", False, 0)
    tokens = w.tokens
    layer = MLP
    arrays = {"x": w.x[:tokens], "w_up": w.w_up, "w_down": w.w_down, "options": options}
    if not w.experts:
        yield "swiglu", SWIGLU, {"a_tensor": w.x, "b_tensor": w.w_up, "ab12_dtype": "bfloat16", "c_dtype": "bfloat16"}
    else:
        layer = MOE
        arrays = arrays | {"expert_ids": w.choices, "expert_weights": w.prob.view(tokens, -1)}
        shared = {"padded_offsets": w.ends, "alpha_tensor": w.prob.new_ones(w.experts), "prob_tensor": w.prob}
        yield "glu", GLU, {"a_tensor": w.x, "b_tensor": w.w_up, "generate_c": True, **shared}
        yield "dglu", DGLU_WITH_ACTIVATION, dglu_arguments(w, w.pre)
        yield "wgrad", WGRAD, {"a_tensor": w.pre.T, "b_tensor": w.x, "offsets_tensor": w.ends}
    yield f"{layer.name}.forward", layer.forward, arrays | {"save": True}
    made = layer.forward.program(arrays | {"save": True})[0].allocations
    saved = {name: torch.empty_strided(b.shape, b.strides, dtype=getattr(torch, b.dtype)) for name, b in made.items()}
    yield f"{layer.name}.backward", layer.backward, arrays | saved | {"grad": w.dy[:tokens], "wanted": tuple(arrays)}


def _always_gathering(step: FusedStep) -> FusedStep:
    """Without `places`, no lowering can put a sorted copy in the place of a gather."""
    return replace(step, a=replace(step.a, places=None), b=replace(step.b, places=None))


def products(w: Workload) -> dict[str, FusedStep]:
    """Every GEMM of the workload's fusions and layer, and the forward ones again with quantised weights."""
    found = {}
    for name, operation, arguments in _operations(w):
        steps = [step for step in operation.program(arguments)[0].steps if isinstance(step, FusedStep) and step.a]
        for number, step in enumerate(map(_always_gathering, steps)):
            found[f"{name}.{number}"] = step
            for packing in ("mxfp8", "nvfp4") if name.endswith("forward") else ():
                declared = FORMATS[packing]
                values = replace(step.b.values, dtype=declared.values)
                scales = scale_view("scales", declared.scale.dtype, values.shape, declared.scale.block[1])
                weights = Operand(values, scales)
                found[f"{name}.{number}.{packing}"] = replace(step, b=weights)
    return found


def contenders(step: FusedStep) -> list[Choice]:
    """Those that the model does not think hopeless."""
    legal = plans(step, TARGET)
    return [Choice(plan.k_loop.config) for plan in legal if plan.cycles() < 1.5 * legal[0].cycles()]


def measure(path: Path, families: list[str]) -> None:
    workloads = data.load(*families, device="cpu")
    work = [(w, name, step, contenders(step)) for w in workloads for name, step in products(w).items()]
    lowerings = [tuning.lower(step, TARGET, choice) for *_, step, choices in work for choice in choices]
    list(precompile.in_parallel((x for y in lowerings for x in y.launches), TARGET.arch, os.cpu_count()))
    rows = []
    for w, name, step, choices in work:
        with device.current(0), SyntheticGemm(step) as synthetic:
            runs = {x.config: synthetic.run_of(tuning.lower(step, TARGET, x)) for x in choices}
            times = timing.interleave(runs, by_events, rounds=3, burst_ms=2)
        rows.append([asdict(w), name, [[astuple(option), ms] for option, ms in times.items()]])
        path.write_text(json.dumps(rows))


def losses(samples: list, costs: Costs) -> np.ndarray:
    """For each product, the time of the model's choice over the best."""
    lost = []
    for timed in samples:
        _, chosen_ms = min(timed, key=lambda entry: entry[0].cycles(costs))
        lost.append(chosen_ms / min(ms for _, ms in timed))
    return np.array(lost)


def fit(samples: list) -> Costs:
    """Only the ranking matters, so a product's errors are taken about their mean, and its leaders weigh most."""

    def errors(logs: np.ndarray) -> np.ndarray:
        costs = Costs(*np.exp(logs))
        found = [0.02 * (logs - np.log(cost_model.COSTS))]
        for timed in samples:
            measured = np.array([ms for _, ms in timed])
            error = np.log([plan.cycles(costs) for plan, _ in timed] / measured)
            weights = (measured.min() / measured) ** 3
            found.append(weights * (error - np.average(error, weights=weights**2)))
        return np.concatenate(found)

    best = least_squares(errors, np.log(cost_model.COSTS), loss="soft_l1", f_scale=0.05).x
    return Costs(*(float(f"{x:.3g}") for x in np.exp(best)))


def report(samples: list) -> None:
    for label, costs in (("now", cost_model.COSTS), ("fitted", fit(samples))):
        lost = losses(samples, costs)
        print(
            f"{label}: {costs}\n  over the best of {len(lost)} products: mean {lost.mean():.3f}, worst {lost.max():.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=("measure", "fit"))
    parser.add_argument("path", type=Path)
    parser.add_argument("--families", nargs="+", default=["dense", "grouped", "other"], help="of workloads.json")
    args = parser.parse_args()
    if args.action == "measure":
        return measure(args.path, args.families)
    samples = []  # For each product, its plans with their times.
    for workload, name, times in json.loads(args.path.read_text()):
        by_config = {plan.k_loop.config: plan for plan in plans(products(Workload(**workload))[name], TARGET)}
        samples.append([(by_config[Config(*fields)], ms) for fields, ms in times])
    report(samples)


if __name__ == "__main__":
    main()
