"""Grouped GEMM with a gated activation, gate first. Its three names differ only in the arguments that they offer."""

from functools import partial
from typing import Any

import cutlass

from .._typing import Array, DType, Precision, Stream
from ..api_base import TupleDict
from ..formats.dtypes import BF16, FP8, HALF, WIDE
from ..program.call import Call
from .base import Fusion, FusionAPI, Pair, Shape, jax_arguments, stacked_weights
from .features import supports
from .gates import GATED, activate, gate_layout, pre_activation
from .launch_options import check_launch_options
from .products import NARROW, grouped_product, input_dtype, reject_discrete_options
from .results import (
    ANY_OUTPUT,
    RESULT_SCALES,
    quantizes,
    reject_scaled_options,
    store_amax,
    store_both_ways,
    store_result,
)

KEYS = ("c_tensor", "d_tensor", "d_col_tensor", "amax_tensor", "sfd_row_tensor", "sfd_col_tensor")


def _stores_c(call: Call, scaled: bool) -> bool:
    """Block-scaled calls store it unasked, but for a class without the array and the JAX entry point."""
    unasked = not call.flag("omits_unused") if call.allocating else call.has("c_tensor")
    return call.flag("generate_c") or (scaled and unasked)


def _define(call: Call, inputs: tuple[str, ...]) -> None:
    check_launch_options(call)
    e, scaling = grouped_product(call, inputs, gated=True, gate_layout=gate_layout(call))
    reject_discrete_options(call)
    if not scaling:
        reject_scaled_options(e)
    outputs = ANY_OUTPUT if scaling else WIDE
    z = pre_activation(e)
    activation = activate(e, call.choice("act_func", GATED, "swiglu"), z)
    y = activation * e.per_row("prob_tensor", default=1.0 if scaling else None)
    if _stores_c(call, bool(scaling)):
        store_result(e, "c_tensor", e.output_dtype("c_tensor", "c_dtype", outputs, BF16), z)
    dtype = e.output_dtype("d_tensor", "d_dtype", outputs, BF16)
    quantized = quantizes(e, RESULT_SCALES, in_wrapper=input_dtype(e) in FP8)
    store_both_ways(e, "d_tensor", dtype, y, scaling, quantized, has_d_col=bool(scaling))
    store_amax(e, y, (e.problem.groups, 1), in_wrapper=bool(scaling) and dtype in HALF)
    e.finish()


GLU = Fusion(partial(_define, inputs=(*HALF, *NARROW)), *KEYS)
SCALED_GLU = Fusion(partial(_define, inputs=NARROW), *KEYS)


