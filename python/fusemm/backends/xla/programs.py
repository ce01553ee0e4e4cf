"""Runs a program inside XLA: as custom calls on a GPU, and as one callback to the host back end on a CPU."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from ...formats.dtypes import FP4, U8
from ...program.steps import Custom, FusedStep, Program
from ..cute.compiler import lower_for_device
from ..cute.lowering import Lowering
from ..host import evaluator
from . import launches
from .manual_axes import varying_like

Arrays = dict[str, Any]
Scalars = tuple[tuple[str, float], ...]


def _shapes(program: Program) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        name: jax.ShapeDtypeStruct(buffer.shape, np.dtype(U8 if buffer.dtype == FP4 else buffer.dtype))
        for name, buffer in program.allocations.items()
    }


def _tile_steps(program: Program) -> list[FusedStep]:
    return [step for step in program.steps if isinstance(step, FusedStep)]


def on_host(program: Program, scalars: Scalars, given: Arrays) -> Arrays:
    """`jax.pure_callback` copies its inputs on XLA's threads, and hangs if all of those are in callbacks."""
    shapes = _shapes(program)

    def callback(context: Any, outputs: Arrays, inputs: Arrays) -> None:
        arrays = {name: np.asarray(x) for name, x in (inputs | outputs).items()}
        for name in inputs.keys() & outputs.keys():
            arrays[name][...] = np.asarray(inputs[name])
        arrays |= {name: np.empty(x.shape, x.dtype) for name, x in shapes.items() if name not in outputs}
        evaluator.run(program, {name: array.ctypes.data for name, array in arrays.items()}, dict(scalars))

    results = {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in (given | shapes).items() if name in program.outputs
    }
    return varying_like(buffer_callback(callback, results, vmap_method="sequential")(given), given)


def on_gpu(program: Program, lowering: Lowering, scalars: Scalars, given: Arrays) -> Arrays:
    shapes = _shapes(program) | {
        name: jax.ShapeDtypeStruct((size,), np.uint8) for name, size in lowering.scratch.items()
    }
    pointers = {view.buffer for step in _tile_steps(program) for view in step.views.values() if view.indirect}
    values = dict(given)

    def zeros(name: str) -> jax.Array:
        return jnp.zeros(shapes[name].shape, shapes[name].dtype)

    for launch in lowering.launches:
        for name in sorted(
            set(launch.buffers.values()) - launch.writes - set(values)
        ):  # Empty, so that nothing wrote it.
            values[name] = zeros(name)
        values = varying_like(values, given)
        launches.run(launch, lowering.target.arch, values, shapes, dict(scalars), bool(pointers & launch.writes))
    results = {name: values[name] if name in values else zeros(name) for name in program.outputs}
    return varying_like(results, given)


def _first_gpu() -> Any:
    return next((device for device in jax.local_devices() if device.platform == "gpu"), None)


class XlaRunner:
    def __init__(self, program: Program, idle_clusters: int, device_type: str | None) -> None:
        self.program, self._idle_clusters, self._device_type = program, idle_clusters, device_type
        numbered = [step for step in program.steps if isinstance(step, FusedStep | Custom)]
        self._late = [name for step in numbered for name, value in step.scalars.items() if value is None]
        self._has_host = all(step.host for step in numbered if isinstance(step, Custom))
        self._jitted = jax.jit(self._trace, static_argnums=0)

    def __call__(self, arguments: Mapping[str, Any], stream: int | None) -> Arrays:
        if stream is not None:
            raise ValueError("stream must be None with JAX arrays, whose work runs on XLA's stream")
        scalars = tuple((name, float(arguments[name])) for name in self._late)
        return self._jitted(scalars, {name: arguments[name] for name in self.program.given})

    def _trace(self, scalars: Scalars, given: Arrays) -> Arrays:
        host, gpu = partial(on_host, self.program, scalars), _first_gpu()
        if gpu is None or self._device_type == "cpu":
            if not self._has_host:
                raise ValueError(f"{self.program.given[0]} is a host array, and this kernel runs only on a GPU")
            return host(given)
        # Inside jit, only XLA knows where the arrays will be.
        lowering = lower_for_device(self.program, gpu.local_hardware_id, self._idle_clusters)
        device = partial(on_gpu, self.program, lowering, scalars)
        return jax.lax.platform_dependent(given, cpu=host, cuda=device) if self._has_host else device(given)
