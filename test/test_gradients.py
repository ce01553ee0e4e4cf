"""The backward fusions against float64 finite differences of the forward formulas."""

import cases
import numpy as np
import oracle
import pytest
from oracle import F32, f64
from plain import assert_close

STEP = 1e-6


def slope(function, x):
    return (function(x + STEP) - function(x - STEP)) / (2 * STEP)


def unit_factors(arguments):
    return arguments | {
        name: np.ones_like(arguments[name]) for name in ("alpha_tensor", "beta_tensor") if name in arguments
    }


@pytest.mark.parametrize(
    ("fusion", "name", "activation"),
    [
        ("grouped_gemm_dglu", "bf16", "swiglu"),
        ("grouped_gemm_dglu", "bf16", "geglu"),
        ("grouped_gemm_dglu", "bf16", "situglu"),
        ("grouped_gemm_dswiglu", "nvfp4", "swiglu"),
        ("discrete_grouped_gemm_dswiglu", "nvfp4", "geglu"),
        ("grouped_gemm_dsrelu", "nvfp4", "srelu"),
    ],
)
def test_activation_gradients(mutable, fusion, name, activation):
    options = (
        {}
        if fusion in ("grouped_gemm_dswiglu", "grouped_gemm_dsrelu")
        else {"act_func": f"d{activation}", **cases.GEGLU}
    )
    arguments = unit_factors(cases.grouped(fusion, name, spare=0, saved=F32, d_dtype=F32, **options)[1])
    arguments |= {"dprob_tensor": None} if "dprob_tensor" in arguments else {}
    found, c = mutable.run(fusion, arguments), oracle.Check(arguments, {})
    incoming, z, prob = c.product(), f64(arguments["c_tensor"]), f64(arguments["prob_tensor"])

    def loss_terms(z, prob=prob):
        return incoming * oracle.activation(c, activation, z) * prob

    if activation == "srelu":
        wanted = slope(loss_terms, z)
    else:
        gate, up = oracle.sides_of(z)
        wanted = oracle.joined(
            slope(lambda g: loss_terms(oracle.joined(g, up)), gate),
            slope(lambda u: loss_terms(oracle.joined(gate, u)), up),
        )
    assert_close("d", found["d_row_tensor"][..., 0], wanted[..., 0], 1e-5)
    assert_close(
        "dprob",
        found["dprob_tensor"].ravel(),
        slope(lambda p: loss_terms(z, p).sum(1, keepdims=True), prob).ravel(),
        1e-5,
    )


def test_dense_squared_relu_gradient(mutable):
    fusion, arguments = cases.dense("gemm_dsrelu", "nvfp4", d_dtype=F32)
    found, z = mutable.run(fusion, arguments), oracle.Check(arguments, {}).product()
    incoming, prob = f64(arguments["c_tensor"]), f64(arguments["prob_tensor"])
    assert_close(
        "d", found["d_tensor"][..., 0], slope(lambda z: incoming * np.maximum(z, 0) ** 2 * prob, z)[..., 0], 1e-5
    )
    wanted = slope(lambda p: (incoming * np.maximum(z, 0) ** 2 * p).sum(1), prob)
    assert_close("dprob", found["dprob_tensor"].ravel(), wanted.ravel(), 1e-5)


def test_weight_gradient_along_random_directions(mutable):
    fusion, arguments = cases.wgrad("bf16", spare=0, wgrad_dtype=F32)
    found, make = f64(mutable.run(fusion, arguments)["wgrad_tensor"]), cases.Maker(5)

    def loss(w):
        forward = {
            "a_tensor": arguments["b_tensor"][..., None],
            "b_tensor": w.transpose(1, 2, 0),
            "padded_offsets": arguments["offsets_tensor"],
        }
        return (oracle.Check(forward, {}).product()[..., 0] * f64(arguments["a_tensor"]).T).sum()

    w = f64(make.normal(found.shape))
    for direction in f64(make.normal((3, *found.shape))):
        assert (found * direction).sum() == pytest.approx(slope(lambda t, d=direction: loss(w + t * d), 0), rel=1e-4)
