"""What the backward fusions do with the gradient of a pre-activation."""

from ..formats.dtypes import BF16, F32, FP8, HALF, WIDE
from ..formats.layouts import COLUMNS
from ..formula.values import Value
from ..program.call import GROUPS
from ..program.epilogue import Epilogue
from ..program.steps import View
from .products import Scaling, input_dtype
from .results import RESULT_SCALES, is_wide, quantizes, reject_scaled_options, store_amax, store_both_ways

SAVED = (*WIDE, *FP8)  # What the forward pass may have stored as C.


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


def store_gradient(e: Epilogue, gradient: Value, scaling: Scaling | None) -> tuple[str, bool]:
    """Stores D and its maximum. Returns D's dtype, and whether it was quantised."""
    e.call.choice("epilogue_op", (None, "none", "identity", "relu", "srelu"))
    if not scaling:
        reject_scaled_options(e)
    dtype = e.output_dtype("d_row_tensor", "d_dtype", SAVED if scaling else WIDE, BF16)
    has_scales = quantizes(e, RESULT_SCALES, in_wrapper=input_dtype(e) in FP8, drops_norm=True)
    quantized = has_scales and dtype in FP8
    store_both_ways(e, "d_row_tensor", dtype, gradient, scaling, quantized, has_d_col=bool(scaling))
    if scaling and has_scales and not quantized and e.call.allocating:
        _allocate_unused_scales(e, scaling, is_wide(gradient))
    groups = e.problem.groups
    amax_shape = (groups, 2, 1) if is_wide(gradient) else (groups, 1)
    store_amax(e, gradient, amax_shape, in_wrapper=bool(scaling) and dtype in HALF)
    return dtype, quantized
