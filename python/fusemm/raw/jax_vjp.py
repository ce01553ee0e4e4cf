"""Differentiates a user's kernel through the backward kernel attached to it."""

from typing import Any

import jax
import jax.numpy as jnp

Arrays = dict[str, Any]


def run(kernel: Any, arguments: Arrays, *launch: Any) -> Arrays:
    arrays = {name: x for name, x in arguments.items() if isinstance(x, jax.Array | jax.core.Tracer)}
    others = {name: x for name, x in arguments.items() if name not in arrays}

    @jax.custom_vjp
    def apply(arrays: Arrays) -> Arrays:
        return kernel.run(others | arrays, *launch)

    def forward(arrays: Arrays) -> tuple[Arrays, Arrays]:
        results = kernel.run(others | arrays, *launch)
        return results, arrays | results

    def backward(kept: Arrays, grads: Arrays) -> tuple[Arrays]:
        given = kept | {f"grad_{name}": grad for name, grad in grads.items() if grad.dtype != jax.dtypes.float0}
        given |= {key: jnp.zeros_like(kept[key.removeprefix("grad_")]) for key in kernel.reverse.outputs}
        gradients = kernel.reverse.run(others | jax.tree.map(jnp.asarray, given), *launch)
        return ({name: gradients.get(f"grad_{name}") for name in kept},)

    apply.defvjp(forward, backward)
    return apply(arrays)
