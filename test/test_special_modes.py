"""Corners of the catalogue that only one fusion has."""

import os
from functools import partial
from unittest import mock

import cases
import numpy as np
import oracle
import pytest
from libraries import bits, class_of, construct, library, pack
from oracle import BF16, E4M3, F32, FP4, Near, f64
from test_architectures import TARGETS, compiled_ptx

import fusemm
from fusemm.tools.precompile import launches_of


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
        "grouped_gemm_glu", "mxfp8", d_dtype=E4M3, discrete_col_sfd=True, **cases.MX | {"spare": 0}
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


def test_only_dswiglu_has_no_scales_without_rows(lib):
    def results(fusion):
        case = cases.grouped(fusion, "mxfp8", (0,), 64, 64, spare=0, d_dtype=E4M3, norm_const_tensor=cases.NORM)
        found = lib.run(*case)
        return found["sfd_row_tensor"], found["sfd_col_tensor"]

    assert results("grouped_gemm_dswiglu") == (None, None)
    assert [scales.size for scales in results("grouped_gemm_dglu")] == [0, 0]


def built(lib, fusion, arguments, **replaced):
    """A class for the wrapper's results, the arguments of its `execute`, and the results zeroed."""
    values, _ = lib.arguments(fusion, arguments)
    results = getattr(fusemm, f"{fusion}_wrapper_sm100")(**values)
    outputs = {key: x if x is None else lib.array(np.zeros_like(lib.numpy(x))) for key, x in results.items()}
    return *construct(class_of(fusion, arguments), values | outputs | replaced), outputs


def test_a_block_scaled_glu_class_may_store_no_c(mutable):
    fusion, arguments = cases.grouped("grouped_gemm_glu", "nvfp4", (70, 9), 64, 64, spare=0)
    op, inputs, outputs = built(mutable, fusion, arguments, c_tensor=None)
    op(**inputs)
    wanted = mutable.run(fusion, arguments)["d_tensor"]
    np.testing.assert_array_equal(bits(mutable.numpy(outputs["d_tensor"])), bits(wanted))


def test_glu_executes_with_the_constructors_situ_beta1_unless_told_another(mutable):
    fusion, arguments = cases.grouped("grouped_gemm_glu", "bf16", (70,), 64, 64, act_func="situglu", situ_beta1=0.5)
    op, inputs, outputs = built(mutable, fusion, arguments)
    for given, used in ((None, 0.5), (4.0, 4.0)):
        op(**inputs | {"situ_beta1": given})
        oracle.check(fusion, arguments | {"situ_beta1": used}, mutable.results(fusion, arguments, outputs, {}))


def test_dense_weight_dswiglu_may_cast_to_fp8_and_takes_a_workspace(mutable):
    fusion, arguments = cases.grouped(
        "grouped_gemm_dswiglu", "mxfp8", (128,), 64, 64, spare=0, d_dtype=F32, norm_const_tensor=cases.NORM
    )
    d = mutable.array(np.zeros((128, 128, 1), E4M3))
    unscaled = dict.fromkeys(["sfd_row_tensor", "sfd_col_tensor", "norm_const_tensor"])
    op, inputs, _ = built(mutable, fusion, arguments, d_row_tensor=d, **unscaled)
    op(**inputs, workspace=mutable.array(np.zeros(op.scratch_workspace_bytes(), np.uint8)))
    Near.of(f64(mutable.run(fusion, arguments)["d_row_tensor"])).check("d", mutable.numpy(d), E4M3)


def test_each_bit_of_the_sign_mask_negates_its_own_row(mutable):
    """`d` has the mask's signs down each 16 rows, so only that mask, or its complement, gathers all in one row."""
    mask = 0xB2C5
    signs = np.array([1 - 2 * (mask >> row & 1) for row in range(16)], F32)
    fusion, arguments = cases.grouped("grouped_gemm_glu_hadamard", "mxfp8", (16,), 64, 32, spare=0, act_func="srelu")
    arguments["a_tensor"][:] = arguments["a_tensor"][0]
    arguments["sfa_tensor"][:] = 1
    arguments["prob_tensor"] = signs.reshape(16, 1, 1)
    found = mutable.run(fusion, arguments | {"rht_sign_mask": mask})
    assert found["post_rht_amax_tensor"].item() == 4 * abs(f64(found["d_tensor"])).max() > 0
    matrix = mutable.array(np.ones((16, 16), BF16))
    op, _, _ = built(mutable, fusion, arguments, rht_sign_mask=mask, hadamard_tensor=matrix)
    with pytest.raises(ValueError, match=r"sample_hadamard .*rht_sign_mask"):
        op.check_support()


def test_a_wide_tanh_clamp_keeps_small_values_accurate(mutable):
    case = cases.grouped("grouped_gemm_srelu", "nvfp4", (70,), 64, 64, d_dtype=F32, tanh_clamp_scale=1e6)
    oracle.check(*case, mutable.run(*case))


def test_int64_offsets_keep_every_digit_and_wrong_ones_are_clamped(mutable):
    rows = 0x12345
    a, b = (mutable.array(np.ones(shape, BF16)) for shape in ((rows, 8), (3, 8, 8)))
    ends, alpha = mutable.array(np.array([-5, 0x1ABC, 2**30], np.int64)), mutable.array(np.array([1, 2, 3], F32))
    d = fusemm.grouped_gemm_wrapper_sm90(a, ends, alpha, b, prob_tensor=mutable.array(np.ones(rows, F32)))["d_tensor"]
    np.testing.assert_array_equal(f64(mutable.numpy(d)[:, 0]), np.where(np.arange(rows) < 0x1ABC, 16, 24))


def test_the_size_of_wgrads_workspace():
    size = fusemm.get_grouped_gemm_wgrad_workspace_size_sm100
    assert size(3) == size(3, input_order="tensor_ragged") == 1536
    assert size(3, output_mode="discrete", atomic_counter_claim=True) == 1924
    for name, wrong in (("num_experts", 0), ("output_mode", "sparse"), ("input_order", "ragged")):
        with pytest.raises(ValueError, match=name):
            size(**{"num_experts": 3, name: wrong})


@pytest.mark.parametrize("target", TARGETS[:3:2], ids=lambda target: target.arch)
def test_int64_offsets_and_a_sign_mask_compile_and_a_new_mask_is_the_same_kernel(target, tmp_path):
    def launches(mask):
        options = {"spare": 0, "offsets": np.int64, "rht_sign_mask": mask, "glu_layout": "gate_then_up"}
        case = cases.grouped("grouped_gemm_glu_hadamard", "nvfp4", (64,), 128, 64, **options)
        return launches_of(partial(library("numpy").run, *case), target)

    first, second = launches(0xB2C5), launches(1)
    assert [launch.signature for launch in first] == [launch.signature for launch in second]
    for launch in (first[0], first[-1]):  # The offsets' copy, and the GEMM.
        compiled_ptx(launch, target, tmp_path)
