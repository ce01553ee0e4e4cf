"""Grouped GEMM with no activation: for 16-bit inputs, and block-scaled with quantised results."""

import cutlass

from .._typing import Array, DType, Precision, Stream
from ..api_base import TupleDict
from ..formats.dtypes import BF16, FP8, HALF, WIDE
from ..formula.values import Operand, Value
from ..program.call import Call
from ..program.epilogue import Epilogue
from .base import Fusion, FusionAPI, Pair, Shape, stacked_weights
from .features import supports
from .launch_options import check_launch_options
from .products import NARROW, grouped_product, input_dtype, reject_discrete_options
from .results import ANY_OUTPUT, RESULT_SCALES, quantizes, store_amax, store_both_ways, store_result

_CHOSEN_TILE = (256, 256)  # For `mma_tiler_mn=None`: the default of the other grouped fusions.


def _linear(e: Epilogue, prob: Operand) -> tuple[Value, Value]:
    """C and Y. With a bias, `prob` weighs only the bias: the rows of A are expected to carry it already."""
    product = e.acc * (e.per_group("alpha_tensor") * e.per_row("row_scale_tensor", 1.0))
    if not e.call.has("bias_tensor"):
        return product, product * prob
    y = product + e.per_column("bias_tensor") * prob
    return y, y


def _plain(call: Call) -> None:
    e, _ = grouped_product(call, HALF)
    if not call.has("mma_tiler_mn"):
        call.hints = call.hints._replace(tile=_CHOSEN_TILE)
    reject_discrete_options(call)
    c, y = _linear(e, e.per_row("prob_tensor"))
    store_result(e, "d_tensor", e.output_dtype("d_tensor", "d_dtype", WIDE, BF16), y)
    if call.flag("generate_c"):
        store_result(e, "c_tensor", e.output_dtype("c_tensor", "c_dtype", WIDE, BF16), c)
    e.finish()


def _quant(call: Call) -> None:
    check_launch_options(call)
    e, scaling = grouped_product(call, NARROW)
    _, y = _linear(e, e.per_row("prob_tensor", 1.0))
    dtype = e.output_dtype("d_tensor", "d_dtype", ANY_OUTPUT, BF16)
    quantized = quantizes(e, RESULT_SCALES, in_wrapper=input_dtype(e) in FP8 and dtype in NARROW, drops_norm=True)
    store_both_ways(e, "d_tensor", dtype, y, scaling, quantized, has_d_col=dtype in NARROW)
    wants_amax = call.choice("generate_amax", (False, True), True)
    store_amax(e, y, (e.problem.groups, 1), in_wrapper=wants_amax and dtype in HALF)
    e.finish()


PLAIN = Fusion(_plain, "d_tensor", "c_tensor")
QUANT = Fusion(_quant, "d_tensor", "d_col_tensor", "amax_tensor", "sfd_row_tensor", "sfd_col_tensor")


