"""What `docs/numerics.md` says of plain FP8 on Hopper, for the model of its MMA and for `gemm_swiglu` itself."""

import cases
import numpy as np
import pytest
from oracle import E4M3, F32, f64
from test_verify import hopper_fp8_product, tensor_core_product


def normal(depth):
    make = cases.Maker()
    return make.normal((64, depth), E4M3), make.normal((64, depth), E4M3)


def one_large_term(depth):
    """In each stage, the first product is so large that all of the others are cut off whole."""
    a, b = np.full((64, depth), 1.875, E4M3), np.ones((64, depth), E4M3)
    a[:, ::128] = b[:, ::128] = 128
    return a, b


def share_of_bound(found, a, b):
    stages = -(-a.shape[1] // 128)
    bound = (136 * 2.0**-13 + stages * 2.0**-24) * (abs(f64(a)) @ abs(f64(b)).T)
    return (abs(found - f64(a) @ f64(b).T) / bound).max()


def test_the_model_can_come_near_the_bound():
    a, b = one_large_term(256)
    assert 0.8 < share_of_bound(hopper_fp8_product(f64(a), f64(b)), a, b) <= 1


@pytest.mark.parametrize("depth", [128, 4096])
def test_the_models_usual_error_does_not_grow_with_the_depth_or_vanish_with_shorter_stages(depth):
    a, b = map(f64, normal(depth))
    a = a[:8]

    def spread(found):
        return ((found - a @ b.T) / np.sqrt(a**2 @ (b**2).T)).std()

    each_mma = sum(tensor_core_product(a[:, k : k + 32], b[:, k : k + 32], 32, 13) for k in range(0, depth, 32))
    assert spread(hopper_fp8_product(a, b)) == pytest.approx(2.0**-13, rel=0.2)
    assert spread(each_mma) == pytest.approx(0.38 * 2.0**-13, rel=0.2)


@pytest.mark.parametrize("operands", [normal, one_large_term])
def test_gemm_swiglu_keeps_to_the_bound(mutable, operands):
    a, b = operands(512)
    found = mutable.run("gemm_swiglu", {"a_tensor": a, "b_tensor": b, "c_dtype": F32})["ab12_tensor"]
    assert share_of_bound(f64(found), a, b) <= 1
