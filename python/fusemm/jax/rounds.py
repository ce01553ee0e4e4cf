"""A differentiable sum whose number of terms is known only on the device, and is seldom above a usual one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

Term = Callable[[Any, Any, Any], jax.Array]  # From its number, the trained arrays, and the constant ones.


def usual_sum(term: Term, usual: int, trained: Any, constant: Any) -> jax.Array:
    """The first terms. None depends on another, so XLA may overlap them."""
    first, *others = (term(number, trained, constant) for number in range(usual))
    return sum(others, first)


def _add_further_terms(term: Term, usual: int, count: jax.Array, trained: Any, constant: Any, total: Any) -> jax.Array:
    return jax.lax.fori_loop(usual, count, lambda number, total: total + term(number, trained, constant), total)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def open_sum(term: Term, usual: int, count: jax.Array, trained: Any, constant: Any) -> jax.Array:
    """`usual_sum`, and then terms up to `count` in a loop. Those keep nothing: the backward pass runs them again."""
    return _add_further_terms(term, usual, count, trained, constant, usual_sum(term, usual, trained, constant))


def _forward(term: Term, usual: int, count: jax.Array, trained: Any, constant: Any) -> tuple[jax.Array, Any]:
    total, pullback = jax.vjp(lambda trained: usual_sum(term, usual, trained, constant), trained)
    return _add_further_terms(term, usual, count, trained, constant, total), (pullback, count, trained, constant)


def _backward(term: Term, usual: int, kept: Any, grad: jax.Array) -> tuple[None, Any, None]:
    usual_pullback, count, trained, constant = kept

    def add_gradients(number: jax.Array, gradients: Any) -> Any:
        _, pullback = jax.vjp(lambda trained: term(number, trained, constant), trained)
        return jax.tree.map(jnp.add, gradients, *pullback(grad))

    return None, jax.lax.fori_loop(usual, count, add_gradients, *usual_pullback(grad)), None


open_sum.defvjp(_forward, _backward)
