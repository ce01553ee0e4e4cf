"""Grouped block-scaled GEMM with a squared ReLU."""

import cutlass

from .._typing import Array, DType, Precision, Stream
from ..api_base import TupleDict
from ..formats.dtypes import BF16, FP8, HALF
from ..program.call import Call
from .base import Fusion, FusionAPI, Pair, Shape
from .features import supports
from .gates import activate, pre_activation
from .grouped_glu import KEYS
from .products import NARROW, grouped_product, input_dtype
from .results import ANY_OUTPUT, RESULT_SCALES, quantizes, store_amax, store_both_ways, store_result


def _define(call: Call) -> None:
    e, scaling = grouped_product(call, NARROW)
    z = pre_activation(e)
    y = activate(e, "srelu", z) * e.per_row("prob_tensor")
    store_result(e, "c_tensor", e.output_dtype("c_tensor", "c_dtype", ANY_OUTPUT, BF16), z)
    dtype = e.output_dtype("d_tensor", "d_dtype", ANY_OUTPUT, BF16)
    quantized = quantizes(e, RESULT_SCALES, in_wrapper=input_dtype(e) in FP8 and dtype in NARROW, drops_norm=True)
    store_both_ways(e, "d_tensor", dtype, y, scaling, quantized, has_d_col=dtype in NARROW)
    store_amax(e, y, (e.problem.groups, 1), in_wrapper=dtype in HALF)
    e.finish()


SRELU = Fusion(_define, *KEYS)


class GroupedGemmSreluSm100(FusionAPI):
    """Per expert, `c = alpha * a @ b.T + bias` and `d = relu(c)^2 * prob`.

    It is built from samples, and `execute` writes into the caller's arrays. `grouped_gemm_srelu_wrapper_sm100`
    describes them, and allocates the results itself.
    """

    fusion = SRELU

    def __init__(
        self,
        sample_a: Array,
        sample_b: Array = None,
        sample_c: Array = None,
        sample_d: Array = None,
        sample_sfa: Array = None,
        sample_sfb: Array = None,
        sample_padded_offsets: Array = None,
        sample_alpha: Array = None,
        sample_d_col: Array = None,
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
        vector_f32: bool = False,
        m_aligned: int = 256,
        discrete_col_sfd: bool = False,
        b_major: str = "k",
        use_dynamic_sched: bool = False,
        tanh_clamp_scale: float | None = None,
        *,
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
        c_tensor: Array,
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
        current_stream: Stream = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


@supports()
def grouped_gemm_srelu_wrapper_sm100(
    a_tensor: Array,
    b_tensor: Array = None,
    sfa_tensor: Array = None,
    sfb_tensor: Array = None,
    padded_offsets: Array = None,
    alpha_tensor: Array = None,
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
    vector_f32: bool = False,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    use_dynamic_sched: bool = False,
    current_stream: Stream = None,
    tanh_clamp_scale: float | None = None,
    *,
    precision: Precision | None = None,
) -> TupleDict:
    """Per expert, `c = alpha * a @ b.T + bias` and `d = relu(c)^2 * prob`, for block-scaled inputs.

    `a_tensor` is `(M, K, 1)`, sorted by expert, and `padded_offsets` holds the running total of rows for each of the L
    experts. The weights are `b_tensor`, `(N, K, L)`, or the pointers `b_ptrs` with `n`. With a `tanh_clamp_scale` of
    `s`, what is squared is `s * tanh(relu(c) / s)`.

    Returns:
        c_tensor: `(M, N, 1)`, the pre-activation.
        d_tensor: `(M, N, 1)`. With FP8 inputs, an FP8 or FP4 one is quantised along its rows.
        d_col_tensor: `d` quantised along its columns, if `d` is quantised.
        amax_tensor: `(L, 1)`, each expert's largest magnitude of `d`, for block-scaled inputs and a 16-bit `d`.
        sfd_row_tensor, sfd_col_tensor: The scales of `d` and `d_col`, if they are quantised.
    """
    return SRELU.wrap(locals())


grouped_gemm_srelu_jax_sm100 = grouped_gemm_srelu_wrapper_sm100


def grouped_gemm_srelu_jax_forward(
    a_tensor: Array,
    b_tensor: Array,
    sfa_tensor: Array,
    sfb_tensor: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    prob_tensor: Array,
    norm_const_tensor: Array = None,
    *,
    c_dtype: DType = cutlass.BFloat16,
    d_dtype: DType = cutlass.BFloat16,
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    discrete_col_sfd: bool = False,
    sf_vec_size: int = 32,
    tanh_clamp_scale: float | None = None,
    precision: Precision | None = None,
) -> TupleDict:
    """`grouped_gemm_srelu_wrapper_sm100` with cuDNN frontend's JAX signature, for `(L, N, K)` weights."""
    return SRELU.wrap(locals())
