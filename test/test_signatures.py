"""The catalogue's signatures against those of cuDNN frontend 1.28.0 and 1.35.1. The later record holds what changed."""

import inspect
import json
from enum import Enum
from operator import attrgetter
from pathlib import Path

import pytest

import fusemm

OLDER, CHANGED = (
    json.loads(Path(__file__).with_name(name).read_text()) for name in ("signatures.json", "signatures-1.35.json")
)
CURRENT = OLDER | CHANGED
# 1.35 put `tanh_clamp_scale` before `current_stream`, which would break a call that passes the stream by position.
CLAMP_COMES_LAST = ("grouped_gemm_srelu_wrapper_sm100", "grouped_gemm_dsrelu_wrapper_sm100")
# Where 1.35 changed a default, and to what. In each, None means what the old default did.
NEW_DEFAULTS = {
    "vector_f32=False": "vector_f32=None",
    "situ_beta1=4.0": "situ_beta1=None",
    "mma_tiler_mn=(256, 256)": "mma_tiler_mn=None",
}


def spelled(parameter):
    default = parameter.default
    if default is parameter.empty:
        return parameter.name
    if isinstance(default, type):
        return f"{parameter.name}={default.__module__.split('.')[0]}.{default.__name__}"
    return f"{parameter.name}={default if isinstance(default, Enum) else repr(default)}"


def signature(name, method):
    """As the records spell it, where "*" starts the keyword-only parameters."""
    function = attrgetter(name if method == "call" else f"{name}.{method}")(fusemm)
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    positional = [spelled(p) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    keywords = [spelled(p) for p in parameters if p.kind is p.KEYWORD_ONLY]
    assert len(positional) + len(keywords) == len(parameters)
    return [*positional, "*", *keywords] if keywords else positional


def our_own(name, method, recorded):
    """The keyword `precision` comes last, wherever a call or a constructor takes block scales, but in wgrad."""
    scales = {"sfa_tensor", "sample_sfa", "x_scale", "sample_x_scale"} & {p.partition("=")[0] for p in recorded}
    if not scales or method == "execute" or "wgrad" in name.lower():
        return []
    return ["precision=None"] if "*" in recorded else ["*", "precision=None"]


@pytest.mark.parametrize("name", list(CURRENT))
def test_signature_is_that_of_1_35(name):
    for method, recorded in CURRENT[name].items():
        if name in CLAMP_COMES_LAST:
            *first, clamp, stream = recorded
            recorded = [*first, stream, clamp]
        assert signature(name, method) == recorded + our_own(name, method, recorded)


@pytest.mark.parametrize("name", list(OLDER))
def test_a_call_written_for_1_28_binds_as_it_did(name):
    for method, recorded in OLDER[name].items():
        found = signature(name, method)
        assert len(found) >= len(recorded)
        for old, new in zip(recorded, found, strict=False):
            assert new in (old, f"{old}=None", NEW_DEFAULTS.get(old))
        assert all("=" in added or added == "*" for added in found[len(recorded) :])


def test_wrappers_say_what_they_support():
    glu, swiglu = fusemm.grouped_gemm_glu_wrapper_sm100, fusemm.grouped_gemm_swiglu_wrapper_sm100
    assert glu.supports_canonical_layouts and glu.supports_bf16_canonical_layouts
    assert glu.supports_glu_layouts == ("interleaved_32", "gate_then_up")
    assert set(glu.supports_gate_then_up_precisions) - set(swiglu.supports_gate_then_up_precisions) == {"bf16"}
    assert fusemm.grouped_gemm_quant_wrapper_sm100.supports_optional_amax
    assert not hasattr(fusemm.grouped_gemm_quant_wrapper_sm100, "supports_bf16_canonical_layouts")
    assert fusemm.ops.grouped_gemm_dglu_backward.supports_glu_layouts == glu.supports_glu_layouts
