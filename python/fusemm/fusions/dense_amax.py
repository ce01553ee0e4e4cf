"""Dense block-scaled GEMM that also finds the result's largest magnitude."""

import cutlass

from .._typing import Array, DType, Precision, Stream
from ..api_base import TupleDict
from ..formats.dtypes import F32
from ..program.call import Call
from .base import Fusion, FusionAPI, Pair
from .products import NARROW, dense_product
from .results import ANY_OUTPUT, store_amax, store_result


def _define(call: Call) -> None:
    e, _ = dense_product(call, NARROW)
    store_result(e, "c_tensor", e.output_dtype("c_tensor", "c_dtype", ANY_OUTPUT, F32), e.acc)
    start = 0.0 if call.flag("amax_from_zero") else float("-inf")
    store_amax(e, e.acc, (1, 1, 1), in_wrapper=True, start=start)
    e.finish()


AMAX = Fusion(_define, "c_tensor", "amax_tensor")


class GemmAmaxSm100(FusionAPI):
    """`c = a @ b.T`, and `amax = max(amax, max |c|)` before rounding.

    It is built from samples, and `execute` writes into the caller's arrays. `gemm_amax_wrapper_sm100` describes them,
    and allocates the results itself.
    """

    fusion = AMAX

    def __init__(
        self,
        sample_a: Array,
        sample_b: Array,
        sample_sfa: Array,
        sample_sfb: Array,
        sample_c: Array,
        sample_amax: Array,
        acc_dtype: DType = cutlass.Float32,
        mma_tiler_mn: Pair = (128, 128),
        cluster_shape_mn: Pair | None = (1, 1),
        sf_vec_size: int = 32,
        *,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(locals())

    def execute(
        self,
        a_tensor: Array,
        b_tensor: Array,
        sfa_tensor: Array,
        sfb_tensor: Array,
        c_tensor: Array,
        amax_tensor: Array,
        current_stream: Stream = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


def gemm_amax_wrapper_sm100(
    a_tensor: Array,
    b_tensor: Array,
    sfa_tensor: Array,
    sfb_tensor: Array,
    c_major: str = "n",
    c_dtype: DType = cutlass.Float32,
    acc_dtype: DType = cutlass.Float32,
    mma_tiler_mn: Pair = (128, 128),
    cluster_shape_mn: Pair | None = (1, 1),
    sf_vec_size: int = 32,
    stream: Stream = None,
    *,
    precision: Precision | None = None,
) -> TupleDict:
    """The block-scaled product `c = a @ b.T`, and its largest magnitude.

    `a_tensor` is `(M, K, L)` and `b_tensor` `(N, K, L)`, in FP8 or FP4 with the block scales `sfa_tensor` and
    `sfb_tensor`.

    Returns:
        c_tensor: `(M, N, L)`.
        amax_tensor: `(1, 1, 1)`, the largest magnitude before rounding.
    """
    return AMAX.wrap(locals())


def gemm_amax_jax_sm100(
    a_tensor: Array,
    b_tensor: Array,
    sfa_tensor: Array,
    sfb_tensor: Array,
    c_dtype: DType = cutlass.Float32,
    acc_dtype: DType = cutlass.Float32,
    mma_tiler_mn: Pair = (128, 128),
    cluster_shape_mn: Pair | None = (1, 1),
    sf_vec_size: int = 32,
    *,
    precision: Precision | None = None,
) -> tuple[Array, ...]:
    """`gemm_amax_wrapper_sm100` with cuDNN frontend's JAX signature. Returns `(c, amax)`; amax starts at 0."""
    return tuple(AMAX.wrap({**locals(), "amax_from_zero": True}))
