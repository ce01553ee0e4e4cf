"""Reads shardings from JAX's types, and tells the user where XLA gathers a call's inputs, which it does silently."""

import math
import warnings
from collections.abc import Container, Mapping
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

Spec = tuple[tuple[str, ...], ...]  # The mesh axes that each dimension is sharded along, outermost first.


class ShardingWarning(UserWarning):
    """A call that cannot follow its inputs' sharding is compiled for several devices, which each do all of it."""


def spec_of(spec: Any, ndim: int) -> Spec:
    """A `PartitionSpec`, with a tuple for every dimension."""
    entries = [*spec, *[None] * (ndim - len(spec))]
    return tuple(() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in entries)


def mesh_of(arrays: Mapping[str, Any]) -> Any:
    """An empty one, if JAX's types do not show any."""
    meshes = (jax.typeof(array).sharding.mesh for array in arrays.values())
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def replicated(array: Any, dims: Container[int] | None = None) -> Any:
    """Gathered along the explicit mesh axes that these dimensions are sharded on, or any."""
    sharding = jax.typeof(array).sharding
    spec = tuple(None if dims is None or dim in dims else axes for dim, axes in enumerate(sharding.spec))
    return array if spec == tuple(sharding.spec) else jax.sharding.reshard(array, sharding.update(spec=jax.P(*spec)))


def _devices_left_to_xla(axis_context: Any) -> int:
    if isinstance(axis_context, mlir.SPMDAxisContext):  # Inside `shard_map`, which may cover only some axes.
        sizes = axis_context.mesh.shape
        return math.prod(size for axis, size in sizes.items() if axis not in axis_context.manual_axes)
    return getattr(axis_context, "num_devices", 1)


def _lower(context: Any, array: Any) -> list[Any]:
    devices = _devices_left_to_xla(context.module_context.axis_context)
    if devices > 1:
        warnings.warn(
            "this call of fusemm does not follow the sharding of its inputs: XLA all-gathers any that are sharded, "
            f"and each of the {devices} devices does the whole work. Call it inside a jax.shard_map over all mesh axes "
            "to keep the shards apart",
            ShardingWarning,
            stacklevel=1,
        )
    return [array]


# An identity that leaves no trace in the compiled program. A tracer does not know how many devices its computation
# will span, and a lowering rule does.
_watch = Primitive("fusemm_watch_sharding")
_watch.def_impl(lambda array: array)
_watch.def_abstract_eval(lambda array: array)
batching.defvectorized(_watch)
mlir.register_lowering(_watch, _lower)


def warn_if_gathered(array: Any) -> Any:
    """Returns `array`, and warns if the computation that uses it is compiled for several devices."""
    return _watch.bind(array)