class GroupedGemmGluSm100(FusionAPI):
    """Per expert, `c = alpha * a @ b.T + bias` and `d = act(gate, up) * prob`, for 16-bit or block-scaled inputs.

    It is built from samples, and `execute` writes into the caller's arrays. `grouped_gemm_glu_wrapper_sm100` describes
    them, and allocates the results itself.
    """

    fusion = GLU

    def __init__(
        self,
        sample_a: Array,
        sample_c: Array,
        sample_d: Array,
        sample_sfa: Array,
        sample_padded_offsets: Array,
        sample_alpha: Array,
        sample_d_col: Array,
        sample_b: Array = None,
        sample_sfb: Array = None,
        sample_bias: Array = None,
        num_experts: int | None = None,
        b_shape: Shape | None = None,
        b_dtype: DType = None,
        sample_sfd_row: Array = None,
        sample_sfd_col: Array = None,
        sample_amax: Array = None,
        sample_norm_const: Array = None,
        sample_prob: Array = None,
        acc_dtype: DType = None,
        mma_tiler_mn: Pair = (256, 256),
        cluster_shape_mn: Pair | None = None,
        sf_vec_size: int = 16,
        sf_fp8_dtype_override: str | None = None,
        vector_f32: bool | None = None,
        m_aligned: int = 256,
        discrete_col_sfd: bool = False,
        act_func: str = "swiglu",
        situ_beta1: float = 4.0,
        b_major: str = "k",
        use_dynamic_sched: bool = False,
        use_single_group_runtime_offsets: bool = False,
        generate_c: bool = False,
        *,
        sample_scheduler_counter: Array = None,
        glu_layout: str = "interleaved_32",
        streaming_signal_capacity: int | None = None,
        device_layout: bool = False,
        use_pdl: bool = False,
        launch_pdl_dependents_at_entry: bool = False,
        compact_sfa_sf_warp: bool = False,
        producer_is_pdl_primary: bool = False,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(locals())

    def execute(
        self,
        a_tensor: Array,
        c_tensor: Array,
        d_tensor: Array,
        sfa_tensor: Array,
        padded_offsets: Array,
        alpha_tensor: Array,
        b_tensor: Array = None,
        sfb_tensor: Array = None,
        bias_tensor: Array = None,
        b_ptrs: Array = None,
        sfb_ptrs: Array = None,
        d_col_tensor: Array = None,
        sfd_row_tensor: Array = None,
        sfd_col_tensor: Array = None,
        amax_tensor: Array = None,
        norm_const_tensor: Array = None,
        prob_tensor: Array = None,
        linear_offset: float | None = None,
        geglu_alpha: float = 1.702,
        glu_clamp_max: float = 7.0,
        glu_clamp_min: float = -7.0,
        situ_beta1: float | None = None,
        situ_beta2: float = 25.0,
        current_stream: Stream = None,
        *,
        scheduler_counter_tensor: Array = None,
        streaming_signal_workspace: Array = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples. `situ_beta1` is the constructor's by default."""
        self._execute(locals())


@supports(bf16=True, gated=True)
def grouped_gemm_glu_wrapper_sm100(
    a_tensor: Array,
    sfa_tensor: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    b_tensor: Array = None,
    sfb_tensor: Array = None,
    bias_tensor: Array = None,
    b_ptrs: Array = None,
    sfb_ptrs: Array = None,
    n: int | None = None,
    b_dtype: DType = None,
    b_major: str = "k",
    norm_const_tensor: Array = None,
    prob_tensor: Array = None,
    acc_dtype: DType = None,
    c_dtype: DType = None,
    d_dtype: DType = None,
    cd_major: str = "n",
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool | None = None,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    act_func: str = "swiglu",
    linear_offset: float | None = None,
    geglu_alpha: float = 1.702,
    glu_clamp_max: float = 7.0,
    glu_clamp_min: float = -7.0,
    situ_beta1: float = 4.0,
    situ_beta2: float = 25.0,
    use_dynamic_sched: bool = False,
    use_single_group_runtime_offsets: bool = False,
    current_stream: Stream = None,
    generate_c: bool = False,
    sf_fp8_dtype_override: str | None = None,
    *,
    scheduler_counter_tensor: Array = None,
    glu_layout: str = "interleaved_32",
    streaming_signal_capacity: int | None = None,
    streaming_signal_workspace: Array = None,
    device_layout: bool = False,
    use_pdl: bool = False,
    launch_pdl_dependents_at_entry: bool = False,
    compact_sfa_sf_warp: bool = False,
    producer_is_pdl_primary: bool = False,
    precision: Precision | None = None,
) -> TupleDict:
    """Per expert, `c = alpha * a @ b.T + bias` and `d = act(gate, up) * prob`, for 16-bit or block-scaled inputs.

    `a_tensor` is `(M, K, 1)`, sorted by expert, and `padded_offsets` holds the running total of rows for each of the L
    experts. The weights are `b_tensor`, `(N, K, L)`, or the pointers `b_ptrs` with `n`. Gate and up alternate in runs
    of 32 columns, gate first, or are the two halves with `glu_layout="gate_then_up"`. `act_func` is "swiglu", "geglu"
    or "situglu".

    Returns:
        c_tensor: `(M, N, 1)`, the pre-activation. With 16-bit inputs it needs `generate_c`.
        d_tensor: `(M, N / 2, 1)`. With FP8 inputs it is quantised along its rows.
        d_col_tensor: `d` quantised along its columns, if `d` is quantised.
        amax_tensor: `(L, 1)`, each expert's largest magnitude of `d`, for block-scaled inputs and a 16-bit `d`.
        sfd_row_tensor, sfd_col_tensor: The scales of `d` and `d_col`, if they are quantised.
    """
    return GLU.wrap(locals())


def grouped_gemm_glu_jax_sm100(
    a_tensor: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    b_ptrs: Array = None,
    n: int | None = None,
    prob_tensor: Array = None,
    c_dtype: DType = cutlass.BFloat16,
    d_dtype: DType = cutlass.BFloat16,
    acc_dtype: DType = cutlass.Float32,
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    vector_f32: bool = False,
    act_func: str = "swiglu",
    linear_offset: float | None = None,
    generate_c: bool = False,
    use_dynamic_sched: bool = False,
    *,
    b_tensor: Array = None,
    sfa_tensor: Array = None,
    sfb_tensor: Array = None,
    norm_const_tensor: Array = None,
    discrete_col_sfd: bool = False,
    geglu_alpha: float = 1.702,
    glu_clamp_max: float = 7.0,
    glu_clamp_min: float = -7.0,
    sf_vec_size: int = 32,
    situ_beta1: float = 4.0,
    situ_beta2: float = 25.0,
    precision: Precision | None = None,
) -> Any:
    """`grouped_gemm_glu_wrapper_sm100` with cuDNN frontend's JAX signature.

    With `b_ptrs`, which may also be the weights themselves, `(L, N, K)`, it returns `(d, c)`. With the keyword
    `b_tensor` it returns the wrapper's `TupleDict`, in which `c` needs `generate_c` and an unquantised `d_col` is None.
    """
    result = GLU.wrap(jax_arguments(dict(locals())))
    if b_tensor is not None:
        return result
    return result["d_tensor"], result["c_tensor"]


class GroupedGemmSwigluSm100(FusionAPI):
    """Per expert, `c = alpha * a @ b.T` and `d = silu(gate) * up * prob`, for block-scaled inputs.

    It is built from samples, and `execute` writes into the caller's arrays. `grouped_gemm_swiglu_wrapper_sm100`
    describes them, and allocates the results itself.
    """

    fusion = SCALED_GLU

    def __init__(
        self,
        sample_a: Array,
        sample_b: Array,
        sample_c: Array,
        sample_d: Array,
        sample_sfa: Array,
        sample_sfb: Array,
        sample_padded_offsets: Array,
        sample_alpha: Array,
        sample_d_col: Array,
        sample_sfd_row: Array = None,
        sample_sfd_col: Array = None,
        sample_amax: Array = None,
        sample_norm_const: Array = None,
        sample_prob: Array = None,
        acc_dtype: DType = None,
        mma_tiler_mn: Pair = (256, 256),
        cluster_shape_mn: Pair | None = None,
        sf_vec_size: int = 16,
        vector_f32: bool = False,
        m_aligned: int = 256,
        discrete_col_sfd: bool = False,
        glu_layout: str = "interleaved_32",
        *,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(locals())

    def execute(
        self,
        a_tensor: Array,
        b_tensor: Array,
        c_tensor: Array,
        d_tensor: Array,
        sfa_tensor: Array,
        sfb_tensor: Array,
        padded_offsets: Array,
        alpha_tensor: Array,
        d_col_tensor: Array = None,
        sfd_row_tensor: Array = None,
        sfd_col_tensor: Array = None,
        amax_tensor: Array = None,
        norm_const_tensor: Array = None,
        prob_tensor: Array = None,
        current_stream: Stream = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


@supports(gated=True)
def grouped_gemm_swiglu_wrapper_sm100(
    a_tensor: Array,
    b_tensor: Array,
    sfa_tensor: Array,
    sfb_tensor: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    norm_const_tensor: Array = None,
    prob_tensor: Array = None,
    acc_dtype: DType = None,
    c_dtype: DType = None,
    d_dtype: DType = None,
    cd_major: str = "n",
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    current_stream: Stream = None,
    glu_layout: str = "interleaved_32",
    *,
    precision: Precision | None = None,
) -> TupleDict:
    """Per expert, `c = alpha * a @ b.T` and `d = silu(gate) * up * prob`, for block-scaled inputs.

    `a_tensor` is `(M, K, 1)`, sorted by expert, and `padded_offsets` holds the running total of rows for each of the L
    experts. The weights are `b_tensor`, `(N, K, L)`. Gate and up alternate in runs of 32 columns, gate first, or are
    the two halves with `glu_layout="gate_then_up"`.

    Returns:
        c_tensor: `(M, N, 1)`, the pre-activation.
        d_tensor: `(M, N / 2, 1)`. With FP8 inputs it is quantised along its rows.
        d_col_tensor: `d` quantised along its columns, if `d` is quantised.
        amax_tensor: `(L, 1)`, each expert's largest magnitude of `d`, for block-scaled inputs and a 16-bit `d`.
        sfd_row_tensor, sfd_col_tensor: The scales of `d` and `d_col`, if they are quantised.
    """
    return SCALED_GLU.wrap(locals())


grouped_gemm_swiglu_jax_sm100 = grouped_gemm_swiglu_wrapper_sm100


class DiscreteGroupedGemmSwigluSm100(FusionAPI):
    """`c = alpha * a @ b.T + bias` and `d = act(gate, up) * prob`, for block-scaled inputs and a pointer per expert.

    It is built from samples, and `execute` writes into the caller's arrays.
    `discrete_grouped_gemm_swiglu_wrapper_sm100` describes them, and allocates the results itself.
    """

    fusion = SCALED_GLU

    def __init__(
        self,
        sample_a: Array,
        num_experts: int,
        b_shape: Shape,
        b_dtype: DType,
        sample_c: Array,
        sample_d: Array,
        sample_sfa: Array,
        sample_padded_offsets: Array,
        sample_alpha: Array,
        sample_d_col: Array,
        sample_bias: Array = None,
        sample_sfd_row: Array = None,
        sample_sfd_col: Array = None,
        sample_amax: Array = None,
        sample_norm_const: Array = None,
        sample_prob: Array = None,
        acc_dtype: DType = None,
        mma_tiler_mn: Pair = (256, 256),
        cluster_shape_mn: Pair | None = None,
        sf_vec_size: int = 16,
        vector_f32: bool = False,
        m_aligned: int = 256,
        discrete_col_sfd: bool = False,
        act_func: str = "swiglu",
        b_major: str = "k",
        use_dynamic_sched: bool = False,
        glu_layout: str = "interleaved_32",
        *,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(locals())

    def execute(
        self,
        a_tensor: Array,
        b_ptrs: Array,
        c_tensor: Array,
        d_tensor: Array,
        sfa_tensor: Array,
        sfb_ptrs: Array,
        padded_offsets: Array,
        alpha_tensor: Array,
        bias_tensor: Array = None,
        d_col_tensor: Array = None,
        sfd_row_tensor: Array = None,
        sfd_col_tensor: Array = None,
        amax_tensor: Array = None,
        norm_const_tensor: Array = None,
        prob_tensor: Array = None,
        linear_offset: float | None = None,
        geglu_alpha: float = 1.702,
        glu_clamp_max: float = 7.0,
        glu_clamp_min: float = -7.0,
        current_stream: Stream = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


@supports(gated=True)
def discrete_grouped_gemm_swiglu_wrapper_sm100(
    a_tensor: Array,
    b_ptrs: Array,
    sfa_tensor: Array,
    sfb_ptrs: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    n: int,
    b_dtype: DType,
    bias_tensor: Array = None,
    norm_const_tensor: Array = None,
    prob_tensor: Array = None,
    acc_dtype: DType = None,
    c_dtype: DType = None,
    d_dtype: DType = None,
    cd_major: str = "n",
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    act_func: str = "swiglu",
    b_major: str = "k",
    linear_offset: float | None = None,
    geglu_alpha: float = 1.702,
    glu_clamp_max: float = 7.0,
    glu_clamp_min: float = -7.0,
    use_dynamic_sched: bool = False,
    current_stream: Stream = None,
    glu_layout: str = "interleaved_32",
    *,
    precision: Precision | None = None,
) -> TupleDict:
    """`c = alpha * a @ b.T + bias` and `d = act(gate, up) * prob`, for block-scaled inputs and a pointer per expert.

    `a_tensor` is `(M, K, 1)`, sorted by expert, and `padded_offsets` holds the running total of rows for each of the L
    experts. `b_ptrs` and `sfb_ptrs` point to each expert's `(n, K)` weights and their scales. Gate and up alternate in
    runs of 32 columns, gate first, or are the two halves with `glu_layout="gate_then_up"`.

    Returns:
        c_tensor: `(M, N, 1)`, the pre-activation.
        d_tensor: `(M, N / 2, 1)`. With FP8 inputs it is quantised along its rows.
        d_col_tensor: `d` quantised along its columns, if `d` is quantised.
        amax_tensor: `(L, 1)`, each expert's largest magnitude of `d`, for block-scaled inputs and a 16-bit `d`.
        sfd_row_tensor, sfd_col_tensor: The scales of `d` and `d_col`, if they are quantised.
    """
    return SCALED_GLU.wrap(locals())


def discrete_grouped_gemm_swiglu_jax_sm100(
    a_tensor: Array,
    b_ptrs: Array,
    sfa_tensor: Array,
    sfb_ptrs: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    prob_tensor: Array,
    norm_const_tensor: Array,
    n: int,
    bias_tensor: Array = None,
    c_dtype: DType = cutlass.BFloat16,
    d_dtype: DType = cutlass.BFloat16,
    acc_dtype: DType = cutlass.Float32,
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    sf_vec_size: int = 32,
    vector_f32: bool = False,
    discrete_col_sfd: bool = False,
    act_func: str = "swiglu",
    linear_offset: float | None = None,
    geglu_alpha: float = 1.702,
    glu_clamp_max: float = 7.0,
    glu_clamp_min: float = -7.0,
    use_dynamic_sched: bool = False,
    *,
    precision: Precision | None = None,
) -> dict[str, Array]:
    """`discrete_grouped_gemm_swiglu_wrapper_sm100` with cuDNN frontend's JAX signature.

    Returns the wrapper's results as a plain dict. The pointers may also be the weights and scales themselves.
    """
    return dict(SCALED_GLU.wrap(stacked_weights(locals())).items())
