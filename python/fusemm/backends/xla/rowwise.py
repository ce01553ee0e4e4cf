"""A primitive for programs that treat each row alone. It follows the rows' sharding, and `vmap` only adds rows."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from . import partitioning
from .derivatives import no_derivative
from .primitives import Arrays, as_rows, flat, is_plain, mapped_and_shared, result_names, result_types
from .sharding import Spec, mesh_of, replicated, spec_of

_rowwise = Primitive("fusemm_rowwise")
_rowwise.multiple_results = True


class _Call(NamedTuple):
    function: Callable[[Arrays, Any], Arrays]
    settings: Hashable
    rows: tuple[str, ...]
    shared: tuple[str, ...]
    outputs: tuple[str, ...] = ()

    def on_one_device(self, arrays: Arrays) -> Arrays:
        leading = arrays[self.rows[0]].shape[:-1]
        matrices = {name: as_rows(jnp.atleast_2d(arrays[name])) for name in self.rows}
        results = self.function(arrays | matrices, self.settings)
        return {name: result.reshape(*leading, result.shape[1]) for name, result in results.items()}

    def specs(self, found: Mapping[str, Spec]) -> dict[str, Spec]:
        """For inputs and outputs: the leading axes are sharded as those of the first input are, and nothing else is."""
        by_row = dict.fromkeys((*self.rows, *self.outputs), (*found[self.rows[0]][:-1], ()))
        return by_row | {name: ((),) * len(found[name]) for name in self.shared}

    def by_types(self, arrays: Arrays) -> Arrays:
        """Shares the rows out along explicit mesh axes."""
        mesh = mesh_of(arrays)
        if not mesh.explicit_axes:
            return self.on_one_device(arrays)
        found = {name: spec_of(jax.typeof(array).sharding.spec, array.ndim) for name, array in arrays.items()}
        specs = {name: jax.P(*spec) for name, spec in self.specs(found).items()}
        inputs, outputs = ({name: specs[name] for name in names} for names in (arrays, self.outputs))
        with jax.sharding.use_abstract_mesh(mesh):
            if mesh.manual_axes:
                return jax.sharding.reshard(self.on_one_device(jax.tree.map(replicated, arrays)), outputs)
            if mesh.auto_axes:
                return jax.sharding.auto_axes(self.bind, out_sharding=outputs)(arrays)
            on_each_device = jax.shard_map(self.on_one_device, in_specs=(inputs,), out_specs=outputs)
            return on_each_device(jax.sharding.reshard(arrays, inputs))

    def bind(self, arrays: Arrays) -> Arrays:
        results = _rowwise.bind(*(arrays[name] for name in self.rows + self.shared), call=self)
        return dict(zip(self.outputs, results, strict=True))

    def flat(self, function: Callable[[Arrays], Arrays]) -> Callable[..., Any]:
        return flat(function, self.rows + self.shared, self.outputs)


def by_rows(function: Callable[[Arrays, Any], Arrays], settings: Hashable, rows: Arrays, shared: Arrays) -> Arrays:
    """`function(rows | shared, settings)`, which takes and returns matrices. It has no derivative.

    Args:
        function: Must be the same object in each call, since traces are kept by it.
        settings: Whatever is no array.
        rows: Arrays with the same leading axes, of any number. The results get those too.
        shared: Arrays that every row needs whole.
    """
    call = _Call(function, settings, tuple(rows), tuple(shared))
    arrays = rows | shared
    if all(map(is_plain, arrays.values())):
        return call.on_one_device(arrays)
    outputs = result_names(call.on_one_device, arrays)
    return call._replace(outputs=outputs).bind(arrays)


def _result_types(*types: Any, call: _Call) -> list[Any]:
    return result_types(call.flat(call.by_types), types)


def _lower(context: Any, *operands: Any, call: _Call) -> Any:
    types = dict(zip(call.rows + call.shared, context.avals_in, strict=True))
    is_explicit = any(aval.sharding.mesh.explicit_axes for aval in types.values())
    if is_explicit or not partitioning.can_partition(context):
        return mlir.lower_fun(call.flat(call.by_types))(context, *operands)
    results = dict(zip(call.outputs, context.avals_out, strict=True))
    factors = {}
    for index, (name, aval) in enumerate((types | results).items()):
        leading = 0 if name in call.shared else aval.ndim - 1
        factors[name] = [f"row{dim}" if dim < leading else f"own{index}_{dim}" for dim in range(aval.ndim)]

    def choose(mesh_sizes: Mapping[str, int], found: Mapping[str, Spec]) -> partitioning.Partition:
        specs = call.specs(found)
        inputs, outputs = ({name: specs[name] for name in names} for names in (types, results))
        return partitioning.Partition(inputs, outputs, call.on_one_device)

    return partitioning.lower(context, call.flat(partitioning.partitioned(context, results, factors, choose)), operands)


def _map(batched: Sequence[Any], dims: Sequence[Any], *, call: _Call) -> Any:
    mapped, same = mapped_and_shared(call.rows + call.shared, batched, dims)
    if any(name in mapped for name in call.shared):
        elements = {name: replicated(array, dims=[0]) for name, array in mapped.items()}
        results = jax.lax.map(lambda element: call.bind(same | element), elements)
    else:
        size = len(next(iter(mapped.values())))
        results = call.bind(
            same | mapped | {name: jax.lax.broadcast(same[name], (size,)) for name in call.rows if name in same}
        )
    return [results[name] for name in call.outputs], [0] * len(call.outputs)


def _refuse_derivative(primals: Sequence[Any], tangents: Sequence[Any], *, call: _Call) -> Any:
    names = call.rows + call.shared
    moved = next(name for name, tangent in zip(names, tangents, strict=True) if not isinstance(tangent, ad.Zero))
    raise ValueError(no_derivative(moved))


_rowwise.def_impl(partial(xla.apply_primitive, _rowwise))
_rowwise.def_abstract_eval(_result_types)
mlir.register_lowering(_rowwise, _lower)
batching.primitive_batchers[_rowwise] = _map
ad.primitive_jvps[_rowwise] = _refuse_derivative
