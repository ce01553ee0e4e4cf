"""The formula vocabulary on registers.

A fragment is one thread's share of a warp's 16 rows by 32 columns, in the order that tensor cores deliver it: rows
`lane / 4` and 8 further down, and in each eight columns the two from `2 * (lane % 4)`. It is a 2 x 8 NumPy array of DSL
numbers; an axis along which the value does not vary has length 1.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cutlass import Float32

from ...formats.layouts import COLUMNS, ROWS
from . import convert
from . import instructions as isa
from .dsl import Scalar, as_bits, as_float, instruction, select
from .plan import STRIP

Fragment = Any
SHAPE = (2, 8)
ROW_STEPS = (0, 8)
COLUMN_STEPS = tuple(8 * (index // 2) + index % 2 for index in range(8))


def build(shape: Sequence[int], element: Callable[[int, int], Scalar]) -> Fragment:
    fragment = np.empty(shape, object)
    for row, column in np.ndindex(*shape):
        fragment[row, column] = element(row, column)
    return fragment


def uniform(value: Scalar) -> Fragment:
    return build((1, 1), lambda row, column: value)


def full(fragment: Fragment) -> Fragment:
    return np.broadcast_to(fragment, SHAPE)


def from_accumulator(values: Sequence[Scalar]) -> Fragment:
    return build(SHAPE, lambda row, column: values[4 * (column // 2) + 2 * row + column % 2])


def lane_row() -> Scalar:
    return isa.lane_index() >> 2


def lane_column() -> Scalar:
    return (isa.lane_index() & 3) * 2


def each(function: Callable[..., Scalar], *fragments: Fragment) -> Fragment:
    """Applies `function` once to each distinct combination of registers."""
    arrays = np.broadcast_arrays(*fragments)
    results: dict[tuple[int, ...], Scalar] = {}

    def element(row: int, column: int) -> Scalar:
        operands = [array[row, column] for array in arrays]
        key = tuple(map(id, operands))
        if key not in results:
            results[key] = function(*operands)
        return results[key]

    return build(arrays[0].shape, element)


larger, _smaller = instruction("max.NaN.f32", Float32), instruction("min.NaN.f32", Float32)
_exp2, _reciprocal = instruction("ex2.approx.ftz.f32", Float32), instruction("rcp.approx.ftz.f32", Float32)


def _elementwise(function: Callable[..., Scalar]) -> Any:
    return staticmethod(lambda *fragments: each(function, *fragments))


def across_lanes(value: Scalar, combine: Callable[[Scalar, Scalar], Scalar], axis: int) -> Scalar:
    """Combines the lanes that hold other rows, or other columns; each of them gets the result."""
    for distance in (4, 8, 16) if axis == ROWS else (1, 2):
        value = combine(value, isa.shuffle(value, distance, "bfly"))
    return value


def fold(values: Sequence[Scalar], combine: Callable[[Scalar, Scalar], Scalar]) -> Scalar:
    """As a tree, which is shallower than a chain."""
    half = len(values) // 2
    return combine(fold(values[:half], combine), fold(values[half:], combine)) if half else values[0]


class Arithmetic:
    """The instructions of a formula that need no memory and no position but the lane's."""

    add, subtract = _elementwise(operator.add), _elementwise(operator.sub)
    multiply, divide = _elementwise(operator.mul), _elementwise(operator.truediv)
    less, less_equal, both = _elementwise(operator.lt), _elementwise(operator.le), _elementwise(operator.and_)
    maximum, minimum, absolute = _elementwise(larger), _elementwise(_smaller), _elementwise(convert.absolute)
    where, reciprocal = _elementwise(select), _elementwise(_reciprocal)
    exp = _elementwise(lambda x: _exp2(x * math.log2(math.e)))
    sigmoid = _elementwise(lambda x: _reciprocal(_exp2(x * -math.log2(math.e)) + 1.0))

    def __init__(self, exchange: Scalar, warp: Scalar) -> None:
        self._exchange, self._warp = exchange, warp

    def constant(self, value: float) -> Fragment:
        return uniform(Float32(value))

    def round_to(self, x: Fragment, dtype: str) -> Fragment:
        return each(lambda value: convert.decode(convert.encode(value, dtype), dtype), x)

    def index_bit(self, detail: tuple[int, int]) -> Fragment:
        axis, bit = detail
        steps, lane = (ROW_STEPS, lane_row()) if axis == ROWS else (COLUMN_STEPS, lane_column())
        in_lane = bit < 8 and (axis == ROWS or bit > 1)
        shape = (2, 1) if axis == ROWS else (1, 8)
        return uniform((lane & bit) != 0) if in_lane else build(shape, lambda r, c: bool(steps[r + c] & bit))

    def swap(self, x: Fragment, detail: tuple[int, int]) -> Fragment:
        axis, distance = detail
        if axis == ROWS:
            lanes, flip = (distance & 7) << 2, (distance >> 3, 0)
        else:
            lanes, flip = (distance & 6) >> 1, (0, (distance & 1) | (distance & 8) >> 2)
        moved = build(SHAPE, lambda row, column: full(x)[row ^ flip[0], column ^ flip[1]])
        return each(lambda value: isa.shuffle(value, lanes, "bfly"), moved) if lanes else moved

    def block_max(self, x: Fragment, detail: tuple[int, int]) -> Fragment:
        (axis, size), x = detail, full(x)
        if axis == COLUMNS:
            held = size // 4
            blocks = build((2, 8 // held), lambda row, block: fold(x[row, block * held :][:held], larger))
            return np.repeat(each(lambda value: across_lanes(value, larger, axis), blocks), held, axis=1)
        strip = build((1, 8), lambda row, column: across_lanes(larger(*x[:, column]), larger, axis))
        return strip if size == STRIP else each(larger, strip, self._from_other_warp(strip))

    def _from_other_warp(self, line: Fragment) -> Fragment:
        def place(warp: Scalar) -> Scalar:
            return self._exchange + warp * 128 + (isa.lane_index() & 3) * 32

        words = []
        for half in range(2):
            isa.store_shared(place(self._warp) + 16 * half, [as_bits(value) for value in line[0, 4 * half :][:4]])
        isa.sync_warpgroup(self._warp)
        for half in range(2):
            words += isa.load_shared(place(self._warp ^ 1) + 16 * half, count=4)
        isa.sync_warpgroup(self._warp)
        return build((1, 8), lambda row, column: as_float(words[column]))

    def unzip(self, first: Fragment, last: Fragment, side: int) -> Fragment:
        held = np.concatenate([full(first), full(last)], axis=1)[:, side::2]
        odd, upper = ((isa.lane_index() & bit) != 0 for bit in (1, 2))
        return _trade(held, swap_before=odd, swap_after=upper, second_source=1)

    def interleave(self, even: Fragment, odd: Fragment, half: int) -> Fragment:
        odd_lane, upper = ((isa.lane_index() & bit) != 0 for bit in (1, 2))
        sides = [_trade(full(x)[:, 4 * half :][:, :4], upper, odd_lane, second_source=2) for x in (even, odd)]
        return build(SHAPE, lambda row, column: sides[column % 2][row, column // 2])


def _trade(held: Fragment, swap_before: Scalar, swap_after: Scalar, second_source: int) -> Fragment:
    """Turns each pair of registers from columns (q, q + 4) of lane q into (2q, 2q + 1), or back, in two shuffles."""
    lane = isa.lane_index()
    source = (lane & 28) | ((lane & 2) >> 1) | ((lane & 1) << 1)
    result = np.empty(held.shape, object)
    for row, pair in np.ndindex(2, held.shape[1] // 2):
        a, b = held[row, 2 * pair], held[row, 2 * pair + 1]
        first = isa.shuffle(select(swap_before, b, a), source)
        second = isa.shuffle(select(swap_before, a, b), source ^ second_source)
        result[row, 2 * pair], result[row, 2 * pair + 1] = (
            select(swap_after, second, first),
            select(swap_after, first, second),
        )
    return result
