"""The four fusions that cuDNN frontend also offers in `cudnn.ops`, under the names that they have there."""

from .fusions.dense_swiglu import gemm_swiglu_jax_sm100 as gemm_glu_forward_jax
from .fusions.dense_swiglu import gemm_swiglu_wrapper_sm100 as gemm_glu_forward
from .fusions.grouped_dglu import grouped_gemm_dglu_wrapper_sm100 as grouped_gemm_dglu_backward
from .fusions.grouped_wgrad import grouped_gemm_wgrad_wrapper_sm100 as grouped_gemm_wgrad_backward

__all__ = ["gemm_glu_forward", "gemm_glu_forward_jax", "grouped_gemm_dglu_backward", "grouped_gemm_wgrad_backward"]
