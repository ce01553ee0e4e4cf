"""Grouped GLU followed by a Hadamard transform of 16 tokens or 16 features, as NVFP4 training uses."""

import os
from dataclasses import replace
from functools import reduce
from numbers import Integral
from operator import add
from typing import Any

import cutlass

from .._typing import Array, DType, Precision, Stream
from ..api_base import TupleDict
from ..formats.dtypes import BF16, E4M3, FLOAT32_MAX, FP4, LARGEST, U8, WIDE
from ..formats.layouts import (
    ATOM_BLOCKS,
    ATOM_ROWS,
    COLUMNS,
    ROWS,
    GroupAtoms,
    GroupAtomViews,
    GroupTransposed,
    XorDiagonal,
    round_up,
)
from ..formula import blocks
from ..formula.activations import hard_clamp, silu
from ..formula.blocks import HADAMARD_SIZE
from ..formula.values import Value, block_max, index_bit, minimum, round_to, swap, where
from ..program.call import Call
from ..program.epilogue import Epilogue
from ..program.steps import View
from .base import Fusion, FusionAPI, Pair, Shape
from .features import supports
from .gates import GATED, GEGLU_STEEPNESS, activate, gate_layout, pre_activation
from .products import NARROW, Scaling, grouped_product
from .results import store_amax, store_quantized, store_result

SCALE_ORDER = "FUSEMM_RHT_SCALE_ORDER"
NVFP4_BLOCK = 16


def _begin(call: Call, activations: tuple[str, ...]) -> tuple[Epilogue, Scaling, str, Value]:
    """Stores the pre-activation. Returns the epilogue, the scaling, the activation's name and the pre-activation."""
    name = call.choice("act_func", activations)
    layout = gate_layout(call)
    if name != "srelu":
        call.forbid(["tanh_clamp_scale"], "unless act_func is 'srelu'")
    elif layout == "halves":
        call.fail("glu_layout", "'gate_then_up' needs a gated act_func, and 'srelu' has no gate")
    e, scaling = grouped_product(call, NARROW, gated=name != "srelu", gate_layout=layout)
    assert scaling
    z = pre_activation(e)
    store_result(e, "c_tensor", e.output_dtype("c_tensor", "c_dtype", WIDE, BF16), z)
    return e, scaling, name, z


def _custom_transform(e: Epilogue, x: Value) -> Value:
    """Multiplies each 16 rows by the caller's matrix. Row r meets entry (r, r ^ distance) for each distance."""
    matrix = e.call.matrix("hadamard_tensor", WIDE, (HADAMARD_SIZE, HADAMARD_SIZE, 1))
    terms = []
    for distance in range(HADAMARD_SIZE):
        entry = e.load(replace(matrix, layout=XorDiagonal(distance=distance), shape=e.shape()))
        terms.append(round_to(entry, BF16) * swap(x, ROWS, distance))
    return reduce(add, terms) * HADAMARD_SIZE**-0.5


def _with_signs(e: Epilogue, x: Value) -> Value:
    """Negates row t of each 16 if `rht_sign_mask` has bit t. The signs are scalars: a new mask compiles nothing."""
    mask = e.call.get("rht_sign_mask", 0)
    if isinstance(mask, bool) or not isinstance(mask, Integral) or not 0 <= int(mask) < 2**HADAMARD_SIZE:
        e.call.fail("rht_sign_mask", f"must be an integer from 0 to 65535, got {mask!r}")
    if not mask:
        return x
    e.call.forbid(["hadamard_tensor"], "with an rht_sign_mask: put the signs into the matrix instead")
    signs = [e.number(f"sign{row}", -1.0 if int(mask) >> row & 1 else 1.0) for row in range(HADAMARD_SIZE)]
    for bit in (1, 2, 4, 8):  # Each bit of the row's index rules out half of the candidates.
        signs = [where(index_bit(ROWS, bit), odd, even) for even, odd in zip(signs[::2], signs[1::2], strict=True)]
    return x * signs[0]


