"""Fused matrix multiplies for dense and mixture-of-experts models, from PyTorch, JAX and NumPy.

Every name loads on first use, so importing the package loads no framework and no compiler.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_EXPORTS = {
    "api_base": ("APIBase", "TensorDesc", "TupleDict"),
    "fusions.dense_amax": ("GemmAmaxSm100", "gemm_amax_wrapper_sm100", "gemm_amax_jax_sm100"),
    "fusions.dense_srelu": (
        "GemmSreluSm100",
        "gemm_srelu_wrapper_sm100",
        "gemm_srelu_jax_sm100",
        "GemmDsreluSm100",
        "gemm_dsrelu_wrapper_sm100",
        "gemm_dsrelu_jax_sm100",
    ),
    "fusions.dense_swiglu": ("GemmSwigluSm100", "gemm_swiglu_wrapper_sm100", "gemm_swiglu_jax_sm100"),
    "fusions.grouped_dglu": (
        "GroupedGemmDgluSm100",
        "grouped_gemm_dglu_wrapper_sm100",
        "grouped_gemm_dglu_jax_sm100",
        "GroupedGemmDswigluSm100",
        "grouped_gemm_dswiglu_wrapper_sm100",
        "grouped_gemm_dswiglu_jax_sm100",
        "DiscreteGroupedGemmDswigluSm100",
        "discrete_grouped_gemm_dswiglu_wrapper_sm100",
        "discrete_grouped_gemm_dswiglu_jax_sm100",
    ),
    "fusions.grouped_dsrelu": (
        "GroupedGemmDsreluSm100",
        "grouped_gemm_dsrelu_wrapper_sm100",
        "grouped_gemm_dsrelu_jax_sm100",
    ),
    "fusions.grouped_glu": (
        "GroupedGemmGluSm100",
        "grouped_gemm_glu_wrapper_sm100",
        "grouped_gemm_glu_jax_sm100",
        "GroupedGemmSwigluSm100",
        "grouped_gemm_swiglu_wrapper_sm100",
        "grouped_gemm_swiglu_jax_sm100",
        "DiscreteGroupedGemmSwigluSm100",
        "discrete_grouped_gemm_swiglu_wrapper_sm100",
        "discrete_grouped_gemm_swiglu_jax_sm100",
    ),
    "fusions.grouped_hadamard": (
        "GroupedGemmGluHadamardSm100",
        "grouped_gemm_glu_hadamard_wrapper_sm100",
        "grouped_gemm_glu_hadamard_jax_sm100",
        "GroupedGemmGluHadamardQuantSm100",
        "grouped_gemm_glu_hadamard_quant_wrapper_sm100",
        "grouped_gemm_glu_hadamard_quant_jax_sm100",
    ),
    "fusions.grouped_linear": (
        "GroupedGemmSm100",
        "grouped_gemm_wrapper_sm100",
        "grouped_gemm_jax_sm100",
        "GroupedGemmQuantSm100",
        "grouped_gemm_quant_wrapper_sm100",
        "grouped_gemm_quant_jax_sm100",
    ),
    "fusions.grouped_srelu": (
        "GroupedGemmSreluSm100",
        "grouped_gemm_srelu_wrapper_sm100",
        "grouped_gemm_srelu_jax_sm100",
    ),
    "fusions.grouped_wgrad": (
        "WGradInputOrder",
        "GroupedGemmWgradSm100",
        "grouped_gemm_wgrad_wrapper_sm100",
        "grouped_gemm_wgrad_jax_sm100",
    ),
    "fusions.proj_rope": (
        "GemmProjRopeMxfp8Bf16InSm100",
        "GemmProjRopeMxfp8Mxfp8InSm100",
        "gemm_proj_rope_mxfp8_wrapper_sm100",
        "gemm_proj_rope_mxfp8_jax_sm100",
    ),
    "fusions.custom": ("epilogue",),
    "tools.tuning": ("tuning",),
    "raw.api": ("kernel",),
    "layers.activation": ("Activation",),
    "layers.api": ("linear", "mlp", "moe"),
    "quantization": ("QuantizedTensor", "dequantize", "quantize"),
}
_MODULES = ("api_base", "datatypes", "formula", "jax", "pushpull", "tensor_adapter", "torch")
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        value = globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    except Exception as error:
        hint = "pip install nvidia-cutlass-dsl apache-tvm-ffi cuda-python numpy ml_dtypes"
        raise ImportError(
            f"{name} requires optional dependencies. Install them with '{hint}'. Cause: {error}"
        ) from error
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
