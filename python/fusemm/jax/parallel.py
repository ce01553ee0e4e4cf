"""Expert parallelism over a mesh axis."""

import math
from collections.abc import Hashable
from functools import partial
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from .._typing import ActivationName, Array, GateLayout, Precision
from ..backends.xla.manual_axes import varying_like
from ..formats.layouts import ceil_div
from ..formats.tensor import QuantizedTensor
from ..layers.activation import Activation
from ..layers.api import check_choices, expert_count, moe
from ..layers.dispatch import Fp8Copies
from ..layers.jax_vjp import SMALL_RESIDUALS
from ..layers.options import Adapters
from . import exchange
from .rounds import joined, open_sum, usual_sum

RECEIVED_TOKENS = "fusemm_received_tokens"  # What `remat` policies know them by.

# A queue's length varies by about its square root, which `capacity_factor` alone does not cover in a short one.
_SPARE_SLOTS = 16


def _check_settings(chunks: int, capacity_factor: float) -> None:
    if not isinstance(chunks, int) or isinstance(chunks, bool) or chunks < 1:
        raise ValueError(f"chunks must be a positive integer, got {chunks!r}")
    if not isinstance(capacity_factor, Real) or not capacity_factor > 0:
        raise ValueError(f"capacity_factor must be a positive number, got {capacity_factor!r}")


def _queue_capacity(tokens: int, top_k: int, experts_here: int, devices: int, capacity_factor: float) -> int:
    """How many tokens one device may have for another before further rounds are needed."""
    experts = experts_here * devices
    choices = min(top_k, experts)
    chance_of_none_there = math.comb(experts - experts_here, choices) / math.comb(experts, choices)
    expected = tokens * (1 - chance_of_none_there)
    return math.ceil(min(tokens, capacity_factor * expected + _SPARE_SLOTS))


def _is_quantized(weight: Any) -> bool:
    return isinstance(weight, QuantizedTensor)


def _one_round(
    axis_name: Hashable, slots: int, settings: dict[str, Any], number: Any, trained: Any, constant: Any
) -> jax.Array:
    """What the experts make of the tokens that travel in that round, in float32."""
    x, expert_weights, plain = trained
    expert_ids, queues, quantized = constant
    experts = joined(plain, quantized)
    round = exchange.make_round(queues, number, slots)
    first_expert = jax.lax.axis_index(axis_name) * expert_count(experts["w_up"])
    rows = checkpoint_name(exchange.send(axis_name, settings["precision"] == "fp8", x, round), RECEIVED_TOKENS)
    choices = (exchange.send_ids(axis_name, expert_ids, round), exchange.send(axis_name, False, expert_weights, round))
    ids, weights = checkpoint_name(choices, SMALL_RESIDUALS)
    results = moe(rows, expert_ids=ids - first_expert, expert_weights=weights, **experts, **settings)
    return exchange.sum_back(axis_name, results.dtype, results, round)


def expert_parallel_moe(
    x: Array,
    w_up: Array | tuple[Array, Array],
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
    precision: Precision | None = None,
    lora_up: Adapters = None,
    lora_down: Adapters = None,
    lora_scale: float = 1.0,
    fp8_copies: Fp8Copies = None,
    batch_invariant: bool = True,
    chunks: int = 2,
    capacity_factor: float = 1.5,
) -> jax.Array:
    """`fusemm.moe` inside `jax.shard_map`, with tokens and experts both split along the mesh axis `axis_name`.

    The arrays are this device's shards, and `expert_ids` count over all devices' experts. A token goes once to each
    device that holds any of its experts, and comes back summed. No token is dropped. Keywords not listed here are those
    of `fusemm.moe`, of which `accumulate_grads` has no use in JAX.

    Args:
        axis_name: A mesh axis, or a tuple of them.
        precision: With "fp8", tokens also travel in FP8. Results and gradients travel in the dtype of `x`.
        chunks: In how many parts the tokens travel, so that XLA can send one while it computes another.
        capacity_factor: The size of the buffers, as a multiple of what even routing fills. Tokens that do not fit
            follow in a loop, which costs time. With `math.inf` there is room for every token, and no loop.

    Returns:
        The result for this device's tokens.
    """
    _check_settings(chunks, capacity_factor)
    check_choices(x, expert_ids, expert_weights)
    experts = {
        "w_up": w_up,
        "w_down": w_down,
        "bias_up": bias_up,
        "bias_down": bias_down,
        "lora_up": lora_up,
        "lora_down": lora_down,
        "fp8_copies": fp8_copies,
    }
    settings: dict[str, Any] = {
        "activation": activation,
        "gate_layout": gate_layout,
        "transposed": transposed,
        "idle_sms": idle_sms,
        "accumulate_grads": accumulate_grads,
        "precision": precision,
        "lora_scale": lora_scale,
        "batch_invariant": batch_invariant,
    }
    x, expert_ids, expert_weights = (
        jnp.asarray(array) if isinstance(array, np.ndarray) else array for array in (x, expert_ids, expert_weights)
    )
    unsent = partial(moe, x, expert_ids=expert_ids, expert_weights=expert_weights, **experts, **settings)
    result = jax.eval_shape(unsent)  # Errors then speak of the user's own arrays.
    if not (result.size and expert_ids.size):
        return unsent()

    devices = jax.lax.axis_size(axis_name)
    experts_here = expert_count(w_up)
    top_k = expert_ids.shape[-1]
    tokens = expert_ids.size // top_k
    capacity = _queue_capacity(tokens, top_k, experts_here, devices, capacity_factor)
    slots = ceil_div(capacity, chunks)
    usual_rounds = ceil_div(capacity, slots)
    # The layer takes every slot for a token, so it is told of fewer experts elsewhere than there are.
    settings["total_experts"] = max(experts_here, experts_here * devices * capacity // tokens)

    ids = jnp.clip(expert_ids.reshape(tokens, top_k), -1, experts_here * devices).astype(jnp.int32)
    queues = exchange.make_queues(ids // experts_here, axis_name)
    plain = jax.tree.map(lambda w: None if _is_quantized(w) else w, experts, is_leaf=_is_quantized)
    quantized = jax.tree.map(lambda w: w if _is_quantized(w) else None, experts, is_leaf=_is_quantized)
    arrays = ((x.reshape(tokens, x.shape[-1]), expert_weights.reshape(tokens, top_k), plain), (ids, queues, quantized))
    # Gradients are then summed over other mesh axes once, and not in a loop whose length differs along them.
    trained, constant = varying_like(arrays, arrays)

    one_round = partial(_one_round, axis_name, slots, settings)
    if usual_rounds * slots >= tokens:
        total = usual_sum(one_round, usual_rounds, trained, constant)
    else:
        rounds = ceil_div(jax.lax.pmax(queues.lengths.max(), axis_name), slots)
        total = open_sum(one_round, usual_rounds, rounds, trained, constant)
    return total.astype(x.dtype).reshape(result.shape)
