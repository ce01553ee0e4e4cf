"""What the backward fusions do with the gradient of a pre-activation."""

from ..formats.dtypes import BF16, F32, FP8, HALF, WIDE
from ..formats.layouts import COLUMNS
from ..formula.values import Value
from ..program.call import GROUPS
from ..program.epilogue import Epilogue
from ..program.steps import View
from .products import Scaling, input_dtype
from .results import quantizes, reject_scaled_options, store_amax, store_both_ways

SAVED = (*WIDE, *FP8)  # What the forward pass may have stored as C.


def dprob_view(e: Epilogue) -> View:
    e.call.allocate("dprob_tensor", F32, (e.problem.rows, 1, 1)[: 1 if e.call.rank == 2 else 3], fill=0)
    e.call.output("dprob_tensor")
    return e.row_view("dprob_tensor")


def add_bias_gradient(e: Epilogue, y: Value, name: str = "dbias_tensor") -> None:
    call, groups, width = e.call, e.problem.groups, e.shape(len(y.parts) == 2)[1]
    if call.flag("generate_dbias"):
        call.allocate(name, BF16, (groups, width, 1), fill=0)
    if call.has(name):
        e.add_column_sums(call.vector(name, WIDE, (GROUPS, groups), (COLUMNS, width)), y)
        call.output(name)


def store_gradient(e: Epilogue, y: Value, scaling: Scaling | None) -> tuple[str, bool]:
    """Stores D and its maximum. Returns D's dtype, and whether it was quantised."""
    e.call.choice("epilogue_op", (None, "none", "identity", "relu", "srelu"))
    if not scaling:
        reject_scaled_options(e)
    dtype = e.output_dtype("d_row_tensor", "d_dtype", SAVED if scaling else WIDE, BF16)
    fp8_inputs = input_dtype(e) in FP8
    scaled = quantizes(e, ("sfd_row_tensor", "sfd_col_tensor"), fp8_inputs, drops_norm=True)
    mx = scaled and dtype in FP8
    store_both_ways(e, "d_row_tensor", dtype, y, scaling, mx, has_d_col=bool(scaling))
    if scaling and scaled and not mx and e.call.allocating:  # Callers expect these keys to hold arrays.
        rows, width, _ = e.shape(len(y.parts) == 2)
        for name, shape in (("sfd_row_tensor", (rows, width, 1)), ("sfd_col_tensor", (width, rows, 1))):
            e.call.allocate_scales(name, scaling.allocated, shape, scaling.block)
            e.call.output(name)
    store_amax(
        e, y, (e.problem.groups, 2, 1) if len(y.parts) == 2 else (e.problem.groups, 1), bool(scaling) and dtype in HALF
    )
    return dtype, mx
