"""Symbolic float32 values. A formula is ordinary Python over these; running it records what it computes."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    inputs: tuple[Node, ...] = ()
    detail: Hashable = None


class Value:
    """One number per row and column of the problem, or two for a tensor twice as wide, such as gate and up.

    Arithmetic acts on each part, and a value of one part combines with both parts of a wide one.
    """

    def __init__(self, *parts: Node) -> None:
        self.parts = parts

    def __add__(self, other: Operand) -> Value:
        return self if _is(other, 0) else apply("add", self, other)

    def __mul__(self, other: Operand) -> Value:
        return self if _is(other, 1) else apply("multiply", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Operand) -> Value:
        return apply("subtract", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return apply("subtract", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return apply("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply("divide", other, self)

    def __neg__(self) -> Value:
        return self * -1.0

    def __abs__(self) -> Value:
        return apply("absolute", self)

    def __lt__(self, other: Operand) -> Value:
        return apply("less", self, other)

    def __le__(self, other: Operand) -> Value:
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> Value:
        return apply("less_equal", other, self)

    def __and__(self, other: Value) -> Value:
        return apply("both", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a tensor's values; use where(condition, a, b)")


Operand = Value | float


def _is(operand: Operand, number: float) -> bool:
    return not isinstance(operand, Value) and operand == number


def leaf(op: str, detail: Hashable = None) -> Value:
    return Value(Node(op, (), detail))


def as_value(operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else leaf("constant", float(operand))


def apply(op: str, *operands: Operand, detail: Any = None) -> Value:
    values = [as_value(operand) for operand in operands]
    count = max(len(value.parts) for value in values)
    return Value(*(Node(op, tuple(v.parts[part % len(v.parts)] for v in values), detail) for part in range(count)))


def maximum(a: Operand, b: Operand) -> Value:
    """NaN if either is NaN, as is `minimum`."""
    return apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    return apply("minimum", a, b)


def clamp(x: Operand, low: Operand, high: Operand) -> Value:
    return maximum(minimum(x, high), low)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return apply("where", condition, a, b)


def exp(x: Value) -> Value:
    return apply("exp", x)


def reciprocal(x: Operand) -> Value:
    """Within two units in the last place; `1 / x` is exact and slower."""
    return apply("reciprocal", x)


def sigmoid(x: Value) -> Value:
    return apply("sigmoid", x)


def tanh(x: Value) -> Value:
    return 2.0 * sigmoid(2.0 * x) - 1.0


def round_to(x: Value, dtype: str) -> Value:
    """What storing `x` as `dtype` and reading it back gives."""
    return apply("round_to", x, detail=dtype)


def block_max(x: Value, axis: int, size: int) -> Value:
    """The maximum over each run of 16 or 32 rows or columns. Rows count from the start of their group."""
    return apply("block_max", x, detail=(axis, size))


def swap(x: Value, axis: int, distance: int) -> Value:
    """The value at index `i ^ distance` along `axis`, for a distance below 16."""
    return apply("swap", x, detail=(axis, distance)) if distance else x


def index_bit(axis: int, bit: int) -> Value:
    """Whether the index along `axis` has this bit (1, 2, 4 or 8) set."""
    return leaf("index_bit", (axis, bit))


def row_in_group() -> Value:
    return leaf("row_in_group")


def column_phase(period: int) -> Value:
    """The number of this column's run of 32, modulo `period`."""
    return leaf("column_phase", period)


def unzip(x: Value) -> Value:
    """Regroups a wide value from (first 32, last 32) of each 64 columns to (even, odd)."""
    return Value(*(Node("unzip", x.parts, part) for part in range(2)))


def interleave(x: Value) -> Value:
    """The inverse of `unzip`."""
    return Value(*(Node("interleave", x.parts, part) for part in range(2)))


def pair(first: Value, second: Value) -> Value:
    return Value(*first.parts, *second.parts)


def unpair(x: Value) -> tuple[Value, Value]:
    first, second = x.parts
    return Value(first), Value(second)
