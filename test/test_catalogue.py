"""Every fusion against the oracle: as a wrapper, as a class and as a JAX entry point."""

import inspect

import cases
import numpy as np
import oracle
import pytest
from libraries import bits, class_of, construct, library

import fusemm

every_case = pytest.mark.parametrize("label", list(cases.CASES))


def live_bits(results, arguments):
    """Leaves out what a wrapper may return uninitialised: rows past the last group, and an unquantised `d_col`."""
    end = arguments["padded_offsets"][-1] if "padded_offsets" in arguments else None
    kept = {key: bits(x) for key, x in results.items() if x is not None}
    if "sfd_col_tensor" not in kept or not kept["sfd_col_tensor"].any():
        kept.pop("d_col_tensor", None)
    for key, x in kept.items():
        if end is not None and key == "rht_colwise_tensor":
            kept[key] = x[: end * results["d_tensor"].shape[1]]
        elif end is not None and x.ndim == 3 and len(x) == len(arguments["a_tensor"]):
            kept[key] = x[:end]
    return kept


@every_case
def test_wrapper_matches_the_oracle(lib, label):
    fusion, arguments = cases.build(label)
    oracle.check(fusion, arguments, lib.run(fusion, arguments))


@every_case
def test_torch_and_jax_agree_bit_for_bit(where, label):
    fusion, arguments = cases.build(label)
    torch, jax = (live_bits(library(f"{kind}-{where}").run(fusion, arguments), arguments) for kind in ("torch", "jax"))
    np.testing.assert_equal(torch, jax)


def blank(lib, key, like, fusion):
    """A buffer that shows what was not written, or that holds the starting value of an accumulated result."""
    host = lib.numpy(like).copy(order="K")
    if "amax" in key or key in ("dprob_tensor", "dbias_tensor"):
        host[...] = -np.inf if "amax" in key and "hadamard" not in fusion else 0
    else:
        bits(host)[...] = 0x55
    result = lib.array(host)
    return result.view(like.dtype)


@every_case
def test_class_matches_the_oracle(mutable, label):
    fusion, arguments = cases.build(label)
    if arguments.get("w_out_in") is False and "x_scale" in arguments:  # That class takes only the other order.
        arguments |= {"w": arguments["w"].T, "w_scale": arguments["w_scale"].T, "w_out_in": True}
    shapes = getattr(fusemm, f"{fusion}_wrapper_sm100")(**(kept := mutable.arguments(fusion, arguments))[0])
    values, targets = mutable.arguments(fusion, arguments)
    outputs = {key: x if x is None else values.get(key, blank(mutable, key, x, fusion)) for key, x in shapes.items()}
    if shapes.get("sfd_row_tensor", shapes.get("sfc_tensor", shapes.get("sfd_tensor"))) is None:
        values.pop("norm_const_tensor", None)
    if "b_ptrs" in targets:
        values |= {"num_experts": len(targets["b_ptrs"]), "b_shape": (values["n"], arguments["a_tensor"].shape[1])}
    if "wgrad_ptrs" in targets:
        values |= {"num_experts": len(targets["wgrad_ptrs"]), "wgrad_shape": tuple(targets["wgrad_ptrs"][0].shape)}
    op, inputs = construct(class_of(fusion, arguments), values | outputs)
    assert op.check_support() is True
    op.compile()
    assert op.execute(**inputs) is None
    oracle.check(fusion, arguments, mutable.results(fusion, arguments, outputs, targets))
    del kept


JAX_RESULTS = {
    "gemm_amax": "c_tensor amax_tensor",
    "gemm_swiglu": "ab12_tensor c_tensor",
    "gemm_srelu": "c_tensor d_tensor",
    "gemm_dsrelu": "d_tensor dprob_tensor",
    "grouped_gemm_glu": "d_tensor c_tensor",
    "grouped_gemm_dglu": "d_row_tensor dprob_tensor dbias_tensor",
}
FUSIONS = sorted(name.removesuffix("_wrapper_sm100") for name in dir(fusemm) if name.endswith("_wrapper_sm100"))


def through_jax_entry_point(fusion, arguments):
    """The arguments as that function takes them, or None if it has no parameter for one."""
    parameters = inspect.signature(getattr(fusemm, f"{fusion}_jax_sm100")).parameters
    given = {name: x for name, x in arguments.items() if x is not None or name in parameters}
    renamed = {}
    # `test_natural_layouts.py` tries `b_tensor` where that is a keyword.
    has_own_place = "b_tensor" in parameters and parameters["b_tensor"].kind is not inspect.Parameter.KEYWORD_ONLY
    if "b_tensor" in given and not has_own_place:
        given |= {"n": len(given["b_tensor"])}
        renamed = {"b_tensor": "b_ptrs", "sfb_tensor": "sfb_ptrs"}
    implied = {"b_dtype", "dprob_tensor", "output_mode"} | ({"b_major"} if given.get("b_major") == "k" else set())
    implied |= {"w_out_in"} if given.get("w_out_in") else set()
    names = {name: renamed.get(name, name) for name in given if name in parameters or name not in implied}
    return names if set(names.values()) <= set(parameters) else None


@pytest.mark.parametrize("fusion", FUSIONS)
def test_jax_entry_point_matches_the_wrapper(where, fusion):
    jax, function, tried = library(f"jax-{where}"), getattr(fusemm, f"{fusion}_jax_sm100"), 0
    for name, arguments in map(cases.build, cases.CASES):
        if name != fusion or tried == 3 or not (names := through_jax_entry_point(fusion, arguments)):
            continue
        defaults = inspect.signature(function).parameters
        arguments = {key: defaults[key].default for key in ("d_dtype",) if key in defaults} | arguments
        arguments |= {"dprob_tensor": None} if "dprob_tensor" in arguments and "dprob_tensor" not in names else {}
        (values, targets), parameters = jax.arguments(fusion, arguments), inspect.signature(function).parameters
        required = {key: None for key, parameter in parameters.items() if parameter.default is parameter.empty}
        found = jax.call(function, required | {new: values.get(old) for old, new in names.items()})
        expected = jax.run(fusion, arguments)
        keys = JAX_RESULTS.get(fusion, " ".join(expected)).split()
        found = (
            found
            if isinstance(found, dict)
            else dict(zip(keys, found if isinstance(found, tuple) else [found], strict=True))
        )
        found = jax.results(fusion, arguments, found, targets)
        np.testing.assert_equal(live_bits(found, arguments), live_bits({key: expected[key] for key in keys}, arguments))
        tried += 1
    assert tried
