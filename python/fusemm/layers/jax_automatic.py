"""The layers on automatic meshes, where only XLA knows the shardings, and only while it compiles."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ..backends.xla import partitioning
from ..backends.xla.partitioning import Partition
from ..backends.xla.primitives import Arrays
from ..backends.xla.sharding import Spec
from .jax_passes import JaxPass, per_token_inputs
from .jax_shards import Plan, as_matrices
from .layer import Shapes, gradient_name
from .sharding import TOKENS, input_axes, result_axes, splits


def _letters_after_tokens(whole: JaxPass, shapes: Shapes) -> dict[str, list[str]]:
    """The last axes of each array that is neither an input nor an input's gradient."""
    weight_axes = input_axes(whole.layer, whole.layer.weights[0], shapes, whole.options._replace(transposed=False))
    result = result_axes(whole.layer)[1:]
    return {"y": result, "grad": result, "pre": ["halves", weight_axes[-2]]}


def _factors(whole: JaxPass, shapes: Shapes) -> dict[str, list[str]]:
    """Tells XLA along which dimensions shardings should spread from one array to another."""
    matrices = as_matrices(whole.layer, shapes)
    factors = {name: [f"own{index}_{dim}" for dim in range(len(matrices[name]))] for index, name in enumerate(shapes)}
    for split in splits(whole.layer, matrices, whole.options).values():
        for name, cut in split.cuts.items():
            if not cut.halved:
                factors[name][cut.dim] = split.axis
    tokens = [f"{TOKENS}{dim}" for dim in range(len(shapes[whole.layer.first]) - 1)]
    after_tokens = {name: factors[name][1:] for name in per_token_inputs(whole.layer) if name in shapes}
    for name, letters in (after_tokens | _letters_after_tokens(whole, shapes)).items():
        factors[name] = [*tokens, *letters]
    return factors | {gradient_name(name): factors[name] for name in whole.wanted}


def _forward(local: JaxPass, plan: Plan, shards: Arrays) -> Arrays:
    results = local.run(plan.local_inputs(shards))
    return results | {"y": plan.summed(results["y"], plan.result_spec)}


def _backward(local: JaxPass, plan: Plan, shards: Arrays) -> Arrays:
    inputs = {name: shards[name] for name in local.inputs}
    rest = {name: plan.without_padding(shard) for name, shard in shards.items() if name not in inputs}

    def wanted_inputs(trained: Arrays) -> tuple[Arrays, Arrays]:
        arrays = plan.local_inputs(inputs | trained)
        return {gradient_name(name): arrays[name] for name in trained}, arrays

    _, to_shards, arrays = jax.vjp(wanted_inputs, {name: inputs[name] for name in local.wanted}, has_aux=True)
    (partial_sums,) = to_shards(local.run(arrays | rest))
    return {gradient_name(name): plan.summed(partial_sums[name], plan.spec(name)) for name in local.wanted}


def _choose(
    whole: JaxPass, shapes: Shapes, outputs: Sequence[str], mesh_sizes: Mapping[str, int], found: Mapping[str, Spec]
) -> Partition:
    plan = Plan(whole.layer, whole.options, shapes, mesh_sizes, found)
    specs = {name: plan.spec(name) for name in shapes}
    specs |= {gradient_name(name): specs[name] for name in whole.wanted}
    for name, letters in _letters_after_tokens(whole, shapes).items():
        specs[name] = plan.spec_per_token(*letters)
    run = partial(_backward if whole.wanted else _forward, whole._replace(options=plan.options), plan)
    return Partition({name: specs[name] for name in found}, {name: specs[name] for name in outputs}, run)


def run_partitioned(context: Any, whole: JaxPass, results: Arrays, arrays: Arrays) -> Arrays:
    """The pass, for `partitioning.lower`. `results` has the shapes of what it must return."""
    shapes = {name: arrays[name].shape for name in whole.inputs}
    made = results
    if not whole.portable:  # No mesh was in sight while JAX traced. Nothing that it would save is made, or read.
        whole = whole._replace(save=False, portable=True)
        arrays = {name: array for name, array in arrays.items() if name in (*whole.inputs, "grad")}
        made = results if whole.wanted else {"y": results["y"]}
    choose = partial(_choose, whole, shapes, list(made))
    found = partitioning.partitioned(context, made, _factors(whole, shapes), choose)(arrays)
    return {name: found[name] if name in found else jnp.zeros(x.shape, x.dtype) for name, x in results.items()}
