"""Lets a lowering rule leave it to XLA's partitioner to say how the inputs are sharded, on automatic meshes.

JAX's `custom_partitioning` does that. Used directly, it would refuse a computation with two meshes, and shardings over
part of a mesh axis. So it is not told the user's mesh, and shardings are read on a mesh of prime-sized axes instead.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.interpreters import mlir

from . import host_calls
from .primitives import Arrays
from .sharding import Spec

Factors = Mapping[str, Sequence[str]]  # A name for each array's dimensions. Those of one name are best sharded alike.


class Partition(NamedTuple):
    """How to run on a mesh: XLA reshards the inputs to their specs, and gives each device's shards to `run`."""

    inputs: Mapping[str, Spec]
    outputs: Mapping[str, Spec]
    run: Callable[[Arrays], Arrays]


Chooser = Callable[[Mapping[str, int], Mapping[str, Spec]], Partition]  # From axes' sizes and the inputs' specs.


def _prime_factors(number: int) -> list[int]:
    if number == 1:
        return []
    smallest = next(divisor for divisor in range(2, number + 1) if number % divisor == 0)
    return [smallest, *_prime_factors(number // smallest)]


def _orders(primes: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """The distinct permutations."""
    if not primes:
        yield ()
    for first in sorted(set(primes)):
        others = list(primes)
        others.remove(first)
        yield from ((first, *order) for order in _orders(others))


def _shard_numbers(array: Any, devices: Sequence[Any]) -> list[np.ndarray]:
    """For each dimension, the number of the shard that each device holds."""
    shape = (len(devices),) * array.ndim  # Any number of shards divides this.
    indices = array.sharding.devices_indices_map(shape)
    starts = ([indices[device][dim].start or 0 for device in devices] for dim in range(array.ndim))
    return [np.unique(by_device, return_inverse=True)[1] for by_device in starts]


def _axes_that_count(shard_numbers: np.ndarray, sizes: Mapping[str, int]) -> tuple[str, ...]:
    """The mesh axes whose indices are the digits of the shard numbers. Empty if the mesh cannot express them."""
    indices = dict(zip(sizes, np.indices(tuple(sizes.values())).reshape(len(sizes), -1), strict=True))
    # From the first device to its neighbour along an axis, the number grows by that digit's place value.
    place_values = {axis: int(shard_numbers[np.argmax(index == 1)]) for axis, index in indices.items()}
    axes = sorted((axis for axis in sizes if place_values[axis]), key=lambda axis: -place_values[axis])
    counted = sum(indices[axis] * place_values[axis] for axis in axes)
    return tuple(axes) if np.all(counted == shard_numbers) else ()


def _read_shardings(arrays: Arrays, devices: Sequence[Any]) -> tuple[dict[str, int], dict[str, Spec]]:
    """The sizes of the axes of a mesh that suits the arrays, and their specs on it."""
    numbers = {name: _shard_numbers(array, devices) for name, array in arrays.items()}

    def read_on(order: tuple[int, ...]) -> tuple[dict[str, int], dict[str, Spec]]:
        sizes = {f"axis{position}": size for position, size in enumerate(order)}
        return sizes, {name: tuple(_axes_that_count(dim, sizes) for dim in dims) for name, dims in numbers.items()}

    def axes_found(reading: tuple[dict[str, int], dict[str, Spec]]) -> int:
        return sum(len(axes) for spec in reading[1].values() for axes in spec)

    return max(map(read_on, _orders(_prime_factors(len(devices)))), key=axes_found)


def _devices(context: Any) -> tuple[Any, ...]:
    """Stand-ins for those of the computation. Shardings name devices by their position, so any will do."""
    module = context.module_context
    return tuple(module.get_backend().devices()[: module.axis_context.num_devices])


def can_partition(context: Any) -> bool:
    """Whether a primitive is being lowered for several devices, all left to a partitioner that can call us back."""
    module = context.module_context
    if not isinstance(module.axis_context, mlir.ShardingContext) or module.axis_context.num_devices == 1:
        return False
    if module.lowering_parameters.for_export or not jax.config.jax_use_shardy_partitioner:
        return False
    return module.backend is not None and len(_devices(context)) == module.axis_context.num_devices


def partitioned(context: Any, results: Arrays, factors: Factors, choose: Chooser) -> Callable[[Arrays], Arrays]:
    """A function from inputs to `results`, which are given as shapes. Pass what calls it to `lower`."""
    devices = _devices(context)
    on_host = host_calls.HostCalls(context.module_context) if devices[0].platform == "cpu" else None

    def partition(_mesh: Any, arguments: tuple[Arrays], _results: Arrays) -> tuple[Any, ...]:
        sizes, specs = _read_shardings(*arguments, devices)
        chosen = choose(sizes, specs)
        mesh = jax.sharding.Mesh(np.reshape(devices, tuple(sizes.values())), tuple(sizes))

        def run(shards: Arrays) -> Arrays:
            with host_calls.using(on_host):
                return chosen.run(shards)

        def shardings(specs: Mapping[str, Spec]) -> dict[str, Any]:
            return {name: jax.NamedSharding(mesh, jax.P(*spec)) for name, spec in specs.items()}

        return mesh, run, shardings(chosen.outputs), (shardings(chosen.inputs),)

    def mappings(arrays: Arrays) -> tuple[Any, ...]:
        return tuple(ArrayMapping(*factors[name]) for name in sorted(arrays))

    def call(arrays: Arrays) -> Arrays:
        # It is traced for its shapes alone.
        function = custom_partitioning(
            lambda arrays: {name: jnp.empty(x.shape, x.dtype) for name, x in results.items()}
        )
        rule = SdyShardingRule(mappings(arrays), mappings(results))
        function.def_partition(partition, decode_shardings=False, sharding_rule=rule)
        return function(arrays)

    return call


def lower(context: Any, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """As `mlir.lower_fun`, for a function that calls what `partitioned` returned."""
    devices = _devices(context)
    module = context.module_context.replace(axis_context=mlir.ShardingContext(len(devices), devices))
    return mlir.lower_fun(function)(context.replace(module_context=module), *operands)
