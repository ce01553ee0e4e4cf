"""Differentiates the router in JAX."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...backends.xla.manual_axes import varying_like
from ...program.steps import RouterRule
from .passes import run_backward, run_forward

Arrays = dict[str, Any]


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _apply(arrays: Arrays, rule: RouterRule) -> tuple[Any, Any]:
    return run_forward(arrays, rule)


def _forward(arrays: Arrays, rule: RouterRule) -> tuple[tuple[Any, Any], tuple[Arrays, Any]]:
    weights, ids = run_forward(arrays, rule)
    return (weights, ids), (arrays, ids)


def _backward(rule: RouterRule, kept: tuple[Arrays, Any], grads: tuple[Any, Any]) -> tuple[Arrays]:
    arrays, ids = kept
    needed = {"logits": arrays["logits"], "ids": ids, "grad": grads[0]}
    return (dict.fromkeys(arrays) | {"logits": run_backward(jax.tree.map(jnp.asarray, needed), rule)},)


_apply.defvjp(_forward, _backward)


def differentiable(arrays: Arrays, rule: RouterRule) -> tuple[Any, Any]:
    """Weights and ids, with a rule for `jax.grad`."""
    if "bias" in arrays:
        if not isinstance(arrays["bias"], np.ndarray | jax.Array | jax.core.Tracer):
            raise ValueError(f"bias must be a JAX array, as logits is; got {type(arrays['bias']).__name__}")
        arrays = arrays | {"bias": jnp.asarray(arrays["bias"])}
    return _apply(varying_like(arrays, arrays), rule)
