"""The nodes that a coordinate touches along one axis, and their weights.

`xp` supplies the few operations that differ between a GPU thread, which has one point, and NumPy, which has them all.
"""

from fractions import Fraction
from functools import cache
from math import comb, factorial, perm
from typing import Any, NamedTuple

ZERO, REPLICATE, DCT1, DCT2, DST1, DST2, DFT, NO_CHECK = range(8)
_MARGIN = 0.05
_FARTHEST = 2.0**30  # Coordinates are clamped here, so that node numbers fit 32 bits.


class Options(NamedTuple):
    spline: int
    bound: int
    extrapolate: int
    abs: bool
    dims: int


class Node(NamedTuple):
    place: Any  # Always inside the axis.
    live: Any = None  # False where the boundary's sign is 0; None if it never is.
    negative: Any = None  # Likewise for a sign of -1.


@cache
def _polynomial(order: int, node: int, derivative: int) -> list[float]:
    """A node's weight in powers of the fraction t, highest first: the sum of truncated powers, multiplied out."""
    shifts = [
        (Fraction((-1) ** k * comb(order + 1, k), factorial(order)), order - node - k) for k in range(order - node + 1)
    ]
    powers = [sum(factor * comb(order, n) * shift ** (order - n) for factor, shift in shifts) for n in range(order + 1)]
    return [float(powers[n] * perm(n, derivative)) for n in range(order, derivative - 1, -1)] or [0.0]


def _weight(xp: Any, t: Any, options: Options, node: int, derivative: int) -> Any:
    first, *rest = _polynomial(options.spline, node, derivative)
    value = xp.real(first)
    for coefficient in rest:
        value = value * t + coefficient
    return xp.where(value < 0, -value, value) if options.abs and derivative else value


def mapped_nodes(xp: Any, first: Any, count: int, n: Any, bound: int) -> list[Node]:
    """Where the boundary sends `count` nodes from number `first` on."""
    numbers = [first + step for step in range(count)]
    if bound == REPLICATE:
        return [Node(xp.where(j < 0, 0, xp.where(j < n, j, n - 1))) for j in numbers]
    if bound in (ZERO, NO_CHECK):
        inside = [(j >= 0) & (j < n) for j in numbers]
        return [Node(xp.where(live, j, 0), live) for j, live in zip(numbers, inside, strict=True)]
    mirror = {DCT1: 2 * n - 2, DST1: 2 * n}.get(bound, 2 * n - 1)
    period = {DCT1: mirror, DST1: mirror + 2, DFT: n}.get(bound, 2 * n)
    period = xp.where(n == 1, 1, period) if bound in (DCT1, DST1) else period
    m, mapped = xp.modulo(first, period), []
    for _ in range(count):
        live = (m != n) & (m != 2 * n + 1) if bound == DST1 else None
        index = xp.where(m < n, m, mirror - m)
        mapped.append(
            Node(index if live is None else xp.where(live, index, 0), live, m >= n if bound in (DST1, DST2) else None)
        )
        m = xp.where(m + 1 == period, 0, m + 1)
    return mapped


def is_kept(xp: Any, x: Any, n: Any, extrapolate: int) -> Any:
    """A NaN never is."""
    if extrapolate == 1:
        return x <= float("inf")
    reach = _MARGIN + (0.5 if extrapolate else 0.0)
    return (x >= -reach) & (x <= xp.real(n) + (reach - 1))


def weights(xp: Any, x: Any, options: Options, derivatives: int) -> tuple[Any, list[list[Any]]]:
    """The first node's number, and for each node the spline and its derivatives."""
    x = xp.where(x > -_FARTHEST, xp.where(x < _FARTHEST, x, xp.real(_FARTHEST)), xp.real(-_FARTHEST))
    whole = xp.floor(x)
    t, first = x - whole, xp.integer(whole) - options.spline // 2
    if options.spline % 2 == 0:  # Even orders centre on the nearest node. Order 0 rounds halves away from zero.
        up = (t >= 0.5) & ((t > 0.5) | (x > 0)) if options.spline == 0 else t >= 0.5
        t, first = xp.where(up, t - 0.5, t + 0.5), xp.where(up, first + 1, first)
    orders = range(derivatives + 1)
    return first, [[_weight(xp, t, options, node, order) for order in orders] for node in range(options.spline + 1)]
