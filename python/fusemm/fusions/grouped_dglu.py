"""The backward pass of a gated activation, fused into the GEMM that makes its incoming gradient."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import cutlass

from .._typing import Array, DType, Precision, Stream
from ..api_base import TupleDict
from ..engine.overlap import check_separate
from ..engine.runners import Runner
from ..formats.dtypes import HALF, WIDE
from ..formats.layouts import ATOM_ROWS, ROWS, GroupAtoms, round_up
from ..formula import blocks
from ..formula.values import Value, round_to
from ..program.call import Call
from ..program.epilogue import Epilogue, zero
from ..program.steps import View
from ..tensor_adapter import get_shape
from .base import Fusion, Pair, Shape, jax_arguments, stacked_weights
from .features import supports
from .gates import GATED, gate_factors, gate_layout
from .gradients import SAVED, GradientAPI, add_bias_gradient, dprob_view, store_gradient
from .launch_options import check_launch_options
from .products import NARROW, Scaling, grouped_product, input_dtype
from .results import RESULT_SCALES, store_result
from .spellings import flat_scales

KEYS = (
    "d_row_tensor",
    "d_col_tensor",
    "dprob_tensor",
    "dbias_tensor",
    "amax_tensor",
    "sfd_row_tensor",
    "sfd_col_tensor",
)


def _incoming_gradient(e: Epilogue) -> Value:
    alpha = e.per_group("alpha_tensor")
    incoming = e.acc * (alpha * alpha)
    if not e.call.flag("round_dgrad_to_input_dtype"):
        return incoming
    if input_dtype(e) not in HALF:
        e.call.fail("round_dgrad_to_input_dtype", "needs 16-bit inputs")
    return round_to(incoming, input_dtype(e))


def _has_dprob(call: Call, scaled: bool) -> bool:
    """A wrapper makes one unless its inputs are block-scaled and it has no `prob`."""
    if call.has("dprob_tensor") or not call.allocating:
        return call.has("dprob_tensor")
    return not scaled or call.has("prob_tensor") or call.flag("always_makes_dprob")


def _store_activation(e: Epilogue, activation: Value) -> None:
    """Into the caller's buffer, unquantised."""
    if input_dtype(e) not in HALF:
        e.call.fail("activation_tensor", "needs 16-bit inputs")
    store_result(e, "activation_tensor", e.call.array("activation_tensor", WIDE).dtype, activation)
    e.call.compact("activation_tensor", WIDE)


def _store_quantized_activation(e: Epilogue, activation: Value, dtype: str, scaling: Scaling) -> None:
    """In blocks of tokens, each expert's scales in atoms of its own, as wgrad reads them."""
    call = e.call
    rows, width, _ = e.shape()
    if width % ATOM_ROWS:
        call.fail("generate_h" if call.allocating else "h_tensor", f"needs N to be a multiple of 128, got {width}")
    norm = e.single("norm_const_tensor")
    codes, scale = blocks.quantize(e.masked(activation), dtype, scaling.dtype, ROWS, scaling.block, norm)
    store_result(e, "h_tensor", dtype, codes)
    count = round_up(rows, ATOM_ROWS) * width // scaling.block
    call.allocate("sfh_col_tensor", scaling.allocated, (count,), fill=0)
    aligned = flat_scales(call, "sfh_col_tensor", scaling.stored, count).aligned
    call.output("sfh_col_tensor")
    layout = GroupAtoms((scaling.block, 1))
    e.store(View("sfh_col_tensor", scaling.dtype, e.shape(), (width, 1, 0), layout, aligned=aligned), scale)


def _define(call: Call, inputs: tuple[str, ...], may_cast: bool = False) -> None:
    check_launch_options(call)
    call.flag("deterministic")  # Our sums always are.
    e, scaling = grouped_product(call, inputs, gated=True, backward=True, gate_layout=gate_layout(call))
    name = call.choice("act_func", [f"d{name}" for name in GATED], "dswiglu").removeprefix("d")
    saved = e.tile("c_tensor", SAVED, wide=True)
    beta = e.per_group("beta_tensor", 1.0)
    ignores_beta = scaling and name == "geglu"  # As in cuDNN frontend.
    of_gate, of_up = gate_factors(e, name, *e.split(saved if ignores_beta else saved * beta))
    incoming = _incoming_gradient(e)
    prob = e.per_row("prob_tensor", 1.0)
    weighted = incoming * prob
    gradient = e.join(weighted * of_gate.slope * of_up.value, weighted * of_gate.value * of_up.slope)
    if _has_dprob(call, bool(scaling)):
        dprob = dprob_view(e)
        if call.flag("clears_dprob"):
            zero(call, dprob)
        e.add_row_sums(dprob, incoming * of_gate.value * of_up.value)
    add_bias_gradient(e, gradient)
    dtype, quantized = store_gradient(e, gradient, scaling, may_cast)
    activation = of_gate.value * of_up.value * prob
    if call.has("activation_tensor"):
        _store_activation(e, activation)
    if call.flag("generate_h") or call.has("h_tensor") or call.has("sfh_col_tensor"):
        if not (scaling and quantized):
            call.fail("generate_h" if call.allocating else "h_tensor", "needs A and D to be FP8, and D quantised")
        _store_quantized_activation(e, activation, dtype, scaling)
    e.finish()


