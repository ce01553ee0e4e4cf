"""Evaluates a step on intervals: for each result, the least and the greatest value that a correct GPU could store.

A GPU differs from the host in how it sums a product, and in a few approximate instructions. Each such place widens
the interval by what the hardware explains, and the formula carries the interval on. Rounding keeps the order of
values, so both ends are stored as usual. Most results are then a single number, and the rest span a rounding boundary.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..backends.host import fused, operands
from ..backends.host.memory import Memory, Rows
from ..backends.host.operations import Operations
from ..formats.dtypes import F32, FP8
from ..formula.record import Sink
from ..program.steps import FusedStep, Operand

LAST_PLACE = 2.0**-23  # Of a float32, relative to its value, at most.
SMALLEST_NORMAL = 2.0**-126  # Approximate instructions flush what is smaller to zero.

# The errors of a product are given relative to `|sum| + norm`, where `norm` is the root of the sum of its squared
# terms. For terms of random sign, that is about the largest that the running sum gets.
_MMA_DEPTH = 8  # The fewest terms that a tensor core adds before it truncates the running sum.
_FEWEST_MMAS = 8  # Allowed for in any product, as each term is truncated too.
_MMA_ERROR = 2 * LAST_PLACE
# Hopper's FP8 MMA keeps 13 bits below the leading one, for 128 terms at a time. Its errors have a spread of about
# 3 * 2^-13, and this is ten times that.
_FP8_ERROR = 2.0**-8
_TF32_ERROR = 2.0**-8  # Each operand is cut to 10 bits, so a term loses up to 2^-9.
_TWO_PLANES_ERROR = 2.0**-13  # Each operand loses 2^-16, and so does the missing product of the two low planes.
_TWO_PLANES_PASSES = 3

# A sum along a row or column adds up to this many values in a tile, and then a partial sum for each 16.
_ADDITIONS_IN_TILE = 64
_VALUES_PER_PARTIAL = 16

# Instructions that are exact on a GPU, and whose result never falls when an input rises.
_MONOTONE = {
    *("constant", "scalar", "accumulator", "load", "live", "index_bit", "row_in_group", "column_phase"),
    *("add", "maximum", "minimum", "both", "round_to", "block_max", "swap", "unzip", "interleave"),
}


class Interval(NamedTuple):
    """The two ends of a range. Those of a condition say whether it holds for certain, and whether it may hold."""

    low: Any
    high: Any

    def widened(self, relative: Any, absolute: float = 0.0) -> "Interval":
        """Each end moves outwards by that share of its size. Infinite ends stay infinite."""
        smaller = np.float32(1 - relative)
        larger = np.float32(1 + relative)
        low = np.minimum(self.low * smaller, self.low * larger)
        high = np.maximum(self.high * smaller, self.high * larger)
        return Interval(low - np.float32(absolute), high + np.float32(absolute))


def _over_corners(function: np.ufunc, a: Interval, b: Interval) -> Interval:
    first, second, third, fourth = (function(x, y) for x in a for y in b)
    low = np.minimum(np.minimum(first, second), np.minimum(third, fourth))
    high = np.maximum(np.maximum(first, second), np.maximum(third, fourth))
    return Interval(low, high)


class IntervalOperations:
    """The formula vocabulary on intervals. `ends` holds the host's operations over the low and the high memory."""

    def __init__(self, ends: Interval, allowance: float) -> None:
        self._ends = ends
        self._last_place = allowance * LAST_PLACE

    def __getattr__(self, name: str) -> Callable[..., Interval]:
        if name not in _MONOTONE:
            raise AttributeError(f"the instruction {name!r} has no rule for intervals")

        def at_end(end: int, arguments: tuple[Any, ...]) -> Any:
            plain = [x[end] if isinstance(x, Interval) else x for x in arguments]
            return getattr(self._ends[end], name)(*plain)

        return lambda *arguments: Interval(at_end(0, arguments), at_end(1, arguments))

    def subtract(self, a: Interval, b: Interval) -> Interval:
        return Interval(a.low - b.high, a.high - b.low)

    def multiply(self, a: Interval, b: Interval) -> Interval:
        # A GPU may fuse it with an addition, and then does not round it.
        return _over_corners(np.multiply, a, b).widened(2 * self._last_place)

    def divide(self, a: Interval, b: Interval) -> Interval:
        low, high = _over_corners(np.divide, a, b).widened(2 * self._last_place)
        crosses_zero = (b.low < 0) & (b.high > 0)
        return Interval(np.where(crosses_zero, -np.inf, low), np.where(crosses_zero, np.inf, high))

    def reciprocal(self, x: Interval) -> Interval:
        one = np.float32(1)
        return self.divide(Interval(one, one), x).widened(2 * self._last_place, SMALLEST_NORMAL)

    def absolute(self, x: Interval) -> Interval:
        nearest_zero = np.maximum(np.maximum(x.low, -x.high), np.float32(0))
        return Interval(np.abs(nearest_zero), np.maximum(np.abs(x.low), np.abs(x.high)))

    def _exponential(self, name: str, x: Interval) -> Interval:
        """A GPU rounds the exponent once more to change its base, which costs a last place for each unit of it."""
        function = getattr(self._ends.low, name)
        relative = 2 * self._last_place * (self.absolute(x).high + 8)
        return Interval(function(x.low), function(x.high)).widened(relative, SMALLEST_NORMAL)

    def exp(self, x: Interval) -> Interval:
        return self._exponential("exp", x)

    def sigmoid(self, x: Interval) -> Interval:
        return self._exponential("sigmoid", x)

    def less(self, a: Interval, b: Interval) -> Interval:
        return Interval(a.high < b.low, a.low < b.high)

    def less_equal(self, a: Interval, b: Interval) -> Interval:
        return Interval(a.high <= b.low, a.low <= b.high)

    def where(self, condition: Interval, a: Interval, b: Interval) -> Interval:
        in_doubt = condition.low != condition.high
        low = np.where(in_doubt, np.minimum(a.low, b.low), np.where(condition.low, a.low, b.low))
        high = np.where(in_doubt, np.maximum(a.high, b.high), np.where(condition.low, a.high, b.high))
        return Interval(low, high)


