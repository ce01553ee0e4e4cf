"""JAX cannot differentiate through a launch. This turns each attempt that no rule of ours covers into a clear error."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp


def refuse_derivative(array: Any, message: str) -> Any:
    """Returns `array`, or raises a `ValueError` with that message once JAX asks for a derivative that passes here."""
    if not isinstance(array, jax.core.Tracer) or not jnp.issubdtype(array.dtype, jnp.inexact):
        return array

    def refuse(primals: Any, tangents: Any) -> NoReturn:
        raise ValueError(message)

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(refuse)
    return identity(array)


def no_derivative(name: str) -> str:
    """The error's message, for a derivative that reaches this input of a program."""
    return (
        f"cannot differentiate through {name}. "
        "Layers, push/pull and kernels with a backward can be differentiated once, in reverse mode, but not twice "
        "(second-order) or in forward mode (jvp). Other fusions and kernels are not differentiable: use "
        "jax.lax.stop_gradient, or jax.custom_vjp"
    )


def not_differentiable(arrays: dict[str, Any]) -> dict[str, Any]:
    """Guards the inputs of a program. A `custom_vjp` around it hides the first derivative from the guard."""
    return {name: refuse_derivative(x, no_derivative(name)) for name, x in arrays.items()}
