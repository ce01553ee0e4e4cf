"""What the backward fusions do with the gradient of a pre-activation."""

from ..formats.dtypes import BF16, F32, FP8, HALF, WIDE
from ..formats.layouts import COLUMNS
from ..formula.values import Value
from ..program.call import GROUPS, Call
from ..program.epilogue import Epilogue, is_wide
from ..program.steps import View
from .base import FusionAPI
from .products import Scaling, input_dtype
from .results import RESULT_SCALES, quantizes, reject_scaled_options, store_amax, store_both_ways, store_quantized

SAVED = (*WIDE, *FP8)  # What the forward pass may have stored as C.


class GradientAPI(FusionAPI):
    """The base of the classes to which cuDNN frontend's callers pass a `workspace`."""

    def scratch_workspace_bytes(self) -> int:
        """How large `execute`'s `workspace` must be. Scratch comes from the arrays' allocator, so it is never used."""
        self._ensure_support_checked()
        return 0


def dprob_view(e: Epilogue) -> View:
    """Declares the router weights' gradient, which row sums are added to."""
    rows = e.problem.rows
    e.call.allocate("dprob_tensor", F32, (rows,) if e.call.rank == 2 else (rows, 1, 1), fill=0)
    e.call.output("dprob_tensor")
    return e.row_view("dprob_tensor")


def add_bias_gradient(e: Epilogue, gradient: Value) -> None:
    """Adds each expert's column sums to `dbias_tensor`, if the call has or asks for one."""
    call = e.call
    groups = e.problem.groups
    _, width, _ = e.shape(is_wide(gradient))
    if call.flag("generate_dbias"):
        call.allocate("dbias_tensor", BF16, (groups, width, 1), fill=0)
    if call.has("dbias_tensor"):
        e.add_column_sums(call.vector("dbias_tensor", WIDE, (GROUPS, groups), (COLUMNS, width)), gradient)
        call.output("dbias_tensor")


def _allocate_unused_scales(e: Epilogue, scaling: Scaling, wide: bool) -> None:
    """Nothing is written to them, but callers expect these keys to hold arrays."""
    rows, width, _ = e.shape(wide)
    for name, shape in (("sfd_row_tensor", (rows, width, 1)), ("sfd_col_tensor", (width, rows, 1))):
        e.call.allocate_scales(name, scaling.allocated, shape, scaling.block)
        e.call.output(name)


def _wants_columns(call: Call) -> bool:
    """Whether a quantised D is stored along its columns too. A class is told not to by having only the rows' arrays."""
    if call.allocating:
        return call.choice("generate_d_col", (False, True), True)
    return call.has("d_col_tensor") or call.has("sfd_col_tensor") or not call.has("sfd_row_tensor")


def store_gradient(e: Epilogue, gradient: Value, scaling: Scaling | None, may_cast: bool = False) -> tuple[str, bool]:
    """Stores D and its maximum. Returns D's dtype, and whether it was quantised.

    Only with `may_cast` can a class that has FP8 inputs store an FP8 D without scales.
    """
    call = e.call
    call.choice("epilogue_op", (None, "none", "identity", "relu", "srelu"))
    if not scaling:
        reject_scaled_options(e)
    dtype = e.output_dtype("d_row_tensor", "d_dtype", SAVED if scaling else WIDE, BF16)
    both_ways = _wants_columns(call)
    scales = RESULT_SCALES if both_ways else ("sfd_row_tensor",)
    has_scales = quantizes(e, scales, in_wrapper=input_dtype(e) in FP8, drops_norm=True)
    quantized = has_scales and dtype in FP8
    if input_dtype(e) in FP8 and dtype in FP8 and not has_scales and not may_cast:
        call.fail("sfd_row_tensor", "is missing: sfd_row, sfd_col, and norm_const are required when A and D are FP8")
    if both_ways:
        store_both_ways(e, "d_row_tensor", dtype, gradient, scaling, quantized, has_d_col=bool(scaling))
    elif scaling and quantized:
        norm = e.single("norm_const_tensor")
        store_quantized(e, "d_row_tensor", "sfd_row_tensor", dtype, gradient, scaling, COLUMNS, norm)
    elif call.allocating:
        call.fail("generate_d_col", "can be False only when A and D are FP8")
    else:
        call.fail("sfd_col_tensor", "is required with sfd_row_tensor, unless D is FP8")
    if scaling and has_scales and not quantized and e.call.allocating:
        _allocate_unused_scales(e, scaling, is_wide(gradient))
    groups = e.problem.groups
    amax_shape = (groups, 2, 1) if is_wide(gradient) else (groups, 1)
    store_amax(e, gradient, amax_shape, in_wrapper=bool(scaling) and dtype in HALF)
    return dtype, quantized
