"""Row-major operands, each chosen apart from the others, and the JAX entry points that take only those."""

import cases
import numpy as np
import oracle
import pytest
from libraries import ATOM_STORED, ATOM_VIEW, bits, class_of, construct, library
from oracle import BF16, E4M3, F32

import fusemm

MX = {"spare": 0, "norm_const_tensor": cases.NORM, "d_dtype": E4M3}


def natural(name, x, b_major="k"):
    """The row-major spelling of one of a grouped fusion's arguments."""
    if x.ndim == 6:
        return x.transpose(ATOM_STORED).ravel()
    if name == "b_tensor":
        return x.transpose(2, 0, 1) if b_major == "k" else x.transpose(2, 1, 0)
    return x.ravel() if "prob" in name else x[..., 0] if x.ndim == 3 else x


def run(lib, fusion, arguments, respelt, function=None):
    """With the arguments named in `respelt` in natural layout. The results are spelt as the oracle reads them."""
    b_major = arguments.get("b_major", "k")
    values = {name: natural(name, x, b_major) if name in respelt else x for name, x in arguments.items()}
    values = {name: lib.array(x) if isinstance(x, np.ndarray) else x for name, x in values.items()}
    found = lib.call(function or getattr(fusemm, f"{fusion}_wrapper_sm100"), values)
    assert isinstance(found, fusemm.TupleDict)
    results = {key: x if x is None else lib.numpy(x) for key, x in found.items()}
    for key, x in results.items():
        if x is None or "a_tensor" not in respelt or "amax" in key or key == "dbias_tensor":
            continue
        if key == "dprob_tensor":
            results[key] = x.reshape(-1, 1, 1)
        else:
            assert x.flags.c_contiguous and x.ndim in (2, 6)
            results[key] = x.transpose(ATOM_VIEW) if x.ndim == 6 else x[..., None]
    return results


def array_names(arguments):
    return [name for name, x in arguments.items() if isinstance(x, np.ndarray)]


# With equal sizes, only the strides can tell.
SHAPES = {"unequal": {"sizes": (40, 0, 30), "n": 64, "k": 32}, "equal": {"sizes": (2,) * 16, "n": 16, "k": 16}}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("major", ["k", "n"])
@pytest.mark.parametrize("respelt", ["a_tensor", "b_tensor", "a_tensor b_tensor prob_tensor"])
def test_tokens_and_weights_choose_their_layouts_apart(mutable, shape, major, respelt):
    case = cases.grouped("grouped_gemm", "bf16", majors=f"k{major}", b_major=major, bias=F32, **SHAPES[shape])
    oracle.check(*case, run(mutable, *case, respelt.split()))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_bias_may_have_its_experts_first_beside_two_axis_tokens(mutable, shape):
    fusion, arguments = cases.grouped("grouped_gemm", "bf16", bias=F32, **SHAPES[shape])
    found = run(mutable, fusion, arguments | {"bias_tensor": arguments["bias_tensor"].T}, ["a_tensor", "b_tensor"])
    oracle.check(fusion, arguments, found)


def test_transposed_views_of_natural_weights_and_of_a_square_bias_read_as_their_shapes_say(mutable):
    fusion, arguments = cases.grouped("grouped_gemm", "bf16", majors="kn", bias=F32, **SHAPES["equal"])
    oracle.check(fusion, arguments, run(mutable, fusion, arguments, ["a_tensor", "b_tensor"]))
    arguments["bias_tensor"] = np.ascontiguousarray(arguments["bias_tensor"])
    oracle.check(fusion, arguments, run(mutable, fusion, arguments, []))


@pytest.mark.parametrize("respelt", ["c_tensor dprob_tensor sfa_tensor", "b_tensor sfb_tensor", "a_tensor"])
def test_block_scaled_operands_choose_their_layouts_apart(mutable, respelt):
    fusion, arguments = cases.grouped("grouped_gemm_dglu", "mxfp8", (128, 128), 160, 192, **MX)
    found = run(mutable, fusion, arguments, respelt.split())
    oracle.check(fusion, arguments, found | {"dprob_tensor": found["dprob_tensor"].reshape(-1, 1, 1)})


def test_a_class_writes_two_axis_results_and_flat_scales(mutable):
    fusion, arguments = cases.grouped("grouped_gemm_quant", "mxfp8", (128, 128), 160, 64, **MX)
    wanted = {key: x for key, x in mutable.run(fusion, arguments).items() if x is not None}
    outputs = {key: mutable.array(np.zeros_like(natural(key, x))) for key, x in wanted.items()}
    op, inputs = construct(class_of(fusion, arguments), mutable.arguments(fusion, arguments)[0] | outputs)
    op(**inputs)
    for key, x in wanted.items():
        np.testing.assert_array_equal(bits(mutable.numpy(outputs[key])), bits(natural(key, x)))


