"""Two of the layers' steps as operations of their own, for tokens that travel between devices."""

from ..engine.operation import Operation
from ..formats.dtypes import E4M3, F32, I32, WIDE
from ..formats.layouts import FP8_BLOCK, Layout, ceil_div, round_up
from ..program.call import Call
from ..program.steps import Combine, QuantizeRows, View
from ..tensor_adapter.protocol import ALIGNMENT


def _matrix(call: Call, name: str, dtypes: tuple[str, ...]) -> View:
    info = call.compact(name, dtypes)
    rows, columns = info.shape
    return View(name, info.dtype, (rows, columns, 1), (columns, 1, 0), aligned=info.aligned)


def _result(call: Call, name: str, dtype: str, shape: tuple[int, int]) -> View:
    call.allocate(name, dtype, shape)
    call.output(name)
    return _matrix(call, name, (dtype,))


def _sum_rows(call: Call) -> None:
    """Row i of "sums" is the sum of the "rows" that `places[i]` lists, in that order. -1 adds nothing."""
    rows = _matrix(call, "rows", WIDE)
    if not rows.aligned:
        call.fail("rows", f"must start on a {ALIGNMENT}-byte boundary")
    sums, count = call.compact("places", (I32,)).shape
    call.program.steps.append(Combine(rows, "places", count, _result(call, "sums", rows.dtype, (sums, rows.shape[1]))))


def _quantize_rows(call: Call) -> None:
    """Rounds "rows" as `precision="fp8"` does. The rows of "values" are padded, with anything."""
    source = _matrix(call, "rows", WIDE)
    rows, depth, _ = source.shape
    row_stride = round_up(depth, ALIGNMENT)
    blocks = ceil_div(depth, FP8_BLOCK)
    _result(call, "values", E4M3, (rows, row_stride))
    _result(call, "scales", F32, (rows, blocks))
    values = View("values", E4M3, source.shape, (row_stride, 1, 0))
    scales = View("scales", F32, source.shape, (blocks, 1, 0), Layout((1, FP8_BLOCK)))
    call.program.steps.append(QuantizeRows(source, values, scales))


SUM_ROWS = Operation(_sum_rows)
QUANTIZE_ROWS = Operation(_quantize_rows)
