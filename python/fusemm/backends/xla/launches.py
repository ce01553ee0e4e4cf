"""Runs one kernel launch as an XLA custom call.

`cutlass_call` compiles again for every shape and in every process. So it is used once per kernel, on placeholders, and
the custom call that it lowers to is kept in the disk cache. Sizes and scalars then travel as the shapes of empty
results, the *carriers*: `(0, high bits, low bits)`. They cost no memory, and that code reads them at each launch.
"""

import json
import threading
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from cutlass import Int32, Int64, cute
from cutlass.jax import TensorSpec, cutlass_call, register_ffi
from jax.custom_batching import sequential_vmap
from jax.extend.mlir import ir

from ...program.steps import Program
from ...runtime.compiling import fetch_all
from ...runtime.worker import Job
from ..cute.compiler import TRACING, job_for
from ..cute.core import kernel as kernels
from ..cute.core.launch import Launch
from ..cute.isa.dsl import as_float
from ..cute.lowering import Lowering
from .fences import fenced

_LOW_BITS = 30


class _Wiring(NamedTuple):
    """How a launch's buffers map to those of its custom call: inputs, then the outputs that alias none."""

    places: tuple[int, ...]  # Of each address that the kernel takes, among those buffers.
    inputs: int
    outputs: int
    aliases: tuple[tuple[int, int], ...]  # (input, output)


class _CustomCall(NamedTuple):
    target: str
    settings: dict[str, bytes | int]


_Wired = tuple[Launch, _Wiring]
Lowered = tuple[Program, Lowering]

_custom_calls: dict[Any, _CustomCall] = {}
_lock = threading.Lock()


