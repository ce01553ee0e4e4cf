"""The second stage of sums across tiles. The epilogue writes partial sums, and these add them in a fixed order."""

from collections.abc import Callable
from dataclasses import dataclass

from cutlass import Int32, Int64

from ....formats.dtypes import BITS, F32
from ....formats.layouts import ceil_div
from ....formula.record import Sink
from ....program.steps import Problem, View
from ..core.arguments import Address, Size
from ..core.constants import STRIP
from ..core.launch import Launch
from ..core.scheduler import read_end
from ..isa import convert
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, as_float, loop, when
from .flat import Flat, blocks_for, global_thread

_IN_FLIGHT = 8  # Loads that each thread issues before it uses the first.


def _add_into(address: Scalar, total: Scalar, dtype: str) -> None:
    before = convert.decode(isa.load(address, BITS[dtype]), dtype)
    isa.store(address, convert.encode(before + total, dtype), BITS[dtype])


def _sum_in_order(first: Scalar, step: Scalar, count: Scalar) -> Scalar:
    """Of `count` float32 values `step` bytes apart."""
    total = Var(0.0)
    for start in loop(0, count, _IN_FLIGHT):
        words = [isa.load(first + Int64(start + i) * step, live=start + i < count) for i in range(_IN_FLIGHT)]
        for word in words:
            total.set(total.get() + as_float(word))
    return total.get()


@dataclass(frozen=True, kw_only=True)
class SumArgs:
    partials: Address
    target: Address
    ends: Address  # Only for ragged rows.
    partials_width: Size
    target_stride: Size  # Along its rows or its columns.
    partials_group_stride: Size = None
    rows: Size
    groups: Size
    target_group_stride: Size
    has_start: Size
    blocks: Size


@dataclass(frozen=True)
class SumRows(Flat):
    """Adds partials (groups, slots, rows) to one number per row and group."""

    dtype: str

    Args = SumArgs

    def run(self, args: SumArgs) -> None:
        isa.await_earlier_kernels()
        rows = args.rows
        slots = args.partials_width
        ragged = args.ends is not None
        group = global_thread() // rows
        row = global_thread() - group * rows
        end = Int64(read_end(args, Int32(args.groups) - 1, 0, Int32(rows))) if ragged else rows
        with when((row < end) & (group < (1 if ragged else args.groups))):
            total = _sum_in_order(args.partials + (group * slots * rows + row) * 4, rows * 4, Int32(slots))
            offset = row * args.target_stride + group * args.target_group_stride
            _add_into(args.target + offset * (BITS[self.dtype] // 8), total, self.dtype)


@dataclass(frozen=True)
class SumColumns(Flat):
    """Adds each group's rows of partials, one per strip, to one number per column and group."""

    dtype: str

    Args = SumArgs

    def run(self, args: SumArgs) -> None:
        isa.await_earlier_kernels()
        width = args.partials_width
        rows = Int32(args.rows)
        group = global_thread() // width
        column = global_thread() - group * width
        with when(group < args.groups):
            start = Int32(0)
            end = rows
            if args.ends is not None:
                start = read_end(args, Int32(group) - 1, 0, rows)
                end = read_end(args, Int32(group), start, rows)
            first = (Int64(start >> 4) + group) * width + group * args.partials_group_stride + column
            total = _sum_in_order(args.partials + first * 4, width * 4, (end - start + (STRIP - 1)) >> 4)
            offset = column * args.target_stride + group * args.target_group_stride
            _add_into(args.target + offset * (BITS[self.dtype] // 8), total, self.dtype)


def new_partials(sink: Sink, problem: Problem, total: View, slots: int, new_scratch: Callable[[str, int], str]) -> View:
    """Room for the partial sums of `total`. A row has one in each of `slots`, and a column one for each strip."""
    if sink.kind == "row_sum":
        shape = (problem.rows, slots)
        strides = (1, problem.rows)
    else:
        shape = (ceil_div(problem.rows, STRIP) + problem.groups, total.shape[1])
        strides = (total.shape[1], 1)
    size = shape[0] * shape[1]
    if problem.kind == "ragged_rows":
        return View(new_scratch(F32, size), F32, (*shape, 1), (*strides, 0))
    return View(new_scratch(F32, size * problem.groups), F32, (*shape, problem.groups), (*strides, size))


def launch_sum(sink: Sink, problem: Problem, partials: View, total: View) -> Launch:
    by_row = sink.kind == "row_sum"
    threads = problem.rows * partials.shape[2] if by_row else total.shape[1] * problem.groups
    args = SumArgs(
        partials=partials.buffer,
        target=total.buffer,
        ends=problem.ends if problem.kind == "ragged_rows" else None,
        partials_width=partials.shape[1],
        target_stride=total.strides[0] if by_row else total.strides[1],
        partials_group_stride=None if by_row else partials.strides[2],
        rows=problem.rows,
        groups=problem.groups,
        target_group_stride=total.strides[2],
        has_start=problem.has_start,
        blocks=blocks_for(threads),
    )
    return Launch(SumRows(total.dtype) if by_row else SumColumns(total.dtype), args, {total.buffer})
