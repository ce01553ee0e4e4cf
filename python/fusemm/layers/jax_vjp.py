"""Differentiates the layers. Every gradient is traced; XLA drops the launches whose results are not used."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..backends.xla.manual_axes import varying_like
from .layer import Layer, Options

Arrays = dict[str, Any]


@partial(jax.custom_vjp, nondiff_argnums=(0, 2))
def _apply(layer: Layer, arrays: Arrays, options: Options) -> Any:
    return layer.run_forward(arrays, options, save=False)["y"]


def _forward(layer: Layer, arrays: Arrays, options: Options) -> tuple[Any, tuple[Arrays, Arrays]]:
    saved = layer.run_forward(arrays, options, save=True)
    return saved.pop("y"), (arrays, saved)


def _backward(layer: Layer, options: Options, kept: tuple[Arrays, Arrays], grad: Any) -> tuple[Arrays]:
    (arrays, saved), frozen = kept, [packing.weight for packing in options.packings]
    wanted = tuple(name for name in layer.differentiable if name in arrays and name not in frozen)
    gradients = layer.run_backward(jax.tree.map(jnp.asarray, {**arrays, **saved, "grad": grad}), options, wanted)
    return ({name: gradients.get(f"grad.{name}") for name in arrays},)


_apply.defvjp(_forward, _backward)


def differentiable(layer: Layer, arrays: Arrays, options: Options) -> Any:
    given = {name: jnp.asarray(x) if isinstance(x, np.ndarray) else x for name, x in arrays.items() if x is not None}
    for name, array in given.items():
        if not isinstance(array, jax.Array | jax.core.Tracer):
            raise ValueError(f"{name} must be a JAX array, as {layer.inputs[0]} is; got {type(array).__name__}")
    if "group_ends" in given and jnp.issubdtype(given["group_ends"].dtype, jnp.integer):
        given["group_ends"] = given["group_ends"].astype(jnp.int32)
    return _apply(layer, varying_like(given, given), options)
