"""Differentiates the router in JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...backends.xla.manual_axes import varying_like
from ...backends.xla.rowwise import by_rows
from ...backends.xla.sharding import replicated
from ...program.steps import RouterRule
from .passes import run_backward, run_forward

Arrays = dict[str, Any]


def _choose(arrays: Arrays, rule: RouterRule) -> Arrays:
    weights, ids = run_forward(arrays, rule)
    return {"weights": weights, "ids": ids}


def _logit_gradient(arrays: Arrays, rule: RouterRule) -> Arrays:
    return {"gradient": run_backward(arrays, rule)}


def _route(arrays: Arrays, rule: RouterRule) -> tuple[Any, Any]:
    bias = {name: array for name, array in arrays.items() if name == "bias"}
    chosen = by_rows(_choose, rule, {"logits": arrays["logits"]}, bias)
    return chosen["weights"], chosen["ids"]


_apply = jax.custom_vjp(_route, nondiff_argnums=(1,))


def _forward(arrays: Arrays, rule: RouterRule) -> tuple[tuple[Any, Any], tuple[Arrays, Any]]:
    weights, ids = _route(arrays, rule)
    return (weights, ids), (arrays, ids)


def _backward(rule: RouterRule, kept: tuple[Arrays, Any], grads: tuple[Any, Any]) -> tuple[Arrays]:
    arrays, ids = kept
    rows = {"logits": arrays["logits"], "ids": ids, "grad": grads[0]}
    gradient = by_rows(_logit_gradient, rule, rows, {})["gradient"]
    return (dict.fromkeys(arrays) | {"logits": gradient},)


_apply.defvjp(_forward, _backward)


def differentiable(arrays: Arrays, rule: RouterRule) -> tuple[Any, Any]:
    """Weights and ids, with a rule for `jax.grad`."""
    if "bias" in arrays:
        if not isinstance(arrays["bias"], np.ndarray | jax.Array | jax.core.Tracer):
            raise ValueError(f"bias must be a JAX array, as logits is; got {type(arrays['bias']).__name__}")
        arrays = arrays | {"bias": jnp.asarray(arrays["bias"])}
    # A row is chosen from as a whole. Gathered out here, its gradient gets the type of the logits back.
    logits = arrays["logits"]
    arrays = arrays | {"logits": replicated(logits, dims=[logits.ndim - 1])}
    return _apply(varying_like(arrays, arrays), rule)
