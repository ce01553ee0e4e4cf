"""Runs a program inside XLA: as custom calls on a GPU, and as one callback to the host back end on a CPU."""

from collections.abc import Callable, Mapping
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
from . import host_calls, launches
from .derivatives import not_differentiable
from .manual_axes import varying_like
from .primitives import Arrays
from .sharding import warn_if_gathered

Scalars = tuple[tuple[str, float], ...]  # By name. As pairs, so that `jit` can take them as a static argument.


def _allocations(program: Program) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        name: jax.ShapeDtypeStruct(buffer.shape, np.dtype(U8 if buffer.dtype == FP4 else buffer.dtype))
        for name, buffer in program.allocations.items()
    }


def _pointer_arrays(program: Program) -> set[str]:
    """Those that an epilogue reads or writes through."""
    steps = [step for step in program.steps if isinstance(step, FusedStep)]
    return {view.buffer for step in steps for view in step.views.values() if view.indirect}


def on_host(program: Program, scalars: Scalars, given: Arrays) -> Arrays:
    """Runs on XLA's own buffers. `jax.pure_callback` copies on XLA's threads, and hangs if all are in callbacks."""
    allocations = _allocations(program)

    def callback(context: Any, outputs: Arrays, inputs: Arrays) -> None:
        arrays = {name: np.asarray(x) for name, x in (inputs | outputs).items()}
        for name in inputs.keys() & outputs.keys():  # A given output is the starting value of a new array.
            arrays[name][...] = np.asarray(inputs[name])
        for name in allocations.keys() - outputs.keys():
            arrays[name] = np.empty(allocations[name].shape, allocations[name].dtype)
        evaluator.run(program, {name: array.ctypes.data for name, array in arrays.items()}, dict(scalars))

    known = given | allocations
    results = {name: jax.ShapeDtypeStruct(known[name].shape, known[name].dtype) for name in program.outputs}
    if calls := host_calls.current.get():
        return varying_like(calls.call(callback, results, given), given)
    return varying_like(buffer_callback(callback, results, vmap_method="sequential")(given), given)


def on_gpu(program: Program, lowering: Lowering, scalars: Scalars, given: Arrays) -> Arrays:
    """Threads the program's buffers through one custom call for each launch."""
    scratch = {name: jax.ShapeDtypeStruct((size,), np.uint8) for name, size in lowering.scratch.items()}
    allocations = _allocations(program) | scratch
    pointers = _pointer_arrays(program)
    values = dict(given)

    def zeros(name: str) -> jax.Array:
        return jnp.zeros(allocations[name].shape, allocations[name].dtype)

    for launch in lowering.launches:
        never_written = set(launch.buffers.values()) - launch.writes - set(values)  # Because they are empty.
        for name in sorted(never_written):
            values[name] = zeros(name)
        values = varying_like(values, given)
        writes_through_pointers = bool(pointers & launch.writes)
        launches.run(launch, lowering.target.arch, values, allocations, dict(scalars), writes_through_pointers)
    results = {name: values[name] if name in values else zeros(name) for name in program.outputs}
    return varying_like(results, given)


def _first_gpu() -> Any:
    return next((device for device in jax.local_devices() if device.platform == "gpu"), None)


class XlaRunner:
    """Runs a program on JAX arrays or tracers. `device_type` is None unless some array is committed to a device."""

    def __init__(
        self,
        program: Program,
        idle_clusters: int,
        device_type: str | None,
        following: Callable[[], list[Program]] = list,
    ) -> None:
        self.program = program
        self._idle_clusters = idle_clusters
        self._following = following
        gpu = None if device_type == "cpu" else _first_gpu()
        self.gpu: int | None = gpu.local_hardware_id if gpu else None
        steps = [step for step in program.steps if isinstance(step, FusedStep | Custom)]
        self._runtime_floats = [name for step in steps for name, value in step.scalars.items() if value is None]
        self._runs_on_host = all(step.host for step in steps if isinstance(step, Custom))
        self._jitted = jax.jit(self._trace, static_argnums=0)

    def __call__(self, arguments: Mapping[str, Any], stream: int | None) -> Arrays:
        if stream is not None:
            raise ValueError("stream must be None with JAX arrays, whose work runs on XLA's stream")
        scalars = tuple((name, float(arguments[name])) for name in self._runtime_floats)
        given = {name: arguments[name] for name in self.program.given}
        if host_calls.current.get():  # Such a trace serves one purpose alone, so `jit` must not keep it.
            return on_host(self.program, scalars, given)
        return self._jitted(scalars, given)

    def _lower(self, program: Program) -> Lowering:
        return lower_for_device(program, self.gpu or 0, self._idle_clusters)

    def _trace(self, scalars: Scalars, given: Arrays) -> Arrays:
        first = self.program.given[0]
        given = not_differentiable(given)
        given[first] = warn_if_gathered(given[first])
        host = partial(on_host, self.program, scalars)
        if self.gpu is None:
            if not self._runs_on_host:
                raise ValueError(f"{first} is a host array, and this kernel runs only on a GPU")
            return host(given)
        lowering = self._lower(self.program)
        launches.compile_all([(self.program, lowering)], lambda: [(x, self._lower(x)) for x in self._following()])
        device = partial(on_gpu, self.program, lowering, scalars)
        if not self._runs_on_host:
            return device(given)
        # Inside jit, only XLA knows where the arrays will be.
        return jax.lax.platform_dependent(given, cpu=host, cuda=device)