def _carrier(number: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((0, number >> _LOW_BITS, number & (2**_LOW_BITS - 1)), np.uint8)


def _as_json(attribute: Any) -> int | str:
    return attribute.value if isinstance(attribute, ir.IntegerAttr) else ir.StringAttr(attribute).value_bytes.hex()


def _find_custom_call(lowered: Any) -> tuple[str, dict[str, int | str]]:
    found = []

    def visit(operation: Any) -> Any:
        if operation.name == "stablehlo.custom_call" and "mhlo.backend_config" in operation.attributes:
            settings = {item.name: _as_json(item.attr) for item in operation.attributes["mhlo.backend_config"]}
            found.append((ir.StringAttr(operation.attributes["call_target_name"]).value, settings))
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir("stablehlo").operation.walk(visit)
    (custom_call,) = found
    return custom_call


def _build(signature: Any, wiring: _Wiring, arch: str) -> bytes:
    """The custom call's target and settings, compiled code included, as JSON."""
    kernel, addresses, sizes, scalars = signature
    numbers = sizes + scalars

    def arguments(buffers: Any) -> dict[str, Any]:
        args = {}
        for name, place in zip(addresses, wiring.places, strict=True):
            args[name] = Int64(buffers[place].iterator.toint())
        carriers = buffers[wiring.inputs + wiring.outputs - len(wiring.aliases) :]
        for name, carrier in zip(numbers, carriers, strict=True):
            number = (Int64(carrier.shape[1]) << _LOW_BITS) | Int64(carrier.shape[2])
            args[name] = as_float(Int32(number)) if name in scalars else number
        return args

    @cute.jit
    def entry(stream: Any, *buffers: Any) -> None:
        kernels.launch(kernel, arguments(buffers), stream)

    placeholder = jax.ShapeDtypeStruct((1,), np.uint8)
    results = [placeholder] * wiring.outputs + [_carrier(0)] * len(numbers)
    function = cutlass_call(
        entry,
        output_shape_dtype=results,
        input_spec=[TensorSpec(ptr_assumed_align=1)] * wiring.inputs,
        output_spec=[TensorSpec(ptr_assumed_align=1)] * len(results),
        input_output_aliases=dict(wiring.aliases),
        compile_options=f"--gpu-arch {arch}",
    )
    with TRACING:
        lowered = jax.jit(function).trace(*[placeholder] * wiring.inputs).lower(lowering_platforms=("cuda",))
    return json.dumps(_find_custom_call(lowered)).encode()


def wiring_of(launch: Launch, with_values: Container[str]) -> _Wiring:
    """`with_values` names the buffers that were given or have been written."""
    inputs, outputs = _inputs_and_outputs(launch, with_values)
    aliases = tuple((inputs.index(name), index) for index, name in enumerate(outputs) if name in inputs)
    buffers = list(dict.fromkeys(inputs + outputs))
    places = tuple(buffers.index(name) for name in launch.buffers.values())
    return _Wiring(places, len(inputs), len(outputs), aliases)


def _inputs_and_outputs(launch: Launch, with_values: Container[str]) -> tuple[list[str], list[str]]:
    used = list(dict.fromkeys(launch.buffers.values()))
    inputs = [name for name in used if name in with_values or name not in launch.writes]
    return inputs, [name for name in used if name in launch.writes]


def job(launch: Launch, wiring: _Wiring, arch: str) -> Job:
    description = f"{(launch.signature, wiring, arch)!r} in JAX {jax.__version__}"
    return job_for(launch, description, partial(_build, launch.signature, wiring, arch))


def _fetch(wired: Sequence[_Wired], arch: str, later: Callable[[], Iterable[_Wired]] = tuple) -> list[_CustomCall]:
    keys = [(launch.signature, wiring, arch) for launch, wiring in wired]
    if missing := {key: pair for key, pair in zip(keys, wired, strict=True) if key not in _custom_calls}:
        with _lock:
            register_ffi()
        jobs = [job(*pair, arch) for pair in missing.values()]
        found = fetch_all(jobs, arch, lambda: [job(*pair, arch) for pair in later()])
        for key, stored in zip(missing, found, strict=True):
            target, settings = json.loads(stored)
            decoded = {name: x if isinstance(x, int) else bytes.fromhex(x) for name, x in settings.items()}
            _custom_calls[key] = _CustomCall(target, decoded)
    return [_custom_calls[key] for key in keys]


def _wired(lowered: Iterable[Lowered]) -> list[_Wired]:
    """Each distinct custom call of these programs."""
    distinct = {}
    for program, lowering in lowered:
        with_values = set(program.given)
        for launch in lowering.launches:
            wiring = wiring_of(launch, with_values)
            distinct[launch.signature, wiring] = (launch, wiring)
            with_values.update(launch.buffers.values())
    return [*distinct.values()]


def compile_all(lowered: Sequence[Lowered], later: Callable[[], Iterable[Lowered]] = tuple) -> int:
    """Compiles the custom calls of these programs at once, and begins those of `later()`. Returns their number."""
    wired = _wired(lowered)
    if wired:
        _fetch(wired, lowered[0][1].target.arch, lambda: _wired(later()))
    return len(wired)


def _carriers(launch: Launch, scalars: Mapping[str, float]) -> list[jax.ShapeDtypeStruct]:
    floats = [scalars[name] if value is None else value for name, value in launch.scalars.items()]
    float_bits = [int(np.float32(value).view(np.uint32)) for value in floats]
    return [_carrier(number) for number in (*launch.sizes.values(), *float_bits)]


def run(
    launch: Launch,
    arch: str,
    values: dict[str, Any],
    shapes: Mapping[str, Any],
    scalars: Mapping[str, float],
    has_side_effect: bool,
) -> None:
    """Replaces the entries of `values` that the launch writes. `shapes` describes those that have no value yet."""
    inputs, outputs = _inputs_and_outputs(launch, values)
    wiring = wiring_of(launch, values)
    ((target, settings),) = _fetch([(launch, wiring)], arch)

    known = {**shapes, **values}
    results = [jax.ShapeDtypeStruct(known[name].shape, known[name].dtype) for name in outputs]
    ffi_call = jax.ffi.ffi_call(
        target,
        results + _carriers(launch, scalars),
        has_side_effect=has_side_effect,
        input_output_aliases=dict(wiring.aliases),
        vmap_method="sequential",
    )
    call = partial(ffi_call, **settings)
    if wiring.aliases:
        call = sequential_vmap(fenced(call))
    written = call(*(values[name] for name in inputs))
    values.update(zip(outputs, written, strict=False))  # The carriers come last, and are dropped.