class _FusionWithActivation(Fusion):
    def runner(self, arguments: Mapping[str, Any], allocating: bool, heed_watchers: bool = True) -> Runner:
        """Also refuses an `activation_tensor` that overlaps another array."""
        runner = super().runner(arguments, allocating, heed_watchers)
        check_separate(runner, arguments, "activation_tensor")
        return runner


DGLU = Fusion(partial(_define, inputs=(*HALF, *NARROW)), *KEYS)
DGLU_WITH_ACTIVATION = _FusionWithActivation(DGLU.define, *KEYS, "activation_tensor")
DGLU_WITH_H = Fusion(DGLU.define, *KEYS, "h_tensor", "sfh_col_tensor")
SCALED_DGLU = Fusion(partial(_define, inputs=NARROW), *KEYS)
DSWIGLU = Fusion(partial(_define, inputs=NARROW, may_cast=True), *(key for key in KEYS if key != "dbias_tensor"))


class GroupedGemmDgluSm100(GradientAPI):
    """From `g = alpha^2 * a @ b.T` and the saved pre-activation `c`: the gradients of gate and up, `prob` and bias.

    It is built from samples, and `execute` writes into the caller's arrays. `grouped_gemm_dglu_wrapper_sm100` describes
    them, and allocates the results itself.
    """

    fusion = DGLU_WITH_ACTIVATION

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
        round_dgrad_to_input_dtype: bool = False,
        sample_activation: Array = None,
        _deterministic: bool = False,
        glu_layout: str = "interleaved_32",
        sample_h: Array = None,
        sample_sfh_col: Array = None,
        streaming_signal_capacity: int | None = None,
        use_pdl: bool = False,
        launch_pdl_dependents_at_entry: bool = False,
        compact_sfa_sf_warp: bool = False,
        producer_is_pdl_primary: bool = False,
        *,
        precision: Precision | None = None,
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
        activation_tensor: Array = None,
        *,
        workspace: Array = None,
        h_tensor: Array = None,
        sfh_col_tensor: Array = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


@supports(bf16=True, gated=True)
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
    round_dgrad_to_input_dtype: bool = False,
    activation_tensor: Array = None,
    deterministic: bool = False,
    glu_layout: str = "interleaved_32",
    generate_h: bool = False,
    generate_d_col: bool = True,
    streaming_signal_capacity: int | None = None,
    streaming_signal_workspace: Array = None,
    use_pdl: bool = False,
    launch_pdl_dependents_at_entry: bool = False,
    compact_sfa_sf_warp: bool = False,
    producer_is_pdl_primary: bool = False,
    *,
    precision: Precision | None = None,
) -> TupleDict:
    """The backward pass of `grouped_gemm_glu`'s activation, for 16-bit or block-scaled inputs.

    `a_tensor` is `(M, K, 1)`, sorted by expert, and `padded_offsets` holds the running total of rows for each of the L
    experts. The weights are `b_tensor`, `(N, K, L)`, or the pointers `b_ptrs` with `n`. Here `a` is the next layer's
    incoming gradient, `b` its weights, and `c_tensor` the saved pre-activation, `(M, 2 N, 1)`. Of the activation
    `f(gate) * h(up)`, the incoming gradient is `g = alpha^2 * a @ b.T`. `round_dgrad_to_input_dtype` rounds it to
    the 16 bits of the inputs first.

    Returns:
        d_row_tensor: The gradient of `c`. It is quantised along its rows if it and the inputs are FP8.
        d_col_tensor: The same, quantised along its columns. `generate_d_col=False` leaves it out, with its scales.
        dprob_tensor: Each row's sum of `g f h`, added to the given one if there is one. Block-scaled calls with neither
            `prob_tensor` nor `dprob_tensor` have none.
        dbias_tensor: Each expert's column sums of `d_row`, with `generate_dbias`.
        amax_tensor: `(L, 2, 1)`, for gate and up, with block-scaled inputs and a 16-bit `d_row`.
        sfd_row_tensor, sfd_col_tensor: The scales of `d_row` and `d_col`.
        activation_tensor: A key only if it is given, with 16-bit inputs: `(M, N, 1)`, which receives `prob * f * h`.
        h_tensor, sfh_col_tensor: Keys only with `generate_h`, for an FP8 `d_row`: the same value, quantised along its
            columns, and its flat scales, each expert's in atoms of its own.
    """
    if activation_tensor is not None:
        return DGLU_WITH_ACTIVATION.wrap(locals())
    return (DGLU_WITH_H if generate_h else DGLU).wrap(locals())


