"""`@fusemm.epilogue`, against the same formulas in float64."""

import jax
import numpy as np
import pytest
from oracle import BF16

import fusemm
from fusemm import formula as f
from fusemm.backends.cute import compiler
from fusemm.runtime.targets import Target
from fusemm.tools.precompile import launches_of

RANDOM = np.random.default_rng(0)
A, B = (RANDOM.integers(-2, 3, shape).astype(BF16) for shape in ((50, 24, 1), (64, 24, 1)))
ACC = A[..., 0].astype(float) @ B[..., 0].astype(float).T
BIAS, WEIGHT = (RANDOM.integers(-2, 3, shape).astype(np.float32) for shape in ((64, 1), (50, 1, 1)))


@fusemm.epilogue(gated=True)
def reglu(acc, limit: f.Scalar = 7.0):
    gate, up = acc
    return f.clamp(gate, 0.0, limit) * up


@fusemm.epilogue
def statistics(acc, bias: f.ColumnVector, weight: f.RowVector):
    y = (acc + bias) * weight
    return {"y": y, "rows": f.row_sum(y), "columns": f.column_sum(y), "largest": f.amax(y)}


def assert_holds(found, wanted):
    np.testing.assert_array_equal(np.squeeze(found.tolist()), wanted)


def gated(acc, limit):
    return np.clip(acc[:, :32], 0, limit) * acc[:, 32:]


def test_a_gated_formula(lib):
    assert_holds(reglu(lib.array(A), lib.array(B), limit=3.0, out_dtype="float32")["d"], gated(ACC, 3))


def test_grouped_under_jit(where):
    experts, ends = np.stack([B[..., 0], -B[..., 0]]), np.array([20, 50], np.int32)
    given = jax.device_put((A, experts, ends), jax.devices(where)[0])
    found = jax.jit(lambda *given: reglu(*given, out_dtype="float32")["d"])(*given)
    assert_holds(found, gated(np.concatenate([ACC[:20], -ACC[20:]]), 7))


def test_vectors_and_reductions(mutable):
    a, b, bias, weight = map(mutable.array, (A, B, BIAS, WEIGHT))
    found, y = statistics(a, b, bias=bias, weight=weight, out_dtype="float32"), (ACC + BIAS.T) * WEIGHT[..., 0]
    for name, wanted in {"y": y, "rows": y.sum(1), "columns": y.sum(0), "largest": abs(y).max()}.items():
        assert_holds(found[name], wanted)


def test_the_class(mutable):
    arrays = {"a_tensor": A, "b_tensor": B, "d": np.zeros((50, 32, 1), np.float32)}
    arrays = {name: mutable.array(x) for name, x in arrays.items()}
    api = reglu.API(**arrays)
    assert api.check_support()
    api.compile()
    api.execute(**arrays)
    assert_holds(arrays["d"], gated(ACC, 7))


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="scale needs an annotation"):
        fusemm.epilogue(lambda acc, scale: acc * scale)

    def clashing(acc, sfa_tensor: fusemm.formula.RowVector):
        return acc * sfa_tensor

    with pytest.raises(TypeError, match="sfa_tensor has a name"):
        fusemm.epilogue(clashing)
    with pytest.raises(TypeError, match="limt"):
        reglu(A, B, limt=1.0)
    with pytest.raises(ValueError, match="weight"):
        statistics(A, B, bias=BIAS)


def test_it_compiles_to_one_kernel():
    (launch,) = launches_of(lambda: reglu(A, B), Target("sm_90a", 132))
    assert compiler.build_object(launch, "sm_90a").startswith(b"\x7fELF")
