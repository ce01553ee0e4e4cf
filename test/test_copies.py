"""Users' fusions and kernels, and compiled classes, survive `deepcopy` and `pickle`."""

import copy
import pickle

import numpy as np
import pytest
from oracle import BF16

import fusemm

A, B = (np.random.default_rng(rows).integers(-2, 3, (rows, 32, 1)).astype(BF16) for rows in (8, 64))
PRODUCT = A[..., 0].astype(float) @ B[..., 0].astype(float).T

each_way = pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "deep", "pickle"]
)


def twice(acc):
    return 2 * acc


@fusemm.epilogue
def decorated_twice(acc):
    return 2 * acc


def negate_on_host(y, x):
    y[...] = -x


def negate(at, y, x):
    y[at] = -x[at]


def negate_backward(at, grad_x, grad_y):
    grad_x[at] = -grad_y[at]


@fusemm.kernel(outputs=["y"], host=negate_on_host)
def decorated_negate(at, y, x):
    y[at] = -x[at]


decorated_negate.backward(negate_backward, host=negate_on_host)


@each_way
@pytest.mark.parametrize("fusion", [decorated_twice, fusemm.epilogue(twice)], ids=["decorated", "called"])
def test_a_fusion_and_its_class(fusion, duplicate):
    np.testing.assert_array_equal(duplicate(fusion)(A, B, out_dtype="float32")["d"][..., 0], 2 * PRODUCT)
    arrays = {"a_tensor": A, "b_tensor": B, "d": np.zeros((8, 64, 1), np.float32)}
    instance = fusion.API(**arrays)
    instance.compile()
    duplicate(instance).execute(**arrays)
    np.testing.assert_array_equal(arrays["d"][..., 0], 2 * PRODUCT)


@each_way
@pytest.mark.parametrize("decorated", [True, False])
def test_a_kernel_keeps_its_backward(decorated, duplicate):
    kernel = decorated_negate if decorated else fusemm.kernel(negate, outputs=["y"], host=negate_on_host)
    kernel.backward(negate_backward, host=negate_on_host)
    x = np.arange(4, dtype=np.float32)
    kernel(0 * x, x, thread_count=4)
    for copied in (duplicate(kernel), duplicate(kernel).reverse):
        np.testing.assert_array_equal(copied(0 * x, x, thread_count=4), -x)


@each_way
def test_a_compiled_class(mutable, duplicate):
    a, b = mutable.array(A), mutable.array(B)
    ab12, c, *_ = fusemm.gemm_swiglu_wrapper_sm100(a, b)
    instance = fusemm.GemmSwigluSm100(a, b, ab12, c)
    instance.compile()
    copied = duplicate(instance)
    copied.execute(-a, b, ab12, c)
    np.testing.assert_array_equal(mutable.numpy(ab12)[..., 0], -PRODUCT)
    with pytest.raises(ValueError, match="a_tensor differs from its sample"):
        copied.execute(a[:4], b, ab12[:4], c[:4])
