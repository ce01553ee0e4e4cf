"""Differentiates the layers. Every gradient is traced; XLA drops the launches whose results are not used."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..backends.xla.manual_axes import varying_like
from .layer import Layer, Options, gradient_name

Arrays = dict[str, Any]


@partial(jax.custom_vjp, nondiff_argnums=(0, 2))
def _apply(layer: Layer, arrays: Arrays, options: Options) -> Any:
    return layer.run_forward(arrays, options, save=False)["y"]


def _forward(layer: Layer, arrays: Arrays, options: Options) -> tuple[Any, tuple[Arrays, Arrays]]:
    saved = layer.run_forward(arrays, options, save=True)
    return saved.pop("y"), (arrays, saved)


def _backward(layer: Layer, options: Options, kept: tuple[Arrays, Arrays], grad: Any) -> tuple[Arrays]:
    arrays, saved = kept
    wanted = tuple(name for name in layer.trainable(options) if name in arrays)
    gradients = layer.run_backward(jax.tree.map(jnp.asarray, {**arrays, **saved, "grad": grad}), options, wanted)
    return ({name: gradients.get(gradient_name(name)) for name in arrays},)


_apply.defvjp(_forward, _backward)


def differentiable(layer: Layer, arrays: Arrays, options: Options) -> Any:
    """The layer's result, with a rule for `jax.grad`. `arrays` holds the inputs that were given."""
    given = {}
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray | jax.Array | jax.core.Tracer):
            raise ValueError(f"{name} must be a JAX array, as {layer.first} is; got {type(array).__name__}")
        given[name] = jnp.asarray(array) if isinstance(array, np.ndarray) else array
        if name in layer.group_ends and jnp.issubdtype(array.dtype, jnp.integer):
            given[name] = given[name].astype(jnp.int32)
    return _apply(layer, varying_like(given, given), options)
