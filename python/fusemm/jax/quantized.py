"""Shards a quantised weight as a plain one would be."""

import math
from typing import Any

import jax

from ..backends.xla.sharding import spec_of
from ..formats.tensor import QuantizedTensor
from ..layers.dense import LINEAR
from ..layers.layer import Options, Packing
from ..layers.sharding import splits
from ..program.quantized import argument_names


def quantized_specs(weight: QuantizedTensor, spec: Any, mesh: Any) -> QuantizedTensor:
    """The `PartitionSpec` of each of a quantised weight's arrays, for `jax.shard_map` or to make shardings from.

    Args:
        weight: Only its shapes are read.
        spec: The `PartitionSpec` that a plain weight of its shape would have.
        mesh: The mesh whose axes `spec` names.

    Returns:
        A pytree like `weight`. Scales that hold for a whole axis are replicated along it.

    Raises:
        ValueError: If a shard would begin inside a block of scales, which would give it the wrong ones.
    """
    if not isinstance(weight, QuantizedTensor):
        raise ValueError(f"weight must be a QuantizedTensor, got {type(weight).__name__}")
    if not isinstance(spec, jax.P) or len(spec) > weight.ndim:
        raise ValueError(f"spec must be a PartitionSpec for at most {weight.ndim} dimensions, got {spec!r}")
    stored = weight.stored()
    names = {part: name for part, name in argument_names("w").items() if part in stored}
    shapes = {name: stored[part].shape for part, name in names.items()}
    if weight.ndim == 3:
        shapes["group_ends"] = weight.shape[:1]
    by_letter = splits(LINEAR, shapes, Options(packings=(Packing("w", weight.encoding),)))

    specs: dict[str, list[Any]] = {name: [None] * len(shape) for name, shape in shapes.items()}
    for letter, mesh_axes in zip("ENK"[-weight.ndim :], spec_of(spec, weight.ndim), strict=True):
        if not mesh_axes:
            continue
        if unknown := [axis for axis in mesh_axes if axis not in mesh.shape]:
            raise ValueError(f"spec names {unknown[0]!r}, which is no axis of the mesh")
        if letter not in by_letter:
            raise ValueError("spec cannot shard N, whose halves have a tensor scale each: pass gate and up as a pair")
        split = by_letter[letter]
        count = math.prod(mesh.shape[axis] for axis in mesh_axes)
        if count > 1 and split.extent % (count * split.multiple):
            raise ValueError(
                f"spec cuts {letter} = {split.extent} into {count} shards, but those of {weight.format!r} "
                f"must be multiples of {split.multiple}"
            )
        for name, cut in split.cuts.items():
            specs[name][cut.dim] = mesh_axes
    return QuantizedTensor.from_stored(weight.encoding, {part: jax.P(*specs[name]) for part, name in names.items()})
