"""The backward pass of a squared ReLU, fused into the GEMM that makes its incoming gradient."""

from typing import Any

import cutlass

from .._typing import Array, DType, Precision, Stream
from ..api_base import TupleDict
from ..formats.layouts import ROWS
from ..program.call import Call
from . import workspaces
from .base import Fusion, FusionAPI, Pair, Shape, jax_arguments
from .features import supports
from .gates import srelu
from .gradients import SAVED, add_bias_gradient, dprob_view, store_gradient
from .products import NARROW, grouped_product
from .results import store_quantized, store_result


def _define(call: Call) -> None:
    e, scaling = grouped_product(call, NARROW, backward=True)
    assert scaling
    activation = srelu(e, e.tile("c_tensor", SAVED))
    incoming = e.acc * e.per_group("alpha_tensor")
    prob = e.per_row("prob_tensor", 1.0)
    gradient = activation.slope * incoming * prob
    if call.has("dprob_workspace_tensor"):
        e.add_row_sums(workspaces.cleared_dprob_slot(e), activation.value * incoming)
    elif call.allocating or call.has("dprob_tensor"):
        e.add_row_sums(dprob_view(e), activation.value * incoming)
    if call.has("dbias_workspace_tensor"):
        e.add_column_sums(workspaces.dbias_totals(e), gradient)
    else:
        add_bias_gradient(e, gradient)
    dtype, quantized = store_gradient(e, gradient, scaling)
    if call.allocating or call.has("d_srelu_tensor"):
        recomputed = activation.value * prob
        if quantized:
            norm = e.single("norm_const_tensor")
            store_quantized(e, "d_srelu_tensor", "sfd_col_d_srelu_tensor", dtype, recomputed, scaling, ROWS, norm)
        else:
            store_result(e, "d_srelu_tensor", dtype, recomputed)
    e.finish()
    if call.has("dbias_workspace_tensor"):
        workspaces.spread_dbias(e)


DSRELU = Fusion(
    _define,
    "d_row_tensor",
    "d_col_tensor",
    "d_srelu_tensor",
    "dprob_tensor",
    "dbias_tensor",
    "amax_tensor",
    "sfd_row_tensor",
    "sfd_col_tensor",
    "sfd_col_d_srelu_tensor",
)


