"""Keeps XLA from undoing the aliasing of a custom call that writes in place."""

from collections.abc import Callable
from typing import Any

import jax


def fenced(custom_call: Callable[..., Any]) -> Callable[..., Any]:
    """XLA would fuse a loop's slicing into the call, and so give an input and its aliased output different memory."""
    return lambda *arrays: jax.lax.optimization_barrier(custom_call(*jax.lax.optimization_barrier(arrays)))
