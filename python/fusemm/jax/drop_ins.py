from typing import Any

import jax
import jax.numpy as jnp

from ..layers.api import run, with_out_dtype
from ..layers.dense import LINEAR
from ..layers.layer import Options


def ragged_dot(
    lhs: Any, rhs: Any, group_sizes: Any, *, preferred_element_type: Any = None, group_offset: Any = None
) -> jax.Array:
    """As `jax.lax.ragged_dot`: `(M, K)` by `(G, K, N)`. Rows of no group give zeros.

    With `group_offset`, `rhs` holds only the groups from that index on, and the rows of the others give zeros.
    """
    lhs, rhs, group_sizes = map(jnp.asarray, (lhs, rhs, group_sizes))
    if lhs.ndim != 2:
        raise ValueError(f"lhs shape mismatch: must be (M, K), got {lhs.shape}")
    if rhs.ndim != 3 or rhs.shape[1] != lhs.shape[1]:
        raise ValueError(f"rhs shape mismatch: must be (G, {lhs.shape[1]}, N), got {rhs.shape}")
    groups = rhs.shape[0]
    counted = group_sizes.ndim == 1 and (
        len(group_sizes) == groups or (group_offset is not None and len(group_sizes) > groups)
    )
    if not counted or not jnp.issubdtype(group_sizes.dtype, jnp.integer):
        raise ValueError(f"group_sizes must hold an integer for each of the {groups} groups, got {group_sizes.aval}")
    ends = jnp.cumsum(group_sizes, dtype=jnp.int32)
    if group_offset is not None:
        if jnp.size(group_offset) != 1:
            raise ValueError(f"group_offset must be one integer, got shape {jnp.shape(group_offset)}")
        ends = jnp.take(jnp.pad(ends, (1, 0)), jnp.reshape(group_offset, ()) + jnp.arange(groups + 1), mode="clip")
    dtype = jnp.result_type(lhs, rhs)
    options = with_out_dtype(Options(transposed=True, has_start=group_offset is not None), preferred_element_type)
    return run(LINEAR, {"x": lhs.astype(dtype), "w": rhs.astype(dtype), "group_ends": ends}, options)
