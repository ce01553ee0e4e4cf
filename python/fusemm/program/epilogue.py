"""Ties a formula to a call: what it loads, and where its results go."""

from dataclasses import replace
from numbers import Real
from typing import Any, Literal

from ..formats.dtypes import F32, FP4, U8, WIDE, byte_size
from ..formats.layouts import COLUMNS, ROWS
from ..formula import values as ops
from ..formula.record import RUN, Formula, Pairing, Part
from ..formula.values import Node, Value
from .call import GROUPS, RUNTIME_FLOAT, Call
from .steps import Fill, FusedStep, Operand, Problem, Triple, View

GateLayout = Literal["halves", "pairs", "blocks32"]
GATE_LAYOUTS = ("halves", "pairs", "blocks32")


class Epilogue:
    """Builds one step. Tensors that hold gate and up are *wide*: twice the problem's columns, as `gate_layout` says."""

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
        self.call, self.problem, self.a, self.b = call, problem, a, b
        self._gate_layout, self._wide_product = gate_layout, wide_product
        self._views: dict[View, str] = {}
        self._scalars: dict[str, float | None] = {}
        self._results: list[tuple[Any, str, Part, Node]] = []

    @property
    def acc(self) -> Value:
        return Value(*(Node("accumulator", (), side) for side in range(1 + self._wide_product)))

    def split(self, wide: Value) -> tuple[Value, Value]:
        """The first and second member of each pair of columns."""
        return ops.unpair(ops.unzip(wide) if self._gate_layout == "pairs" else wide)

    def join(self, first: Value, second: Value) -> Value:
        wide = ops.pair(first, second)
        return ops.interleave(wide) if self._gate_layout == "pairs" else wide

    def _parts(self, wide: bool) -> list[Part]:
        if wide and self._gate_layout == "blocks32" and self.problem.columns % RUN:
            self.call.fail("gate_layout", f"'blocks32' needs a multiple of 32 columns, got {self.problem.columns}")
        pairing: Pairing = "halves" if self._gate_layout == "halves" else "runs"
        return [Part(pairing, 0), Part(pairing, 1)] if wide else [Part()]

    def _name(self, view: View) -> str:
        """By order of use, so that fusions which compute the same share a kernel."""
        return self._views.setdefault(view, f"t{len(self._views)}")

    def shape(self, wide: bool = False) -> Triple:
        problem = self.problem
        return problem.rows, problem.columns * (1 + wide), 1 if problem.kind == "ragged_rows" else problem.groups

    def load(self, view: View, wide: bool = False) -> Value:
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

    def row_view(self, name: str, dtypes: Any = (F32,)) -> View:
        rows, _, groups = self.shape()
        axes = [(ROWS, rows), (GROUPS, groups)]
        return self.call.vector(name, dtypes, *(axes[::-1] if self.call.groups_first else axes))

    def per_row(self, name: str, default: float | None = None) -> Any:
        """`default`, if there is one, stands for a missing argument. So it does below."""
        return self.load(self.row_view(name)) if default is None or self.call.has(name) else default

    def per_group(self, name: str, default: float | None = None) -> Any:
        if default is not None and not self.call.has(name):
            return default
        return self.load(self.call.vector(name, (F32,), (GROUPS, self.problem.groups)))

    def per_column(self, name: str, default: float | None = None) -> Any:
        """One value per column of the product and group, as a bias has."""
        if default is not None and not self.call.has(name):
            return default
        axes = [(COLUMNS, self.shape(self._wide_product)[1]), (GROUPS, self.problem.groups)]
        view = self.call.vector(name, WIDE, *(axes[::-1] if self.call.groups_first else axes))
        return self.load(view, self._wide_product)

    def single(self, name: str) -> Value:
        """One float32 on the device."""
        return self.load(self.call.vector(name, (F32,)))

    def tile(self, name: str, dtypes: Any, wide: bool = False) -> Value:
        return self.load(self.call.matrix(name, dtypes, self.shape(wide)), wide)

    def masked(self, value: Value) -> Value:
        """Zero outside the problem, for whatever combines neighbouring elements."""
        return ops.where(Value(*(Node("live", (), part) for part in self._parts(len(value.parts) == 2))), value, 0.0)

    def _emit(self, kind: str, view: View, value: Value) -> None:
        parts = self._parts(len(value.parts) == 2)
        self._results += [(kind, self._name(view), *entry) for entry in zip(parts, value.parts, strict=True)]

    def store(self, view: View, value: Value) -> None:
        self._emit("store", view, value)

    def add_row_sums(self, view: View, value: Value) -> None:
        self._emit("row_sum", view, self.masked(value))

    def add_column_sums(self, view: View, value: Value) -> None:
        self._emit("column_sum", view, self.masked(value))

    def raise_amax(self, view: View, value: Value) -> None:
        """The two sides of a wide value go to columns 0 and 1 of the view."""
        self._emit("max", view, self.masked(abs(value)))

    def output_dtype(self, name: str, option: str, allowed: Any, default: str) -> str:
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

    def clear_tail(self, view: View) -> None:
        """Zeroes the rows past the last group of a row-major array that this call allocated."""
        problem = self.problem
        if problem.kind == "ragged_rows" and view.buffer in self.call.program.allocations:
            row_bytes = byte_size(view.dtype, view.shape[1])
            ends = None if problem.has_start else problem.ends
            self.call.program.steps.append(Fill(view.buffer, problem.rows, row_bytes, 0, ends, problem.groups))

    def finish(self, *, tf32: bool = False) -> None:
        views = {name: view for view, name in self._views.items()}
        pairing = self._parts(self._wide_product)[0].pairing
        formula = Formula.record(self._results)
        step = FusedStep(self.problem, formula, views, self._scalars, self.a, self.b, pairing, tf32, self.call.hints)
        self.call.program.steps.append(step)


def zero(call: Call, view: View) -> None:
    """Clears a view of any strides."""
    step = Epilogue(call, Problem("dense", *view.shape))
    step.store(replace(view, strides=(view.strides[0] or 1, view.strides[1] or 1, view.strides[2])), ops.as_value(0.0))
    step.finish()
