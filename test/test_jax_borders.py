"""Where JAX's habits meet ours: the order of axes, sharding, derivatives, export and `lax.ragged_dot`'s arguments."""

import dataclasses
import pickle
import re
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from processes import python

import fusemm
from fusemm import pushpull


@pytest.fixture
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def ones(*shape, dtype="float32"):
    return jax.device_put(np.ones(shape, dtype), jax.devices("cpu")[0])


def swiglu_product(a, b):
    return fusemm.gemm_swiglu_wrapper_sm100(a, b)[0]


# The order of axes


@pytest.mark.parametrize("product", [swiglu_product, fusemm.epilogue(lambda acc: acc)], ids=["catalogue", "custom"])
@pytest.mark.parametrize(("rows", "batch"), [(128, 2), (128, 3), (128, 8), (32, 2), (32, 64)])
def test_a_batch_that_comes_last_is_refused(product, rows, batch):
    with pytest.raises(ValueError, match=r"a_tensor .*\(L, M, K\)"):
        product(ones(rows, 64, batch, dtype="bfloat16"), ones(128, 64, batch, dtype="bfloat16"))


@pytest.mark.filterwarnings("error:a_tensor")
@pytest.mark.parametrize(("a_shape", "b_shape"), [((2, 64, 32),) * 2, ((2, 64, 2),) * 2, ((8, 5, 2), (8, 64, 2))])
def test_a_batch_that_comes_first_is_read_so(a_shape, b_shape):
    found = swiglu_product(ones(*a_shape, dtype="bfloat16"), ones(*b_shape, dtype="bfloat16"))
    np.testing.assert_array_equal(found, np.full((*a_shape[:2], 64), a_shape[2], np.float32), strict=True)


def test_a_doubtful_batch_is_reported():
    a = ones(17, 64, 16, dtype="bfloat16")
    with pytest.warns(UserWarning, match="a_tensor .*taken to be 17"):
        assert swiglu_product(a, a).shape == (17, 64, 64)


# Sharding

X, W = np.arange(8 * 32, dtype=np.float32).reshape(8, 32), np.ones((16, 32), np.float32)
DECLARED = {
    "eager": lambda rows: fusemm.linear(jax.device_put(X, rows), W),
    "jit": lambda rows: jax.jit(fusemm.linear)(jax.device_put(X, rows), W),
    "in_shardings": lambda rows: jax.jit(lambda x: fusemm.linear(x, W), in_shardings=rows)(X),
}


def mesh(kind="Auto"):
    return jax.sharding.Mesh(jax.devices("cpu")[:2], ("rows",), axis_types=(jax.sharding.AxisType[kind],))


@pytest.mark.filterwarnings("error::fusemm.jax.ShardingWarning")
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("how", DECLARED)
def test_sharded_rows_stay_sharded(how, kind):
    rows = jax.NamedSharding(mesh(kind), jax.P("rows"))
    found = DECLARED[how](rows)
    assert found.sharding.is_equivalent_to(rows, 2)
    np.testing.assert_array_equal(found, X @ W.T)


def test_a_fusion_reports_that_it_gathers():
    rows = jax.device_put(np.ones((8, 32), "bfloat16"), jax.NamedSharding(mesh(), jax.P("rows")))
    with pytest.warns(fusemm.jax.ShardingWarning, match="sharding.*shard_map"):
        found = jax.jit(fusemm.epilogue(lambda acc: acc))(rows, W.astype("bfloat16"))
    np.testing.assert_array_equal(np.float32(found[0]).ravel(), np.full(8 * 16, 32))


