"""cuDNN frontend's protocol for repeatable dsrelu sums: the kernel fills workspaces, and the caller reduces them.

Our sums always repeat, so each workspace simply holds the total in its first slot and zeros in the others.
"""

from .._typing import Array, Stream
from ..engine.operation import Operation
from ..formats.dtypes import BF16, F32, WIDE
from ..formats.layouts import COLUMNS, ROWS, Layout, ceil_div
from ..formula.values import row_in_group, where
from ..program.call import GROUPS, Call
from ..program.epilogue import Epilogue, zero
from ..program.steps import Problem, View
from .base import Pair
from .offsets import read_ends

_SLOT_ROWS = 128


def dprob_workspace_shape(
    valid_m: int, n: int, mma_tiler_mn: Pair = (256, 256), cluster_shape_mn: Pair | None = None
) -> tuple[int, int, int]:
    """The shape of the float32 workspace for `dprob`."""
    return valid_m, 1, 1


def dbias_workspace_shape(valid_m: int, n: int, mma_tiler_mn: Pair = (256, 256)) -> tuple[int, int, int]:
    """The shape of the bfloat16 workspace for `dbias`: a slot for each 128 rows."""
    return ceil_div(valid_m, _SLOT_ROWS), n, 1


def cleared_dprob_slot(e: Epilogue) -> View:
    """Zeroes the `dprob` workspace, and returns its first slot."""
    view = e.call.matrix("dprob_workspace_tensor", (F32,), (e.problem.rows, None, 1))
    e.call.output(view.buffer)
    zero(e.call, view)
    return View(view.buffer, F32, (e.problem.rows, 1, 1), (view.strides[0], 0, 0))


def dbias_totals(e: Epilogue) -> View:
    """A temporary for each expert's column sums, which `spread_dbias` reads."""
    groups = e.problem.groups
    width = e.problem.columns
    e.call.temporary("dbias_totals", F32, (groups, width), fill=0)
    return e.call.vector("dbias_totals", (F32,), (GROUPS, groups), (COLUMNS, width))


def _slots(call: Call, name: str, rows: int, width: int) -> View:
    view = call.matrix(name, (BF16,), dbias_workspace_shape(rows, width))
    return View(name, BF16, (rows, width, 1), view.strides, Layout((_SLOT_ROWS, 1)))


def spread_dbias(e: Epilogue) -> None:
    """Writes each expert's totals to its first slot of the workspace, and zeros to its others."""
    step = Epilogue(e.call, e.problem._replace(depth=0))
    totals = step.load(e.call.vector("dbias_totals", (F32,), (GROUPS, e.problem.groups), (COLUMNS, e.problem.columns)))
    rows, width, _ = e.shape()
    step.store(_slots(e.call, "dbias_workspace_tensor", rows, width), where(row_in_group() < 1.0, totals, 0.0))
    e.call.output("dbias_workspace_tensor")
    step.finish()


@Operation
def _reduce_dprob(call: Call) -> None:
    slots = call.matrix("dprob_workspace", (F32,), (None, None, 1))
    rows = slots.shape[0]
    call.allocate("dprob_tensor", F32, (rows, 1, 1), fill=0)
    step = Epilogue(call, Problem("dense", *slots.shape))
    step.add_row_sums(call.vector("dprob_tensor", (F32,), (ROWS, rows)), step.load(slots))
    call.output("dprob_tensor")
    step.finish()


@Operation
def _reduce_dbias(call: Call) -> None:
    count, width, _ = call.matrix("dbias_workspace", (BF16,), (None, None, 1)).shape
    rows = count * _SLOT_ROWS
    ends, groups = read_ends(call, "padded_offsets")
    call.allocate("dbias_tensor", BF16, (groups, width, 1), fill=0)
    step = Epilogue(call, Problem("ragged_rows", rows, width, groups, ends=ends))
    first_slot = where(row_in_group() < 1.0, step.load(_slots(call, "dbias_workspace", rows, width)), 0.0)
    step.add_column_sums(call.vector("dbias_tensor", WIDE, (GROUPS, groups), (COLUMNS, width)), first_slot)
    call.output("dbias_tensor")
    step.finish()


def reduce_dprob_workspace(dprob_workspace: Array, dprob_tensor: Array = None, current_stream: Stream = None) -> Array:
    """Adds the workspace's slots to `dprob_tensor`, or to zeros, and returns it."""
    arguments = {"dprob_workspace": dprob_workspace, "dprob_tensor": dprob_tensor}
    return _reduce_dprob(arguments, current_stream)["dprob_tensor"]


def reduce_dbias_workspace(
    dbias_workspace: Array,
    padded_offsets: Array,
    dbias_tensor: Array = None,
    mma_tiler_mn: Pair = (256, 256),
    current_stream: Stream = None,
) -> Array:
    """Adds each expert's slots of the workspace to `dbias_tensor`, or to zeros, and returns it."""
    arguments = {"dbias_workspace": dbias_workspace, "padded_offsets": padded_offsets, "dbias_tensor": dbias_tensor}
    return _reduce_dbias(arguments, current_stream)["dbias_tensor"]
