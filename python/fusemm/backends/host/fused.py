"""Runs a `FusedStep`: group by group, a product if there is one and then the formula, on a block of rows at a time."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np

from ...formats.dtypes import F32, F64, I32
from ...formula.record import Sink
from ...program.steps import FusedStep, Problem, View
from . import operands
from .memory import Memory, Rows
from .operations import Operations

_BLOCK_ROWS = 2048  # Bounds the temporaries.


def run_fused(step: FusedStep, memory: Memory, scalars: Mapping[str, float]) -> None:
    """Evaluates the step, and writes its results."""
    problem = step.problem
    depths = group_spans(problem, memory, problem.depth) if problem.kind == "ragged_depth" else None
    for group_rows in rows_of_groups(problem, memory):
        group = group_rows.group
        product = _Product(step, memory, group, depths[group] if depths else None)
        column_sums: dict[Sink, np.ndarray] = {}
        for start in range(group_rows.start, group_rows.stop, _BLOCK_ROWS):
            rows = group_rows._replace(start=start, stop=min(start + _BLOCK_ROWS, group_rows.stop))
            operations = Operations(step, memory, scalars, rows, product.of(rows))
            results = list(step.formula.evaluate(operations))  # All first, as a store may overwrite an input.
            for sink, values in results:
                deliver(sink, np.broadcast_to(values, operations.shape)[: operations.height], operations, column_sums)
        add_column_sums(operations, column_sums)


class _Product:
    """One group's `a @ b.T`. What all of its rows need is read once."""

    def __init__(self, step: FusedStep, memory: Memory, group: int, depths: tuple[int, int] | None) -> None:
        self._step = step
        self._memory = memory
        self._whole_a: np.ndarray | None = None
        if step.a and step.b and depths:
            self._whole_a = operands.read_depths(step.a, step.b, memory, *depths)
            self._b = operands.read_depths(step.b, step.a, memory, *depths)
        elif step.a and step.b:
            self._b = operands.read_group(step.b, step.a, memory, group)

    def of(self, rows: Rows) -> np.ndarray | None:
        step = self._step
        if not (step.a and step.b):
            return None
        if self._whole_a is None:
            a = operands.read_rows(step.a, step.b, self._memory, rows)
        else:
            a = self._whole_a[rows.start : rows.stop]
        # In float64, so that BLAS's choice of kernel for this many rows does not show in the result.
        return (a @ self._b.T).astype(F32)


def group_spans(problem: Problem, memory: Memory, length: int) -> list[tuple[int, int]]:
    """Where each group starts and ends. Wrong offsets are clamped, as on the GPU."""
    assert problem.ends
    stored = memory.flat(problem.ends, I32, problem.groups + 1 if problem.has_start else problem.groups)
    bounds = np.maximum.accumulate(np.clip(stored, 0, length)).tolist()
    return list(pairwise(bounds if problem.has_start else [0, *bounds]))


def rows_of_groups(problem: Problem, memory: Memory) -> Iterator[Rows]:
    """The rows of each group that has any."""
    if problem.kind == "ragged_rows":
        spans = group_spans(problem, memory, problem.rows)
    else:
        spans = [(0, problem.rows)] * problem.groups
    for group, (start, end) in enumerate(spans):
        if end > start:
            yield Rows(start, end, group, start, end)


def deliver(sink: Sink, values: np.ndarray, operations: Operations, column_sums: dict[Sink, np.ndarray]) -> None:
    """Writes one result of a block of rows. Column sums are gathered in `column_sums` until the group ends."""
    memory = operations.memory
    rows = operations.rows
    view = operations.step.views[sink.tensor]
    if sink.kind == "row_sum":
        _update(memory, view, rows, np.array([0]), np.add, values.sum(1, F64, keepdims=True))
        return
    if sink.kind == "max":
        _update(memory, view, rows._replace(start=0, stop=1), np.array([sink.part.side]), np.maximum, values.max())
        return
    columns = operations.columns(sink.part, view.shape[1])
    values = values[:, : len(columns)]
    if sink.kind == "store":
        memory.write(view, rows, columns, values * operands.poison(view, rows))
    else:
        column_sums[sink] = column_sums.get(sink, 0) + values.sum(0, F64, keepdims=True)


def add_column_sums(operations: Operations, column_sums: dict[Sink, np.ndarray]) -> None:
    """Adds what `deliver` has gathered over a group to that group's vectors."""
    first_row = Rows(0, 1, operations.rows.group, group_start=0, group_end=1)
    for sink, total in column_sums.items():
        view = operations.step.views[sink.tensor]
        _update(operations.memory, view, first_row, operations.columns(sink.part, view.shape[1]), np.add, total)


def _update(memory: Memory, view: View, rows: Rows, columns: np.ndarray, combine: np.ufunc, new: np.ndarray) -> None:
    memory.write(view, rows, columns, combine(memory.read(view, rows, columns), new))
