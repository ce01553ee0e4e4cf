"""XLA cannot split our calls among devices. It gathers their inputs instead, without a word, so we tell the user."""

import math
import warnings
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


class ShardingWarning(UserWarning):
    """A call is compiled for several devices, outside `jax.shard_map`."""


def _devices_left_to_xla(axis_context: Any) -> int:
    if isinstance(axis_context, mlir.SPMDAxisContext):  # Inside `shard_map`, which may cover only some axes.
        sizes = axis_context.mesh.shape
        return math.prod(size for axis, size in sizes.items() if axis not in axis_context.manual_axes)
    return getattr(axis_context, "num_devices", 1)


def _lower(context: Any, array: Any) -> list[Any]:
    devices = _devices_left_to_xla(context.module_context.axis_context)
    if devices > 1:
        warnings.warn(
            f"fusemm does not follow the sharding of its inputs: XLA all-gathers any that are sharded, and each of the "
            f"{devices} devices does the whole work. Call it inside jax.shard_map to keep the shards apart",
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
