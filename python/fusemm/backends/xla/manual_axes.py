"""Inside `shard_map`, JAX tracks the mesh axes along which each value varies. It cannot see through our calls."""

from typing import Any

import jax


def _axes(x: Any) -> frozenset[Any]:
    aval = jax.typeof(x)
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma


def varying_like(arrays: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
    """Marks each array as varying along every axis that any input does."""
    wanted = frozenset().union(*map(_axes, inputs.values()))

    def marked(x: Any) -> Any:
        missing = tuple(sorted(wanted - _axes(x), key=str))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return {name: marked(x) for name, x in arrays.items()}
