"""The backward pass of a gated activation, fused into the GEMM that makes its incoming gradient."""

from functools import partial

import cutlass

from .._typing import Array, DType, Stream
from ..api_base import TupleDict
from ..formats.dtypes import HALF
from ..program.call import Call
from ..program.epilogue import zero
from .base import Fusion, FusionAPI, Pair, Shape, stacked_weights
from .gates import GATED, gate_factors
from .gradients import SAVED, add_bias_gradient, dprob_view, store_gradient
from .products import NARROW, grouped_product

KEYS = (
    "d_row_tensor",
    "d_col_tensor",
    "dprob_tensor",
    "dbias_tensor",
    "amax_tensor",
    "sfd_row_tensor",
    "sfd_col_tensor",
)


def _define(call: Call, inputs: tuple[str, ...]) -> None:
    e, scaling = grouped_product(call, inputs, gated=True, backward=True)
    name = call.choice("act_func", [f"d{name}" for name in GATED], "dswiglu").removeprefix("d")
    saved = e.tile("c_tensor", SAVED, wide=True)
    beta = e.per_group("beta_tensor", 1.0)
    ignores_beta = scaling and name == "geglu"  # As in cuDNN frontend.
    of_gate, of_up = gate_factors(e, name, saved if ignores_beta else saved * beta)
    alpha = e.per_group("alpha_tensor")
    incoming = e.acc * (alpha * alpha)
    weighted = incoming * e.per_row("prob_tensor", 1.0)
    gradient = e.join(weighted * of_gate.slope * of_up.value, weighted * of_gate.value * of_up.slope)
    if call.allocating or call.has("dprob_tensor"):
        dprob = dprob_view(e)
        if call.flag("clears_dprob"):
            zero(call, dprob)
        e.add_row_sums(dprob, incoming * of_gate.value * of_up.value)
    add_bias_gradient(e, gradient)
    store_gradient(e, gradient, scaling)
    e.finish()


DGLU = Fusion(partial(_define, inputs=(*HALF, *NARROW)), *KEYS)
SCALED_DGLU = Fusion(partial(_define, inputs=NARROW), *KEYS)
DSWIGLU = Fusion(SCALED_DGLU.define, *(key for key in KEYS if key != "dbias_tensor"))


