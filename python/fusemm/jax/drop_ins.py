"""Stand-ins for JAX's own functions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._typing import Array, DType
from ..backends.xla.sharding import replicated
from ..formats.dtypes import BF16, F32, WIDE, dtype_name
from ..layers.dense import LINEAR
from ..layers.dispatch import run
from ..layers.layer import Options
from ..layers.options import with_out_dtype


def _check_shapes(lhs: Array, rhs: Array, group_sizes: Array, group_offset: Array) -> None:
    if lhs.ndim != 2:
        raise ValueError(f"lhs shape mismatch: must be (M, K), got {lhs.shape}")
    if rhs.ndim != 3 or rhs.shape[1] != lhs.shape[1]:
        raise ValueError(f"rhs shape mismatch: must be (G, {lhs.shape[1]}, N), got {rhs.shape}")
    groups = rhs.shape[0]
    is_integer_vector = group_sizes.ndim == 1 and jnp.issubdtype(group_sizes.dtype, jnp.integer)
    enough = group_sizes.size == groups if group_offset is None else group_sizes.size >= groups
    if not is_integer_vector or not enough:
        raise ValueError(f"group_sizes must hold an integer for each of the {groups} groups, got {group_sizes.aval}")
    if group_offset is not None:
        offset = jnp.asarray(group_offset)
        if offset.size != 1 or not jnp.issubdtype(offset.dtype, jnp.integer):
            raise ValueError(f"group_offset must be one integer, got {offset.aval}")


def _is_narrow_float(dtype: Any) -> bool:
    """FP8 and below, all of whose values bfloat16 holds exactly."""
    return jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits <= 8


def _operand_dtype(lhs: Array, rhs: Array) -> Any:
    dtype = jnp.result_type(*(BF16 if _is_narrow_float(x.dtype) else x for x in (lhs, rhs)))
    if dtype.name not in WIDE:
        raise ValueError(f"lhs and rhs must be floating point, of at most 32 bits; got {lhs.dtype} and {rhs.dtype}")
    return dtype


def _result_dtype(preferred_element_type: DType) -> Any:
    try:
        dtype = jax.dtypes.canonicalize_dtype(dtype_name(preferred_element_type) or preferred_element_type)
    except TypeError:
        dtype = None
    if dtype is None or not (dtype.name in WIDE or _is_narrow_float(dtype)):
        raise ValueError(
            f"preferred_element_type must be floating point, of at most 32 bits; got {preferred_element_type!r}"
        )
    return dtype


def _wants_highest(precision: Any) -> bool:
    levels = precision if isinstance(precision, tuple | list) else [precision]
    try:
        return jax.lax.Precision.HIGHEST in [jax.lax.Precision(level) for level in levels]
    except (ValueError, TypeError):
        raise ValueError(f"precision must be a jax.lax.Precision, its name, or a pair; got {precision!r}") from None


def _group_ends(group_sizes: Array, group_offset: Array, groups: int) -> Array:
    """With an offset, the first group's start comes before the ends."""
    ends = jnp.cumsum(replicated(group_sizes), dtype=jnp.int32)
    if group_offset is None:
        return ends
    held = jnp.reshape(jnp.asarray(group_offset), ()) + jnp.arange(groups + 1)
    return jnp.take(jnp.pad(ends, (1, 0)), held, mode="clip")


def ragged_dot(
    lhs: Array,
    rhs: Array,
    group_sizes: Array,
    precision: Any = None,
    preferred_element_type: DType = None,
    group_offset: Array = None,
    out_sharding: Any = None,
) -> jax.Array:
    """As `jax.lax.ragged_dot`: multiplies each group of rows by its own matrix. Rows of no group give zeros.

    Args:
        lhs: `(M, K)`, floating point of 8 to 32 bits.
        rhs: `(G, K, N)`, likewise.
        group_sizes: `(G,)`, the number of rows in each group.
        precision: A `jax.lax.Precision`. It matters only for float32, of which our kernels keep 16 bits. That is
            `HIGH`, so float32 at `HIGHEST` is passed on to `jax.lax.ragged_dot`.
        preferred_element_type: The result's dtype, if not the operands'. Sums are float32.
        group_offset: One integer. `rhs` holds only the groups from that index on, and other rows give zeros.
        out_sharding: The result's sharding, on a mesh of explicit axes.

    Returns:
        `(M, N)`.
    """
    lhs, rhs, group_sizes = map(jnp.asarray, (lhs, rhs, group_sizes))
    _check_shapes(lhs, rhs, group_sizes, group_offset)
    dtype = _operand_dtype(lhs, rhs)
    if preferred_element_type is not None:
        result_dtype = _result_dtype(preferred_element_type)
    else:
        result_dtype = lhs.dtype if lhs.dtype == rhs.dtype else dtype
    stored_dtype = result_dtype if result_dtype.name in WIDE else np.dtype(F32)
    lhs = lhs.astype(dtype)
    rhs = rhs.astype(dtype)
    if _wants_highest(precision) and dtype == F32:
        if group_offset is not None:
            raise ValueError("precision cannot be HIGHEST for float32 operands with a group_offset")
        result = jax.lax.ragged_dot(lhs, rhs, group_sizes, jax.lax.Precision.HIGHEST)
    else:
        options = with_out_dtype(Options(transposed=True, has_start=group_offset is not None), stored_dtype)
        ends = _group_ends(group_sizes, group_offset, groups=rhs.shape[0])
        result = run(LINEAR, {"x": lhs, "w": rhs, "group_ends": ends}, options)
    result = result.astype(result_dtype)
    return result if out_sharding is None else jax.sharding.reshard(result, out_sharding)
