"""Which split each axis of a JAX mesh follows, and what a device then does with its shards."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..backends.xla.primitives import Arrays
from ..backends.xla.sharding import Spec
from ..formats.layouts import ceil_div
from .jax_passes import per_token_inputs
from .layer import Layer, Options, Shapes
from .sharding import EXPERTS, TOKENS, Split, cheapest, result_axes, splits


def as_matrices(layer: Layer, shapes: Shapes) -> Shapes:
    """The inputs' shapes, with the axes of the tokens merged."""
    per_token = [name for name in per_token_inputs(layer) if name in shapes]
    return {**shapes, **{name: (math.prod(shapes[name][:-1]), shapes[name][-1]) for name in per_token}}


class Share(NamedTuple):
    """A split, and the mesh axes that follow it."""

    split: Split
    mesh_axes: tuple[str, ...]
    length: int  # Of each device's range.

    @property
    def start(self) -> jax.Array:
        """Where this device's range begins."""
        return jax.lax.axis_index(self.mesh_axes) * self.length


class Plan:
    """How one call is shared out.

    Args:
        layer: The layer.
        options: Those of the whole call, which must be valid.
        shapes: Of its whole inputs.
        mesh_sizes: By axis.
        specs: How the inputs are sharded now.
    """

    def __init__(
        self, layer: Layer, options: Options, shapes: Shapes, mesh_sizes: Mapping[str, int], specs: Mapping[str, Spec]
    ) -> None:
        self._layer = layer
        self._mesh_sizes = mesh_sizes
        self._per_token = [name for name in per_token_inputs(layer) if name in shapes]
        self._token_shape = shapes[layer.first][:-1]
        # Splits know one axis of tokens. The tokens themselves have the last word on which of theirs a mesh axis cuts.
        self._token_dims: dict[str, int] = {}
        self._shapes = as_matrices(layer, shapes)
        self._specs = {name: specs[name] for name in shapes}
        for name in reversed(self._per_token):
            *leading, last = specs[name]
            self._token_dims |= {axis: dim for dim, axes in enumerate(leading) for axis in axes}
            self._specs[name] = (sum(leading, ()), last)

        self._shares: dict[str, Share] = {}
        candidates = [split for split in splits(layer, self._shapes, options).values() if split.extent]
        for mesh_axis in mesh_sizes:
            self._assign(mesh_axis, candidates)
        self.options = self._local_options(options)

    def _assign(self, mesh_axis: str, candidates: list[Split]) -> None:
        dims = {name: dim for name, spec in self._specs.items() for dim, axes in enumerate(spec) if mesh_axis in axes}
        possible = {split.axis: share for split in candidates if (share := self._extended(split, mesh_axis))}
        if chosen := cheapest((share.split for share in possible.values()), dims, self._shapes):
            self._shares[chosen.axis] = possible[chosen.axis]

    def _extended(self, split: Split, mesh_axis: str) -> Share | None:
        """The split's share with one more mesh axis, unless its ranges cannot be that short."""
        earlier = self._shares[split.axis].mesh_axes if split.axis in self._shares else ()
        mesh_axes = self._in_the_inputs_order(split, {*earlier, mesh_axis})
        count = math.prod(self._mesh_sizes[axis] for axis in mesh_axes)
        length = ceil_div(split.extent, count)
        is_even = split.extent % count == 0 and split.allows(range(0, split.extent, length))
        return Share(split, mesh_axes, length) if is_even or split.axis == TOKENS else None

    def _in_the_inputs_order(self, split: Split, mesh_axes: set[str]) -> tuple[str, ...]:
        """Any order is right. That of the largest input saves moving it."""
        largest_first = sorted(split.cuts, key=lambda name: -math.prod(self._shapes[name]))
        found = [axis for name in largest_first for axis in self._specs[name][split.cuts[name].dim]]
        return tuple(axis for axis in dict.fromkeys([*found, *self._mesh_sizes]) if axis in mesh_axes)

    def _local_options(self, options: Options) -> Options:
        if EXPERTS not in self._shares:
            return options
        split = self._shares[EXPERTS].split
        if split.group_ends:
            return options._replace(has_start=True)
        return options._replace(total_experts=options.total_experts or split.extent)

    def _mesh_axes(self, letter: str) -> tuple[str, ...]:
        return self._shares[letter].mesh_axes if letter in self._shares else ()

    @property
    def _tokens_spec(self) -> Spec:
        mesh_axes = self._mesh_axes(TOKENS)
        dims = range(len(self._token_shape))
        return tuple(tuple(axis for axis in mesh_axes if self._token_dims[axis] == dim) for dim in dims)

    def spec_per_token(self, *letters: str) -> Spec:
        """How an array is sharded that has the tokens' axes, and then these."""
        return (*self._tokens_spec, *map(self._mesh_axes, letters))

    def spec(self, name: str) -> Spec:
        """How an input must be sharded, and how its gradient is."""
        spec: list[tuple[str, ...]] = [()] * len(self._shapes[name])
        for share in self._shares.values():
            cut = share.split.cuts.get(name)
            if cut and not cut.halved:
                spec[cut.dim] = share.mesh_axes
        return (*self._tokens_spec, spec[-1]) if name in self._per_token else tuple(spec)

    @property
    def result_spec(self) -> Spec:
        """How the result is sharded."""
        return self.spec_per_token(result_axes(self._layer)[-1])

    def summed(self, partial_sum: jax.Array, spec: Spec) -> jax.Array:
        """A result or a gradient, added up over the devices that did different work on the same shard of it."""
        working = [axis for share in self._shares.values() for axis in share.mesh_axes]
        mesh_axes = tuple(axis for axis in working if not any(axis in axes for axes in spec))
        return jax.lax.psum(partial_sum, mesh_axes) if mesh_axes else partial_sum

    def without_padding(self, rows: jax.Array) -> jax.Array:
        """XLA fills uneven shards of tokens up with anything. That becomes zeros."""
        for dim, (extent, mesh_axes) in enumerate(zip(self._token_shape, self._tokens_spec, strict=True)):
            if mesh_axes and extent % jax.lax.axis_size(mesh_axes):
                start = jax.lax.axis_index(mesh_axes) * rows.shape[dim]
                is_real = start + jax.lax.broadcasted_iota(jnp.int32, rows.shape, dim) < extent
                rows = jnp.where(is_real, rows, jnp.zeros_like(rows))
        return rows

    def local_inputs(self, shards: Arrays) -> Arrays:
        """What this device runs the layer on, with `options`."""
        arrays = dict(shards)
        for share in self._shares.values():
            split = share.split
            for name, cut in split.cuts.items():
                if cut.halved:
                    arrays[name] = _of_both_halves(arrays[name], cut.dim, share)
                if split.axis == TOKENS:
                    arrays[name] = self.without_padding(arrays[name])
            for name in split.added_once:
                arrays[name] = jnp.where(share.start == 0, arrays[name], jnp.zeros_like(arrays[name]))
            for name in split.expert_ids:
                arrays[name] = arrays[name] - share.start
            for name in split.group_ends:
                arrays[name] = self._own_ends(arrays[name], share)
        return arrays

    def _own_ends(self, ends: jax.Array, share: Share) -> jax.Array:
        if share.split.axis == TOKENS:
            end = jnp.minimum(share.start + share.length, share.split.extent)
            return jnp.maximum(jnp.minimum(ends, end), share.start) - share.start
        with_start = jnp.pad(ends, (share.split.extent + 1 - len(ends), 0))
        return jax.lax.dynamic_slice_in_dim(with_start, share.start, share.length + 1)


def _of_both_halves(whole: jax.Array, dim: int, share: Share) -> jax.Array:
    """This device's range of the gate, and then that of up."""
    length = whole.shape[dim] // (2 * jax.lax.axis_size(share.mesh_axes))
    start = jax.lax.axis_index(share.mesh_axes) * length
    ranges = [jax.lax.dynamic_slice_in_dim(half, start, length, dim) for half in jnp.split(whole, 2, dim)]
    return jnp.concatenate(ranges, dim)
