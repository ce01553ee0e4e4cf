"""Dense block-scaled GEMM with a squared ReLU, and its backward pass."""

import cutlass

from .._typing import Array, DType, Precision, Stream
from ..api_base import TupleDict
from ..formats.dtypes import BF16, F32, FP4, FP8, WIDE
from ..formats.layouts import COLUMNS
from ..formula.activations import squared_relu
from ..formula.values import Value
from ..program.call import Call
from ..program.epilogue import Epilogue
from .base import Fusion, FusionAPI, Pair
from .products import NARROW, Scaling, dense_product, input_dtype
from .results import quantizes, store_amax, store_quantized, store_result

_OUTPUTS = (*WIDE, *FP8)


def _finish_with_d(e: Epilogue, y: Value, scaling: Scaling | None) -> None:
    dtype = e.output_dtype("d_tensor", "d_dtype", _OUTPUTS, BF16)
    if scaling and dtype in FP8:
        quantizes(e, ["sfd_tensor"], in_wrapper=True)
        store_quantized(e, "d_tensor", "sfd_tensor", dtype, y, scaling, COLUMNS, e.single("norm_const_tensor"))
    else:
        store_result(e, "d_tensor", dtype, y)
    store_amax(e, y, (1,), in_wrapper=input_dtype(e) == FP4 and dtype not in FP8)
    e.finish()


def _forward(call: Call) -> None:
    e, scaling = dense_product(call, NARROW)
    z = e.acc * e.scalar("alpha", 1.0)
    store_result(e, "c_tensor", e.output_dtype("c_tensor", "c_dtype", _OUTPUTS, BF16), z)
    _finish_with_d(e, squared_relu(z).value * e.per_row("prob_tensor"), scaling)


def _backward(call: Call) -> None:
    e, scaling = dense_product(call, NARROW)
    activation = squared_relu(e.acc * e.scalar("alpha", 1.0))
    incoming = e.tile("c_tensor", WIDE)
    rows, _, batch = e.shape()
    dprob_shape = (batch, rows, 1) if call.groups_first and batch > 1 else (rows, 1, batch)
    call.allocate("dprob_tensor", F32, dprob_shape, fill=0)
    e.add_row_sums(e.row_view("dprob_tensor"), activation.value * incoming)
    call.output("dprob_tensor")
    _finish_with_d(e, activation.slope * incoming * e.per_row("prob_tensor"), scaling)


SRELU = Fusion(_forward, "c_tensor", "d_tensor", "amax_tensor", "sfd_tensor")
DSRELU = Fusion(_backward, "d_tensor", "dprob_tensor", "amax_tensor", "sfd_tensor")


