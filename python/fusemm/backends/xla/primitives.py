"""What our JAX primitives share. They stand for functions from arrays by name to arrays by name."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from . import host_calls

Arrays = dict[str, Any]


def is_plain(array: Any) -> bool:
    """Whether it is a JAX array with values, all on one device. Transformations also pass NumPy's on."""
    if isinstance(array, jax.core.Tracer) or not isinstance(array, jax.Array):
        return False
    return isinstance(array.sharding, jax.sharding.SingleDeviceSharding)


def flat(function: Callable[[Arrays], Arrays], names: Sequence[str], outputs: Sequence[str]) -> Callable[..., Any]:
    """The function as a primitive takes and returns its arrays."""

    def by_position(*arrays: Any) -> list[Any]:
        results = function(dict(zip(names, arrays, strict=True)))
        return [results[name] for name in outputs]

    return by_position


def mapped_and_shared(names: Sequence[str], batched: Sequence[Any], dims: Sequence[Any]) -> tuple[Arrays, Arrays]:
    """What a `vmap` rule is given: the arrays that are mapped, with that axis first, and the others."""
    given = list(zip(names, batched, dims, strict=True))
    mapped = {name: jnp.moveaxis(array, dim, 0) for name, array, dim in given if dim is not None}
    return mapped, {name: array for name, array, dim in given if dim is None}


def as_rows(array: jax.Array) -> jax.Array:
    """Merges the leading axes, if there are several."""
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1]) if array.ndim > 2 else array


def result_types(function: Callable[..., Any], types: Sequence[Any]) -> list[Any]:
    """Checks a call of a `flat` function, and compiles no kernel: those of the whole arrays may never run."""
    with host_calls.using(host_calls.NoCalls()):
        return jax.make_jaxpr(function)(*types).out_avals


def result_names(function: Callable[[Arrays], Arrays], arrays: Arrays) -> tuple[str, ...]:
    """Checks a call likewise, whatever the arrays' sharding is."""
    shapes = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in arrays.items()}
    with host_calls.using(host_calls.NoCalls()):
        # JAX keeps traces by their function, so it gets a new one.
        return tuple(jax.eval_shape(partial(function), shapes))
