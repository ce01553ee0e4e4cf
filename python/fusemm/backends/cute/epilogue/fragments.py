"""The formula vocabulary on registers.

A fragment is one thread's share of a warp's 16 rows by 32 columns, in the order that tensor cores deliver it: rows
`lane / 4` and 8 further down, and in each eight columns the two from `2 * (lane % 4)`. It is a 2 x 8 NumPy array of DSL
numbers; an axis along which the value does not vary has length 1.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from cutlass import Boolean, Float32, Int32

from ....formats.layouts import ROWS
from ....formula.record import RUN
from ..core.constants import STRIP
from ..isa import convert
from ..isa import instructions as isa
from ..isa.dsl import Scalar, as_bits, as_float, instruction, select
from .plan import EXCHANGE_BYTES

Fragment = Any
SHAPE = (2, 8)
CELLS = 16  # Accumulator registers in a fragment.
ROW_STEPS = (0, 8)
COLUMN_STEPS = tuple(8 * (index // 2) + index % 2 for index in range(8))


def build(shape: Sequence[int], element: Callable[[int, int], Scalar]) -> Fragment:
    fragment = np.empty(shape, object)
    for row, column in np.ndindex(*shape):
        fragment[row, column] = element(row, column)
    return fragment


def uniform(value: Scalar) -> Fragment:
    """Of a value on which all lanes agree."""
    return build((1, 1), lambda row, column: value)


def full(fragment: Fragment) -> Fragment:
    return np.broadcast_to(fragment, SHAPE)


def from_accumulator(values: Sequence[Scalar]) -> Fragment:
    return build(SHAPE, lambda row, column: values[4 * (column // 2) + 2 * row + column % 2])


def from_lanes(value: Scalar) -> Fragment:
    """Of a row of which each lane holds one column."""
    return build((1, 8), lambda row, column: isa.shuffle(value, lane_column() + COLUMN_STEPS[column]))


def lane_row() -> Scalar:
    return isa.lane_index() >> 2


def lane_column() -> Scalar:
    return (isa.lane_index() & 3) * 2


@dataclass(frozen=True)
class PerBlock:
    """A fragment that is constant over blocks of `size` along `axis`, held as one block for each lane.

    Work on a block's scale is then done by one of the lanes that hold the block, and not by all of them.
    """

    value: Scalar
    axis: int
    size: int

    @property
    def block(self) -> tuple[int, int]:
        return (self.size, 1) if self.axis == ROWS else (1, self.size)

    @property
    def corner(self) -> tuple[Scalar, Scalar]:
        """The row and column in the subtile of an element of this lane's block."""
        lane = isa.lane_index()
        if self.axis == ROWS:
            return Int32(0), lane_column() + (lane_row() >> 1) * 8 + (lane_row() & 1)
        return lane_row() + (lane & 1) * 8, (lane & 2) * 8

    def _from_lane(self, lane: Scalar) -> Scalar:
        found = isa.shuffle(self.value, lane)
        return found != 0 if isinstance(self.value, Boolean) else found

    @cached_property
    def _fragment(self) -> Fragment:
        lane = isa.lane_index()
        if self.axis == ROWS:
            return build((1, 8), lambda row, column: self._from_lane((lane & 3) | column << 2))
        blocks = build((2, RUN // self.size), lambda row, half: self._from_lane((lane & 28) | half << 1 | row))
        return np.repeat(blocks, self.size // 4, axis=1)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Fragment:
        return self._fragment


def each(function: Callable[..., Scalar], *fragments: Fragment) -> Fragment:
    """Applies `function` once to each distinct combination of registers."""
    varying = [x for x in fragments if isinstance(x, PerBlock) or x.shape != (1, 1)]
    if all(isinstance(x, PerBlock) for x in varying) and len({x.block for x in varying}) == 1:
        values = (x.value if isinstance(x, PerBlock) else x[0, 0] for x in fragments)
        return replace(varying[0], value=function(*values))
    arrays = np.broadcast_arrays(*fragments)
    results: dict[tuple[int, ...], Scalar] = {}

    def element(row: int, column: int) -> Scalar:
        operands = [array[row, column] for array in arrays]
        key = tuple(map(id, operands))
        if key not in results:
            results[key] = function(*operands)
        return results[key]

    return build(arrays[0].shape, element)


_exp2 = instruction("ex2.approx.ftz.f32", Float32)
_reciprocal = instruction("rcp.approx.ftz.f32", Float32)


def _elementwise(function: Callable[..., Scalar]) -> Any:
    return staticmethod(lambda *fragments: each(function, *fragments))


def across_lanes(values: Sequence[Scalar], combine: Callable[[Scalar, Scalar], Scalar], axis: int) -> Scalar:
    """Combines each value over the lanes that hold other rows, or other columns. Each lane keeps one result."""
    for distance in (4, 8, 16) if axis == ROWS else (1, 2):
        upper = (isa.lane_index() & distance) != 0
        pairs = zip(values[::2], values[1::2], strict=False)
        traded = [(select(upper, b, a), select(upper, a, b)) for a, b in pairs] or [(values[0], values[0])]
        values = [combine(kept, isa.shuffle(given, distance, "bfly")) for kept, given in traded]
    return values[0]


def reduce_blocks(x: Fragment, combine: Callable[[Scalar, Scalar], Scalar], axis: int, size: int) -> PerBlock:
    """Over as much of each block as lies in the subtile."""
    x = full(x)
    held = size // 4
    if axis == ROWS:
        parts = [combine(*x[:, column]) for column in range(8)]
    else:
        parts = [fold(x[row, first:][:held], combine) for first in range(0, 8, held) for row in range(2)]
    return PerBlock(across_lanes(parts, combine, axis), axis, size)


def fold(values: Sequence[Scalar], combine: Callable[[Scalar, Scalar], Scalar]) -> Scalar:
    """As a tree, which is shallower than a chain."""
    half = len(values) // 2
    return combine(fold(values[:half], combine), fold(values[half:], combine)) if half else values[0]


class Arithmetic:
    """The instructions of a formula that need no memory and no position but the lane's."""

    add = _elementwise(operator.add)
    subtract = _elementwise(operator.sub)
    multiply = _elementwise(operator.mul)
    divide = _elementwise(operator.truediv)
    less = _elementwise(operator.lt)
    less_equal = _elementwise(operator.le)
    both = _elementwise(operator.and_)
    maximum = _elementwise(convert.larger)
    minimum = _elementwise(convert.smaller)
    absolute = _elementwise(convert.absolute)
    where = _elementwise(select)
    reciprocal = _elementwise(_reciprocal)
    exp = _elementwise(lambda x: _exp2(x * math.log2(math.e)))
    sigmoid = _elementwise(lambda x: _reciprocal(_exp2(x * -math.log2(math.e)) + 1.0))

    def __init__(self, exchange: Scalar, warp: Scalar) -> None:
        self._exchange = exchange
        self._warp = warp

    def constant(self, value: float) -> Fragment:
        # CuTeDSL would fold `0 * -1` in Python, and its cache of constants takes -0.0 for 0.0.
        return uniform(Float32(value) if value else as_float(0))

    def round_to(self, x: Fragment, dtype: str) -> Fragment:
        return each(lambda value: convert.decode(convert.encode(value, dtype), dtype), x)

    def index_bit(self, detail: tuple[int, int]) -> Fragment:
        axis, bit = detail
        steps, lane = (ROW_STEPS, lane_row()) if axis == ROWS else (COLUMN_STEPS, lane_column())
        in_lane = bit < 8 and (axis == ROWS or bit > 1)
        shape = (2, 1) if axis == ROWS else (1, 8)
        of_lane = (lane & bit) != 0
        return build(shape, lambda r, c: of_lane if in_lane else bool(steps[r + c] & bit))

    def swap(self, x: Fragment, detail: tuple[int, int]) -> Fragment:
        axis, distance = detail
        if axis == ROWS:
            lanes = (distance & 7) << 2
            flip = (distance >> 3, 0)
        else:
            lanes = (distance & 6) >> 1
            flip = (0, (distance & 1) | (distance & 8) >> 2)
        moved = build(SHAPE, lambda row, column: full(x)[row ^ flip[0], column ^ flip[1]])
        return each(lambda value: isa.shuffle(value, lanes, "bfly"), moved) if lanes else moved

    def block_max(self, x: Fragment, detail: tuple[int, int]) -> Fragment:
        found = reduce_blocks(x, convert.larger, *detail)
        if found.block[ROWS] <= STRIP:
            return found
        return replace(found, value=convert.larger(found.value, self._from_other_warp(found.value)))

    def _from_other_warp(self, value: Scalar) -> Scalar:
        place = self._exchange + isa.lane_index() * 4
        isa.store_shared(place + self._warp * EXCHANGE_BYTES, [as_bits(value)])
        isa.sync_warpgroup(self._warp)
        (word,) = isa.load_shared(place + (self._warp ^ 1) * EXCHANGE_BYTES)
        isa.sync_warpgroup(self._warp)
        return as_float(word)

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
        a = held[row, 2 * pair]
        b = held[row, 2 * pair + 1]
        first = isa.shuffle(select(swap_before, b, a), source)
        second = isa.shuffle(select(swap_before, a, b), source ^ second_source)
        result[row, 2 * pair] = select(swap_after, second, first)
        result[row, 2 * pair + 1] = select(swap_after, first, second)
    return result