def _amaxes(call: Call) -> None:
    e, _, name, z = _begin(call, (*GATED, "srelu"))
    y = activate(e, name, z) * e.per_row("prob_tensor")
    dtype = e.output_dtype("d_tensor", "d_dtype", WIDE, BF16)
    store_result(e, "d_tensor", dtype, y)
    x = _with_signs(e, e.masked(round_to(round_to(y, dtype), BF16)))
    if call.has("hadamard_tensor") and call.array("hadamard_tensor").shape != (HADAMARD_SIZE,) * 2:
        call.fail("hadamard_tensor", f"shape mismatch: expected (16, 16), got {call.array('hadamard_tensor').shape}")
    custom = call.flag("use_tmem_post_rht_amax") and call.has("hadamard_tensor")
    transformed = _custom_transform(e, x) if custom else blocks.hadamard(x, ROWS)
    for key, value in (("amax_tensor", y), ("post_rht_amax_tensor", transformed)):
        store_amax(e, value, (e.problem.groups, 1), in_wrapper=True, name=key, start=0.0)
    e.finish()


def _limited_activation(e: Epilogue, name: str, z: Value) -> Value:
    if name == "srelu":
        return activate(e, name, z) * e.per_row("prob_tensor")
    if e.call.has("glu_limit"):
        limit = e.scalar("glu_limit", 0.0)
        z = hard_clamp(z, -limit, limit).value
    gate, up = e.split(z)
    y = up * silu(gate) if name == "swiglu" else (up + 1.0) * silu(gate, GEGLU_STEEPNESS)
    y = y * e.per_row("prob_tensor")
    if e.call.has("glu_alpha"):
        y = y * e.scalar("glu_alpha", 1.0)
    return where(abs(y) <= 0.0, 0.0, y)  # Or -0 would set the sign bit of an FP4 code.


def _store_bf16_or_fp4(e: Epilogue, stem: str, x: Value, scaling: Scaling, norm: str) -> None:
    """The result's array, its scales and its dtype option are all named after `stem`."""
    name = f"{stem}_tensor"
    scales = f"sf{stem}_tensor"
    if e.output_dtype(name, f"{stem}_dtype", (BF16, FP4), BF16) == FP4:
        store_quantized(e, name, scales, FP4, x, scaling, COLUMNS, e.scalar(norm, 1.0))
    else:
        e.call.forbid([scales], f"unless {name} is FP4")
        store_result(e, name, BF16, x)


def _flat_result(call: Call, name: str, dtypes: tuple[str, ...], size: int, cleared: bool) -> None:
    call.allocate(name, dtypes[0], (size,), fill=0 if cleared else None)
    call.compact(name, dtypes, (size,))
    call.output(name)


