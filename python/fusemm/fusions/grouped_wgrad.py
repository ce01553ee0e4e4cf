"""The weight gradient of a grouped GEMM: each expert's product is reduced over its own tokens."""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from functools import wraps
from numbers import Integral
from typing import Any, ParamSpec

import cutlass

from .._typing import Array, DType, Stream
from ..api_base import TupleDict
from ..formats.dtypes import BF16, E8M0, FP4, HALF, U8, WIDE
from ..formats.layouts import ATOM_ROWS, GroupAtoms, GroupTransposed, round_up
from ..program.call import Call, padded_depth
from ..program.steps import Operand, Problem, View
from .base import MX_BLOCK, Fusion, FusionAPI, Pair, Shape
from .factors import CatalogueEpilogue
from .features import supports
from .launch_options import check_launch_options
from .offsets import read_ends
from .products import NARROW, Scaling, check_hints, read_scaling
from .spellings import flat_scales

Parameters = ParamSpec("Parameters")

_GLOBAL_SCALES = ("global_scale_a", "global_scale_b")
# cuDNN frontend's workspace holds this many TMA descriptors for each expert, and perhaps a counter.
_DESCRIPTORS = {"dense": 4, "discrete": 5}
_DESCRIPTOR_BYTES = 128
_COUNTER_BYTES = 4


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
    flat_scales(call, scales, scaling.stored, padded * padded_depth(tokens, scaling.block) // scaling.block)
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
    check_launch_options(call)
    if call.has("scheduler_counter_tensor"):
        reason = "calls that share a counter split the work between them, and here each would do all of it"
        call.fail("scheduler_counter_tensor", f"must be None: {reason}", NotImplementedError)
    stored = call.array("a_tensor", (*HALF, *NARROW, U8)).dtype
    scaling = read_scaling(call, narrow=stored not in HALF, fp4=stored in (FP4, U8))
    check_hints(call)
    a = call.matrix("a_tensor", (*HALF, *NARROW), (None, None, 1))
    rows, tokens, _ = a.shape
    # A packed JAX array cannot be contiguous along its first axis, so it comes as (I, T/2).
    b = call.matrix("b_tensor", [a.dtype], (None, tokens, 1), transposed=not (a.dtype == FP4 and call.functional))
    ends, groups = read_ends(call, "offsets_tensor")
    problem = Problem("ragged_depth", rows, b.shape[0], groups, tokens, ends)
    operands = (_operand(call, a, "sfa_tensor", scaling), _operand(call, b, "sfb_tensor", scaling))
    e = CatalogueEpilogue(call, problem, *operands)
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
        atomic_counter_claim: bool = False,
        use_pdl: bool = False,
        launch_pdl_dependents_at_entry: bool = False,
        pdl_mode: str = "wait_at_start",
        sample_scheduler_counter: Array = None,
        streaming_signal_rows: int = 0,
        producer_is_pdl_primary: bool = False,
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
        *,
        descriptor_workspace: Array = None,
        scheduler_counter_tensor: Array = None,
        streaming_signal: Array = None,
    ) -> None:
        """Enqueues the work on arrays that are like the samples."""
        self._execute(locals())


@supports(bf16=True)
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
    *,
    descriptor_workspace: Array = None,
    atomic_counter_claim: bool = False,
    scheduler_counter_tensor: Array = None,
    streaming_signal: Array = None,
    streaming_signal_rows: int = 0,
) -> TupleDict:
    """The experts' weight gradients: `wgrad[e] = a[:, tokens of e] @ b[tokens of e]`.

    `a_tensor` is `(H, T)` and `b_tensor` `(T, I)`, 16-bit or block-scaled, and `offsets_tensor` holds the running total
    of tokens for each of the L experts. `accumulate_on_output` adds to the result. With `output_mode="discrete"` it may
    be written through `wgrad_ptrs` instead.

    Returns:
        wgrad_tensor: `(L, H, I)`, the given one if there is one.
    """
    return WGRAD.wrap(locals())


def get_grouped_gemm_wgrad_workspace_size_sm100(
    num_experts: int,
    *,
    output_mode: str = "dense",
    input_order: WGradInputOrder | str = WGradInputOrder.Tensor2D,
    atomic_counter_claim: bool = False,
) -> int:
    """The bytes that cuDNN frontend needs in `descriptor_workspace`. fusemm accepts that array, and never uses it."""
    if not isinstance(num_experts, Integral) or num_experts < 1:
        raise ValueError(f"num_experts must be a positive integer, got {num_experts!r}")
    if output_mode not in tuple(_DESCRIPTORS):
        raise ValueError(f"output_mode must be 'dense' or 'discrete', got {output_mode!r}")
    if input_order not in tuple(WGradInputOrder):
        raise ValueError(f"input_order must be 'tensor2d' or 'tensor_ragged', got {input_order!r}")
    descriptors = int(num_experts) * _DESCRIPTORS[output_mode]
    return descriptors * _DESCRIPTOR_BYTES + (_COUNTER_BYTES if atomic_counter_claim else 0)


def _bare_if_pointers_are_named(entry: Callable[Parameters, TupleDict]) -> Callable[Parameters, Any]:
    """A call that names `wgrad_ptrs`, even as None, gets the array itself. The function alone cannot tell."""

    @wraps(entry)
    def call(*positional: Parameters.args, **named: Parameters.kwargs) -> Any:
        result = entry(*positional, **named)
        names_pointers = len(positional) > 3 or "wgrad_ptrs" in named
        return result["wgrad_tensor"] if names_pointers and named.get("sfa_tensor") is None else result

    return call


@_bare_if_pointers_are_named
def grouped_gemm_wgrad_jax_sm100(
    a_tensor: Array,
    b_tensor: Array,
    offsets_tensor: Array,
    wgrad_ptrs: Array = None,
    wgrad_dtype: DType = cutlass.BFloat16,
    acc_dtype: DType = cutlass.Float32,
    mma_tiler_mn: Pair = (256, 256),
    cluster_shape_mn: Pair | None = None,
    accumulate_on_output: bool = False,
    input_order: WGradInputOrder | str = WGradInputOrder.Tensor2D,
    *,
    sfa_tensor: Array = None,
    sfb_tensor: Array = None,
    global_scale_a: Array = None,
    global_scale_b: Array = None,
    sf_vec_size: int = 32,
) -> TupleDict:
    """`grouped_gemm_wgrad_wrapper_sm100` with cuDNN frontend's JAX signature.

    With scales, or with `wgrad_ptrs` left out, it returns the wrapper's `TupleDict`. Otherwise it returns an array: the
    `(L, H, I)` gradient for `wgrad_ptrs=None`, or one to wait on after it has written through the pointers.
    """
    if sfa_tensor is None and sf_vec_size == MX_BLOCK:  # The default, which needs scales.
        return WGRAD.wrap(dict(locals(), sf_vec_size=None))
    return WGRAD.wrap(locals())
