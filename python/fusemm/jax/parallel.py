"""Expert parallelism over a mesh axis."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp

from .._typing import ActivationName, Array, GateLayout
from ..layers.activation import Activation
from ..layers.api import check_choices, expert_count, moe


def expert_parallel_moe(
    x: Array,
    w_up: Array,
    w_down: Array,
    expert_ids: Array,
    expert_weights: Array,
    *,
    axis_name: Hashable,
    activation: ActivationName | Activation = "swiglu",
    gate_layout: GateLayout = "halves",
    bias_up: Array = None,
    bias_down: Array = None,
    transposed: bool = False,
    idle_sms: int = 0,
    accumulate_grads: None = None,
) -> jax.Array:
    """`fusemm.moe` inside `jax.shard_map`, with tokens and experts both split along the mesh axis `axis_name`.

    The arrays are this device's shards, and `expert_ids` count over all devices' experts. The keywords are those of
    `fusemm.moe`, of which `accumulate_grads` has no use in JAX. Returns the result for this device's tokens.

    XLA's buffers have fixed sizes and no token may be dropped, so each device has room for every token: all are sent
    to all, and each device multiplies only the rows that chose its experts.
    """
    check_choices(x, expert_ids, expert_weights)
    all_x, all_ids, all_weights = jax.lax.all_gather((x, expert_ids, expert_weights), axis_name)
    first_expert = jax.lax.axis_index(axis_name) * expert_count(w_up)
    from_own_experts = moe(
        all_x,
        w_up,
        w_down,
        all_ids - first_expert,
        all_weights,
        activation=activation,
        gate_layout=gate_layout,
        bias_up=bias_up,
        bias_down=bias_down,
        transposed=transposed,
        idle_sms=idle_sms,
        accumulate_grads=accumulate_grads,
        total_experts=len(all_x) * expert_count(w_up),
    )
    for_own_tokens = jax.lax.all_to_all(from_own_experts, axis_name, split_axis=0, concat_axis=0)
    return for_own_tokens.sum(0, dtype=jnp.float32).astype(for_own_tokens.dtype)