def _store_columnwise(e: Epilogue, x: Value, scaling: Scaling) -> None:
    """Each expert's block is stored transposed, so that it can be an operand of wgrad."""
    call = e.call
    rows, width, _ = e.shape()
    if call.allocating and call.dtype("rht_colwise_dtype", (*WIDE, *NARROW), FP4) != FP4:
        call.fail("rht_colwise_dtype", "must be FP4", NotImplementedError)
    if rows % (NVFP4_BLOCK * ATOM_BLOCKS):
        call.fail("a_tensor", f"shape mismatch: a column-wise result needs a multiple of 64 rows, got {rows}")
    padded = round_up(width, ATOM_ROWS)
    _flat_result(call, "rht_colwise_tensor", (FP4, U8), rows * width // 2, cleared=call.functional)
    _flat_result(call, "sfrht_colwise_tensor", (E4M3,), rows * padded // NVFP4_BLOCK, cleared=True)
    norm = e.scalar("rht_norm_const", 1.0)
    scale = round_to(block_max(abs(x), ROWS, NVFP4_BLOCK) * (norm / LARGEST[FP4]), scaling.dtype)
    codes = x * minimum(1.0 / (scale * (1.0 / norm)), FLOAT32_MAX)
    order = GroupAtomViews if call.choice(SCALE_ORDER, ("atoms", "1.28"), "atoms") == "1.28" else GroupAtoms
    scales = View("sfrht_colwise_tensor", scaling.dtype, (rows, padded, 1), (padded, 1, 0), order((NVFP4_BLOCK, 1)))
    e.store(View("rht_colwise_tensor", FP4, e.shape(), (width, 1, 0), GroupTransposed()), codes)
    e.store(scales, scale)


def _is_requested(call: Call, stem: str) -> bool:
    """A wrapper is asked for a transform by its dtype, and a class by its array."""
    requested = call.has(f"{stem}_dtype") or call.has(f"{stem}_tensor")
    if not requested:
        call.forbid([f"sf{stem}_tensor"], f"without {stem}_tensor")
    return requested


def _quantized(call: Call) -> None:
    e, scaling, name, z = _begin(call, ("swiglu", "geglu", "srelu"))
    x = e.masked(round_to(_limited_activation(e, name, z), BF16))
    _store_bf16_or_fp4(e, "d", x, scaling._replace(block=NVFP4_BLOCK), "norm_const")
    nvfp4 = Scaling((E4M3,), scaling.dtype if scaling.allocated == E4M3 else E4M3, NVFP4_BLOCK)
    if _is_requested(call, "rht_rowwise"):
        _store_bf16_or_fp4(e, "rht_rowwise", round_to(blocks.hadamard(x, COLUMNS), BF16), nvfp4, "rht_norm_const")
    if _is_requested(call, "rht_colwise"):
        _store_columnwise(e, round_to(blocks.hadamard(x, ROWS), BF16), nvfp4)
    e.finish()


def _with_scale_order(arguments: dict[str, Any]) -> dict[str, Any]:
    return arguments | {SCALE_ORDER: os.environ.get(SCALE_ORDER)}


HADAMARD = Fusion(_amaxes, "c_tensor", "d_tensor", "amax_tensor", "post_rht_amax_tensor")
HADAMARD_QUANT = Fusion(
    _quantized,
    "c_tensor",
    "d_tensor",
    "sfd_tensor",
    "rht_rowwise_tensor",
    "sfrht_rowwise_tensor",
    "rht_colwise_tensor",
    "sfrht_colwise_tensor",
)


class GroupedGemmGluHadamardSm100(FusionAPI):
    """`GroupedGemmGluSm100` that also finds the largest magnitude of `d` transformed down its rows.

    It is built from samples, and `execute` writes into the caller's arrays. `grouped_gemm_glu_hadamard_wrapper_sm100`
    describes them, and allocates the results itself.
    """

    fusion = HADAMARD
    optional = ("amax_tensor", "post_rht_amax_tensor")

    def __init__(
        self,
        sample_a: Array,
        sample_c: Array,
        sample_d: Array,
        sample_sfa: Array,
        sample_padded_offsets: Array,
        sample_alpha: Array,
        sample_prob: Array,
        sample_b: Array = None,
        sample_sfb: Array = None,
        num_experts: int | None = None,
        b_shape: Shape | None = None,
        b_dtype: DType = None,
        b_major: str = "k",
        sample_amax: Array = None,
        sample_post_rht_amax: Array = None,
        sample_bias: Array = None,
        sample_hadamard: Array = None,
        acc_dtype: DType = None,
        mma_tiler_mn: Pair = (256, 256),
        cluster_shape_mn: Pair | None = None,
        sf_vec_size: int = 16,
        vector_f32: bool = False,
        m_aligned: int = 256,
        act_func: str = "swiglu",
        situ_beta1: float = 4.0,
        situ_beta2: float = 25.0,
        use_dynamic_sched: bool = False,
        use_tmem_post_rht_amax: bool = False,
        tanh_clamp_scale: float | None = None,
        rht_sign_mask: int = 0,
        glu_layout: str = "interleaved_32",
        *,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(locals())
        self._check_weight_mode()

    def execute(
        self,
        a_tensor: Array,
        c_tensor: Array,
        d_tensor: Array,
        sfa_tensor: Array,
        padded_offsets: Array,
        alpha_tensor: Array,
        prob_tensor: Array,
        b_tensor: Array = None,
        sfb_tensor: Array = None,
        b_ptrs: Array = None,
        sfb_ptrs: Array = None,
        hadamard_tensor: Array = None,
        amax_tensor: Array = None,
        post_rht_amax_tensor: Array = None,
        bias_tensor: Array = None,
        situ_beta1: float | None = None,
        situ_beta2: float | None = None,
        current_stream: Stream = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


@supports(gated=True)
def grouped_gemm_glu_hadamard_wrapper_sm100(
    a_tensor: Array,
    sfa_tensor: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    prob_tensor: Array,
    b_tensor: Array = None,
    sfb_tensor: Array = None,
    b_ptrs: Array = None,
    sfb_ptrs: Array = None,
    n: int | None = None,
    b_dtype: DType = None,
    b_major: str = "k",
    bias_tensor: Array = None,
    acc_dtype: DType = None,
    c_dtype: DType = None,
    d_dtype: DType = None,
    cd_major: str = "n",
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    sf_vec_size: int = 16,
    vector_f32: bool = False,
    m_aligned: int = 256,
    act_func: str = "swiglu",
    situ_beta1: float = 4.0,
    situ_beta2: float = 25.0,
    use_dynamic_sched: bool = False,
    use_tmem_post_rht_amax: bool = False,
    current_stream: Stream = None,
    tanh_clamp_scale: float | None = None,
    rht_sign_mask: int = 0,
    glu_layout: str = "interleaved_32",
    *,
    precision: Precision | None = None,
) -> TupleDict:
    """A block-scaled grouped GLU or squared ReLU, with the maxima that NVFP4 training scales by.

    The pre-activation is `c = alpha * a @ b.T + bias`, and `d = act(c) * prob`. `a_tensor` is `(M, K, 1)`, sorted by
    expert, and `padded_offsets` holds the running total of rows for each of the L experts. The weights are `b_tensor`,
    `(N, K, L)`, or the pointers `b_ptrs` with `n`.

    Returns:
        c_tensor: `(M, N, 1)`, the pre-activation.
        d_tensor: `(M, N / 2, 1)`, or `(M, N, 1)` for "srelu".
        amax_tensor: `(L, 1)`, each expert's largest magnitude of `d`.
        post_rht_amax_tensor: The same after a Hadamard transform of each 16 rows, of which row t is first negated if
            `rht_sign_mask` has bit t set.
    """
    return HADAMARD.wrap(locals())


grouped_gemm_glu_hadamard_jax_sm100 = grouped_gemm_glu_hadamard_wrapper_sm100


def grouped_gemm_glu_hadamard_jax_forward(
    a_tensor: Array,
    b_tensor: Array,
    sfa_tensor: Array,
    sfb_tensor: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    prob_tensor: Array,
    *,
    c_dtype: DType = cutlass.BFloat16,
    d_dtype: DType = cutlass.BFloat16,
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    sf_vec_size: int = 16,
    act_func: str = "swiglu",
    precision: Precision | None = None,
) -> TupleDict:
    """`grouped_gemm_glu_hadamard_wrapper_sm100` with cuDNN frontend's JAX signature, for `(L, N, K)` weights."""
    return HADAMARD.wrap(locals())


class GroupedGemmGluHadamardQuantSm100(FusionAPI):
    """Grouped GLU that stores its result, and Hadamard transforms of it, as BF16 or NVFP4.

    It is built from samples, and `execute` writes into the caller's arrays.
    `grouped_gemm_glu_hadamard_quant_wrapper_sm100` describes them, and allocates the results itself.
    """

    fusion = HADAMARD_QUANT

    def __init__(
        self,
        sample_a: Array,
        sample_c: Array,
        sample_d: Array,
        sample_sfa: Array,
        sample_padded_offsets: Array,
        sample_alpha: Array,
        sample_prob: Array,
        sample_b: Array = None,
        sample_sfb: Array = None,
        num_experts: int | None = None,
        b_shape: Shape | None = None,
        b_dtype: DType = None,
        b_major: str = "k",
        sample_sfd: Array = None,
        sample_rht_rowwise: Array = None,
        sample_sfrht_rowwise: Array = None,
        sample_rht_colwise: Array = None,
        sample_sfrht_colwise: Array = None,
        sample_bias: Array = None,
        acc_dtype: DType = None,
        mma_tiler_mn: Pair = (256, 256),
        cluster_shape_mn: Pair | None = None,
        sf_vec_size: int = 16,
        sf_fp8_dtype_override: str | None = None,
        vector_f32: bool = False,
        m_aligned: int = 256,
        act_func: str = "swiglu",
        use_dynamic_sched: bool = False,
        glu_alpha: float | None = None,
        glu_limit: float | None = None,
        glu_layout: str = "interleaved_32",
        *,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(locals())
        self._check_weight_mode()
        self._options = _with_scale_order(self._options)

    def execute(
        self,
        a_tensor: Array,
        c_tensor: Array,
        d_tensor: Array,
        sfa_tensor: Array,
        padded_offsets: Array,
        alpha_tensor: Array,
        prob_tensor: Array,
        b_tensor: Array = None,
        sfb_tensor: Array = None,
        b_ptrs: Array = None,
        sfb_ptrs: Array = None,
        sfd_tensor: Array = None,
        rht_rowwise_tensor: Array = None,
        sfrht_rowwise_tensor: Array = None,
        rht_colwise_tensor: Array = None,
        sfrht_colwise_tensor: Array = None,
        bias_tensor: Array = None,
        norm_const: float = 1.0,
        rht_norm_const: float = 1.0,
        current_stream: Stream = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


@supports(gated=True)
def grouped_gemm_glu_hadamard_quant_wrapper_sm100(
    a_tensor: Array,
    sfa_tensor: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    prob_tensor: Array,
    b_tensor: Array = None,
    sfb_tensor: Array = None,
    b_ptrs: Array = None,
    sfb_ptrs: Array = None,
    n: int | None = None,
    b_dtype: DType = None,
    b_major: str = "k",
    bias_tensor: Array = None,
    acc_dtype: DType = None,
    c_dtype: DType = None,
    d_dtype: DType = None,
    cd_major: str = "n",
    rht_rowwise_dtype: DType = None,
    rht_colwise_dtype: DType = None,
    glu_alpha: float | None = None,
    glu_limit: float | None = None,
    norm_const: float = 1.0,
    rht_norm_const: float = 1.0,
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    sf_vec_size: int = 16,
    sf_fp8_dtype_override: str | None = None,
    vector_f32: bool = False,
    m_aligned: int = 256,
    act_func: str = "swiglu",
    use_dynamic_sched: bool = False,
    current_stream: Stream = None,
    glu_layout: str = "interleaved_32",
    *,
    precision: Precision | None = None,
) -> TupleDict:
    """A block-scaled grouped GLU or squared ReLU that stores its result, and Hadamard transforms of it.

    The pre-activation is `c = alpha * a @ b.T + bias`, and `d = act(c) * prob`. `a_tensor` is `(M, K, 1)`, sorted by
    expert, and `padded_offsets` holds the running total of rows for each of the L experts. The weights are `b_tensor`,
    `(N, K, L)`, or the pointers `b_ptrs` with `n`.

    Returns:
        c_tensor: `(M, N, 1)`, the pre-activation.
        d_tensor, sfd_tensor: `d` as BF16 or FP4, and the scales of an FP4 one.
        rht_rowwise_tensor, sfrht_rowwise_tensor: With `rht_rowwise_dtype`, the transform of each 16 columns.
        rht_colwise_tensor, sfrht_colwise_tensor: With `rht_colwise_dtype`, that of each 16 rows. It is NVFP4, flat, and
            transposed within each expert.
    """
    return HADAMARD_QUANT.wrap(_with_scale_order(locals()))


grouped_gemm_glu_hadamard_quant_jax_sm100 = grouped_gemm_glu_hadamard_quant_wrapper_sm100


def grouped_gemm_glu_hadamard_quant_jax_forward(
    a_tensor: Array,
    b_tensor: Array,
    sfa_tensor: Array,
    sfb_tensor: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    prob_tensor: Array,
    *,
    c_dtype: DType = cutlass.BFloat16,
    d_dtype: DType = cutlass.BFloat16,
    rht_rowwise_dtype: DType = None,
    rht_colwise_dtype: DType = None,
    norm_const: float = 1.0,
    rht_norm_const: float = 1.0,
    glu_alpha: float | None = None,
    glu_limit: float | None = None,
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    sf_vec_size: int = 16,
    act_func: str = "swiglu",
    precision: Precision | None = None,
) -> TupleDict:
    """`grouped_gemm_glu_hadamard_quant_wrapper_sm100` with cuDNN frontend's JAX signature, for `(L, N, K)` weights."""
    return HADAMARD_QUANT.wrap(_with_scale_order(locals()))