class GroupedGemmDsreluSm100(FusionAPI):
    """From `g = alpha * a @ b.T` and `r = relu(c)`: `d = 2 r g prob`, `dprob += sum(r^2 g)`, `d_srelu = r^2 prob`.

    It is built from samples, and `execute` writes into the caller's arrays. `grouped_gemm_dsrelu_wrapper_sm100`
    describes them, and allocates the results itself.
    """

    fusion = DSRELU
    dprob_workspace_shape = staticmethod(workspaces.dprob_workspace_shape)
    dbias_workspace_shape = staticmethod(workspaces.dbias_workspace_shape)
    reduce_dprob_workspace = staticmethod(workspaces.reduce_dprob_workspace)
    reduce_dbias_workspace = staticmethod(workspaces.reduce_dbias_workspace)

    def __init__(
        self,
        sample_a: Array,
        sample_b: Array = None,
        sample_c: Array = None,
        sample_d_row: Array = None,
        sample_d_col: Array = None,
        sample_d_srelu: Array = None,
        sample_sfa: Array = None,
        sample_sfb: Array = None,
        sample_padded_offsets: Array = None,
        sample_alpha: Array = None,
        sample_prob: Array = None,
        sample_dprob: Array = None,
        sample_dbias: Array = None,
        sample_dprob_workspace: Array = None,
        sample_dbias_workspace: Array = None,
        num_experts: int | None = None,
        b_shape: Shape | None = None,
        b_dtype: DType = None,
        sample_sfd_row: Array = None,
        sample_sfd_col: Array = None,
        sample_sfd_col_d_srelu: Array = None,
        sample_amax: Array = None,
        sample_norm_const: Array = None,
        acc_dtype: DType = None,
        mma_tiler_mn: Pair = (256, 256),
        cluster_shape_mn: Pair | None = None,
        sf_vec_size: int = 16,
        vector_f32: bool = False,
        m_aligned: int = 256,
        discrete_col_sfd: bool = False,
        b_major: str = "k",
        use_dynamic_sched: bool = False,
        use_dsrelu_reuse: bool = False,
        deterministic: bool = False,
        tanh_clamp_scale: float | None = None,
        *,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(locals())
        self._check_weight_mode()

    def execute(
        self,
        a_tensor: Array,
        c_tensor: Array,
        d_row_tensor: Array,
        d_col_tensor: Array,
        sfa_tensor: Array,
        padded_offsets: Array,
        alpha_tensor: Array,
        prob_tensor: Array,
        dprob_tensor: Array,
        b_tensor: Array = None,
        sfb_tensor: Array = None,
        dbias_tensor: Array = None,
        dprob_workspace_tensor: Array = None,
        dbias_workspace_tensor: Array = None,
        b_ptrs: Array = None,
        sfb_ptrs: Array = None,
        sfd_row_tensor: Array = None,
        sfd_col_tensor: Array = None,
        d_srelu_tensor: Array = None,
        sfd_col_d_srelu_tensor: Array = None,
        amax_tensor: Array = None,
        norm_const_tensor: Array = None,
        current_stream: Stream = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


@supports()
def grouped_gemm_dsrelu_wrapper_sm100(
    a_tensor: Array,
    b_tensor: Array = None,
    c_tensor: Array = None,
    sfa_tensor: Array = None,
    sfb_tensor: Array = None,
    padded_offsets: Array = None,
    alpha_tensor: Array = None,
    prob_tensor: Array = None,
    dprob_tensor: Array = None,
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
    vector_f32: bool = False,
    m_aligned: int = 256,
    discrete_col_sfd: bool = False,
    use_dynamic_sched: bool = False,
    use_dsrelu_reuse: bool = False,
    deterministic: bool | None = None,
    current_stream: Stream = None,
    tanh_clamp_scale: float | None = None,
    *,
    precision: Precision | None = None,
) -> TupleDict:
    """The backward pass of `grouped_gemm_srelu`'s activation, from `g = alpha * a @ b.T` and `r = relu(c)`.

    `a_tensor` is `(M, K, 1)`, sorted by expert, and `padded_offsets` holds the running total of rows for each of the L
    experts. The weights are `b_tensor`, `(N, K, L)`, or the pointers `b_ptrs` with `n`. Here `a` is the next layer's
    incoming gradient, `b` its weights, and `c_tensor` the saved pre-activation, `(M, N, 1)`. With a
    `tanh_clamp_scale` of `s`, `r = s t` for `t = tanh(relu(c) / s)`, and `d_row` gains the factor `1 - t^2`.

    Returns:
        d_row_tensor: `2 r g prob`. It is quantised along its rows if it and the inputs are FP8.
        d_col_tensor: The same, quantised along its columns.
        d_srelu_tensor: `r^2 prob`, the forward result. It is quantised like `d_col`.
        dprob_tensor: Each row's sum of `r^2 g`, added to the given one if there is one.
        dbias_tensor: Each expert's column sums of `d_row`, with `generate_dbias`.
        amax_tensor: `(L, 1)`, each expert's largest magnitude of a 16-bit `d_row`.
        sfd_row_tensor, sfd_col_tensor, sfd_col_d_srelu_tensor: The scales of the first three.
    """
    return DSRELU.wrap(locals())


def grouped_gemm_dsrelu_jax_sm100(
    a_tensor: Array,
    c_tensor: Array,
    sfa_tensor: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    prob_tensor: Array,
    b_ptrs: Array = None,
    sfb_ptrs: Array = None,
    n: int | None = None,
    norm_const_tensor: Array = None,
    b_dtype: DType = None,
    b_major: str = "k",
    d_dtype: DType = cutlass.Float8E4M3FN,
    acc_dtype: DType = cutlass.Float32,
    generate_dbias: bool = False,
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    sf_vec_size: int = 32,
    vector_f32: bool = False,
    discrete_col_sfd: bool = False,
    use_dynamic_sched: bool = False,
    use_dsrelu_reuse: bool = False,
    *,
    b_tensor: Array = None,
    sfb_tensor: Array = None,
    precision: Precision | None = None,
) -> Any:
    """`grouped_gemm_dsrelu_wrapper_sm100` with cuDNN frontend's JAX signature.

    With pointers, which may also be the weights and scales themselves, it returns the wrapper's results as a tuple.
    With the keyword `b_tensor` it returns the wrapper's `TupleDict`, in which an unquantised `d_col` is None.
    """
    result = DSRELU.wrap(jax_arguments(dict(locals())))
    return tuple(result) if b_tensor is None else result
