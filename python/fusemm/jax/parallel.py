"""Expert parallelism over a mesh axis."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from ..layers.api import check_choices, expert_count, moe


def expert_parallel_moe(
    x: Any, w_up: Any, w_down: Any, expert_ids: Any, expert_weights: Any, *, axis_name: Hashable, **options: Any
) -> jax.Array:
    """`fusemm.moe` inside `jax.shard_map`, with tokens and experts both split along `axis_name`. Ids are global.

    XLA's buffers have fixed sizes and no token may be dropped, so each device has room for every token: all are sent
    to all, and each device multiplies only the rows that chose its experts.
    """
    check_choices(x, expert_ids, expert_weights)
    rows, ids, weights = jax.lax.all_gather((x, expert_ids, expert_weights), axis_name)
    local_ids = ids - jax.lax.axis_index(axis_name) * expert_count(w_up)
    parts = jax.lax.all_to_all(moe(rows, w_up, w_down, local_ids, weights, **options), axis_name, 0, 0)
    return parts.sum(0, dtype=jnp.float32).astype(parts.dtype)
