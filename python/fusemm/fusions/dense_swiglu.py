"""Dense GEMM with SwiGLU or GeGLU. Up comes before gate here, the opposite of the grouped fusions."""

import cutlass

from .._typing import Array, DType, Precision, Stream
from ..api_base import TupleDict
from ..formats.dtypes import BF16, E8M0, F16, F32, FP4, FP8, WIDE
from ..formats.layouts import COLUMNS
from ..program.call import Call
from .base import Fusion, FusionAPI, Pair
from .gates import gate_factors
from .products import E8M0_STORAGE, NARROW, Scaling, dense_product, input_dtype
from .results import quantizes, store_amax, store_quantized, store_result


def _define(call: Call) -> None:
    if call.get("act_func") == "situglu":
        call.fail("act_func", "'situglu' is offered by the grouped fusions only", NotImplementedError)
    name = call.choice("act_func", ("swiglu", "geglu"), "swiglu")
    scaled = any(map(call.has, ("sfa_tensor", "sfb_tensor", "amax_tensor", "sfc_tensor", "norm_const_tensor")))
    if scaled:
        call.array("sfa_tensor")  # Each of the others needs it.
    e, scaling = dense_product(call, NARROW if scaled else (*WIDE, *FP8), scaled=scaled, gated=True)
    outputs = (*WIDE, *FP8) if scaled else WIDE
    z = e.acc * e.scalar("alpha", 1.0)
    up, gate = e.split(z)
    of_gate, of_up = gate_factors(e, name, gate, up)
    y = of_up.value * of_gate.value
    store_result(e, "ab12_tensor", e.output_dtype("ab12_tensor", "ab12_dtype", outputs, F32), z)
    dtype = e.output_dtype("c_tensor", "c_dtype", outputs, F16)
    if scaling and dtype in FP8:
        quantizes(e, ["sfc_tensor"], in_wrapper=True)
        mx = Scaling(E8M0_STORAGE, E8M0, scaling.block)
        store_quantized(e, "c_tensor", "sfc_tensor", dtype, y, mx, COLUMNS, e.single("norm_const_tensor"))
    else:
        store_result(e, "c_tensor", dtype, y)
    store_amax(e, y, (1, 1, 1), in_wrapper=input_dtype(e) == FP4 and dtype == BF16)
    e.finish(tf32=True)


SWIGLU = Fusion(_define, "ab12_tensor", "c_tensor", "sfc_tensor", "amax_tensor")


class GemmSwigluSm100(FusionAPI):
    """`ab12 = alpha * a @ b.T` and `c = act(gate, up)`. Only the `alpha` of `execute` counts.

    It is built from samples, and `execute` writes into the caller's arrays. `gemm_swiglu_wrapper_sm100` describes them,
    and allocates the results itself.
    """

    fusion = SWIGLU

    def __init__(
        self,
        sample_a: Array,
        sample_b: Array,
        sample_ab12: Array,
        sample_c: Array,
        alpha: float = 1.0,
        acc_dtype: DType = cutlass.Float32,
        mma_tiler_mn: Pair = (128, 128),
        cluster_shape_mn: Pair | None = None,
        sample_sfa: Array = None,
        sample_sfb: Array = None,
        sample_amax: Array = None,
        sample_sfc: Array = None,
        sample_norm_const: Array = None,
        sf_vec_size: int = 16,
        vector_f32: bool = False,
        ab12_stages: int = 4,
        act_func: str = "swiglu",
        *,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(locals())

    def execute(
        self,
        a_tensor: Array,
        b_tensor: Array,
        ab12_tensor: Array,
        c_tensor: Array,
        sfa_tensor: Array = None,
        sfb_tensor: Array = None,
        amax_tensor: Array = None,
        sfc_tensor: Array = None,
        norm_const_tensor: Array = None,
        alpha: float = 1.0,
        current_stream: Stream = None,
        linear_offset: float | None = None,
        geglu_alpha: float = 1.702,
        glu_clamp_max: float = 7.0,
        glu_clamp_min: float = -7.0,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


def gemm_swiglu_wrapper_sm100(
    a_tensor: Array,
    b_tensor: Array,
    alpha: float = 1.0,
    c_major: str = "n",
    ab12_dtype: DType = cutlass.Float32,
    c_dtype: DType = cutlass.Float16,
    acc_dtype: DType = cutlass.Float32,
    mma_tiler_mn: Pair = (128, 128),
    cluster_shape_mn: Pair | None = None,
    sfa_tensor: Array = None,
    sfb_tensor: Array = None,
    norm_const_tensor: Array = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    ab12_stages: int = 4,
    stream: Stream = None,
    act_func: str = "swiglu",
    linear_offset: float | None = None,
    geglu_alpha: float = 1.702,
    glu_clamp_max: float = 7.0,
    glu_clamp_min: float = -7.0,
    *,
    precision: Precision | None = None,
) -> TupleDict:
    """The product `ab12 = alpha * a @ b.T`, and `c = act(gate, up)` of its columns.

    `a_tensor` is `(M, K, L)` and `b_tensor` `(N, K, L)`, block-scaled if `sfa_tensor` and `sfb_tensor` are given. Up
    and gate alternate in runs of 32 columns, up first. `act_func` is "swiglu", or "geglu" with the last four constants.

    Returns:
        ab12_tensor: `(M, N, L)`.
        c_tensor: `(M, N / 2, L)`.
        sfc_tensor: The scales of an FP8 `c`, which needs `norm_const_tensor`.
        amax_tensor: The largest magnitude of a bfloat16 `c` from FP4 inputs.
    """
    return SWIGLU.wrap(locals())


def gemm_swiglu_jax_sm100(
    a_tensor: Array,
    b_tensor: Array,
    alpha: float = 1.0,
    ab12_dtype: DType = cutlass.Float32,
    c_dtype: DType = cutlass.Float16,
    acc_dtype: DType = cutlass.Float32,
    mma_tiler_mn: Pair = (128, 128),
    cluster_shape_mn: Pair | None = None,
    sfa_tensor: Array = None,
    sfb_tensor: Array = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    ab12_stages: int = 4,
    act_func: str = "swiglu",
    linear_offset: float | None = None,
    geglu_alpha: float = 1.702,
    glu_clamp_max: float = 7.0,
    glu_clamp_min: float = -7.0,
    *,
    precision: Precision | None = None,
) -> tuple[Array, Array]:
    """`gemm_swiglu_wrapper_sm100` with cuDNN frontend's JAX signature. Returns `(ab12, c)`."""
    result = SWIGLU.wrap(locals())
    return result["ab12_tensor"], result["c_tensor"]
