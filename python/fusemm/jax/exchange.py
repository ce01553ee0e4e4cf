"""Moves tokens to the devices that hold their experts, and sums what comes back.

Each device keeps a queue of its tokens for every device. A *round* sends the next `slots` tokens of each queue, so its
buffers have `devices * slots` rows whatever the routing is. Sending and summing are each other's transposes, and both
only gather: the scatter that JAX would derive adds in no fixed order.
"""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..formats.dtypes import E4M3, FLOAT32_TINY, LARGEST
from ..formats.layouts import FP8_BLOCK, ceil_div


class Queues(NamedTuple):
    """Where this device's tokens go. A token is in a device's queue once, however many experts it chose there."""

    places: jax.Array  # (tokens, devices): the token's place in that device's queue, or -1.
    targets: jax.Array  # (tokens, min(top_k, devices)): distinct devices, among which are all that it goes to.
    lengths: jax.Array  # (devices,)
    incoming_lengths: jax.Array  # (devices,): of their queues for this device.


class Round(NamedTuple):
    """The part of the queues that travels together."""

    tokens: jax.Array  # (devices, slots): the token in each slot. In an empty one it is past the last token.
    rows: jax.Array  # Like `Queues.targets`: the buffer's row for each. Where there is none it is past the last row.
    sent: jax.Array  # (devices,): how many slots are filled.
    received: jax.Array


def make_queues(owners: jax.Array, axis_name: Hashable) -> Queues:
    """`owners` is `(tokens, top_k)`: the device of each choice. Other numbers name none."""
    devices = jax.lax.axis_size(axis_name)
    goes = (owners[:, :, None] == jnp.arange(devices)).any(axis=1)
    places = jnp.where(goes, jnp.cumsum(goes, axis=0, dtype=jnp.int32) - 1, -1)
    _, targets = jax.lax.top_k(goes.astype(jnp.float32), min(owners.shape[1], devices))
    lengths = goes.sum(axis=0, dtype=jnp.int32)
    return Queues(places, targets, lengths, jax.lax.all_to_all(lengths, axis_name, 0, 0, tiled=True))


def make_round(queues: Queues, number: int | jax.Array, slots: int) -> Round:
    """The round that follows `number` others."""
    tokens, devices = queues.places.shape
    first = number * slots
    slot = queues.places - first
    past_the_buffer = devices * slots
    rows = jnp.where((slot >= 0) & (slot < slots), jnp.arange(devices) * slots + slot, past_the_buffer)
    token_numbers = jnp.arange(tokens, dtype=jnp.int32)[:, None]
    in_slots = jnp.full(past_the_buffer, tokens, jnp.int32).at[rows].set(token_numbers, mode="drop")
    return Round(
        tokens=in_slots.reshape(devices, slots),
        rows=jnp.take_along_axis(rows, queues.targets, axis=1),
        sent=jnp.clip(queues.lengths - first, 0, slots),
        received=jnp.clip(queues.incoming_lengths - first, 0, slots),
    )


def _swap_all_slots(axis_name: Hashable, buffer: jax.Array, sent: jax.Array, received: jax.Array) -> jax.Array:
    return jax.lax.all_to_all(buffer, axis_name, 0, 0, tiled=True)


def _swap_filled_slots(axis_name: Hashable, buffer: jax.Array, sent: jax.Array, received: jax.Array) -> jax.Array:
    devices = len(sent)
    slots = len(buffer) // devices
    starts_here = jnp.arange(devices, dtype=jnp.int32) * slots
    starts_there = jnp.full(devices, jax.lax.axis_index(axis_name) * slots, jnp.int32)
    empty = jnp.zeros_like(buffer)
    return jax.lax.ragged_all_to_all(buffer, empty, starts_here, sent, starts_there, received, axis_name=axis_name)