def grouped_gemm_dglu_jax_sm100(
    a_tensor: Array,
    c_tensor: Array,
    padded_offsets: Array,
    alpha_tensor: Array,
    beta_tensor: Array,
    b_ptrs: Array = None,
    n: int | None = None,
    prob_tensor: Array = None,
    d_dtype: DType = cutlass.BFloat16,
    acc_dtype: DType = cutlass.Float32,
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    vector_f32: bool = False,
    act_func: str = "dswiglu",
    linear_offset: float | None = None,
    generate_dbias: bool = False,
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
    """`grouped_gemm_dglu_wrapper_sm100` with cuDNN frontend's JAX signature.

    With `b_ptrs`, which may also be the weights themselves, `(L, N, K)`, it returns `(d_row, dprob, dbias)`. With the
    keyword `b_tensor` it returns the wrapper's `TupleDict`, in which an unquantised `d_col` is None.
    """
    result = DGLU.wrap(jax_arguments(dict(locals(), always_makes_dprob=True)))
    if b_tensor is not None:
        return result
    return result["d_row_tensor"], result["dprob_tensor"], result["dbias_tensor"]


class GroupedGemmDswigluSm100(GradientAPI):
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
        *,
        workspace: Array = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


@supports(gated=True)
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
    glu_layout: str = "interleaved_32",
    *,
    precision: Precision | None = None,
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
    arguments = dict(locals(), always_makes_dprob=True, clears_dprob=dprob_tensor_buf is not None)
    for name in ("dprob_tensor", "amax_tensor"):
        arguments[name] = arguments.pop(f"{name}_buf")
    result = DSWIGLU.wrap(arguments)
    if get_shape(result["d_row_tensor"])[0] == 0:  # As in cuDNN frontend, for this wrapper alone.
        result.update(dict.fromkeys(RESULT_SCALES))
    return result


grouped_gemm_dswiglu_jax_sm100 = grouped_gemm_dswiglu_wrapper_sm100


class DiscreteGroupedGemmDswigluSm100(GradientAPI):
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
        *,
        workspace: Array = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


@supports(gated=True)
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
    glu_layout: str = "interleaved_32",
    *,
    precision: Precision | None = None,
) -> TupleDict:
    """The backward pass of `discrete_grouped_gemm_swiglu`'s activation.

    `a_tensor` is `(M, K, 1)`, sorted by expert, and `padded_offsets` holds the running total of rows for each of the L
    experts. `b_ptrs` and `sfb_ptrs` point to each expert's `(n, K)` weights and their scales. Here `a` is the next
    layer's incoming gradient, `b` its weights, and `c_tensor` the saved pre-activation, `(M, 2 N, 1)`. Of the
    activation `f(gate) * h(up)`, the incoming gradient is `g = alpha^2 * a @ b.T`.

    Returns:
        d_row_tensor: The gradient of `c`. It is quantised along its rows if it and the inputs are FP8.
        d_col_tensor: The same, quantised along its columns.
        dprob_tensor: Each row's sum of `g f h`, added to the given one if there is one. Block-scaled calls with neither
            `prob_tensor` nor `dprob_tensor` have none.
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
    *,
    precision: Precision | None = None,
) -> dict[str, Array]:
    """`discrete_grouped_gemm_dswiglu_wrapper_sm100` with cuDNN frontend's JAX signature.

    Returns the wrapper's results as a plain dict. The pointers may also be the weights and scales themselves.
    """
    return dict(SCALED_DGLU.wrap(stacked_weights(dict(locals(), always_makes_dprob=True))).items())
