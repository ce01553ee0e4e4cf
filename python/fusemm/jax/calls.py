"""`call`: `cutlass.jax.cutlass_call`, plus outputs that start from a value."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from cutlass import cute
from cutlass.jax import TensorSpec, cutlass_call

from ..backends.xla.fences import fenced
from ..datatypes import _convert_to_cutlass_data_type
from ..tensor_adapter.protocol import Device, row_major_strides
from ..tensor_desc import TensorDesc, stride_order_of

_ALIASED = object()


def zeros_init(shape_dtype: Any) -> jax.Array:
    return jnp.zeros(shape_dtype.shape, shape_dtype.dtype)


def neg_inf_init(shape_dtype: Any) -> jax.Array:
    return jnp.full(shape_dtype.shape, -jnp.inf, shape_dtype.dtype)


def gemm_operand_spec() -> TensorSpec:
    """For `(rows, columns, 1)` operands."""
    return TensorSpec(layout=(1, 0, 2))


def sf_atom_spec() -> TensorSpec:
    """Shows contiguous scale factors to the kernel as the atom view."""
    return TensorSpec(mode=(3, 4, 1, 5, 2, 0))


def row_major_desc(shape: Sequence[int], dtype: Any, name: str) -> TensorDesc:
    """A sample for `check_support` that can be made from a tracer's shape and dtype."""
    strides = row_major_strides(shape)
    canonical = _convert_to_cutlass_data_type(dtype)
    return TensorDesc(canonical, tuple(shape), strides, stride_order_of(shape, strides), Device("cuda", 0), name=name)


def _specs(specs: Any, count: int, name: str) -> list[Any]:
    listed = [None] * count if specs is None else [specs] if isinstance(specs, TensorSpec) else list(specs)
    if len(listed) != count:
        raise ValueError(f"{name} must have one entry for each of the {count} arrays, got {len(listed)}")
    return listed


def call(
    fn: Callable[..., None],
    *,
    output_shape_dtype: Any,
    input_spec: Any = None,
    output_spec: Any = None,
    initialized_outputs: Mapping[int, Callable[[Any], jax.Array]] | None = None,
    input_output_aliases: Mapping[int, int] | None = None,
    allow_cuda_graph: bool = True,
    compile_options: str | None = None,
    use_static_tensors: bool = False,
    **kwargs: Any,
) -> Callable[..., Any]:
    """Makes a JAX function of `fn(stream, *inputs, *outputs, **kwargs)`, a `cute.jit` function.

    `initialized_outputs` maps an output's flat index to a function that makes its starting value, on every call. An
    input named in `input_output_aliases` reaches `fn` only as that output.
    """
    leaves, structure = jax.tree.flatten(output_shape_dtype)
    starts, aliases = dict(sorted((initialized_outputs or {}).items())), dict(input_output_aliases or {})
    for index in starts:
        if not 0 <= index < len(leaves) or index in aliases.values():
            raise ValueError(
                f"initialized_outputs names output {index}, which is aliased or not among the {len(leaves)}"
            )
    output_specs = _specs(output_spec, len(leaves), "output_spec")

    @jax.jit
    def run(*arrays: Any) -> Any:
        inputs, given = jax.tree.flatten(arrays)
        owners = aliases | {len(inputs) + number: index for number, index in enumerate(starts)}
        count = len(inputs) + len(starts)
        input_specs = _specs(input_spec, len(inputs), "input_spec") + [None] * len(starts)
        for index, output in owners.items():
            input_specs[index] = output_specs[output] or input_specs[index]

        @cute.jit
        def in_declared_order(stream: Any, *buffers: Any) -> None:
            _invoke(fn, stream, buffers, given, structure, count, owners, kwargs)

        launch = cutlass_call(
            in_declared_order,
            output_shape_dtype=tuple(leaves),
            output_spec=output_specs,
            input_output_aliases=owners,
            input_spec=input_specs,
            allow_cuda_graph=allow_cuda_graph,
            compile_options=compile_options,
            use_static_tensors=use_static_tensors,
        )
        launch = fenced(launch) if owners else launch
        results = launch(*inputs, *(start(leaves[index]) for index, start in starts.items()))
        return jax.tree.unflatten(structure, results)

    return run


def _invoke(
    fn: Any,
    stream: Any,
    buffers: Sequence[Any],
    inputs: Any,
    outputs: Any,
    count: int,
    owners: Mapping[int, int],
    constants: Mapping[str, Any],
) -> None:
    """`cutlass_call` passes an aliased buffer among the inputs; this moves it to its place among the outputs."""
    fresh, aliased = iter(buffers[count:]), {output: buffers[index] for index, output in owners.items()}
    results = outputs.unflatten([aliased[i] if i in aliased else next(fresh) for i in range(outputs.num_leaves)])
    arguments = inputs.unflatten([_ALIASED if i in owners else buffers[i] for i in range(inputs.num_leaves)])
    kept = [argument for argument in arguments if argument is not _ALIASED]
    fn(stream, *kept, *(results if isinstance(results, Sequence) else [results]), **constants)