class GemmSreluSm100(FusionAPI):
    """`c = alpha * a @ b.T` and `d = relu(c)^2 * prob`.

    It is built from samples, and `execute` writes into the caller's arrays. `gemm_srelu_wrapper_sm100` describes them,
    and allocates the results itself.
    """

    fusion = SRELU

    def __init__(
        self,
        sample_a: Array,
        sample_b: Array,
        sample_c: Array,
        sample_d: Array,
        sample_sfa: Array,
        sample_sfb: Array,
        sample_prob: Array,
        sample_sfd: Array = None,
        sample_amax: Array = None,
        sample_norm_const: Array = None,
        alpha: float = 1.0,
        acc_dtype: DType = cutlass.Float32,
        mma_tiler_mn: Pair = (256, 256),
        cluster_shape_mn: Pair | None = None,
        sf_vec_size: int = 16,
        vector_f32: bool = False,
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
        prob_tensor: Array,
        sfd_tensor: Array = None,
        amax_tensor: Array = None,
        norm_const_tensor: Array = None,
        alpha: float | None = None,
        current_stream: Stream = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


def gemm_srelu_wrapper_sm100(
    a_tensor: Array,
    b_tensor: Array,
    sfa_tensor: Array,
    sfb_tensor: Array,
    prob_tensor: Array,
    alpha: float = 1.0,
    c_major: str = "n",
    c_dtype: DType = cutlass.BFloat16,
    d_dtype: DType = cutlass.BFloat16,
    acc_dtype: DType = cutlass.Float32,
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    norm_const_tensor: Array = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    stream: Stream = None,
    *,
    precision: Precision | None = None,
) -> TupleDict:
    """The block-scaled product `c = alpha * a @ b.T`, and `d = relu(c)^2 * prob`.

    `a_tensor` is `(M, K, L)` and `b_tensor` `(N, K, L)`, in FP8 or FP4 with the block scales `sfa_tensor` and
    `sfb_tensor`. `prob_tensor` is `(M, 1, L)`.

    Returns:
        c_tensor, d_tensor: `(M, N, L)`.
        amax_tensor: The largest magnitude of `d`, for FP4 inputs and a `d` that is not FP8.
        sfd_tensor: The scales of an FP8 `d`, which needs `norm_const_tensor`.
    """
    return SRELU.wrap(locals())


def gemm_srelu_jax_sm100(
    a_tensor: Array,
    b_tensor: Array,
    sfa_tensor: Array,
    sfb_tensor: Array,
    prob_tensor: Array,
    alpha: float = 1.0,
    c_dtype: DType = cutlass.BFloat16,
    d_dtype: DType = cutlass.BFloat16,
    acc_dtype: DType = cutlass.Float32,
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    *,
    precision: Precision | None = None,
) -> tuple[Array, ...]:
    """`gemm_srelu_wrapper_sm100` with cuDNN frontend's JAX signature. Returns `(c, d)`."""
    return tuple(SRELU.wrap(locals()))[:2]


class GemmDsreluSm100(FusionAPI):
    """With `r = relu(alpha * a @ b.T)` and `c` the incoming gradient: `d = 2 r c prob`, and `dprob += sum(r^2 c)`.

    It is built from samples, and `execute` writes into the caller's arrays. `gemm_dsrelu_wrapper_sm100` describes them,
    and allocates the results itself.
    """

    fusion = DSRELU

    def __init__(
        self,
        sample_a: Array,
        sample_b: Array,
        sample_c: Array,
        sample_d: Array,
        sample_dprob: Array,
        sample_sfa: Array,
        sample_sfb: Array,
        sample_prob: Array,
        sample_sfd: Array = None,
        sample_amax: Array = None,
        sample_norm_const: Array = None,
        alpha: float = 1.0,
        acc_dtype: DType = cutlass.Float32,
        mma_tiler_mn: Pair = (256, 256),
        cluster_shape_mn: Pair | None = None,
        sf_vec_size: int = 16,
        vector_f32: bool = False,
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
        dprob_tensor: Array,
        sfa_tensor: Array,
        sfb_tensor: Array,
        prob_tensor: Array,
        sfd_tensor: Array = None,
        amax_tensor: Array = None,
        norm_const_tensor: Array = None,
        alpha: float | None = None,
        current_stream: Stream = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


def gemm_dsrelu_wrapper_sm100(
    a_tensor: Array,
    b_tensor: Array,
    c_tensor: Array,
    sfa_tensor: Array,
    sfb_tensor: Array,
    prob_tensor: Array,
    alpha: float = 1.0,
    d_major: str = "n",
    d_dtype: DType = cutlass.BFloat16,
    acc_dtype: DType = cutlass.Float32,
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    norm_const_tensor: Array = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    stream: Stream = None,
    *,
    precision: Precision | None = None,
) -> TupleDict:
    """The backward pass of `gemm_srelu`, which computes `r = relu(alpha * a @ b.T)` again.

    `a_tensor` is `(M, K, L)` and `b_tensor` `(N, K, L)`, in FP8 or FP4 with the block scales `sfa_tensor` and
    `sfb_tensor`. `c_tensor`, `(M, N, L)`, is the incoming gradient.

    Returns:
        d_tensor: `2 r c prob`, `(M, N, L)`.
        dprob_tensor: Each row's sum of `r^2 c`, `(M, 1, L)`.
        amax_tensor: The largest magnitude of `d`, for FP4 inputs and a `d` that is not FP8.
        sfd_tensor: The scales of an FP8 `d`, which needs `norm_const_tensor`.
    """
    return DSRELU.wrap(locals())


def gemm_dsrelu_jax_sm100(
    a_tensor: Array,
    b_tensor: Array,
    c_tensor: Array,
    sfa_tensor: Array,
    sfb_tensor: Array,
    prob_tensor: Array,
    alpha: float = 1.0,
    d_dtype: DType = cutlass.BFloat16,
    acc_dtype: DType = cutlass.Float32,
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    *,
    precision: Precision | None = None,
) -> tuple[Array, ...]:
    """`gemm_dsrelu_wrapper_sm100` with cuDNN frontend's JAX signature. Returns `(d, dprob)`."""
    return tuple(DSRELU.wrap(locals()))[:2]