def accumulation_error(step: FusedStep, depth: int) -> float:
    """What the least accurate mainloop may lose in this product, relative to `|sum| + norm`."""
    assert step.a
    summing = (depth / _MMA_DEPTH + _FEWEST_MMAS) * _MMA_ERROR
    if step.a.values.dtype == F32:
        return _TWO_PLANES_PASSES * summing + (_TF32_ERROR if step.tf32 else _TWO_PLANES_ERROR)
    if step.a.values.dtype in FP8 and not step.a.scales:
        return summing + _FP8_ERROR
    return summing


def _product(a: Interval, b: Interval, relative_error: float) -> Interval:
    """`a @ b.T`. An operand has a range if an earlier step may have rounded it either way."""
    a_middle = (a.low + a.high) / 2
    b_middle = (b.low + b.high) / 2
    middle = a_middle @ b_middle.T
    norm = np.sqrt(np.square(a_middle, dtype=F32) @ np.square(b_middle, dtype=F32).T)
    radius = relative_error * (np.abs(middle) + norm)
    if a.low is not a.high:
        radius += (a.high - a_middle) @ np.abs(b_middle).T
    if b.low is not b.high:
        radius += np.maximum(-a.low, a.high) @ (b.high - b_middle).T
    return Interval((middle - radius).astype(F32), (middle + radius).astype(F32))


def _operand(step: FusedStep, operand: Operand, other: Operand, memory: Memory, rows: Rows) -> np.ndarray:
    """What the product of one group's rows takes from `step.a` or `step.b`."""
    problem = step.problem
    if problem.kind == "ragged_depth":
        start, end = fused.group_spans(problem, memory, problem.depth)[rows.group]
        return operands.read_depths(operand, other, memory, start, end)
    if operand is step.a:
        return operands.read_rows(operand, other, memory, rows)
    return operands.read_group(operand, other, memory, rows.group)


def _accumulators(step: FusedStep, addresses: Interval, rows: Rows, allowance: float) -> Interval:
    """Their range over one group's rows. Both ends are None in a step without a product."""
    if not (step.a and step.b):
        return Interval(None, None)

    def read(operand: Operand, other: Operand) -> Interval:
        low = _operand(step, operand, other, Memory(addresses.low), rows)
        if addresses.low[operand.values.buffer] == addresses.high[operand.values.buffer]:
            return Interval(low, low)
        return Interval(low, _operand(step, operand, other, Memory(addresses.high), rows))

    a = read(step.a, step.b)
    b = read(step.b, step.a)
    return _product(a, b, allowance * accumulation_error(step, depth=a.low.shape[1]))


def _summing_error(sink: Sink, rows: int, columns: int) -> float:
    """Relative to the size of each value, since a GPU adds them in float32 and the host in float64."""
    count = columns if sink.kind == "row_sum" else rows
    return (_ADDITIONS_IN_TILE + count / _VALUES_PER_PARTIAL) * LAST_PLACE


def _store(operations: Operations, results: list[tuple[Sink, Any]]) -> None:
    column_sums: dict[Sink, np.ndarray] = {}
    for sink, values in results:
        live_rows = np.broadcast_to(values, operations.shape)[: operations.height]
        fused.deliver(sink, live_rows, operations, column_sums)
    fused.add_column_sums(operations, column_sums)


def run_step(step: FusedStep, addresses: Interval, scalars: Mapping[str, float], allowance: float) -> None:
    """Stores the low ends of a step's results in the buffers of `addresses.low`, and the high ends in the others.

    Every error that is allowed for is multiplied by `allowance`.
    """
    memories = Interval(Memory(addresses.low), Memory(addresses.high))
    for rows in fused.rows_of_groups(step.problem, memories.low):
        product = _accumulators(step, addresses, rows, allowance)
        low = Operations(step, memories.low, scalars, rows, product.low)
        high = Operations(step, memories.high, scalars, rows, product.high)
        results = []
        for sink, values in step.formula.evaluate(IntervalOperations(Interval(low, high), allowance)):
            if sink.kind in ("row_sum", "column_sum"):
                values = values.widened(allowance * _summing_error(sink, *low.shape))
            results.append((sink, values))
        _store(low, [(sink, values.low) for sink, values in results])
        _store(high, [(sink, values.high) for sink, values in results])
