"""OpenAI's MXFP4 experts, which serve gpt-oss."""

import torch

import fusemm

from ..data import from_halves
from .padding import padded

_NO_LIMIT = 1e9
_SCALES_IN_A_STEP = 4  # Its K-loop reads them without a mask.


def _swizzled(weight, warps: int):
    from triton_kernels.matmul_ogs import PrecisionConfig
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details.layout import HopperMXScaleLayout, HopperMXValueLayout

    parts = fusemm.quantize(weight, "mxfp4").parts()
    values = wrap_torch_tensor(parts["values"].mT, dtype=FP4)
    scales = wrap_torch_tensor(padded(parts["scales"].view(torch.uint8), _SCALES_IN_A_STEP).mT)
    scales = convert_layout(scales, HopperMXScaleLayout, mx_axis=1, num_warps=warps)
    return convert_layout(values, HopperMXValueLayout, mx_axis=1), PrecisionConfig(weight_scale=scales)


def moe(x, w_up, w_down, logits, top_k: int, *, warps: int):
    """The call to time. It starts from the router's logits, since its sort is part of its top-k."""
    from triton_kernels import matmul_ogs as ogs
    from triton_kernels.routing import routing
    from triton_kernels.swiglu import swiglu_fn

    ogs.update_opt_flags_constraints({"split_k": 1})  # As vLLM runs it on Hopper.
    up, up_precision = _swizzled(from_halves(w_up, "pairs", -2), warps)
    down, down_precision = _swizzled(w_down, warps)
    gate = ogs.FusedActivation(ogs.FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), (1.0, _NO_LIMIT), reduction_n=2)
    # That gate multiplies by `up + 1`, so a bias of -1 makes it plain SwiGLU.
    bias = w_up.new_zeros(w_up.shape[:2], dtype=torch.float32)
    bias[:, 1::2] = -1

    def run():
        groups, gather, scatter = routing(logits, top_k)
        activated = ogs.matmul_ogs(x, up, bias, groups, gather, precision_config=up_precision, fused_activation=gate)
        options = {"scatter_indx": scatter, "precision_config": down_precision, "gammas": groups.gate_scal}
        return ogs.matmul_ogs(activated, down, None, groups, **options)

    return run