def test_flat_scales_tell_whether_uint8_counts_nibbles(mutable):
    fusion, arguments = cases.grouped("grouped_gemm_srelu", "nvfp4", (70,), 64, 128)
    packed = {name: library("numpy").array(arguments[name]) for name in ("a_tensor", "b_tensor")}
    padded = {name: np.resize(x, (len(x), 128, 1)) for name, x in packed.items()}
    for operands in (packed, padded):
        oracle.check(fusion, arguments, run(mutable, fusion, arguments | operands, ["sfa_tensor", "sfb_tensor"]))


SMALL = {"sizes": (128, 0, 128), "n": 64, "k": 64, "spare": 0}
ENTRY_POINTS = {
    "grouped_gemm_quant_jax_forward": ("mxfp8", dict(majors="kn", b_major="n", generate_amax=False)),
    "grouped_gemm_srelu_jax_forward": ("mxfp8", dict(tanh_clamp_scale=2.0, **MX)),
    "grouped_gemm_glu_hadamard_jax_forward": ("nvfp4", {}),
    "grouped_gemm_glu_hadamard_quant_jax_forward": ("nvfp4", dict(rht_rowwise_dtype=BF16, glu_limit=1.0)),
    "grouped_gemm_glu_jax_sm100": ("mxfp8", dict(generate_c=True, discrete_col_sfd=True, act_func="geglu", **MX)),
    "grouped_gemm_dglu_jax_sm100": ("mxfp8", MX),
    "grouped_gemm_dsrelu_jax_sm100": ("mxfp8", MX),
}


def through_entry_point(where, entry, fusion, arguments):
    """Leaves out the arguments that are meant to be the entry point's defaults."""
    left_out = ("dprob_tensor", "generate_amax", "sf_vec_size" if arguments.get("sf_vec_size") == 32 else None)
    given = {name: x for name, x in arguments.items() if name not in left_out}
    return run(library(f"jax-{where}"), fusion, given, array_names(given), getattr(fusemm, entry))


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_a_jax_entry_point_with_dense_weights_returns_the_wrappers_results(where, entry):
    inputs, options = ENTRY_POINTS[entry]
    fusion, arguments = cases.grouped(entry.partition("_jax_")[0], inputs, **SMALL | options)
    oracle.check(fusion, arguments | {"dprob_tensor": None}, through_entry_point(where, entry, fusion, arguments))


@pytest.mark.parametrize("inputs", ["bf16", "nvfp4"])
def test_glus_jax_entry_point_leaves_out_what_was_not_asked_for(where, inputs):
    fusion, arguments = cases.grouped("grouped_gemm_glu", inputs, **SMALL)
    found = through_entry_point(where, "grouped_gemm_glu_jax_sm100", fusion, arguments)
    assert found["c_tensor"] is None and found["d_col_tensor"] is None
    np.testing.assert_array_equal(
        bits(found["d_tensor"]), bits(library(f"jax-{where}").run(fusion, arguments)["d_tensor"])
    )


def test_wgrads_jax_entry_point_returns_a_bare_array_only_if_pointers_are_named(where):
    jax, entry = library(f"jax-{where}"), fusemm.grouped_gemm_wgrad_jax_sm100
    fusion, arguments = cases.wgrad("bf16", (70, 9), 16, 24)
    a, b, ends = (jax.array(arguments[name]) for name in ("a_tensor", "b_tensor", "offsets_tensor"))
    for found in (entry(a, b, ends)["wgrad_tensor"], entry(a, b, ends, None), entry(a, b, ends, wgrad_ptrs=None)):
        oracle.check(fusion, arguments, {"wgrad_tensor": jax.numpy(found)})

    fusion, arguments = cases.wgrad("nvfp4", (128, 64), 16, 24, spare=0, token_major=(False, False))
    values, _ = jax.arguments(fusion, arguments)
    values |= {name: values[name].ravel() for name in ("sfa_tensor", "sfb_tensor")}
    oracle.check(fusion, arguments, jax.results(fusion, arguments, entry(**values, wgrad_ptrs=None), {}))


def test_int64_offsets_from_jax(where):
    jax = library(f"jax-{where}")
    case = cases.grouped("grouped_gemm", "bf16", (300, 0, 9), 16, 16, offsets=np.int64)
    with jax.jax.enable_x64():
        assert jax.array(case[1]["padded_offsets"]).dtype == np.int64
        oracle.check(*case, jax.run(*case))
