"""`fusemm.jax.call`. Without a GPU it is lowered for one, which traces and compiles the user's function."""

import cutlass
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cutlass import cute

import fusemm

traced = []


@cute.kernel
def _add_and_raise(
    x: cute.Tensor, doubled: cute.Tensor, total: cute.Tensor, peak: cute.Tensor, step: cutlass.Constexpr
):
    row = cute.arch.thread_idx()[0]
    doubled[row] = x[row] * 2
    total[row, 0] += x[row] + step
    peak[row] = cute.arch.fmax(peak[row], x[row])


@cute.jit
def launch(stream, x, total, doubled, peak, *, step: cutlass.Constexpr):
    traced.append((total.element_type, total.shape, doubled.shape))
    _add_and_raise(x, doubled, total, peak, step).launch(grid=(1, 1, 1), block=(8, 1, 1), stream=stream)


def make(form):
    """`total` starts from zeros or from an aliased input, and the kernel sees it transposed."""
    vector = jax.ShapeDtypeStruct((8,), jnp.float32)
    options = (
        {"input_spec": [None]} if form == "specs" else {"input_output_aliases": {1: 0}} if form == "aliased" else {}
    )
    function = fusemm.jax.call(
        launch,
        output_shape_dtype=(jax.ShapeDtypeStruct((1, 8), jnp.float32), vector, vector),
        step=1.0,
        output_spec=(fusemm.jax.TensorSpec(mode=(1, 0)), None, None),
        use_static_tensors=True,
        initialized_outputs={2: fusemm.jax.neg_inf_init} | ({} if form == "aliased" else {0: fusemm.jax.zeros_init}),
        compile_options="--gpu-arch sm_90a",
        **options,
    )
    return (lambda x: function(x, jnp.zeros((1, 8)))) if form == "aliased" else function


every_form = pytest.mark.parametrize("form", ["plain", "specs", "aliased"])


@every_form
def test_the_function_sees_its_outputs_in_order_and_with_their_specs(form):
    traced.clear()
    text = jax.jit(make(form)).trace(jnp.ones(8)).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("output_operand_alias<") == 2 and traced[0] == (cutlass.Float32, (8, 1), (8,))


@pytest.mark.gpu
@every_form
def test_initial_values_apply_on_every_call(form):
    function, x = make(form), -jnp.arange(1.0, 9.0)
    for run in (function, jax.jit(function)) * 2:
        total, doubled, peak = run(x)
        np.testing.assert_array_equal([total[0], doubled, peak], [x + 1, 2 * x, x])


@pytest.mark.gpu
def test_an_aliased_input_may_be_a_slice_of_a_loop():
    vector, stack = jax.ShapeDtypeStruct((8,), jnp.float32), jnp.arange(24.0).reshape(3, 8, 1)
    shapes = (jax.ShapeDtypeStruct((8, 1), jnp.float32), vector, vector)
    function = fusemm.jax.call(launch, output_shape_dtype=shapes, input_output_aliases={1: 0}, step=1.0)
    totals = jax.jit(lambda stack: jax.lax.map(lambda total: function(jnp.ones(8), total)[0], stack))(stack)
    np.testing.assert_array_equal(totals, stack + 2)


def test_helpers():
    desc = fusemm.jax.row_major_desc((4, 6, 1), jnp.bfloat16, "a")
    assert (desc.dtype, desc.stride, str(desc.device)) == (cutlass.BFloat16, (6, 1, 1), "cuda:0")
    assert fusemm.jax.gemm_operand_spec().layout == (1, 0, 2) and fusemm.jax.sf_atom_spec().mode == (3, 4, 1, 5, 2, 0)
    with pytest.raises(ValueError, match="initialized_outputs"):
        fusemm.jax.call(launch, output_shape_dtype=jnp.ones(1), initialized_outputs={1: fusemm.jax.zeros_init})
