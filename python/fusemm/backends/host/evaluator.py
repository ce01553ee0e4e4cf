"""Runs a program on host memory."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np

from ...formats import codec
from ...formats.dtypes import F32, F64, I32
from ...formula.record import Sink
from ...program.steps import BlockMax, Combine, Custom, Fill, FusedStep, Operand, Problem, Program, Route, View
from .memory import Memory, Rows
from .operations import Operations

_BLOCK_ROWS = 2048  # Bounds the temporaries.


def run(program: Program, addresses: Mapping[str, int], scalars: Mapping[str, float]) -> None:
    memory = Memory(addresses)
    _check_pointers(program, memory)
    with np.errstate(all="ignore"):
        for step in program.steps:
            if isinstance(step, Fill):
                _fill(step, memory)
            elif isinstance(step, Custom):
                _custom(step, memory, scalars)
            elif isinstance(step, BlockMax):
                _block_max(step, memory)
            elif isinstance(step, Route):
                _route(step, memory)
            elif isinstance(step, Combine):
                _combine_rows(step, memory)
            else:
                _tiles(step, memory, scalars)


def _check_pointers(program: Program, memory: Memory) -> None:
    for step in program.steps:
        if isinstance(step, FusedStep):
            for view in [*step.views.values(), *((step.b.values, step.b.scales) if step.b else ())]:
                if view and view.indirect:
                    addresses = memory.flat(view.buffer, "uint64", view.shape[2])
                    if (addresses == 0).any() or (addresses % 16).any():
                        raise ValueError(f"{view.buffer} must hold non-null, 16-byte-aligned addresses")


def _fill(step: Fill, memory: Memory) -> None:
    target = memory.flat(step.buffer, "uint8", step.count * step.unit_bytes)
    for byte, value in enumerate(step.word.to_bytes(4, "little")):
        target[byte::4] = value


def _custom(step: Custom, memory: Memory, scalars: Mapping[str, float]) -> None:
    assert step.host
    values = {name: scalars[name] if value is None else value for name, value in step.scalars.items()} | dict(
        step.others
    )
    for name, info in step.arrays.items():
        count = all(info.shape) * (
            1 + sum((n - 1) * stride for n, stride in zip(info.shape, info.strides, strict=True))
        )
        flat = memory.flat(name, info.dtype, count)
        values[name] = np.lib.stride_tricks.as_strided(flat, info.shape, [n * flat.itemsize for n in info.strides])
    step.host(*(values[parameter.name] for parameter in step.kernel.parameters))


def _whole(view: View) -> tuple[Rows, np.ndarray]:
    return Rows(0, view.shape[0], 0, 0, view.shape[0]), np.arange(view.shape[1])


def _block_max(step: BlockMax, memory: Memory) -> None:
    rows, columns = _whole(step.source)
    target_rows, target_columns = _whole(step.target)
    for group in range(step.source.shape[2]):
        largest = np.abs(memory.read(step.source, rows._replace(group=group), columns))
        if not largest.size:
            largest = np.zeros(step.target.shape[:2], F32)
        else:
            for axis, size in enumerate(step.block):
                largest = np.maximum.reduceat(largest, np.arange(0, largest.shape[axis], size), axis)
        memory.write(step.target, target_rows._replace(group=group), target_columns, largest)


def _route(step: Route, memory: Memory) -> None:
    ids = memory.codes(step.ids, *_whole(step.ids)).view(step.ids.dtype).ravel()
    local = (ids >= 0) & (ids < step.experts)
    order = np.argsort(np.where(local, ids, step.experts), kind="stable")
    memory.flat(step.ends, I32, step.experts)[:] = np.bincount(ids[local], minlength=step.experts).cumsum()
    memory.flat(step.sources, I32, len(ids))[:] = order // max(step.ids.shape[1], 1)
    memory.flat(step.sorted_weights, F32, len(ids))[:] = memory.read(step.weights, *_whole(step.weights)).ravel()[order]
    memory.flat(step.places, I32, len(ids))[:] = np.where(local, np.argsort(order), -1)


def _combine_rows(step: Combine, memory: Memory) -> None:
    source, total = memory.read(step.source, *_whole(step.source)), np.zeros(step.target.shape[:2], F32)
    for places in memory.flat(step.places, I32, len(total) * step.count).reshape(len(total), step.count).T:
        total[places >= 0] += source[places[places >= 0]]
    memory.write(step.target, *_whole(step.target), total)


def _spans(problem: Problem, memory: Memory, length: int) -> list[tuple[int, int]]:
    """Wrong offsets are clamped, as on the GPU."""
    assert problem.ends
    stored = memory.flat(problem.ends, I32, problem.groups + problem.has_start)
    return list(pairwise([0] * (not problem.has_start) + np.maximum.accumulate(np.clip(stored, 0, length)).tolist()))


def _groups(problem: Problem, memory: Memory) -> Iterator[Rows]:
    ragged = problem.kind == "ragged_rows"
    spans = _spans(problem, memory, problem.rows) if ragged else [(0, problem.rows)] * problem.groups
    return (Rows(start, end, group, start, end) for group, (start, end) in enumerate(spans) if end > start)


def _poison(view: View, rows: Rows) -> float:
    return 1.0 if rows.group_start % view.layout.group_multiple == 0 else np.nan


def _matrix(operand: Operand, memory: Memory, rows: Rows, transposed: bool = False) -> np.ndarray:
    """Those rows of an operand, or of its transpose, with their scales applied."""
    views = [view.transposed() if transposed else view for view in (operand.values, operand.scales) if view]
    columns = np.arange(views[0].shape[1])
    chosen: slice | np.ndarray = slice(None)
    if operand.gather:
        indices = memory.flat(operand.gather, I32, rows.stop)[rows.start :]
        rows, chosen = _whole(views[0])[0], indices
    matrix = codec.decode(memory.codes(views[0], rows, columns)[chosen], views[0].dtype).astype(F64)
    for scales in views[1:]:
        matrix *= memory.read(scales, rows, columns)[chosen] * _poison(scales, rows)
    return matrix


def _tiles(step: FusedStep, memory: Memory, scalars: Mapping[str, float]) -> None:
    problem = step.problem
    depths = _spans(problem, memory, problem.depth) if problem.kind == "ragged_depth" else []
    for whole in _groups(problem, memory):
        group, sums = whole.group, dict[Sink, np.ndarray]()
        if step.a and step.b and depths:
            span = Rows(*depths[group], 0, *depths[group])
            a, b = (_matrix(operand, memory, span, transposed=True).T for operand in (step.a, step.b))
        elif step.b:
            b = _matrix(step.b, memory, Rows(0, step.b.values.shape[0], group, 0, step.b.values.shape[0]))
        for start in range(whole.start, whole.stop, _BLOCK_ROWS):
            rows = whole._replace(start=start, stop=min(start + _BLOCK_ROWS, whole.stop))
            product = None
            if step.a:
                # In float64, so that BLAS's choice of kernel for this many rows does not show in the result.
                product = ((a[rows.start : rows.stop] if depths else _matrix(step.a, memory, rows)) @ b.T).astype(F32)
            operations = Operations(step, memory, scalars, rows, product)
            for sink, values in list(step.formula.evaluate(operations)):  # At once, as a store may overwrite an input.
                _deliver(sink, np.broadcast_to(values, operations.shape)[: operations.height], operations, sums)
        for sink, total in sums.items():
            view = step.views[sink.tensor]
            _combine(memory, view, Rows(0, 1, group, 0, 1), operations.columns(sink.part, view.shape[1]), total, np.add)


def _deliver(sink: Sink, values: np.ndarray, operations: Operations, sums: dict[Sink, np.ndarray]) -> None:
    memory, rows, view = operations.memory, operations.rows, operations.step.views[sink.tensor]
    if sink.kind == "row_sum":
        _combine(memory, view, rows, np.arange(1), values.sum(1, F64, keepdims=True), np.add)
    elif sink.kind == "max":
        _combine(memory, view, rows._replace(start=0, stop=1), np.array([sink.part.side]), values.max(), np.maximum)
    else:
        columns = operations.columns(sink.part, view.shape[1])
        if sink.kind == "store":
            memory.write(view, rows, columns, values[:, : len(columns)] * _poison(view, rows))
        else:
            sums[sink] = sums.get(sink, 0) + values[:, : len(columns)].sum(0, F64, keepdims=True)


def _combine(memory: Memory, view: View, rows: Rows, columns: np.ndarray, update: np.ndarray, how: np.ufunc) -> None:
    memory.write(view, rows, columns, how(memory.read(view, rows, columns), update))
