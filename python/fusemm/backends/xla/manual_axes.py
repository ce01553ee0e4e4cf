"""Inside `shard_map`, JAX tracks the mesh axes along which each value varies. It cannot see through our calls."""

from typing import Any

import jax


def _axes(x: Any) -> frozenset[Any]:
    aval = jax.typeof(x)
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma


def varying_like(arrays: Any, inputs: Any) -> Any:
    """Marks each array as varying along every axis that any input does. Both are pytrees."""
    wanted = frozenset().union(*map(_axes, jax.tree.leaves(inputs)))
    if not wanted:
        return arrays

    def marked(x: Any) -> Any:
        missing = tuple(sorted(wanted - _axes(x), key=str))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(marked, arrays)
