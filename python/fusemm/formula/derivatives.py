"""Differentiates a formula of elements, into another formula.

It works forwards, from the argument to the result. So a NaN in the branch that `where` does not choose stays there.
"""

from collections.abc import Callable
from functools import cache

from .values import Node, Operand, Value, as_value, where

Slope = Operand | None  # None is zero, and records nothing.


def derivative(result: Value, argument: Value) -> Value:
    """That of each element of `result` by the same element of `argument`."""

    @cache
    def slope_of(node: Node) -> Slope:
        if node is argument.parts[0]:
            return 1.0
        if node.known_slope:
            inner, outer_slope = node.known_slope
            return _times(slope_of(inner), Value(outer_slope))
        slopes = [slope_of(each) for each in node.inputs]
        if all(slope is None for slope in slopes):
            return None
        if node.op not in _RULES:
            raise TypeError(f"{node.op} has no derivative")
        return _RULES[node.op](Value(node), *map(Value, node.inputs), *slopes)

    return as_value(_or_zero(slope_of(result.parts[0])))


def _or_zero(slope: Slope) -> Operand:
    return 0.0 if slope is None else slope


def _times(slope: Slope, factor: Operand) -> Slope:
    return None if slope is None else slope * factor


def _sum(first: Slope, second: Slope) -> Slope:
    if first is None:
        return second
    return first if second is None else first + second


def _either(condition: Value, first: Slope, second: Slope) -> Slope:
    return where(condition, _or_zero(first), _or_zero(second))


def _flat(*anything: object) -> None:
    return None


# Each takes an instruction's result, its inputs, and their slopes. At a tie, `maximum` and `minimum` follow their first
# input, so that a clamp passes the gradient at its bounds, as torch's does.
_RULES: dict[str, Callable[..., Slope]] = {
    "add": lambda y, a, b, da, db: _sum(da, db),
    "subtract": lambda y, a, b, da, db: _sum(da, _times(db, -1.0)),
    "multiply": lambda y, a, b, da, db: _sum(_times(da, b), _times(db, a)),
    "divide": lambda y, a, b, da, db: _times(_sum(da, _times(db, -y)), 1.0 / b),
    "maximum": lambda y, a, b, da, db: _either(a >= b, da, db),
    "minimum": lambda y, a, b, da, db: _either(a <= b, da, db),
    "where": lambda y, condition, a, b, _, da, db: _either(condition, da, db),
    "absolute": lambda y, a, da: _either(a > 0.0, da, _either(a < 0.0, -da, None)),
    "exp": lambda y, a, da: da * y,
    "reciprocal": lambda y, a, da: -da * (y * y),
    "sigmoid": lambda y, a, da: da * (y - y * y),
    "round_to": lambda y, a, da: da,  # As for a cast in torch and JAX.
    "less": _flat,
    "less_equal": _flat,
    "both": _flat,
}