def test_nothing_is_gathered_or_reported_inside_shard_map():
    sharded = jax.shard_map(fusemm.linear, mesh=mesh(), in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows"))
    with warnings.catch_warnings(action="error", category=fusemm.jax.ShardingWarning):
        compiled = jax.jit(sharded).lower(X, W).compile()
    assert "all-gather" not in compiled.as_text()
    np.testing.assert_array_equal(compiled(X, W), X @ W.T)


# Derivatives


def product_on_host(y, x, gain):
    y[...] = x * x * gain


def product_backward_on_host(grad_x, grad_y, x, gain):
    grad_x[...] = 2 * x * gain * grad_y


def product(at, y, x, gain):
    y[at] = x[at] * x[at] * gain[at]


def product_backward(at, grad_x, grad_y, x, gain):
    grad_x[at] = 2 * x[at] * gain[at] * grad_y[at]


forward_only, with_backward = (fusemm.kernel(product, outputs=["y"], host=product_on_host) for _ in range(2))
with_backward.backward(product_backward, host=product_backward_on_host)

DIFFERENTIABLE = {
    "linear": lambda x: fusemm.linear(x, W, activation="silu"),
    "ragged_dot": lambda x: fusemm.jax.ragged_dot(x, W.T[None], np.array([8])),
    "kernel": lambda x: with_backward(jnp.zeros_like(x), x, jnp.ones_like(x), thread_count=x.shape),
    "pull": lambda x: pushpull.pull(jnp.ones((5, 1)), x[:, :1]),
}
NOT_DIFFERENTIABLE = {
    "through a_tensor": lambda x: swiglu_product(x, jnp.ones((64, 32))),
    "through x": lambda x: forward_only(jnp.zeros_like(x), x, jnp.ones_like(x), thread_count=x.shape),
    "through grad_out": lambda x: pushpull.count_backward(x[:, :1], jnp.ones((3, 1))),
    "grad_gain": lambda x: with_backward(jnp.zeros_like(x), x, x, thread_count=x.shape),
    "by y": lambda x: with_backward(x, x, jnp.ones_like(x), thread_count=x.shape),
}


def gradient(function):
    return jax.grad(lambda x: jnp.square(function(x)).sum())


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_second_order_and_forward_mode_are_refused(name):
    function, x = DIFFERENTIABLE[name], ones(8, 32)
    with pytest.raises(ValueError, match="second-order"):
        jax.eval_shape(gradient(gradient(function)), x)
    with pytest.raises((TypeError, ValueError), match=r"forward.mode"):
        jax.eval_shape(lambda x: jax.jvp(gradient(function), (x,), (x,)), x)
    with pytest.raises((TypeError, ValueError), match=r"forward.mode"):
        jax.jit(lambda x: jax.jvp(function, (x,), (x,)))(x)


@pytest.mark.parametrize("cause", NOT_DIFFERENTIABLE)
def test_a_gradient_that_nothing_computes_is_refused(cause):
    with pytest.raises(ValueError, match=f"cannot differentiate.* {cause}"):
        jax.eval_shape(gradient(NOT_DIFFERENTIABLE[cause]), ones(8, 32))


def test_stop_gradient_and_overwritten_outputs_need_no_derivative(on_cpu):
    def loss(x):
        constant = jax.lax.stop_gradient(x)
        squares = with_backward(constant, x, constant, thread_count=x.shape)
        frozen = forward_only(constant, constant, constant, thread_count=x.shape)
        return (squares + frozen + pushpull.pull(jnp.ones((5, 1)), constant, out=x)).sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(jax.checkpoint(loss)))(3 * ones(4, 1)), np.full((4, 1), 18))


# ragged_dot

SIZES = np.array([3, 5])


def ragged_operands(dtype):
    random = np.random.default_rng(0)
    arrays = [random.integers(-2, 3, shape).astype(dtype) for shape in ((8, 32), (2, 32, 16))]
    return jax.device_put(arrays, jax.devices("cpu")[0])


@pytest.mark.parametrize(
    ("dtype", "precision", "preferred"),
    [
        ("float16", None, np.float32),
        ("bfloat16", jax.lax.Precision.HIGHEST, None),
        ("float32", "highest", "bfloat16"),
        ("float32", ("high", "default"), None),
        ("float8_e4m3fn", None, np.float32),
        ("float8_e5m2", None, None),
    ],
)
def test_ragged_dot_takes_the_positions_and_dtypes_of_lax(dtype, precision, preferred):
    lhs, rhs = ragged_operands(dtype)
    exact = np.einsum("mk,mkn->mn", np.float32(lhs), np.float32(rhs).repeat(SIZES, 0))
    found = fusemm.jax.ragged_dot(lhs, rhs, SIZES, precision, preferred)
    assert found.dtype == (preferred or dtype)
    np.testing.assert_array_equal(np.float32(found), np.float32(exact.astype(found.dtype)))


@pytest.mark.parametrize(
    ("dtype", "options", "cause"),
    [
        ("int8", {}, "lhs"),
        ("float16", {"preferred_element_type": "int32"}, "preferred_element_type"),
        ("float16", {"preferred_element_type": "wide"}, "preferred_element_type"),
        ("float16", {"precision": np.float32}, "precision"),
        ("float16", {"group_offset": 0.5}, "group_offset"),
        ("float32", {"group_offset": 0, "precision": "highest"}, "precision"),
    ],
)
def test_ragged_dot_names_its_own_argument(dtype, options, cause):
    with pytest.raises(ValueError, match=f"^{cause}"):
        fusemm.jax.ragged_dot(*ragged_operands(dtype), SIZES, **options)


def test_ragged_dot_shards_its_result_as_asked():
    rows = jax.NamedSharding(mesh("Explicit"), jax.P("rows"))
    dot = jax.jit(partial(fusemm.jax.ragged_dot, out_sharding=rows))
    found = dot(jax.device_put(X, rows.update(spec=jax.P())), W.T[None], np.array([8]))
    assert found.sharding.is_equivalent_to(rows, 2)
    np.testing.assert_array_equal(found, X @ W.T)


# Export


@pytest.mark.gpu
def test_an_exported_call_runs_in_a_process_that_only_imports_fusemm_jax(tmp_path):
    x, linear = jnp.ones((64, 64), "bfloat16"), jax.jit(fusemm.linear)
    targets = re.findall(r"custom_call @\"?(\w+)", linear.lower(x, x).as_text())
    allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in targets]
    exported = jax.export.export(linear, platforms=["cuda"], disabled_checks=allowed)(x, x)
    # JAX's own serialisation needs flatbuffers. Without its rule for gradients, the object pickles.
    (tmp_path / "linear").write_bytes(pickle.dumps(dataclasses.replace(exported, _get_vjp=None)))
    script = """if True:
        import pathlib, pickle, sys, jax, fusemm.jax
        exported = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
        x = jax.numpy.ones((64, 64), "bfloat16")
        print("total", int(exported.call(x, x).astype("float32").sum()))
    """
    assert f"total {64**3}" in python("-c", script, tmp_path / "linear")
