"""Fused matrix multiplies for dense and mixture-of-experts models, from PyTorch, JAX and NumPy.

- Layers: `linear`, `mlp` and `moe` are differentiable, and take weights from `quantize`. `route` picks experts.
- Fusions: cuDNN frontend's GEMM fusions under their own names, each as a class, a wrapper and a JAX function.
  `install_as_cudnn` lets code that says `import cudnn` reach them.
- Your own: `epilogue` turns a formula into a fusion, and `kernel` wraps a CuTeDSL kernel.
- Frameworks: `fusemm.torch` and `fusemm.jax` hold drop-ins and expert parallelism.

Arrays on a GPU run a kernel, and arrays on the CPU a NumPy reference. Every name loads on first use, so importing the
package loads no framework and no compiler.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._optional import when_imported as _when_imported

__version__ = "0.1.0"

# Each module, and the names that it exports. The imports under TYPE_CHECKING repeat this table for mypy and editors.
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
        "grouped_gemm_glu_hadamard_jax_forward",
        "grouped_gemm_glu_hadamard_quant_jax_forward",
    ),
    "fusions.grouped_linear": (
        "GroupedGemmSm100",
        "grouped_gemm_wrapper_sm100",
        "grouped_gemm_jax_sm100",
        "GroupedGemmQuantSm100",
        "grouped_gemm_quant_wrapper_sm100",
        "grouped_gemm_quant_jax_sm100",
        "GroupedGemmSm90",
        "grouped_gemm_wrapper_sm90",
        "grouped_gemm_quant_jax_forward",
    ),
    "fusions.grouped_srelu": (
        "GroupedGemmSreluSm100",
        "grouped_gemm_srelu_wrapper_sm100",
        "grouped_gemm_srelu_jax_sm100",
        "grouped_gemm_srelu_jax_forward",
    ),
    "fusions.grouped_wgrad": (
        "WGradInputOrder",
        "GroupedGemmWgradSm100",
        "grouped_gemm_wgrad_wrapper_sm100",
        "grouped_gemm_wgrad_jax_sm100",
        "get_grouped_gemm_wgrad_workspace_size_sm100",
    ),
    "fusions.proj_rope": (
        "GemmProjRopeMxfp8Bf16InSm100",
        "GemmProjRopeMxfp8Mxfp8InSm100",
        "gemm_proj_rope_mxfp8_wrapper_sm100",
        "gemm_proj_rope_mxfp8_jax_sm100",
    ),
    "fusions.custom": ("epilogue",),
    "cudnn_imports": ("install_as_cudnn",),
    "tools.tuning": ("tuning",),
    "tools.warming": ("warm_up",),
    "raw.api": ("kernel",),
    "layers.activation": ("Activation",),
    "layers.api": ("linear", "mlp", "moe"),
    "layers.fp8": ("Fp8Copy", "fp8_copy"),
    "layers.router.api": ("route",),
    "quantization": ("QuantizedTensor", "dequantize", "quantize"),
}
_MODULES = ("api_base", "datatypes", "formula", "jax", "ops", "pushpull", "tensor_adapter", "torch")
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
_CATALOGUE = tuple(name for name, home in _HOMES.items() if home.startswith("fusions.") and name != "epilogue")
_DEPENDENCIES = "nvidia-cutlass-dsl apache-tvm-ffi cuda-python numpy ml_dtypes"


def _load(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        home = importlib.import_module(f".{_HOMES[name]}", __name__)
    except Exception as error:
        raise ImportError(
            f"{name} requires optional dependencies. Install them with 'pip install {_DEPENDENCIES}'. Cause: {error}"
        ) from error
    globals()[name] = getattr(home, name)  # So that only the first use comes here.
    return globals()[name]


if TYPE_CHECKING:
    from . import api_base as api_base
    from . import datatypes as datatypes
    from . import formula as formula
    from . import jax as jax
    from . import ops as ops
    from . import pushpull as pushpull
    from . import tensor_adapter as tensor_adapter
    from . import torch as torch
    from .api_base import APIBase as APIBase
    from .api_base import TensorDesc as TensorDesc
    from .api_base import TupleDict as TupleDict
    from .cudnn_imports import install_as_cudnn as install_as_cudnn
    from .fusions.custom import epilogue as epilogue
    from .fusions.dense_amax import GemmAmaxSm100 as GemmAmaxSm100
    from .fusions.dense_amax import gemm_amax_jax_sm100 as gemm_amax_jax_sm100
    from .fusions.dense_amax import gemm_amax_wrapper_sm100 as gemm_amax_wrapper_sm100
    from .fusions.dense_srelu import GemmDsreluSm100 as GemmDsreluSm100
    from .fusions.dense_srelu import GemmSreluSm100 as GemmSreluSm100
    from .fusions.dense_srelu import gemm_dsrelu_jax_sm100 as gemm_dsrelu_jax_sm100
    from .fusions.dense_srelu import gemm_dsrelu_wrapper_sm100 as gemm_dsrelu_wrapper_sm100
    from .fusions.dense_srelu import gemm_srelu_jax_sm100 as gemm_srelu_jax_sm100
    from .fusions.dense_srelu import gemm_srelu_wrapper_sm100 as gemm_srelu_wrapper_sm100
    from .fusions.dense_swiglu import GemmSwigluSm100 as GemmSwigluSm100
    from .fusions.dense_swiglu import gemm_swiglu_jax_sm100 as gemm_swiglu_jax_sm100
    from .fusions.dense_swiglu import gemm_swiglu_wrapper_sm100 as gemm_swiglu_wrapper_sm100
    from .fusions.grouped_dglu import DiscreteGroupedGemmDswigluSm100 as DiscreteGroupedGemmDswigluSm100
    from .fusions.grouped_dglu import GroupedGemmDgluSm100 as GroupedGemmDgluSm100
    from .fusions.grouped_dglu import GroupedGemmDswigluSm100 as GroupedGemmDswigluSm100
    from .fusions.grouped_dglu import discrete_grouped_gemm_dswiglu_jax_sm100 as discrete_grouped_gemm_dswiglu_jax_sm100
    from .fusions.grouped_dglu import (
        discrete_grouped_gemm_dswiglu_wrapper_sm100 as discrete_grouped_gemm_dswiglu_wrapper_sm100,
    )
    from .fusions.grouped_dglu import grouped_gemm_dglu_jax_sm100 as grouped_gemm_dglu_jax_sm100
    from .fusions.grouped_dglu import grouped_gemm_dglu_wrapper_sm100 as grouped_gemm_dglu_wrapper_sm100
    from .fusions.grouped_dglu import grouped_gemm_dswiglu_jax_sm100 as grouped_gemm_dswiglu_jax_sm100
    from .fusions.grouped_dglu import grouped_gemm_dswiglu_wrapper_sm100 as grouped_gemm_dswiglu_wrapper_sm100
    from .fusions.grouped_dsrelu import GroupedGemmDsreluSm100 as GroupedGemmDsreluSm100
    from .fusions.grouped_dsrelu import grouped_gemm_dsrelu_jax_sm100 as grouped_gemm_dsrelu_jax_sm100
    from .fusions.grouped_dsrelu import grouped_gemm_dsrelu_wrapper_sm100 as grouped_gemm_dsrelu_wrapper_sm100
    from .fusions.grouped_glu import DiscreteGroupedGemmSwigluSm100 as DiscreteGroupedGemmSwigluSm100
    from .fusions.grouped_glu import GroupedGemmGluSm100 as GroupedGemmGluSm100
    from .fusions.grouped_glu import GroupedGemmSwigluSm100 as GroupedGemmSwigluSm100
    from .fusions.grouped_glu import discrete_grouped_gemm_swiglu_jax_sm100 as discrete_grouped_gemm_swiglu_jax_sm100
    from .fusions.grouped_glu import (
        discrete_grouped_gemm_swiglu_wrapper_sm100 as discrete_grouped_gemm_swiglu_wrapper_sm100,
    )
    from .fusions.grouped_glu import grouped_gemm_glu_jax_sm100 as grouped_gemm_glu_jax_sm100
    from .fusions.grouped_glu import grouped_gemm_glu_wrapper_sm100 as grouped_gemm_glu_wrapper_sm100
    from .fusions.grouped_glu import grouped_gemm_swiglu_jax_sm100 as grouped_gemm_swiglu_jax_sm100
    from .fusions.grouped_glu import grouped_gemm_swiglu_wrapper_sm100 as grouped_gemm_swiglu_wrapper_sm100
    from .fusions.grouped_hadamard import GroupedGemmGluHadamardQuantSm100 as GroupedGemmGluHadamardQuantSm100
    from .fusions.grouped_hadamard import GroupedGemmGluHadamardSm100 as GroupedGemmGluHadamardSm100
    from .fusions.grouped_hadamard import grouped_gemm_glu_hadamard_jax_forward as grouped_gemm_glu_hadamard_jax_forward
    from .fusions.grouped_hadamard import grouped_gemm_glu_hadamard_jax_sm100 as grouped_gemm_glu_hadamard_jax_sm100
    from .fusions.grouped_hadamard import (
        grouped_gemm_glu_hadamard_quant_jax_forward as grouped_gemm_glu_hadamard_quant_jax_forward,
    )
    from .fusions.grouped_hadamard import (
        grouped_gemm_glu_hadamard_quant_jax_sm100 as grouped_gemm_glu_hadamard_quant_jax_sm100,
    )
    from .fusions.grouped_hadamard import (
        grouped_gemm_glu_hadamard_quant_wrapper_sm100 as grouped_gemm_glu_hadamard_quant_wrapper_sm100,
    )
    from .fusions.grouped_hadamard import (
        grouped_gemm_glu_hadamard_wrapper_sm100 as grouped_gemm_glu_hadamard_wrapper_sm100,
    )
    from .fusions.grouped_linear import GroupedGemmQuantSm100 as GroupedGemmQuantSm100
    from .fusions.grouped_linear import GroupedGemmSm90 as GroupedGemmSm90
    from .fusions.grouped_linear import GroupedGemmSm100 as GroupedGemmSm100
    from .fusions.grouped_linear import grouped_gemm_jax_sm100 as grouped_gemm_jax_sm100
    from .fusions.grouped_linear import grouped_gemm_quant_jax_forward as grouped_gemm_quant_jax_forward
    from .fusions.grouped_linear import grouped_gemm_quant_jax_sm100 as grouped_gemm_quant_jax_sm100
    from .fusions.grouped_linear import grouped_gemm_quant_wrapper_sm100 as grouped_gemm_quant_wrapper_sm100
    from .fusions.grouped_linear import grouped_gemm_wrapper_sm90 as grouped_gemm_wrapper_sm90
    from .fusions.grouped_linear import grouped_gemm_wrapper_sm100 as grouped_gemm_wrapper_sm100
    from .fusions.grouped_srelu import GroupedGemmSreluSm100 as GroupedGemmSreluSm100
    from .fusions.grouped_srelu import grouped_gemm_srelu_jax_forward as grouped_gemm_srelu_jax_forward
    from .fusions.grouped_srelu import grouped_gemm_srelu_jax_sm100 as grouped_gemm_srelu_jax_sm100
    from .fusions.grouped_srelu import grouped_gemm_srelu_wrapper_sm100 as grouped_gemm_srelu_wrapper_sm100
    from .fusions.grouped_wgrad import GroupedGemmWgradSm100 as GroupedGemmWgradSm100
    from .fusions.grouped_wgrad import WGradInputOrder as WGradInputOrder
    from .fusions.grouped_wgrad import (
        get_grouped_gemm_wgrad_workspace_size_sm100 as get_grouped_gemm_wgrad_workspace_size_sm100,
    )
    from .fusions.grouped_wgrad import grouped_gemm_wgrad_jax_sm100 as grouped_gemm_wgrad_jax_sm100
    from .fusions.grouped_wgrad import grouped_gemm_wgrad_wrapper_sm100 as grouped_gemm_wgrad_wrapper_sm100
    from .fusions.proj_rope import GemmProjRopeMxfp8Bf16InSm100 as GemmProjRopeMxfp8Bf16InSm100
    from .fusions.proj_rope import GemmProjRopeMxfp8Mxfp8InSm100 as GemmProjRopeMxfp8Mxfp8InSm100
    from .fusions.proj_rope import gemm_proj_rope_mxfp8_jax_sm100 as gemm_proj_rope_mxfp8_jax_sm100
    from .fusions.proj_rope import gemm_proj_rope_mxfp8_wrapper_sm100 as gemm_proj_rope_mxfp8_wrapper_sm100
    from .layers.activation import Activation as Activation
    from .layers.api import linear as linear
    from .layers.api import mlp as mlp
    from .layers.api import moe as moe
    from .layers.fp8 import Fp8Copy as Fp8Copy
    from .layers.fp8 import fp8_copy as fp8_copy
    from .layers.router.api import route as route
    from .quantization import QuantizedTensor as QuantizedTensor
    from .quantization import dequantize as dequantize
    from .quantization import quantize as quantize
    from .raw.api import kernel as kernel
    from .tools.tuning import tuning as tuning
    from .tools.warming import warm_up as warm_up
else:
    # Hidden from type checkers, to which a module's `__getattr__` makes every misspelt name valid.
    __getattr__ = _load
    # Without the submodules: `from fusemm import *` must not replace the caller's `torch` or `jax`.
    __all__ = sorted(_HOMES)


# `torch.load` with its defaults opens only classes that torch was told of, and may be a program's first use of ours.
_when_imported("torch", lambda: importlib.import_module(".formats.tensor", __name__))


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
