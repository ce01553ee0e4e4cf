"""`call`: `cutlass.jax.cutlass_call`, plus outputs that start from a value."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from cutlass import cute
from cutlass.jax import TensorSpec, cutlass_call

from .._typing import DType
from ..backends.xla.derivatives import refuse_derivative
from ..backends.xla.fences import fenced
from ..backends.xla.sharding import warn_if_gathered
from ..datatypes import _convert_to_cutlass_data_type
from ..tensor_adapter.protocol import Device, row_major_strides
from ..tensor_desc import TensorDesc, stride_order_of

_ALIASED = object()
_NO_DERIVATIVE = "cannot differentiate through fusemm.jax.call: give its result a rule with jax.custom_vjp"


def zeros_init(shape_dtype: Any) -> jax.Array:
    """A starting value for `initialized_outputs`, for an output that is added to."""
    return jnp.zeros(shape_dtype.shape, shape_dtype.dtype)


def neg_inf_init(shape_dtype: Any) -> jax.Array:
    """A starting value for `initialized_outputs`, for an output that is raised to a maximum."""
    return jnp.full(shape_dtype.shape, -jnp.inf, shape_dtype.dtype)


def gemm_operand_spec() -> TensorSpec:
    """For `(rows, columns, 1)` operands."""
    return TensorSpec(layout=(1, 0, 2))


def sf_atom_spec() -> TensorSpec:
    """Shows contiguous scale factors to the kernel as the atom view."""
    return TensorSpec(mode=(3, 4, 1, 5, 2, 0))


def row_major_desc(shape: Sequence[int], dtype: DType, name: str) -> TensorDesc:
    """A sample for `check_support` that can be made from a tracer's shape and dtype."""
    strides = row_major_strides(shape)
    canonical = _convert_to_cutlass_data_type(dtype)
    return TensorDesc(canonical, tuple(shape), strides, stride_order_of(shape, strides), Device("cuda", 0), name=name)


def _specs(specs: Any, count: int, name: str) -> list[Any]:
    if specs is None:
        return [None] * count
    listed = [specs] if isinstance(specs, TensorSpec) else list(specs)
    if len(listed) != count:
        raise ValueError(f"{name} must have one entry for each of the {count} arrays, got {len(listed)}")
    return listed


def _in_declared_order(
    buffers: Sequence[Any], aliases: Mapping[int, int], starts: int, inputs: Any, outputs: Any
) -> list[Any]:
    """`cutlass_call` passes an aliased buffer among the inputs; this moves it to its place among the outputs.

    `inputs` and `outputs` are tree structures, and `starts` starting values follow the inputs in `buffers`.
    """
    fresh = iter(buffers[inputs.num_leaves + starts :])
    aliased = {output: buffers[index] for index, output in aliases.items()}
    results = outputs.unflatten([aliased[i] if i in aliased else next(fresh) for i in range(outputs.num_leaves)])
    arguments = inputs.unflatten([_ALIASED if i in aliases else buffers[i] for i in range(inputs.num_leaves)])
    kept = [argument for argument in arguments if argument is not _ALIASED]
    return [*kept, *results] if isinstance(results, Sequence) else [*kept, results]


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
    """Makes a JAX function of the inputs of `fn(stream, *inputs, *outputs, **kwargs)`, a `cute.jit` function.

    Args:
        fn: The function that launches the kernels.
        output_shape_dtype: A tree of the results' shapes and dtypes.
        input_spec, output_spec: A `TensorSpec` or None for each array, which says how `fn` sees it.
        initialized_outputs: Maps an output's flat index to a function that makes its starting value, on every call.
        input_output_aliases: Maps an input's flat index to an output's. It reaches `fn` only as that output.
        allow_cuda_graph, compile_options, use_static_tensors: As for `cutlass.jax.cutlass_call`.
        **kwargs: Constants for `fn`.
    """
    outputs, output_tree = jax.tree.flatten(output_shape_dtype)
    starts = dict(sorted((initialized_outputs or {}).items()))
    given_aliases = dict(input_output_aliases or {})
    for index in starts:
        if not 0 <= index < len(outputs) or index in given_aliases.values():
            raise ValueError(
                f"initialized_outputs names output {index}, which is aliased or not among the {len(outputs)}"
            )
    output_specs = _specs(output_spec, len(outputs), "output_spec")

    @jax.jit
    def run(*arrays: Any) -> Any:
        inputs, input_tree = jax.tree.flatten(arrays)
        inputs = [refuse_derivative(x, _NO_DERIVATIVE) for x in inputs]
        # A starting value is one more input, which its output aliases.
        aliases = given_aliases | {len(inputs) + number: index for number, index in enumerate(starts)}
        input_specs = _specs(input_spec, len(inputs), "input_spec") + [None] * len(starts)
        for index, output in aliases.items():
            input_specs[index] = output_specs[output] or input_specs[index]

        def invoke(stream: Any, buffers: Sequence[Any]) -> None:
            fn(stream, *_in_declared_order(buffers, aliases, len(starts), input_tree, output_tree), **kwargs)

        @cute.jit
        def entry(stream: Any, *buffers: Any) -> None:
            invoke(stream, buffers)  # Apart, since the DSL rewrites the code of this function.

        launch = cutlass_call(
            entry,
            output_shape_dtype=tuple(outputs),
            output_spec=output_specs,
            input_output_aliases=aliases,
            input_spec=input_specs,
            allow_cuda_graph=allow_cuda_graph,
            compile_options=compile_options,
            use_static_tensors=use_static_tensors,
        )
        if aliases:
            launch = fenced(launch)
        if inputs:
            inputs[0] = warn_if_gathered(inputs[0])
        starting_values = [start(outputs[index]) for index, start in starts.items()]
        return jax.tree.unflatten(output_tree, launch(*inputs, *starting_values))

    return run
