"""Ties a formula to a call: what it loads, and where its results go."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, get_args

from .._typing import GateLayout
from ..formats.dtypes import F32, FP4, U8, WIDE, byte_size
from ..formats.layouts import COLUMNS, ROWS
from ..formula import values as ops
from ..formula.record import RUN, Formula, Pairing, Part
from ..formula.values import Node, Value
from .call import GROUPS, RUNTIME_FLOAT, Call
from .scaling import Placed, place_scales
from .steps import Fill, FusedStep, Operand, Problem, Triple, View

GATE_LAYOUTS: tuple[str, ...] = get_args(GateLayout)


class Epilogue:
    """Builds one step: a formula over `problem`, after the product `a @ b.T` if there is one.

    A tensor that holds gate and up is *wide*: it has twice the problem's columns, arranged as `gate_layout` says. With
    `wide_product`, so has the product.
    """

    def __init__(
        self,
        call: Call,
        problem: Problem,
        a: Operand | None = None,
        b: Operand | None = None,
        *,
        wide_product: bool = False,
        gate_layout: GateLayout = "blocks32",
    ) -> None:
        self.call = call
        self.problem = problem
        self.a = a
        self.b = b
        self._gate_layout = gate_layout
        self._wide_product = wide_product
        self._views: dict[View, str] = {}
        self._scalars: dict[str, float | None] = {}
        self._results: list[tuple[Any, str, Part, Node]] = []
        self._placed: tuple[Placed, Placed] | None = None
        if a and b:
            assert not b.second_half or (wide_product and gate_layout == "halves"), "two arrays are the two halves"
            self._placed = (place_scales(a, b), place_scales(b, a))

    # The product, and its pairs of columns.

    @property
    def acc(self) -> Value:
        """The product, with all of its operands' scales applied."""
        sides = range(2 if self._wide_product else 1)
        product = Value(*(Node("accumulator", (), side) for side in sides))
        if not self._placed:
            return product
        a, b = self._placed
        if b.operand.second_half:
            first, second = ops.unpair(product)
            product = ops.pair(
                self._times_columns(first, b.waiting), self._times_columns(second, b.waiting_in_second_half)
            )
        else:
            product = self._times_columns(product, b.waiting)
        for scale in a.waiting:
            product = product * self.load(scale)
        return product

    def _times_columns(self, product: Value, scales: Sequence[View]) -> Value:
        """The rows of `b`, which its scales run along, are the product's columns."""
        for scale in scales:
            rows, _, groups = scale.shape
            by_column = replace(scale, shape=(rows, 1, groups)).transposed()
            varies = by_column.strides[COLUMNS] != 0
            product = product * self.load(by_column, wide=varies and is_wide(product))
        return product

    def split(self, wide: Value) -> tuple[Value, Value]:
        """The first and second member of each pair of columns."""
        return ops.unpair(ops.unzip(wide) if self._gate_layout == "pairs" else wide)

    def join(self, first: Value, second: Value) -> Value:
        """The inverse of `split`."""
        wide = ops.pair(first, second)
        return ops.interleave(wide) if self._gate_layout == "pairs" else wide

    def shape(self, wide: bool = False) -> Triple:
        """Of a tensor as large as the problem. Groups of ragged rows share one matrix."""
        problem = self.problem
        columns = 2 * problem.columns if wide else problem.columns
        groups = 1 if problem.kind == "ragged_rows" else problem.groups
        return problem.rows, columns, groups

    def _parts(self, wide: bool) -> list[Part]:
        if not wide:
            return [Part()]
        if self._gate_layout == "blocks32" and self.problem.columns % RUN:
            self.call.fail("gate_layout", f"'blocks32' needs a multiple of 32 columns, got {self.problem.columns}")
        pairing: Pairing = "halves" if self._gate_layout == "halves" else "runs"
        return [Part(pairing, 0), Part(pairing, 1)]

    def _name(self, view: View) -> str:
        """By order of use, so that fusions which compute the same share a kernel."""
        return self._views.setdefault(view, f"t{len(self._views)}")

    # Inputs. Where a method takes a `default`, that stands for a missing argument; without one it is required.

    def load(self, view: View, wide: bool = False) -> Value:
        """The view's elements. It repeats along any axis whose stride is 0."""
        return Value(*(Node("load", (), (self._name(view), part)) for part in self._parts(wide)))

    def number(self, name: str, value: float) -> Value:
        """A constant that is passed to the kernel, so that other values need no compiling."""
        self._scalars[name] = float(value)
        return ops.leaf("scalar", name)

    def scalar(self, name: str, default: float, *, positive: bool = False) -> Value:
        """A Python number among the arguments."""
        value = self.call.get(name, default)
        if value is not RUNTIME_FLOAT and not isinstance(value, Real):
            self.call.fail(name, f"must be a Python number, got {value!r}")
        if positive and self.call.has(name):
            self.call.program.positive_scalars.append(name)
        self._scalars[name] = float(value) if isinstance(value, Real) else None
        return ops.leaf("scalar", name)

    def _vector(self, name: str, dtypes: Sequence[str], along: tuple[int, int], groups: int) -> View:
        if self.call.groups_first:
            return self.call.vector(name, dtypes, (GROUPS, groups), along)
        return self.call.vector(name, dtypes, along, (GROUPS, groups))

    def _is_defaulted(self, name: str, default: float | None) -> bool:
        return default is not None and not self.call.has(name)

    def row_view(self, name: str, dtypes: Sequence[str] = (F32,)) -> View:
        """An argument with one value per row."""
        rows, _, groups = self.shape()
        return self._vector(name, dtypes, (ROWS, rows), groups)

    def per_row(self, name: str, default: float | None = None) -> Any:
        """One float32 per row."""
        if self._is_defaulted(name, default):
            return default
        return self.load(self.row_view(name))

    def per_group(self, name: str, default: float | None = None) -> Any:
        """One float32 per expert or batch."""
        if self._is_defaulted(name, default):
            return default
        return self.load(self.call.vector(name, (F32,), (GROUPS, self.problem.groups)))

    def per_column(self, name: str, default: float | None = None) -> Any:
        """One value per column of the product and group, as a bias has."""
        if self._is_defaulted(name, default):
            return default
        _, columns, _ = self.shape(self._wide_product)
        return self.load(self._vector(name, WIDE, (COLUMNS, columns), self.problem.groups), self._wide_product)

    def single(self, name: str) -> Value:
        """One float32 on the device."""
        return self.load(self.call.vector(name, (F32,)))

    def tile(self, name: str, dtypes: Sequence[str], wide: bool = False) -> Value:
        """An argument as large as the problem."""
        return self.load(self.call.matrix(name, dtypes, self.shape(wide)), wide)

    def masked(self, value: Value) -> Value:
        """Zero outside the problem, for whatever combines neighbouring elements."""
        inside = Value(*(Node("live", (), part) for part in self._parts(is_wide(value))))
        return ops.where(inside, value, 0.0)

    # Results.

    def _emit(self, kind: str, view: View, value: Value) -> None:
        for part, node in zip(self._parts(is_wide(value)), value.parts, strict=True):
            self._results.append((kind, self._name(view), part, node))

    def store(self, view: View, value: Value) -> None:
        """Writes the value, rounded to the view's dtype."""
        self._emit("store", view, value)

    def add_row_sums(self, view: View, value: Value) -> None:
        """Adds the sum of each row to the view."""
        self._emit("row_sum", view, self.masked(value))

    def add_column_sums(self, view: View, value: Value) -> None:
        """Adds the sum of each column, over each group's rows, to the view."""
        self._emit("column_sum", view, self.masked(value))

    def raise_amax(self, view: View, value: Value) -> None:
        """Raises the view to each group's largest magnitude. The two sides of a wide value go to columns 0 and 1."""
        self._emit("max", view, self.masked(abs(value)))

    def output_dtype(self, name: str, option: str, allowed: Sequence[str], default: str) -> str:
        """A wrapper takes it from an option, and a class from the array itself."""
        if self.call.allocating:
            return self.call.dtype(option, allowed, default)
        dtype = self.call.array(name, [*allowed, U8] if FP4 in allowed else allowed).dtype
        return FP4 if dtype == U8 else dtype

    def output_view(self, name: str, dtype: str, wide: bool = False, major: str = "n") -> View:
        """A result as large as the problem."""
        self.call.allocate_matrix(name, dtype, self.shape(wide), major)
        view = self.call.matrix(name, [dtype], self.shape(wide))
        self.call.output(name)
        if self.call.functional:  # Callers cannot clear an immutable array themselves.
            self.clear_tail(view)
        return view

    def clear_tail(self, view: View, is_compact: bool = False) -> None:
        """Zeroes the rows past the last group of a row-major array that this call allocated, or knows `is_compact`."""
        problem = self.problem
        if problem.kind != "ragged_rows" or not (is_compact or view.buffer in self.call.program.allocations):
            return
        row_bytes = byte_size(view.dtype, view.shape[COLUMNS])
        ends = None if problem.has_start else problem.ends  # The rows before the first group need clearing too.
        self.call.program.steps.append(Fill(view.buffer, problem.rows, row_bytes, ends=ends, groups=problem.groups))

    def finish(self, *, tf32: bool = False, is_addend: bool = False) -> None:
        """Adds the step to the program. See `FusedStep` for the arguments."""
        step = FusedStep(
            self.problem,
            Formula.record(self._results),
            views={name: view for view, name in self._views.items()},
            scalars=self._scalars,
            pairing=self._parts(self._wide_product)[0].pairing,
            tf32=tf32,
            hints=self.call.hints,
            batch_invariant=self.call.program.batch_invariant,
            spares_memory=self.call.program.spares_memory,
            is_addend=is_addend,
        )
        if self._placed:
            a, b = self._placed
            step = replace(step, a=a.operand, b=b.operand)
        self.call.program.steps.append(step)


def is_wide(value: Value) -> bool:
    """Whether it holds gate and up."""
    return len(value.parts) == 2


def zero(call: Call, view: View) -> None:
    """Clears a view of any strides."""
    down, across, between = view.strides
    step = Epilogue(call, Problem("dense", *view.shape))
    step.store(replace(view, strides=(down or 1, across or 1, between)), ops.as_value(0.0))
    step.finish()