class GroupedGemmSm100(FusionAPI):
    """Per expert, `d = alpha * (a @ b.T) * prob`; with a bias, `d = alpha * (a @ b.T) + prob * bias`.

    It is built from samples, and `execute` writes into the caller's arrays. `grouped_gemm_wrapper_sm100` describes
    them, and allocates the results itself.
    """

    fusion = PLAIN

    def __init__(
        self,
        sample_a: Array,
        sample_c: Array,
        sample_d: Array,
        sample_padded_offsets: Array,
        sample_alpha: Array,
        sample_b: Array = None,
        sample_bias: Array = None,
        sample_prob: Array = None,
        num_experts: int | None = None,
        b_shape: Shape | None = None,
        b_dtype: DType = None,
        acc_dtype: DType = None,
        mma_tiler_mn: Pair | None = None,
        cluster_shape_mn: Pair | None = None,
        vector_f32: bool = False,
        m_aligned: int = 256,
        generate_c: bool = False,
        b_major: str = "k",
        use_dynamic_sched: bool = False,
    ) -> None:
        super().__init__(locals())

    def execute(
        self,
        a_tensor: Array,
        c_tensor: Array,
        d_tensor: Array,
        padded_offsets: Array,
        alpha_tensor: Array,
        b_tensor: Array = None,
        b_ptrs: Array = None,
        bias_tensor: Array = None,
        prob_tensor: Array = None,
        current_stream: Stream = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


@supports(bf16=True)
def grouped_gemm_wrapper_sm100(
    a_tensor: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    b_tensor: Array = None,
    bias_tensor: Array = None,
    b_ptrs: Array = None,
    n: int | None = None,
    b_dtype: DType = None,
    b_major: str = "k",
    prob_tensor: Array = None,
    acc_dtype: DType = None,
    c_dtype: DType = None,
    d_dtype: DType = None,
    c_tensor: Array = None,
    d_tensor: Array = None,
    cd_major: str = "n",
    mma_tiler_mn: Pair | None = None,
    cluster_shape_mn: Pair | None = None,
    vector_f32: bool = False,
    m_aligned: int = 256,
    generate_c: bool = False,
    use_dynamic_sched: bool = False,
    current_stream: Stream = None,
) -> TupleDict:
    """Per expert, `d = alpha * (a @ b.T) * prob`; with a bias, `d = alpha * (a @ b.T) + prob * bias`.

    `a_tensor` is `(M, K, 1)`, sorted by expert, and `padded_offsets` holds the running total of rows for each of the L
    experts. The weights are `b_tensor`, `(N, K, L)`, or the pointers `b_ptrs` with `n`. Inputs have 16 bits. Results
    that are given are written in place.

    Returns:
        d_tensor: `(M, N, 1)`.
        c_tensor: With `generate_c`, `alpha * (a @ b.T)`, or `d` again if there is a bias.
    """
    return PLAIN.wrap(locals())


class GroupedGemmSm90(GroupedGemmSm100):
    """`GroupedGemmSm100`, under the name that cuDNN frontend gives its Hopper kernel. Both run on every GPU."""


grouped_gemm_wrapper_sm90 = grouped_gemm_wrapper_sm100


def grouped_gemm_jax_sm100(
    a_tensor: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    b_ptrs: Array,
    n: int,
    prob_tensor: Array,
    c_dtype: DType = cutlass.BFloat16,
    d_dtype: DType = cutlass.BFloat16,
    acc_dtype: DType = cutlass.Float32,
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    vector_f32: bool = False,
    generate_c: bool = False,
    use_dynamic_sched: bool = False,
) -> tuple[Array, ...]:
    """`grouped_gemm_wrapper_sm100` with cuDNN frontend's JAX signature.

    Returns `(d, c)`. `b_ptrs` may also be the weights themselves, `(L, N, K)`.
    """
    return tuple(PLAIN.wrap(stacked_weights(locals())))


class GroupedGemmQuantSm100(FusionAPI):
    """`GroupedGemmSm100` for block-scaled inputs, with a scale per row, amax, and quantised results.

    It is built from samples, and `execute` writes into the caller's arrays. `grouped_gemm_quant_wrapper_sm100`
    describes them, and allocates the results itself.
    """

    fusion = QUANT

    def __init__(
        self,
        sample_a: Array,
        sample_sfa: Array,
        sample_padded_offsets: Array,
        sample_alpha: Array,
        sample_d: Array,
        sample_d_col: Array = None,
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
        sample_row_scale: Array = None,
        acc_dtype: DType = None,
        mma_tiler_mn: Pair = (256, 256),
        cluster_shape_mn: Pair | None = None,
        sf_vec_size: int = 16,
        sf_fp8_dtype_override: str | None = None,
        vector_f32: bool = False,
        m_aligned: int = 256,
        discrete_col_sfd: bool = False,
        b_major: str = "k",
        use_dynamic_sched: bool = False,
        use_single_group_runtime_offsets: bool = False,
        *,
        sample_scheduler_counter: Array = None,
        streaming_output_notify: object = None,
        use_pdl: bool = False,
        launch_pdl_dependents_at_entry: bool = False,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(locals())
        self._check_weight_mode()

    def execute(
        self,
        a_tensor: Array,
        sfa_tensor: Array,
        padded_offsets: Array,
        alpha_tensor: Array,
        d_tensor: Array,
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
        row_scale_tensor: Array = None,
        current_stream: Stream = None,
        *,
        scheduler_counter_tensor: Array = None,
        streaming_signal_workspace: Array = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


@supports(optional_amax=True)
def grouped_gemm_quant_wrapper_sm100(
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
    row_scale_tensor: Array = None,
    acc_dtype: DType = None,
    d_dtype: DType = None,
    d_tensor: Array = None,
    cd_major: str = "n",
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    sf_vec_size: int = 16,
    sf_fp8_dtype_override: str | None = None,
    vector_f32: bool = False,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    use_dynamic_sched: bool = False,
    use_single_group_runtime_offsets: bool = False,
    current_stream: Stream = None,
    *,
    generate_amax: bool = True,
    scheduler_counter_tensor: Array = None,
    streaming_output_notify: object = None,
    streaming_signal_workspace: Array = None,
    use_pdl: bool = False,
    launch_pdl_dependents_at_entry: bool = False,
    precision: Precision | None = None,
) -> TupleDict:
    """Per expert, `d = alpha * (a @ b.T) * prob`; with a bias, `d = alpha * (a @ b.T) + prob * bias`.

    `a_tensor` is `(M, K, 1)`, sorted by expert, and `padded_offsets` holds the running total of rows for each of the L
    experts. The weights are `b_tensor`, `(N, K, L)`, or the pointers `b_ptrs` with `n`. Inputs are block-scaled, and
    `row_scale_tensor` multiplies `alpha`. A given `d_tensor` is written in place.

    Returns:
        d_tensor: `(M, N, 1)`. With FP8 inputs, an FP8 or FP4 one is quantised along its rows.
        d_col_tensor: `d` quantised along its columns, if `d` is quantised.
        amax_tensor: `(L, 1)`, each expert's largest magnitude of a 16-bit `d`, with `generate_amax`.
        sfd_row_tensor, sfd_col_tensor: The scales of `d` and `d_col`, if they are quantised.
    """
    return QUANT.wrap(locals())


grouped_gemm_quant_jax_sm100 = grouped_gemm_quant_wrapper_sm100


def grouped_gemm_quant_jax_forward(
    a_tensor: Array,
    b_tensor: Array,
    sfa_tensor: Array,
    sfb_tensor: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    prob_tensor: Array = None,
    norm_const_tensor: Array = None,
    *,
    d_dtype: DType = cutlass.BFloat16,
    b_major: str = "k",
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    discrete_col_sfd: bool = False,
    sf_vec_size: int = 32,
    generate_amax: bool = False,
    precision: Precision | None = None,
) -> TupleDict:
    """`grouped_gemm_quant_wrapper_sm100` with cuDNN frontend's JAX signature, for `(L, N, K)` weights."""
    return QUANT.wrap(locals())