class GroupedGemmDgluSm100(FusionAPI):
    """From `g = alpha^2 * a @ b.T` and the saved pre-activation `c`: the gradients of gate and up, `prob` and bias.

    It is built from samples, and `execute` writes into the caller's arrays. `grouped_gemm_dglu_wrapper_sm100` describes
    them, and allocates the results itself.
    """

    fusion = DGLU

    def __init__(
        self,
        sample_a: Array,
        sample_c: Array,
        sample_d_row: Array,
        sample_d_col: Array,
        sample_sfa: Array,
        sample_padded_offsets: Array,
        sample_alpha: Array,
        sample_beta: Array,
        sample_prob: Array,
        sample_dprob: Array,
        sample_b: Array = None,
        sample_sfb: Array = None,
        sample_dbias: Array = None,
        num_experts: int | None = None,
        b_shape: Shape | None = None,
        b_dtype: DType = None,
        sample_sfd_row: Array = None,
        sample_sfd_col: Array = None,
        sample_amax: Array = None,
        sample_norm_const: Array = None,
        acc_dtype: DType = None,
        mma_tiler_mn: Pair = (256, 256),
        cluster_shape_mn: Pair | None = None,
        sf_vec_size: int = 16,
        sf_fp8_dtype_override: str | None = None,
        vector_f32: bool = False,
        m_aligned: int = 256,
        discrete_col_sfd: bool = False,
        act_func: str = "dswiglu",
        b_major: str = "k",
        epilogue_op: str | None = None,
        use_dynamic_sched: bool = False,
        use_single_group_runtime_offsets: bool = False,
        linear_offset: float | None = None,
        geglu_alpha: float = 1.702,
        glu_clamp_max: float = 7.0,
        glu_clamp_min: float = -7.0,
        situ_beta1: float = 4.0,
        situ_beta2: float = 25.0,
    ) -> None:
        super().__init__(locals())

    def execute(
        self,
        a_tensor: Array,
        c_tensor: Array,
        d_row_tensor: Array,
        d_col_tensor: Array,
        sfa_tensor: Array,
        padded_offsets: Array,
        alpha_tensor: Array,
        beta_tensor: Array,
        prob_tensor: Array,
        dprob_tensor: Array,
        b_tensor: Array = None,
        sfb_tensor: Array = None,
        dbias_tensor: Array = None,
        b_ptrs: Array = None,
        sfb_ptrs: Array = None,
        sfd_row_tensor: Array = None,
        sfd_col_tensor: Array = None,
        amax_tensor: Array = None,
        norm_const_tensor: Array = None,
        current_stream: Stream = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


def grouped_gemm_dglu_wrapper_sm100(
    a_tensor: Array,
    c_tensor: Array,
    sfa_tensor: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    beta_tensor: Array,
    prob_tensor: Array,
    dprob_tensor: Array,
    b_tensor: Array = None,
    sfb_tensor: Array = None,
    generate_dbias: bool = False,
    b_ptrs: Array = None,
    sfb_ptrs: Array = None,
    n: int | None = None,
    b_dtype: DType = None,
    b_major: str = "k",
    norm_const_tensor: Array = None,
    acc_dtype: DType = None,
    d_dtype: DType = None,
    cd_major: str = "n",
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    sf_vec_size: int = 16,
    sf_fp8_dtype_override: str | None = None,
    vector_f32: bool = False,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    act_func: str = "dswiglu",
    linear_offset: float | None = None,
    geglu_alpha: float = 1.702,
    glu_clamp_max: float = 7.0,
    glu_clamp_min: float = -7.0,
    situ_beta1: float = 4.0,
    situ_beta2: float = 25.0,
    epilogue_op: str | None = None,
    use_dynamic_sched: bool = False,
    use_single_group_runtime_offsets: bool = False,
    current_stream: Stream = None,
) -> TupleDict:
    """The backward pass of `grouped_gemm_glu`'s activation, for 16-bit or block-scaled inputs.

    `a_tensor` is `(M, K, 1)`, sorted by expert, and `padded_offsets` holds the running total of rows for each of the L
    experts. The weights are `b_tensor`, `(N, K, L)`, or the pointers `b_ptrs` with `n`. Here `a` is the next layer's
    incoming gradient, `b` its weights, and `c_tensor` the saved pre-activation, `(M, 2 N, 1)`. Of the activation
    `f(gate) * h(up)`, the incoming gradient is `g = alpha^2 * a @ b.T`.

    Returns:
        d_row_tensor: The gradient of `c`. It is quantised along its rows if it and the inputs are FP8.
        d_col_tensor: The same, quantised along its columns.
        dprob_tensor: The given one, with each row's sum of `g f h` added.
        dbias_tensor: Each expert's column sums of `d_row`, with `generate_dbias`.
        amax_tensor: `(L, 2, 1)`, for gate and up, with block-scaled inputs and a 16-bit `d_row`.
        sfd_row_tensor, sfd_col_tensor: The scales of `d_row` and `d_col`.
    """
    return DGLU.wrap(locals())


def grouped_gemm_dglu_jax_sm100(
    a_tensor: Array,
    c_tensor: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    beta_tensor: Array,
    b_ptrs: Array,
    n: int,
    prob_tensor: Array,
    d_dtype: DType = cutlass.BFloat16,
    acc_dtype: DType = cutlass.Float32,
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    vector_f32: bool = False,
    act_func: str = "dswiglu",
    linear_offset: float | None = None,
    generate_dbias: bool = False,
    use_dynamic_sched: bool = False,
) -> tuple[Array, Array, Array]:
    """`grouped_gemm_dglu_wrapper_sm100` with cuDNN frontend's JAX signature.

    Returns `(d_row, dprob, dbias)`. `b_ptrs` may also be the weights themselves, `(L, N, K)`.
    """
    result = DGLU.wrap(stacked_weights(locals()))
    return result["d_row_tensor"], result["dprob_tensor"], result["dbias_tensor"]


class GroupedGemmDswigluSm100(FusionAPI):
    """The gradients of SwiGLU's gate and up, and of `prob`, for block-scaled inputs.

    It is built from samples, and `execute` writes into the caller's arrays. `grouped_gemm_dswiglu_wrapper_sm100`
    describes them, and allocates the results itself.
    """

    fusion = DSWIGLU

    def __init__(
        self,
        sample_a: Array,
        sample_b: Array,
        sample_c: Array,
        sample_d_row: Array,
        sample_d_col: Array,
        sample_sfa: Array,
        sample_sfb: Array,
        sample_padded_offsets: Array,
        sample_alpha: Array,
        sample_beta: Array,
        sample_prob: Array,
        sample_dprob: Array,
        sample_sfd_row: Array = None,
        sample_sfd_col: Array = None,
        sample_amax: Array = None,
        sample_norm_const: Array = None,
        acc_dtype: DType = None,
        mma_tiler_mn: Pair = (256, 256),
        cluster_shape_mn: Pair | None = None,
        sf_vec_size: int = 16,
        vector_f32: bool = False,
        m_aligned: int = 256,
        discrete_col_sfd: bool = False,
        epilogue_op: str | None = None,
    ) -> None:
        super().__init__(locals())

    def execute(
        self,
        a_tensor: Array,
        b_tensor: Array,
        c_tensor: Array,
        d_row_tensor: Array,
        d_col_tensor: Array,
        sfa_tensor: Array,
        sfb_tensor: Array,
        padded_offsets: Array,
        alpha_tensor: Array,
        beta_tensor: Array,
        prob_tensor: Array,
        dprob_tensor: Array,
        sfd_row_tensor: Array = None,
        sfd_col_tensor: Array = None,
        amax_tensor: Array = None,
        norm_const_tensor: Array = None,
        current_stream: Stream = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


def grouped_gemm_dswiglu_wrapper_sm100(
    a_tensor: Array,
    b_tensor: Array,
    c_tensor: Array,
    sfa_tensor: Array,
    sfb_tensor: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    beta_tensor: Array,
    prob_tensor: Array,
    norm_const_tensor: Array = None,
    acc_dtype: DType = None,
    d_dtype: DType = None,
    cd_major: str = "n",
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    epilogue_op: str | None = None,
    current_stream: Stream = None,
    dprob_tensor_buf: Array = None,
    amax_tensor_buf: Array = None,
) -> TupleDict:
    """The backward pass of `grouped_gemm_swiglu`'s activation, for block-scaled inputs.

    `a_tensor` is `(M, K, 1)`, sorted by expert, and `padded_offsets` holds the running total of rows for each of the L
    experts. The weights are `b_tensor`, `(N, K, L)`. Here `a` is the next layer's incoming gradient, `b` its weights,
    and `c_tensor` the saved pre-activation, `(M, 2 N, 1)`. Of the activation `f(gate) * h(up)`, the incoming gradient
    is `g = alpha^2 * a @ b.T`.

    Returns:
        d_row_tensor: The gradient of `c`. It is quantised along its rows if it and the inputs are FP8.
        d_col_tensor: The same, quantised along its columns.
        dprob_tensor: Each row's sum of `g f h`, in `dprob_tensor_buf` if that is given.
        amax_tensor: `(L, 2, 1)`, for gate and up, with block-scaled inputs and a 16-bit `d_row`.
        sfd_row_tensor, sfd_col_tensor: The scales of `d_row` and `d_col`.
    """
    arguments = dict(locals(), clears_dprob=dprob_tensor_buf is not None)
    for name in ("dprob_tensor", "amax_tensor"):
        arguments[name] = arguments.pop(f"{name}_buf")
    return DSWIGLU.wrap(arguments)


grouped_gemm_dswiglu_jax_sm100 = grouped_gemm_dswiglu_wrapper_sm100


class DiscreteGroupedGemmDswigluSm100(FusionAPI):
    """The gradients of gate and up, `prob` and bias, for block-scaled inputs and a pointer per expert.

    It is built from samples, and `execute` writes into the caller's arrays.
    `discrete_grouped_gemm_dswiglu_wrapper_sm100` describes them, and allocates the results itself.
    """

    fusion = SCALED_DGLU

    def __init__(
        self,
        sample_a: Array,
        num_experts: int,
        b_shape: Shape,
        b_dtype: DType,
        sample_c: Array,
        sample_d_row: Array,
        sample_d_col: Array,
        sample_sfa: Array,
        sample_padded_offsets: Array,
        sample_alpha: Array,
        sample_beta: Array,
        sample_prob: Array,
        sample_dprob: Array,
        sample_dbias: Array = None,
        sample_sfd_row: Array = None,
        sample_sfd_col: Array = None,
        sample_amax: Array = None,
        sample_norm_const: Array = None,
        acc_dtype: DType = None,
        mma_tiler_mn: Pair = (256, 256),
        cluster_shape_mn: Pair | None = None,
        sf_vec_size: int = 16,
        vector_f32: bool = False,
        m_aligned: int = 256,
        discrete_col_sfd: bool = False,
        act_func: str = "dswiglu",
        b_major: str = "k",
        epilogue_op: str | None = None,
        use_dynamic_sched: bool = False,
    ) -> None:
        super().__init__(locals())

    def execute(
        self,
        a_tensor: Array,
        b_ptrs: Array,
        c_tensor: Array,
        d_row_tensor: Array,
        d_col_tensor: Array,
        sfa_tensor: Array,
        sfb_ptrs: Array,
        padded_offsets: Array,
        alpha_tensor: Array,
        beta_tensor: Array,
        prob_tensor: Array,
        dprob_tensor: Array,
        dbias_tensor: Array = None,
        sfd_row_tensor: Array = None,
        sfd_col_tensor: Array = None,
        amax_tensor: Array = None,
        norm_const_tensor: Array = None,
        linear_offset: float | None = None,
        geglu_alpha: float = 1.702,
        glu_clamp_max: float = 7.0,
        glu_clamp_min: float = -7.0,
        current_stream: Stream = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


def discrete_grouped_gemm_dswiglu_wrapper_sm100(
    a_tensor: Array,
    b_ptrs: Array,
    c_tensor: Array,
    sfa_tensor: Array,
    sfb_ptrs: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    beta_tensor: Array,
    prob_tensor: Array,
    dprob_tensor: Array,
    n: int,
    b_dtype: DType,
    generate_dbias: bool = False,
    norm_const_tensor: Array = None,
    acc_dtype: DType = None,
    d_dtype: DType = None,
    cd_major: str = "n",
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    act_func: str = "dswiglu",
    b_major: str = "k",
    epilogue_op: str | None = None,
    linear_offset: float | None = None,
    geglu_alpha: float = 1.702,
    glu_clamp_max: float = 7.0,
    glu_clamp_min: float = -7.0,
    use_dynamic_sched: bool = False,
    current_stream: Stream = None,
) -> TupleDict:
    """The backward pass of `discrete_grouped_gemm_swiglu`'s activation.

    `a_tensor` is `(M, K, 1)`, sorted by expert, and `padded_offsets` holds the running total of rows for each of the L
    experts. `b_ptrs` and `sfb_ptrs` point to each expert's `(n, K)` weights and their scales. Here `a` is the next
    layer's incoming gradient, `b` its weights, and `c_tensor` the saved pre-activation, `(M, 2 N, 1)`. Of the
    activation `f(gate) * h(up)`, the incoming gradient is `g = alpha^2 * a @ b.T`.

    Returns:
        d_row_tensor: The gradient of `c`. It is quantised along its rows if it and the inputs are FP8.
        d_col_tensor: The same, quantised along its columns.
        dprob_tensor: The given one, with each row's sum of `g f h` added.
        dbias_tensor: Each expert's column sums of `d_row`, with `generate_dbias`.
        amax_tensor: `(L, 2, 1)`, for gate and up, with block-scaled inputs and a 16-bit `d_row`.
        sfd_row_tensor, sfd_col_tensor: The scales of `d_row` and `d_col`.
    """
    return SCALED_DGLU.wrap(locals())


def discrete_grouped_gemm_dswiglu_jax_sm100(
    a_tensor: Array,
    b_ptrs: Array,
    c_tensor: Array,
    sfa_tensor: Array,
    sfb_ptrs: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    beta_tensor: Array,
    prob_tensor: Array,
    norm_const_tensor: Array,
    n: int,
    generate_dbias: bool = False,
    d_dtype: DType = cutlass.BFloat16,
    acc_dtype: DType = cutlass.Float32,
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    sf_vec_size: int = 32,
    vector_f32: bool = False,
    discrete_col_sfd: bool = False,
    act_func: str = "dswiglu",
    epilogue_op: str | None = None,
    linear_offset: float | None = None,
    geglu_alpha: float = 1.702,
    glu_clamp_max: float = 7.0,
    glu_clamp_min: float = -7.0,
    use_dynamic_sched: bool = False,
) -> dict[str, Array]:
    """`discrete_grouped_gemm_dswiglu_wrapper_sm100` with cuDNN frontend's JAX signature.

    Returns the wrapper's results as a plain dict. The pointers may also be the weights and scales themselves.
    """
    return dict(SCALED_DGLU.wrap(stacked_weights(locals())).items())
