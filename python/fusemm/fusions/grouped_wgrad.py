"""The weight gradient of a grouped GEMM: each expert's product is reduced over its own tokens."""

from dataclasses import replace
from enum import Enum

import cutlass

from .._typing import Array, DType, Stream
from ..api_base import TupleDict
from ..formats.dtypes import BF16, E8M0, FP4, HALF, U8, WIDE
from ..formats.layouts import ATOM_ROWS, GroupAtoms, GroupTransposed, round_up
from ..program.call import Call, padded_depth
from ..program.epilogue import Epilogue
from ..program.steps import Operand, Problem, View
from .base import Fusion, FusionAPI, Pair, Shape
from .products import NARROW, Scaling, check_hints, read_ends, read_scaling

_GLOBAL_SCALES = ("global_scale_a", "global_scale_b")


class WGradInputOrder(str, Enum):  # noqa: UP042  Its str() is part of the API that we match.
    """How wgrad's operands lie: as one matrix over all tokens, or as a compact matrix for each expert in turn."""

    Tensor2D = "tensor2d"
    TensorRagged = "tensor_ragged"


def _operand(call: Call, values: View, scales: str, scaling: Scaling | None) -> Operand:
    rows, tokens, _ = values.shape
    call.program.traits[values.buffer] += (f"{rows} features",)
    ragged = call.choice("input_order", list(WGradInputOrder), "tensor2d") == WGradInputOrder.TensorRagged
    if ragged and tokens and rows > 1 and values.strides[:2] not in ((1, rows), (tokens, 1)):
        call.fail(values.buffer, "stride mismatch: must be compact when input_order is tensor_ragged")
    if ragged and values.strides[1] == 1:  # In the other major the two orders are the same.
        values = replace(values, strides=(1, rows, 0), layout=GroupTransposed())
    if not scaling:
        return Operand(values)
    padded = round_up(rows, ATOM_ROWS)
    call.compact(scales, scaling.stored, (padded, padded_depth(tokens, scaling.block) // scaling.block))
    return Operand(values, View(scales, scaling.dtype, values.shape, (1, padded, 0), GroupAtoms((1, scaling.block))))


def _result(call: Call, shape: tuple[int, int, int], accumulate: bool) -> View:
    rows, columns, groups = shape
    if call.has("wgrad_shape") and call.get("wgrad_shape") != (rows, columns):
        call.fail("wgrad_shape", f"must be {(rows, columns)}, got {call.get('wgrad_shape')!r}")
    given = call.array("wgrad_tensor", WIDE).dtype if call.has("wgrad_tensor") else BF16
    dtype = call.dtype("wgrad_dtype", WIDE, given)
    if call.has("wgrad_ptrs"):
        if call.choice("output_mode", ("dense", "discrete"), "discrete") == "dense":
            call.fail("wgrad_ptrs", "must be None when output_mode is 'dense'")
        call.pointers("wgrad_ptrs", groups)
        if call.functional and not call.has("wgrad_tensor"):  # Something to wait on.
            call.allocate("wgrad_tensor", dtype, (rows, columns), fill=0)
        if call.has("wgrad_tensor"):
            call.use("wgrad_tensor")
            call.output("wgrad_tensor")
        return View("wgrad_ptrs", dtype, shape, (columns, 1, 0), indirect=True)
    call.choice("output_mode", ("dense", "discrete"), "dense")
    call.allocate("wgrad_tensor", dtype, (groups, rows, columns), fill=0 if accumulate else None)
    aligned = call.compact("wgrad_tensor", (dtype,), (groups, rows, columns)).aligned
    call.output("wgrad_tensor")
    return View("wgrad_tensor", dtype, shape, (columns, 1, rows * columns), aligned=aligned)


def _define(call: Call) -> None:
    stored = call.array("a_tensor", (*HALF, *NARROW, U8)).dtype
    scaling = read_scaling(call, narrow=stored not in HALF, fp4=stored in (FP4, U8))
    check_hints(call)
    a = call.matrix("a_tensor", (*HALF, *NARROW), (None, None, 1))
    rows, tokens, _ = a.shape
    # A packed JAX array cannot be contiguous along its first axis, so it comes as (I, T/2).
    b = call.matrix("b_tensor", [a.dtype], (None, tokens, 1), transposed=not (a.dtype == FP4 and call.functional))
    groups = read_ends(call, "offsets_tensor")
    problem = Problem("ragged_depth", rows, b.shape[0], groups, tokens, "offsets_tensor")
    e = Epilogue(call, problem, _operand(call, a, "sfa_tensor", scaling), _operand(call, b, "sfb_tensor", scaling))
    gradient = e.acc
    if not scaling:
        call.forbid(_GLOBAL_SCALES, "with 16-bit inputs")
    elif scaling.dtype != E8M0 or any(map(call.has, _GLOBAL_SCALES)):  # NVFP4 needs them, and MX formats may have them.
        gradient = gradient * (e.per_group("global_scale_a") * e.per_group("global_scale_b"))
    accumulate = call.flag("accumulate_on_output")
    result = _result(call, e.shape(), accumulate)
    e.store(result, gradient + e.load(result) if accumulate else gradient)
    e.finish()


WGRAD = Fusion(_define, "wgrad_tensor")


class GroupedGemmWgradSm100(FusionAPI):
    """`wgrad[e] = a[:, tokens of e] @ b[tokens of e]`, or added to it. An expert without tokens gets zeros.

    It is built from samples, and `execute` writes into the caller's arrays. `grouped_gemm_wgrad_wrapper_sm100`
    describes them, and allocates the results itself.
    """

    fusion = WGRAD

    def __init__(
        self,
        sample_a: Array,
        sample_b: Array,
        sample_sfa: Array,
        sample_sfb: Array,
        sample_offsets: Array,
        sample_wgrad: Array = None,
        sample_wgrad_expert: Array = None,
        num_experts: int | None = None,
        wgrad_shape: Shape | None = None,
        wgrad_dtype: DType = None,
        sample_global_scale_a: Array = None,
        sample_global_scale_b: Array = None,
        acc_dtype: DType = None,
        mma_tiler_mn: Pair = (256, 256),
        cluster_shape_mn: Pair | None = None,
        sf_vec_size: int = 16,
        sf_fp8_dtype_override: str | None = None,
        accumulate_on_output: bool = False,
        input_order: WGradInputOrder | str = WGradInputOrder.Tensor2D,
    ) -> None:
        super().__init__(locals())
        if (sample_wgrad is None) == (num_experts is None):
            raise ValueError("give either sample_wgrad (dense output) or num_experts (discrete output), and not both")
        if num_experts is not None:
            self.optional = ("wgrad_tensor", "wgrad_ptrs")
            expert = self._samples["wgrad_expert_tensor"]
            self._options["wgrad_dtype"] = wgrad_dtype or getattr(expert, "dtype", BF16)

    def _pointer_names(self) -> list[str]:
        return ["wgrad_ptrs"]

    def execute(
        self,
        a_tensor: Array,
        b_tensor: Array,
        sfa_tensor: Array,
        sfb_tensor: Array,
        offsets_tensor: Array,
        wgrad_tensor: Array = None,
        wgrad_ptrs: Array = None,
        global_scale_a: Array = None,
        global_scale_b: Array = None,
        current_stream: Stream = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


def grouped_gemm_wgrad_wrapper_sm100(
    a_tensor: Array,
    b_tensor: Array,
    sfa_tensor: Array,
    sfb_tensor: Array,
    offsets_tensor: Array,
    output_mode: str = "dense",
    wgrad_tensor: Array = None,
    wgrad_ptrs: Array = None,
    global_scale_a: Array = None,
    global_scale_b: Array = None,
    acc_dtype: DType = None,
    wgrad_dtype: DType = None,
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    sf_vec_size: int = 16,
    sf_fp8_dtype_override: str | None = None,
    accumulate_on_output: bool = False,
    input_order: WGradInputOrder | str = WGradInputOrder.Tensor2D,
    current_stream: Stream = None,
) -> TupleDict:
    """The experts' weight gradients: `wgrad[e] = a[:, tokens of e] @ b[tokens of e]`.

    `a_tensor` is `(H, T)` and `b_tensor` `(T, I)`, 16-bit or block-scaled, and `offsets_tensor` holds the running total
    of tokens for each of the L experts. `accumulate_on_output` adds to the result. With `output_mode="discrete"` it may
    be written through `wgrad_ptrs` instead.

    Returns:
        wgrad_tensor: `(L, H, I)`, the given one if there is one.
    """
    return WGRAD.wrap(locals())


def grouped_gemm_wgrad_jax_sm100(
    a_tensor: Array,
    b_tensor: Array,
    offsets_tensor: Array,
    wgrad_ptrs: Array,
    wgrad_dtype: DType = cutlass.BFloat16,
    acc_dtype: DType = cutlass.Float32,
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    accumulate_on_output: bool = False,
    input_order: WGradInputOrder | str = WGradInputOrder.Tensor2D,
) -> Array:
    """`grouped_gemm_wgrad_wrapper_sm100` with cuDNN frontend's JAX signature.

    Returns the `(L, H, I)` gradient if `wgrad_ptrs` is None. Otherwise it writes through them, and returns an array to
    wait on.
    """
    return WGRAD.wrap(locals())["wgrad_tensor"]
