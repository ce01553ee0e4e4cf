"""`precision="fp8"` in the block-scaled fusions."""

from functools import partial

import cases
import numpy as np
import oracle
import pytest
from libraries import class_of, construct, library
from oracle import E4M3, E8M0, F32, f64
from test_architectures import TARGETS, compiled_ptx

import fusemm
from fusemm import formula
from fusemm.backends.cute.sm90.k_loops.scaling import Scaling
from fusemm.tools.precompile import launches_of

DENSE = {"m": 70, "n": 128, "k": 160, "precision": "fp8"}
GROUPED = {"sizes": (128, 0, 128), "spare": 128, "n": 128, "k": 160, "precision": "fp8"}
MX = GROUPED | {"norm_const_tensor": cases.NORM, "d_dtype": E4M3}
ROPE = cases.rope("mxfp8", tokens=32, heads=1)
CASES = {
    "amax": cases.dense("gemm_amax", "mxe5m2", majors="mn", batch=2, **DENSE),
    "swiglu": cases.dense("gemm_swiglu", "nvfp4", c_dtype=oracle.BF16, batch=2, **DENSE),
    "dense-dsrelu": cases.dense("gemm_dsrelu", "mxfp4", **DENSE),
    "rope": (ROPE[0], ROPE[1] | {"precision": "fp8"}),
    "glu": cases.grouped("grouped_gemm_glu", "mxfp8", glu_layout="gate_then_up", compact_sfa_sf_warp=True, **MX),
    "quant": cases.grouped("grouped_gemm_quant", "nvfp4", sf_fp8_dtype_override="e5m3", discrete=True, **GROUPED),
    "hadamard": cases.grouped("grouped_gemm_glu_hadamard", "nvfp4", **GROUPED),
    "dglu": cases.grouped("grouped_gemm_dglu", "mxfp8", majors="kn", discrete=True, generate_dbias=True, **MX),
    "dsrelu": cases.grouped("grouped_gemm_dsrelu", "nvfp4", **GROUPED),
}
HOPPER = TARGETS[2]


@pytest.fixture
def allow_for(monkeypatch):
    """Hopper's FP8 MMAs keep about 13 bits."""
    return lambda lib: monkeypatch.setattr(oracle, "FLOAT32_ERROR", 1e-3 if lib.on_gpu else oracle.FLOAT32_ERROR)


@pytest.mark.parametrize("label", CASES)
def test_wrapper_matches_the_oracle(lib, label, allow_for):
    allow_for(lib)
    oracle.check(*CASES[label], lib.run(*CASES[label]))


def test_a_class_takes_it_in_its_constructor(mutable, allow_for):
    allow_for(mutable)
    fusion, arguments = CASES["hadamard"]
    values, _ = mutable.arguments(fusion, arguments)
    outputs = {key: mutable.array(np.zeros_like(x)) for key, x in mutable.run(fusion, arguments).items()}
    op, inputs = construct(class_of(fusion, arguments), values | outputs)
    op(**inputs)
    results = mutable.results(fusion, arguments, outputs, {})
    oracle.check(fusion, arguments, results)
    with pytest.raises(AssertionError, match="c_tensor"):
        oracle.check(fusion, arguments | {"precision": None}, results)


@pytest.mark.parametrize(("below", "kept"), [(13, 1.875), (14, 2.0), (20, 0.0)])
def test_only_values_far_below_their_rows_largest_lose_bits(mutable, below, kept):
    """The row's largest is 240 under a scale of 1, and the weights pick out a value 2^`below` times smaller."""
    fusion, arguments = cases.dense("gemm_amax", "mxfp8", m=1, n=1, k=64, c_dtype=F32)
    arguments["a_tensor"][0, :, 0] = [240] * 32 + [1.875] * 32
    arguments["b_tensor"][0, :, 0] = [0] * 63 + [1]
    arguments["sfa_tensor"][0, 0, 0, :2, 0, 0] = np.array([1, 2.0 ** (7 - below)]).astype(E8M0)
    arguments["sfb_tensor"][:] = 1
    exact, rounded = (f64(mutable.run(fusion, arguments | {"precision": p})["c_tensor"]).item() for p in (None, "fp8"))
    assert exact == 1.875 * 2.0 ** (7 - below)
    assert rounded == pytest.approx(kept * 2.0 ** (7 - below), abs=0)


def test_an_empty_product_needs_no_conversion(mutable):
    case = cases.grouped("grouped_gemm_quant", "mxfp8", (0,), 64, 64, spare=0, precision="fp8")
    assert mutable.run(*case)["d_tensor"].shape == (0, 64, 1)


def test_it_is_refused_without_block_scales_or_by_another_name():
    with pytest.raises(ValueError, match="precision must be None unless the inputs are block-scaled"):
        library("numpy").run(*cases.grouped("grouped_gemm_glu", "bf16", **GROUPED))
    with pytest.raises(ValueError, match="precision must be one of"):
        library("numpy").run(*cases.dense("gemm_amax", "mxfp8", **DENSE | {"precision": "fp4"}))


def test_a_null_pointer_is_refused_before_the_host_converts_through_it():
    values, _targets = library("numpy").arguments(*CASES["quant"])
    values["b_ptrs"][1] = 0
    with pytest.raises(ValueError, match="b_ptrs must hold non-null"):
        fusemm.grouped_gemm_quant_wrapper_sm100(**values)


def test_a_users_formula_keeps_a_parameter_of_that_name():
    @fusemm.epilogue
    def scaled(acc, precision: formula.Scalar):
        return acc * precision

    ones = np.ones((2, 8), oracle.BF16)
    assert (scaled(ones, ones, precision=0.5)["d"] == 4).all()


def launches(label, target):
    return launches_of(partial(library("numpy").run, *CASES[label]), target)


@pytest.mark.parametrize("label", CASES)
def test_hopper_multiplies_in_fp8(label):
    (k_loop,) = (launch.kernel.k_loop for launch in launches(label, HOPPER) if hasattr(launch.kernel, "k_loop"))
    assert isinstance(k_loop, Scaling) and not k_loop.unsupported_reason()


def test_it_compiles_for_hopper(tmp_path):
    assert "e4m3.e4m3" in "".join(compiled_ptx(launch, HOPPER, tmp_path) for launch in launches("quant", HOPPER))
