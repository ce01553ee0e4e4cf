"""Runs one kernel launch as an XLA custom call.

`cutlass_call` compiles again for every shape and in every process. So it is used once per kernel, on placeholders, and
the custom call that it lowers to is kept in the disk cache. Sizes and scalars then travel as the shapes of empty
results, `(0, high bits, low bits)`, which cost no memory and which that code reads at each launch.
"""

import json
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from cutlass import Int32, Int64, cute
from cutlass.jax import TensorSpec, cutlass_call, register_ffi
from jax.custom_batching import sequential_vmap
from jax.extend.mlir import ir

from ...runtime import cache
from ..cute.compiler import TRACING
from ..cute.core import kernel as kernels
from ..cute.isa.dsl import as_float
from ..cute.lowering import Launch
from .fences import fenced

_LOW_BITS = 30
_custom_calls: dict[Any, tuple[str, dict[str, bytes | int]]] = {}
_lock = threading.Lock()


def _carrier(number: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((0, number >> _LOW_BITS, number & (2**_LOW_BITS - 1)), np.uint8)


def _plain(attribute: Any) -> int | str:
    """A setting of the custom call, as JSON can hold it."""
    return attribute.value if isinstance(attribute, ir.IntegerAttr) else ir.StringAttr(attribute).value_bytes.hex()


def _build(signature: Any, places: tuple[int, ...], inputs: int, outputs: int, aliases: Any, arch: str) -> bytes:
    kernel, addresses, sizes, scalars = signature

    def arguments(buffers: Any) -> dict[str, Any]:
        args = {name: Int64(buffers[place].iterator.toint()) for name, place in zip(addresses, places, strict=True)}
        for name, carrier in zip(sizes + scalars, buffers[inputs + outputs - len(aliases) :], strict=True):
            number = (Int64(carrier.shape[1]) << _LOW_BITS) | Int64(carrier.shape[2])
            args[name] = as_float(Int32(number)) if name in scalars else number
        return args

    @cute.jit
    def entry(stream: Any, *buffers: Any) -> None:
        kernels.launch(kernel, arguments(buffers), stream)

    byte, results = jax.ShapeDtypeStruct((1,), np.uint8), outputs + len(sizes + scalars)
    function = cutlass_call(
        entry,
        output_shape_dtype=[byte] * outputs + [_carrier(0)] * (results - outputs),
        input_spec=[TensorSpec(ptr_assumed_align=1)] * inputs,
        output_spec=[TensorSpec(ptr_assumed_align=1)] * results,
        input_output_aliases=dict(aliases),
        compile_options=f"--gpu-arch {arch}",
    )
    found = []

    def visit(operation: Any) -> Any:
        if operation.name == "stablehlo.custom_call" and "mhlo.backend_config" in operation.attributes:
            settings = {item.name: _plain(item.attr) for item in operation.attributes["mhlo.backend_config"]}
            found.append((ir.StringAttr(operation.attributes["call_target_name"]).value, settings))
        return ir.WalkResult.ADVANCE

    with TRACING:
        lowered = jax.jit(function).trace(*[byte] * inputs).lower(lowering_platforms=("cuda",))
    lowered.compiler_ir("stablehlo").operation.walk(visit)
    (custom_call,) = found
    return json.dumps(custom_call).encode()


def _custom_call(*key: Any) -> tuple[str, dict[str, bytes | int]]:
    with _lock:
        if key not in _custom_calls:
            register_ffi()
            # `cutlass_call` builds its host code for the processor that it runs on.
            description = f"{key!r} in JAX {jax.__version__} on {cache.processor()}"
            target, settings = json.loads(cache.fetch(description, lambda: _build(*key)))
            _custom_calls[key] = (
                target,
                {name: x if isinstance(x, int) else bytes.fromhex(x) for name, x in settings.items()},
            )
        return _custom_calls[key]


def run(
    launch: Launch,
    arch: str,
    values: dict[str, Any],
    shapes: Mapping[str, Any],
    scalars: Mapping[str, float],
    has_side_effect: bool,
) -> None:
    """Replaces the entries of `values` that the launch writes. `shapes` describes those that have no value yet."""
    used = list(dict.fromkeys(launch.buffers.values()))
    inputs, outputs = [name for name in used if name in values], [name for name in used if name in launch.writes]
    aliases = tuple((inputs.index(name), index) for index, name in enumerate(outputs) if name in inputs)
    places = tuple(map([*dict.fromkeys(inputs + outputs)].index, launch.buffers.values()))
    target, settings = _custom_call(launch.signature, places, len(inputs), len(outputs), aliases, arch)
    floats = [scalars[name] if value is None else value for name, value in launch.scalars.items()]
    numbers = [*launch.sizes.values(), *(int(np.float32(value).view(np.uint32)) for value in floats)]
    results = [
        jax.ShapeDtypeStruct(x.shape, x.dtype)
        for x in (values[name] if name in values else shapes[name] for name in outputs)
    ]
    call = jax.ffi.ffi_call(
        target,
        results + [_carrier(number) for number in numbers],
        has_side_effect=has_side_effect,
        input_output_aliases=dict(aliases),
        vmap_method="sequential",
    )
    call = partial(call, **settings)
    written = (sequential_vmap(fenced(call)) if aliases else call)(*(values[name] for name in inputs))
    values.update(zip(outputs, written, strict=False))
