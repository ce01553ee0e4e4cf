"""The layers on meshes with explicit axes, where an array's type holds its sharding."""

from collections.abc import Callable
from typing import Any

import jax

from ..backends.xla.primitives import Arrays, result_names
from ..backends.xla.sharding import Spec, mesh_of, replicated, spec_of
from .jax_passes import JaxPass
from .jax_shards import Plan


def _like_the_tokens(result_spec: Spec, tokens_spec: Spec) -> Spec:
    """The result's rows are sharded as the caller's were, even if those had to be gathered to meet their weights."""
    rows = tokens_spec[:-1] if any(tokens_spec[:-1]) else result_spec[:-1]
    return (*rows, tuple(axis for axis in result_spec[-1] if not any(axis in axes for axes in rows)))


def run_on_mesh(apply: Callable[[JaxPass, Arrays], Any], whole: JaxPass, arrays: Arrays) -> Arrays:
    """Has each device `apply` a forward pass to its shards. JAX derives the collectives of the backward pass."""
    result_names(whole.run, arrays)  # Checks the whole call.
    whole = whole._replace(on_explicit_mesh=False)
    mesh = mesh_of(arrays)
    shapes = {name: array.shape for name, array in arrays.items()}
    found = {name: spec_of(jax.typeof(array).sharding.spec, array.ndim) for name, array in arrays.items()}
    plan = Plan(whole.layer, whole.options, shapes, {axis: mesh.shape[axis] for axis in mesh.explicit_axes}, found)
    result_spec = jax.P(*_like_the_tokens(plan.result_spec, found[whole.layer.first]))

    def on_one_device(shards: Arrays) -> Any:
        return plan.summed(apply(whole._replace(options=plan.options), plan.local_inputs(shards)), plan.result_spec)

    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.manual_axes:  # JAX cannot always differentiate one `shard_map` inside another.
            y = apply(whole, jax.tree.map(replicated, arrays))
        elif mesh.auto_axes:  # The partitioner then sees to the axes of both kinds.
            y = jax.sharding.auto_axes(lambda arrays: apply(whole, arrays), out_sharding=result_spec)(arrays)
        else:
            specs = {name: jax.P(*plan.spec(name)) for name in arrays}
            on_each_device = jax.shard_map(on_one_device, in_specs=(specs,), out_specs=jax.P(*plan.result_spec))
            y = on_each_device(jax.sharding.reshard(arrays, specs))
        return {"y": jax.sharding.reshard(y, result_spec)}
