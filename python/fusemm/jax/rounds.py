"""A differentiable sum whose number of terms is known only on the device, and is seldom above a usual one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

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


def joined(first: Any, second: Any) -> Any:
    """Two pytrees as one. Each has None where the other has something."""
    return jax.tree.map(lambda one, other: other if one is None else one, first, second, is_leaf=lambda x: x is None)


def _forward(term: Term, usual: int, *primals: Any) -> tuple[jax.Array, Any]:
    count, trained, constant = jax.tree.map(lambda primal: primal.value, primals)
    # A frozen weight must get no gradient, or the loop of the backward pass would carry one.
    moved = jax.tree.map(lambda primal: primal.value if primal.perturbed else None, primals[1])
    still = jax.tree.map(lambda primal: None if primal.perturbed else primal.value, primals[1])
    total, pullback = jax.vjp(lambda moved: usual_sum(term, usual, joined(moved, still), constant), moved)
    return _add_further_terms(term, usual, count, trained, constant, total), (pullback, count, moved, still, constant)


def _backward(term: Term, usual: int, kept: Any, grad: jax.Array) -> tuple[None, Any, None]:
    usual_pullback, count, moved, still, constant = kept
    if isinstance(grad, SymbolicZero):
        return None, None, None

    def add_gradients(number: jax.Array, gradients: Any) -> Any:
        _, pullback = jax.vjp(lambda moved: term(number, joined(moved, still), constant), moved)
        return jax.tree.map(jnp.add, gradients, *pullback(grad))

    return None, jax.lax.fori_loop(usual, count, add_gradients, *usual_pullback(grad)), None


open_sum.defvjp(_forward, _backward, symbolic_zeros=True)