def _swap(axis_name: Hashable, buffer: jax.Array, sent: jax.Array, received: jax.Array) -> jax.Array:
    """Gives each device its slots of every device's buffer. XLA has no ragged all-to-all on a CPU, or for `vmap`."""
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    if not set(names) <= set(jax.sharding.get_abstract_mesh().manual_axes):
        return _swap_all_slots(axis_name, buffer, sent, received)
    return jax.lax.platform_dependent(
        buffer, sent, received, cpu=partial(_swap_all_slots, axis_name), default=partial(_swap_filled_slots, axis_name)
    )


def _take_or_zero(rows: jax.Array, numbers: jax.Array) -> jax.Array:
    return jnp.take(rows, numbers, axis=0, mode="fill", fill_value=0)


def _send(axis_name: Hashable, rows: jax.Array, round: Round) -> jax.Array:
    return _swap(axis_name, _take_or_zero(rows, round.tokens.ravel()), round.sent, round.received)


def _sum_back(axis_name: Hashable, buffer: jax.Array, round: Round) -> jax.Array:
    returned = _swap(axis_name, buffer, round.received, round.sent)
    return _take_or_zero(returned, round.rows).sum(axis=1, dtype=jnp.float32)


def _send_in_fp8(axis_name: Hashable, rows: jax.Array, round: Round) -> jax.Array:
    """Rounds as `QuantizeRows` does, so the layer finds the same values and scales when it rounds what arrives."""
    tokens, width = rows.shape
    blocks = ceil_div(width, FP8_BLOCK)
    padded = jnp.pad(rows.astype(jnp.float32), ((0, 0), (0, blocks * FP8_BLOCK - width)))
    largest = jnp.abs(padded).reshape(tokens, blocks, FP8_BLOCK).max(axis=2)
    scales = jnp.maximum(largest * (1 / LARGEST[E4M3]), FLOAT32_TINY)

    def for_each_element(by_block: jax.Array) -> jax.Array:
        return jnp.repeat(by_block, FP8_BLOCK, axis=1)[:, :width]

    values = (rows.astype(jnp.float32) * for_each_element(1 / scales)).astype(E4M3)
    # As bytes, since XLA widens FP8 for a collective on some platforms.
    arrived = _send(axis_name, values.view(jnp.uint8), round).view(E4M3)
    return (arrived.astype(jnp.float32) * for_each_element(_send(axis_name, scales, round))).astype(rows.dtype)


def send_ids(axis_name: Hashable, ids: jax.Array, round: Round) -> jax.Array:
    """The int32 ids of the tokens that come here. Empty slots get -1."""
    return _send(axis_name, ids + 1, round) - 1


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def send(axis_name: Hashable, in_fp8: bool, rows: jax.Array, round: Round) -> jax.Array:
    """From a row for each token here, one for each slot that comes here. Empty slots get zeros."""
    return _send_in_fp8(axis_name, rows, round) if in_fp8 else _send(axis_name, rows, round)


def _send_forward(axis_name: Hashable, in_fp8: bool, rows: jax.Array, round: Round) -> tuple[jax.Array, Round]:
    return send(axis_name, in_fp8, rows, round), round


def _send_backward(axis_name: Hashable, in_fp8: bool, round: Round, grad: jax.Array) -> tuple[jax.Array, None]:
    return _sum_back(axis_name, grad, round).astype(grad.dtype), None


send.defvjp(_send_forward, _send_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def sum_back(axis_name: Hashable, dtype: jnp.dtype, buffer: jax.Array, round: Round) -> jax.Array:
    """From a row of `dtype` for each slot that came here, the float32 sum of what all devices made of each token."""
    return _sum_back(axis_name, buffer, round)


def _sum_back_forward(
    axis_name: Hashable, dtype: jnp.dtype, buffer: jax.Array, round: Round
) -> tuple[jax.Array, Round]:
    return _sum_back(axis_name, buffer, round), round


def _sum_back_backward(axis_name: Hashable, dtype: jnp.dtype, round: Round, grad: jax.Array) -> tuple[jax.Array, None]:
    return _send(axis_name, grad.astype(dtype), round), None


sum_back.defvjp(_sum_back_forward, _sum_back_backward)
