"""Corners of the catalogue that only one fusion has."""

import os
from unittest import mock

import cases
import numpy as np
import oracle
import pytest
from libraries import bits, class_of, construct, library, pack
from oracle import BF16, F32, FP4, Near, f64

import fusemm


def test_uint8_of_the_logical_shape_is_read_as_packed_nibbles(mutable):
    fusion, arguments = cases.grouped("grouped_gemm_srelu", "nvfp4")
    values, _ = mutable.arguments(fusion, arguments)
    for name in ("a_tensor", "b_tensor"):
        rows, depth, batch = arguments[name].shape
        raw = np.resize(pack(arguments[name]).transpose(2, 0, 1), (batch, rows, depth))
        values[name] = mutable.array(raw.transpose(1, 2, 0))
    oracle.check(
        fusion, arguments, mutable.results(fusion, arguments, fusemm.grouped_gemm_srelu_wrapper_sm100(**values), {})
    )


def test_a_custom_hadamard_matrix(mutable):
    fusion, arguments = cases.grouped("grouped_gemm_glu_hadamard", "nvfp4", **cases.RHT)
    values, _ = mutable.arguments(fusion, arguments)
    outputs, matrix = (
        dict(fusemm.grouped_gemm_glu_hadamard_wrapper_sm100(**values).items()),
        cases.Maker().normal((16, 16), BF16),
    )
    outputs["post_rht_amax_tensor"][...] = 0
    op, inputs = construct(
        class_of(fusion, arguments),
        values | outputs | {"hadamard_tensor": mutable.array(matrix), "use_tmem_post_rht_amax": True},
    )
    op(**inputs | {"amax_tensor": None})
    oracle.check(fusion, arguments | {"hadamard_tensor": matrix}, mutable.results(fusion, arguments, outputs, {}))


