"""Seeded property tests over sizes, majors, group splits and packing."""

import cases
import numpy as np
import oracle
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from libraries import ATOM_VIEW, unpack
from oracle import BF16, E4M3, E5M2, E8M0, F32, FP4, Near, f64

import fusemm

quick = settings(
    derandomize=True, database=None, max_examples=20, deadline=None, suppress_health_check=list(HealthCheck)
)
splits = st.lists(st.sampled_from([0, 0, 1, 15, 64, 65, 128, 200]), min_size=1, max_size=40).map(tuple)
eights = st.integers(1, 40).map(lambda n: 8 * n)
sizes = st.one_of(eights, st.integers(1, 300))
seeds = st.integers(0, 99)


@pytest.mark.parametrize("majors", ["kk", "mn"])
@quick
@given(st.integers(0, 300), st.integers(1, 5), st.one_of(st.just(0), sizes), st.integers(1, 3), seeds)
def test_dense_sizes(mutable, majors, m, runs, k, batch, seed):
    case = cases.dense("gemm_swiglu", "bf16", m, 64 * runs, k, batch, majors, seed)
    oracle.check(*case, mutable.run(*case))


@pytest.mark.parametrize("majors", ["kk", "kn"])
@quick
@given(splits, sizes, sizes, st.integers(0, 20), seeds)
def test_group_splits(mutable, majors, split, n, k, spare, seed):
    case = cases.grouped("grouped_gemm", "bf16", split, n, k, spare, majors, seed=seed)
    oracle.check(*case, mutable.run(*case))


@quick
@given(splits, eights, eights, st.tuples(st.booleans(), st.booleans()), seeds)
def test_weight_gradient_splits(mutable, split, h, i, majors, seed):
    case = cases.wgrad("bf16", split, h, i, token_major=majors, seed=seed)
    oracle.check(*case, mutable.run(*case))


FORMATS = {"mxfp8": (E4M3, E8M0, 32), "mxfp4": (FP4, E8M0, 32), "nvfp4": (FP4, E4M3, 16)}


@pytest.mark.parametrize("name", list(FORMATS))
@settings(quick, max_examples=8)
@given(st.integers(1, 3), st.integers(2, 150), st.integers(2, 90), st.integers(-20, 20), seeds)
def test_quantize_packs_and_dequantize_unpacks(lib, name, batch, rows, pairs, exponent, seed):
    (dtype, scale_dtype, size), norm = FORMATS[name], 2.0**-exponent
    x = cases.Maker(seed).normal((batch, rows, 2 * pairs), BF16, 2.0**exponent)
    x[0, 0] = 0
    q = fusemm.quantize(lib.array(x), name, norm_const=norm)
    data, view = lib.numpy(q.data), lib.numpy(q.scales)
    if lib.functional:
        data, view = data.transpose(1, 2, 0) if batch > 1 else data, view.transpose(ATOM_VIEW)
    codes = unpack(data, 1) if dtype == FP4 else data
    scales = f64(oracle.from_atoms(view, rows, -(-2 * pairs // size)))
    oracle.check_blocks(name, Near.of(f64(x).transpose(1, 2, 0), 0), codes, scales, 1, size, dtype, scale_dtype, norm)
    exact = f64(codes) * scales.repeat(size, 1)[:, : 2 * pairs] / norm
    np.testing.assert_array_equal(lib.numpy(fusemm.dequantize(q)), exact.transpose(2, 0, 1))


@pytest.mark.parametrize("name", list(FORMATS))
def test_quantized_tensors_feed_the_fusions(lib, name):
    a, b = (fusemm.quantize(lib.array(cases.Maker(i).normal((n, 64))), name) for i, n in enumerate((50, 96)))
    c = fusemm.gemm_amax_wrapper_sm100(a.data, b.data, a.scales, b.scales, sf_vec_size=a.block_size)["c_tensor"]
    exact = f64(lib.numpy(fusemm.dequantize(a))) @ f64(lib.numpy(fusemm.dequantize(b))).T
    Near.of(exact).check("c", lib.numpy(c).reshape(50, 96), F32)


@pytest.mark.parametrize("dtype", [FP4, E4M3, E5M2])
def test_narrow_results_round_to_even_and_saturate(mutable, dtype):
    """Every code, every midpoint between two, and values beyond the largest, sent through a product with ones."""
    codes = np.unique(f64(np.arange(16 if dtype == FP4 else 256, dtype=np.uint8).view(dtype)))
    codes = codes[np.isfinite(codes)]
    low, high = (
        np.concatenate([codes, codes[:-1], codes[[0, -1]]]),
        np.concatenate([codes, codes[1:], 3 * codes[[0, -1]]]),
    )
    b = np.zeros((len(low), 32, 1))
    b[:, 0, 0], b[:, 1:4, 0] = low, np.where(abs(high) > codes[-1], low, np.nan)[:, None]
    b[:-2, 1:4, 0] = high[:-2, None] * [1, 0, 0]
    b = np.concatenate([b, b[:1]]) if len(b) % 2 else b
    halves = np.full((32, 4, 1, 4, 1, 1), 0.5, F32).astype(E8M0)
    scales = {"sfa_tensor": halves, "sfb_tensor": np.ones((32, 4, -(-len(b) // 128), 4, 1, 1), E8M0)}
    scales = {
        key: np.ascontiguousarray(x.transpose(5, 2, 4, 0, 1, 3)).transpose(ATOM_VIEW) for key, x in scales.items()
    }
    arguments = {
        "a_tensor": np.ones((2, 32, 1), dtype),
        "b_tensor": b.astype(dtype),
        "c_dtype": dtype,
        "sf_vec_size": 32,
    }
    found = mutable.run("gemm_amax", arguments | scales)["c_tensor"]
    np.testing.assert_array_equal(f64(found[0, :, 0]), oracle.rounded(b.sum((1, 2)) / 2, dtype))
