"""The layers with adapters, a split depth, FP8 products or many rows, between guard bytes and against the host.

Their results have no bounds for each element: rounding to FP8 under a scale does not keep the order of values.
"""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import fusemm
from fusemm.formats.dtypes import BF16, F32
from fusemm.layers.dense import LINEAR, MLP
from fusemm.layers.experts import MOE
from fusemm.layers.layer import Layer, Packing
from fusemm.layers.options import make_options
from fusemm.program.quantized import as_arguments
from fusemm.runtime import device, verification
from fusemm.tensor_adapter import register
from fusemm.tools.examples import Place, Results, on_host
from fusemm.tools.guarded import GUARD_BYTES, GpuCopyAdapter, bits_of

from .tasks import Outcome

_EXPERTS = 3
_RANK = 24
_TOLERANCES = {None: 1e-2, "fp8": 4e-2}  # Of a row's error over the largest row's length, by precision.


class Case(NamedTuple):
    """A layer's options, the (N, K) of its first weight, and the numbers of rows that it is run on."""

    layer: Layer
    options: dict[str, Any]
    has_adapters: bool = False
    weights: Any = None  # Their format, if they are quantised.
    n: int = 384
    k: int = 272
    rows: tuple[int, ...] = (5, 300)


CASES = {
    "linear with LoRA": Case(LINEAR, {"lora_scale": 0.5}, has_adapters=True),
    "mlp with LoRA": Case(MLP, {"lora_scale": 0.5}, has_adapters=True),
    "moe with LoRA on int4": Case(MOE, {"lora_scale": 0.5}, has_adapters=True, weights="int4"),
    "moe with LoRA on nvfp4": Case(MOE, {"lora_scale": 0.5}, has_adapters=True, weights="nvfp4"),
    "moe sorted in chunks": Case(MOE, {}, n=64, k=32, rows=(8201,)),
    "moe with sorted copies": Case(MOE, {}, n=2048, k=32, rows=(400,)),
    "linear with a split depth": Case(LINEAR, {"batch_invariant": False}, n=256, k=3072),
    "linear with a split depth on int4": Case(LINEAR, {"batch_invariant": False}, weights="int4", n=256, k=3072),
    "moe with a split depth on mxfp4": Case(MOE, {"batch_invariant": False}, weights="mxfp4", n=256, k=2560),
    "moe in FP8": Case(MOE, {"precision": "fp8"}),
    "mlp in FP8 on mxfp4": Case(MLP, {"precision": "fp8"}, weights="mxfp4", k=288),
}


def example(case: Case, rows: int, place: Place) -> Results:
    """The result and every gradient of a training step."""
    rng = np.random.default_rng(rows)

    def normal(*shape: int) -> np.ndarray:
        return (rng.standard_normal(shape) / shape[-1] ** 0.5).astype(BF16)

    layer = case.layer
    options = make_options("swiglu", "halves", False, 0)._replace(**case.options)
    stack = (_EXPERTS,) if layer is MOE else ()
    sizes = {"w": (case.n, case.k)} if layer is LINEAR else {"w_up": (case.n, case.k), "w_down": (case.k, case.n // 2)}
    inputs = {"x": rng.standard_normal((rows, case.k)).astype(BF16)}
    for name, (width, depth) in sizes.items():
        inputs[name] = normal(*stack, width, depth)
        if case.has_adapters:
            adapter = name.replace("w", "lora", 1)
            inputs |= {f"{adapter}.A": normal(*stack, _RANK, depth), f"{adapter}.B": normal(*stack, width, _RANK)}
        if case.weights:
            q = fusemm.quantize(inputs[name], case.weights)
            inputs |= as_arguments(name, q.stored())
            options = options._replace(packings=(*options.packings, Packing(name, q.encoding)))
    if layer is MOE:
        inputs |= {"expert_ids": rng.integers(0, _EXPERTS, (rows, 2)), "expert_weights": normal(rows, 2)}

    arrays = {name: place(array) for name, array in inputs.items()}
    saved = layer.run_forward(arrays, options, True)
    grad = place(normal(rows, case.n // 2 if layer is LINEAR else case.k))
    wanted = tuple(name for name in layer.trainable(options) if name in arrays)
    return {"y": saved.pop("y")} | layer.run_backward(arrays | saved | {"grad": grad}, options, wanted)


def _problem(found: np.ndarray, again: np.ndarray, wanted: np.ndarray, tolerance: float) -> str | None:
    if not np.array_equal(bits_of(found), bits_of(again)):
        return "does not repeat"
    errors = np.linalg.norm(found.astype(F32) - wanted.astype(F32), axis=-1)
    worst = errors.max() / np.linalg.norm(wanted.astype(F32), axis=-1).max()
    return None if worst <= tolerance else f"is off by {worst:.3g} in its worst row"


def check(label: str, mainloop: str, guard: int = GUARD_BYTES) -> Iterator[Outcome]:
    """An outcome for each number of rows. A sanitizer wants arrays of their true size, with no `guard`."""
    os.environ[verification.SETTING] = mainloop
    case = CASES[label]
    tolerance = _TOLERANCES[case.options.get("precision")]
    for rows in case.rows:
        call = partial(example, case, rows)
        adapter = GpuCopyAdapter(0, guard)
        register(adapter)
        with device.current(0):
            found, again = adapter.run(call), adapter.run(call)
        problems = {name: _problem(found[name], again[name], x, tolerance) for name, x in call(on_host).items()}
        fault = "; ".join(f"{name} {problem}" for name, problem in problems.items() if problem)
        yield Outcome("random", f"{label}, {rows} rows, {mainloop}", fault or None)