def test_the_older_order_of_columnwise_scales(lib):
    case = cases.grouped("grouped_gemm_glu_hadamard_quant", "nvfp4", (256, 0, 128), 512, spare=0, rht_colwise_dtype=FP4)
    atoms = lib.run(*case)["sfrht_colwise_tensor"]
    with mock.patch.dict(os.environ, FUSEMM_RHT_SCALE_ORDER="1.28"):
        older = lib.run(*case)["sfrht_colwise_tensor"]
    for start, rows in ((0, 256), (256, 128)):
        piece = slice(16 * start, 16 * (start + rows))
        wanted = atoms[piece].reshape(2, rows // 64, 32, 4, 4).transpose(2, 3, 0, 4, 1)
        np.testing.assert_array_equal(bits(older[piece]), bits(wanted).ravel())


def test_columnwise_results_feed_wgrad(mutable):
    fusion, arguments = cases.grouped(
        "grouped_gemm_glu", "mxfp8", d_dtype=cases.E4M3, discrete_col_sfd=True, **cases.MX | {"spare": 0}
    )
    found = mutable.run(fusion, arguments)
    d, scales = found["d_col_tensor"][..., 0], found["sfd_col_tensor"].transpose(5, 2, 4, 0, 1, 3).reshape(256, -1)
    operands = {"a_tensor": d.T, "b_tensor": d, "sfa_tensor": scales, "sfb_tensor": scales, "sf_vec_size": 32}
    gram = mutable.run("grouped_gemm_wgrad", operands | {"offsets_tensor": arguments["padded_offsets"]})["wgrad_tensor"]
    c = oracle.Check(arguments, {})
    y = (oracle.activation(c, "swiglu", c.product() * c.per_expert("alpha_tensor")) * c.per_row("prob_tensor"))[
        :128, :, 0
    ] * 0.75
    assert np.linalg.norm(f64(gram[0]) - y.T @ y) < 0.05 * np.linalg.norm(y.T @ y)


def test_dsrelu_workspaces_reduce_to_the_same_totals(mutable):
    fusion, arguments = cases.grouped(
        "grouped_gemm_dsrelu", "nvfp4", generate_dbias=True, dprob_tensor=None, sizes=cases.ALIGNED, spare=0
    )
    cls, (values, _) = fusemm.GroupedGemmDsreluSm100, mutable.arguments(fusion, arguments)
    outputs = dict(fusemm.grouped_gemm_dsrelu_wrapper_sm100(**values).items())
    outputs["dprob_tensor"][...], outputs["dbias_tensor"][...] = 0, 0
    dprob = mutable.array(np.full(cls.dprob_workspace_shape(512, 320), np.nan, F32))
    dbias = mutable.array(np.full(cls.dbias_workspace_shape(512, 320), np.nan, BF16))
    op, inputs = construct(
        cls,
        values | outputs | {"dprob_workspace_tensor": dprob, "dbias_workspace_tensor": dbias, "deterministic": True},
    )
    op(**inputs)
    assert cls.reduce_dprob_workspace(dprob, outputs["dprob_tensor"]) is outputs["dprob_tensor"]
    outputs["dbias_tensor"] = cls.reduce_dbias_workspace(dbias, values["padded_offsets"])
    oracle.check(fusion, arguments, mutable.results(fusion, arguments, outputs, {}))


def test_dswiglu_clears_a_given_dprob_and_keeps_a_given_amax(lib):
    fusion, arguments = cases.grouped("grouped_gemm_dswiglu", "nvfp4")
    buffers = {"dprob_tensor_buf": np.ones((370, 1, 1), F32), "amax_tensor_buf": np.full((5, 2, 1), 1e9, F32)}
    found, fresh = lib.run(fusion, arguments | buffers), lib.run(fusion, arguments)
    np.testing.assert_array_equal(found["dprob_tensor"], fresh["dprob_tensor"])
    assert (found["amax_tensor"] == 1e9).all()


def test_only_the_alpha_of_execute_counts_in_dense_swiglu():
    a, b, ab12, c = (np.ones(shape, BF16) for shape in ((4, 8, 1), (64, 8, 1), (4, 64, 1), (4, 32, 1)))
    fusemm.GemmSwigluSm100(a, b, ab12, c, alpha=3.0)(a, b, ab12, c)
    assert (ab12 == 8).all()


@pytest.mark.parametrize("kind", ["torch", "jax"])
def test_two_axis_inputs_use_the_row_major_spelling(where, kind):
    lib, (fusion, arguments) = library(f"{kind}-{where}"), cases.grouped("grouped_gemm", "bf16", spare=0, bias=F32)
    natural = arguments | {
        "a_tensor": arguments["a_tensor"][..., 0],
        "b_tensor": arguments["b_tensor"].transpose(2, 0, 1),
        "bias_tensor": arguments["bias_tensor"].T,
        "prob_tensor": arguments["prob_tensor"].ravel(),
    }
    d = lib.numpy(fusemm.grouped_gemm_wrapper_sm100(**{name: lib.array(x) for name, x in natural.items()})[0])
    oracle.check(fusion, arguments, {"d_tensor": d[..., None], "c_tensor": None})


def test_no_rows(lib):
    fusion, arguments = cases.grouped("grouped_gemm_swiglu", "nvfp4", (128, 0), spare=0)
    values, _ = lib.arguments(fusion, arguments | {"padded_offsets": np.zeros(2, np.int32)})
    empty = {"a_tensor": values["a_tensor"][:0], "prob_tensor": values["prob_tensor"][:0]}
    empty["sfa_tensor"] = values["sfa_tensor"][:, :0] if lib.functional else values["sfa_tensor"][:, :, :0]
    result = fusemm.grouped_gemm_swiglu_wrapper_sm100(**values | empty)
    assert result["d_tensor"].shape == (0, 160, 1)
    Near.of(np.full((2, 1), -np.inf)).check("amax", lib.numpy(result["amax_tensor"]), F32)
