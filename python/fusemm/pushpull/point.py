"""The eight operations, for one point on a GPU or for all at once in NumPy."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add, and_
from typing import Any

from .backends import Lattice, Window
from .splines import Node, Options, is_kept, weights

Orders = tuple[int, ...]  # How often a weight is differentiated along each axis.


class Point:
    def __init__(self, xp: Any, q: tuple[Any, ...], grid: Any, field: Any, options: Options, derivatives: int) -> None:
        self.xp, self.q, self.dims = xp, q, options.dims
        extents = field.shape[-self.dims - 1 : -1]
        coordinates = [xp.real(grid[(*q, axis)]) for axis in range(self.dims)]
        sides = list(zip(coordinates, extents, strict=True))
        self._kept = reduce(and_, (is_kept(xp, x, n, options.extrapolate) for x, n in sides))
        firsts, self._weights = zip(*(weights(xp, x, options, derivatives) for x in coordinates), strict=True)
        self._window = Window(q[: -self.dims], firsts, options.spline + 1, options.bound)
        self.plain: Orders = (0,) * self.dims
        self.slopes = [self.along(axis) for axis in range(self.dims)]

    def along(self, *axes: int) -> Orders:
        return tuple(axes.count(axis) for axis in range(self.dims))

    def masked(self, value: Any) -> Any:
        return self.xp.where(self._kept, value, self.xp.real(0.0))

    def _signed(self, lattice: Lattice, axis: int) -> list[tuple[Node, list[Any]]]:
        return [
            (node, factors if node.negative is None else [self.xp.where(node.negative, -w, w) for w in factors])
            for node, factors in zip(lattice.nodes[axis], self._weights[axis], strict=True)
        ]

    def gather(self, field: Any, channel: Any, wanted: Sequence[Orders]) -> list[Any]:
        """Sums one axis at a time, so that the wanted orders share their inner sums."""

        def contract(lattice: Lattice, at: Any, axis: int) -> dict[Orders, Any]:
            if axis == self.dims:
                return {(): lattice.read(at)}
            terms: dict[Orders, list[Any]] = {orders[axis:]: [] for orders in wanted}
            for node, factors in self._signed(lattice, axis):
                for inner, value in contract(lattice, at + node.place, axis + 1).items():
                    value = value if node.live is None else self.xp.where(node.live, value, self.xp.real(0.0))
                    for orders in [orders for orders in terms if orders[1:] == inner]:
                        terms[orders].append(factors[orders[0]] * value)
            return {orders: reduce(add, values) for orders, values in terms.items()}

        def sums(lattice: Lattice) -> list[Any]:
            return [*map(contract(lattice, lattice.origin, 0).get, wanted)]

        return [*map(self.masked, self.xp.sample(field, channel, self._window, sums))]

    def scatter(self, field: Any, channel: Any, amounts: Mapping[Orders, Any]) -> None:
        lattice = self.xp.lattice(field, channel, self._window)

        def spread(at: Any, axis: int, amounts: Mapping[Orders, Any], live: Any) -> None:
            if axis == self.dims:
                return lattice.add(at, amounts[()], live)
            for node, factors in self._signed(lattice, axis):
                inner: dict[Orders, list[Any]] = {}
                for orders, amount in amounts.items():
                    inner.setdefault(orders[1:], []).append(factors[orders[0]] * amount)
                sums = {orders: reduce(add, values) for orders, values in inner.items()}
                spread(at + node.place, axis + 1, sums, live if node.live is None else live & node.live)

        spread(lattice.origin, 0, amounts, self._kept)

    def sum_over_channels(self, gout: Any, channels: Any, terms: Any) -> None:
        """Sets the grid's gradient to the sum of `terms(channel)`, which gives one number for each axis."""
        totals = [self.xp.variable(self.xp.real(0.0)) for _ in range(self.dims)]
        for channel in self.xp.range(channels):
            for total, term in zip(totals, terms(channel), strict=True):
                total.set(total.get() + term)
        for axis, total in enumerate(totals):
            gout[(*self.q, axis)] = self.masked(total.get())


def pull(xp: Any, q: Any, out: Any, inp: Any, grid: Any, options: Options) -> None:
    point = Point(xp, q, grid, inp, options, 0)
    for c in xp.range(inp.shape[-1]):
        out[(*q, c)] = point.gather(inp, c, [point.plain])[0]


def push(xp: Any, q: Any, out: Any, inp: Any, grid: Any, options: Options) -> None:
    point = Point(xp, q, grid, out, options, 0)
    for c in xp.range(inp.shape[-1]):
        point.scatter(out, c, {point.plain: xp.real(inp[(*q, c)])})


def count(xp: Any, q: Any, out: Any, grid: Any, options: Options) -> None:
    point = Point(xp, q, grid, out, options, 0)
    point.scatter(out, 0, {point.plain: xp.real(1.0)})


def grad(xp: Any, q: Any, out: Any, inp: Any, grid: Any, options: Options) -> None:
    point = Point(xp, q, grid, inp, options, 1)
    for c in xp.range(inp.shape[-1]):
        for axis, value in enumerate(point.gather(inp, c, point.slopes)):
            out[(*q, c, axis)] = value


def pull_backward(xp: Any, q: Any, out: Any, gout: Any, inp: Any, ginp: Any, grid: Any, options: Options) -> None:
    point = Point(xp, q, grid, inp, options, 1)

    def terms(c: Any) -> list[Any]:
        incoming, slopes = xp.real(ginp[(*q, c)]), point.gather(inp, c, point.slopes)
        point.scatter(out, c, {point.plain: incoming})
        return [slope * incoming for slope in slopes]

    point.sum_over_channels(gout, inp.shape[-1], terms)


def push_backward(xp: Any, q: Any, out: Any, gout: Any, inp: Any, ginp: Any, grid: Any, options: Options) -> None:
    point = Point(xp, q, grid, ginp, options, 1)

    def terms(c: Any) -> list[Any]:
        out[(*q, c)], *slopes = point.gather(ginp, c, [point.plain, *point.slopes])
        return [slope * xp.real(inp[(*q, c)]) for slope in slopes]

    point.sum_over_channels(gout, inp.shape[-1], terms)


def count_backward(xp: Any, q: Any, gout: Any, ginp: Any, grid: Any, options: Options) -> None:
    point = Point(xp, q, grid, ginp, options, 1)
    point.sum_over_channels(gout, 1, lambda c: point.gather(ginp, c, point.slopes))


def grad_backward(xp: Any, q: Any, out: Any, gout: Any, inp: Any, ginp: Any, grid: Any, options: Options) -> None:
    point, axes = Point(xp, q, grid, inp, options, 2), range(options.dims)

    def terms(c: Any) -> list[Any]:
        incoming = [xp.real(ginp[(*q, c, axis)]) for axis in axes]
        curves = iter(point.gather(inp, c, [point.along(d, e) for d in axes for e in axes]))
        if options.spline:
            point.scatter(out, c, dict(zip(point.slopes, incoming, strict=True)))
        return [reduce(add, [next(curves) * amount for amount in incoming]) for _ in axes]

    point.sum_over_channels(gout, inp.shape[-1], terms)
