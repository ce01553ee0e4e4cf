"""Differentiates a user's kernel in JAX, through the backward kernel attached to it."""

from typing import Any

import jax
import jax.numpy as jnp

from ..backends.xla.derivatives import refuse_derivative

Arrays = dict[str, Any]


def _guarded(kernel: Any, name: str, array: Any) -> Any:
    """JAX would take a gradient that the backward kernel does not compute for zero."""
    if name in kernel.outputs:
        reason = "it is an output. Pass jax.lax.stop_gradient of it, or new zeros"
    elif f"grad_{name}" not in kernel.reverse.outputs:
        reason = f"its backward has no parameter grad_{name}. Add one, or pass jax.lax.stop_gradient({name})"
    else:
        return array
    return refuse_derivative(array, f"cannot differentiate {kernel.__name__} by {name}: {reason}")


def run(kernel: Any, arguments: dict[str, Any], *launch: Any) -> Arrays:
    """As `kernel.run`, with a rule for `jax.grad`."""
    arrays = {name: x for name, x in arguments.items() if isinstance(x, jax.Array | jax.core.Tracer)}
    others = {name: x for name, x in arguments.items() if name not in arrays}

    @jax.custom_vjp
    def apply(arrays: Arrays) -> Arrays:
        return kernel.run(others | arrays, *launch)

    def forward(arrays: Arrays) -> tuple[Arrays, Arrays]:
        results = kernel.run(others | arrays, *launch)
        return results, arrays | results

    def backward(kept: Arrays, incoming: Arrays) -> tuple[Arrays]:
        given = dict(kept)
        for name, gradient in incoming.items():
            if gradient.dtype != jax.dtypes.float0:  # Which is what an integer output gets.
                given[f"grad_{name}"] = gradient
        for name in kernel.reverse.outputs:
            given[name] = jnp.zeros_like(kept[name.removeprefix("grad_")])
        gradients = kernel.reverse.run(others | jax.tree.map(jnp.asarray, given), *launch)
        return ({name: gradients.get(f"grad_{name}") for name in kept},)

    apply.defvjp(forward, backward)
    return apply({name: _guarded(kernel, name, x) for name, x in arrays.items()})
