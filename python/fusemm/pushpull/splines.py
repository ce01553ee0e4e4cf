"""The nodes that a coordinate touches along one axis, and their weights.

`xp` supplies the few operations that differ between a GPU thread, which has one point, and NumPy, which has them all.
"""

from fractions import Fraction
from functools import cache
from math import comb, factorial, perm
from typing import Any, NamedTuple

ZERO, REPLICATE, DCT1, DCT2, DST1, DST2, DFT, NO_CHECK = range(8)
_MARGIN = 0.05  # How far outside its limit a point is still kept.
_FARTHEST = 2.0**30  # Coordinates are clamped here, so that node numbers fit 32 bits.


class Options(NamedTuple):
    """All that a kernel is compiled for, besides its dtype."""

    spline: int
    bound: int
    extrapolate: int
    abs: bool
    dims: int


class Node(NamedTuple):
    """A node after the boundary has mapped it into the field."""

    place: Any  # Always inside the axis.
    live: Any = None  # False where the boundary's sign is 0; None if it never is.
    negative: Any = None  # Likewise for a sign of -1.


@cache
def _polynomial(order: int, node: int, derivative: int) -> list[float]:
    """A node's weight in powers of the fraction t, highest first: the sum of truncated powers, multiplied out."""
    coefficients = [Fraction(0)] * (order + 1)
    for k in range(order - node + 1):
        factor = Fraction((-1) ** k * comb(order + 1, k), factorial(order))
        shift = order - node - k
        for power in range(order + 1):  # Of (t + shift) ** order.
            coefficients[power] += factor * comb(order, power) * shift ** (order - power)
    surviving_powers = reversed(range(derivative, order + 1))
    return [float(coefficients[power] * perm(power, derivative)) for power in surviving_powers] or [0.0]


def _weight(xp: Any, t: Any, options: Options, node: int, derivative: int) -> Any:
    highest, *rest = _polynomial(options.spline, node, derivative)
    value = xp.real(highest)
    for coefficient in rest:
        value = value * t + coefficient
    return xp.where(value < 0, -value, value) if options.abs and derivative else value


def _mirror_and_period(xp: Any, extent: Any, bound: int) -> tuple[Any, Any]:
    """The field repeats with that period. Within one, a number past the field's end stands for `mirror` less it."""
    if bound == DCT1:
        mirror = 2 * extent - 2
        period = mirror
    elif bound == DST1:
        mirror = 2 * extent
        period = mirror + 2
    else:
        mirror = 2 * extent - 1
        return mirror, extent if bound == DFT else 2 * extent
    return mirror, xp.where(extent == 1, 1, period)


def mapped_nodes(xp: Any, first: Any, count: int, extent: Any, bound: int) -> list[Node]:
    """Where the boundary sends `count` nodes from number `first` on."""
    numbers = [first + step for step in range(count)]
    if bound == REPLICATE:
        return [Node(xp.where(j < 0, 0, xp.where(j < extent, j, extent - 1))) for j in numbers]
    if bound in (ZERO, NO_CHECK):
        inside = [(j >= 0) & (j < extent) for j in numbers]
        return [Node(xp.where(live, j, 0), live) for j, live in zip(numbers, inside, strict=True)]
    mirror, period = _mirror_and_period(xp, extent, bound)
    phase = xp.modulo(first, period)
    nodes = []
    for _ in range(count):
        live = (phase != extent) & (phase != 2 * extent + 1) if bound == DST1 else None  # It has a zero at each mirror.
        place = xp.where(phase < extent, phase, mirror - phase)
        if live is not None:
            place = xp.where(live, place, 0)
        negative = phase >= extent if bound in (DST1, DST2) else None
        nodes.append(Node(place, live, negative))
        phase = xp.where(phase + 1 == period, 0, phase + 1)
    return nodes


def is_kept(xp: Any, x: Any, extent: Any, extrapolate: int) -> Any:
    """Whether a point at this coordinate counts. One at NaN never does."""
    if extrapolate == 1:
        return x <= float("inf")
    reach = _MARGIN + (0.5 if extrapolate else 0.0)
    return (x >= -reach) & (x <= xp.real(extent) + (reach - 1))


def weights(xp: Any, x: Any, options: Options, derivatives: int) -> tuple[Any, list[list[Any]]]:
    """The first node's number, and for each node the spline and its derivatives."""
    x = xp.where(x > -_FARTHEST, xp.where(x < _FARTHEST, x, xp.real(_FARTHEST)), xp.real(-_FARTHEST))
    whole = xp.floor(x)
    t = x - whole
    first = xp.integer(whole) - options.spline // 2
    if options.spline % 2 == 0:  # Even orders centre on the nearest node.
        rounds_up = t >= 0.5
        if options.spline == 0:  # It rounds halves away from zero.
            rounds_up = rounds_up & ((t > 0.5) | (x > 0))
        t = xp.where(rounds_up, t - 0.5, t + 0.5)
        first = xp.where(rounds_up, first + 1, first)
    by_node = []
    for node in range(options.spline + 1):
        by_node.append([_weight(xp, t, options, node, derivative) for derivative in range(derivatives + 1)])
    return first, by_node
