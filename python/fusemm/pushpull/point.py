"""The eight operations, for one point on a GPU or for all at once in NumPy.

Each takes `xp`, one of `backends`, and the point's `index` in the grid. Their other arguments are those of `api`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import add, and_
from typing import Any

from .backends import Lattice, Window
from .splines import Node, Options, is_kept, weights

Orders = tuple[int, ...]  # How often a weight is differentiated along each axis.


class Point:
    """A point of the grid, with the weights of its nodes in a field and that many `derivatives` of them."""

    def __init__(
        self, xp: Any, index: tuple[Any, ...], grid: Any, field: Any, options: Options, derivatives: int
    ) -> None:
        self.xp = xp
        self.index = index
        self.dims = options.dims
        extents = field.shape[-self.dims - 1 : -1]
        coordinates = [xp.real(grid[(*index, axis)]) for axis in range(self.dims)]
        sides = zip(coordinates, extents, strict=True)
        self._kept = reduce(and_, (is_kept(xp, x, extent, options.extrapolate) for x, extent in sides))
        by_axis = [weights(xp, x, options, derivatives) for x in coordinates]
        firsts, self._weights = zip(*by_axis, strict=True)
        self._window = Window(index[: -self.dims], firsts, options.spline + 1, options.bound)
        self.plain = self.along()
        self.slopes = [self.along(axis) for axis in range(self.dims)]

    def along(self, *axes: int) -> Orders:
        """The orders of the derivative along these axes."""
        return tuple(axes.count(axis) for axis in range(self.dims))

    def masked(self, value: Any) -> Any:
        """Zero if the point is dropped."""
        return self.xp.where(self._kept, value, self.xp.real(0.0))

    def _signed_weights(self, lattice: Lattice, axis: int) -> list[tuple[Node, list[Any]]]:
        signed = []
        for node, factors in zip(lattice.nodes[axis], self._weights[axis], strict=True):
            if node.negative is not None:
                factors = [self.xp.where(node.negative, -factor, factor) for factor in factors]
            signed.append((node, factors))
        return signed

    def gather(self, field: Any, channel: Any, wanted: Sequence[Orders]) -> list[Any]:
        """The field's `wanted` derivatives at the point. Summing an axis at a time lets them share inner sums."""

        def contract(lattice: Lattice, at: Any, axis: int) -> dict[Orders, Any]:
            """The sums over this axis and the later ones, by their orders."""
            if axis == self.dims:
                return {(): lattice.read(at)}
            terms: dict[Orders, list[Any]] = {orders[axis:]: [] for orders in wanted}
            for node, factors in self._signed_weights(lattice, axis):
                for inner_orders, value in contract(lattice, at + node.place, axis + 1).items():
                    if node.live is not None:
                        value = self.xp.where(node.live, value, self.xp.real(0.0))
                    for orders, values in terms.items():
                        if orders[1:] == inner_orders:
                            values.append(factors[orders[0]] * value)
            return {orders: reduce(add, values) for orders, values in terms.items()}

        def sums(lattice: Lattice) -> list[Any]:
            totals = contract(lattice, lattice.origin, 0)
            return [totals[orders] for orders in wanted]

        return [self.masked(total) for total in self.xp.sample(field, channel, self._window, sums)]

    def scatter(self, field: Any, channel: Any, amounts: Mapping[Orders, Any]) -> None:
        """Adds each amount to the point's nodes, by the weights of its orders. This is the transpose of `gather`."""
        lattice = self.xp.lattice(field, channel, self._window)

        def spread(at: Any, axis: int, amounts: Mapping[Orders, Any], live: Any) -> None:
            if axis == self.dims:
                lattice.add(at, amounts[()], live)
                return
            for node, factors in self._signed_weights(lattice, axis):
                terms: dict[Orders, list[Any]] = {}
                for orders, amount in amounts.items():
                    terms.setdefault(orders[1:], []).append(factors[orders[0]] * amount)
                sums = {orders: reduce(add, values) for orders, values in terms.items()}
                spread(at + node.place, axis + 1, sums, live if node.live is None else live & node.live)

        spread(lattice.origin, 0, amounts, self._kept)

    def sum_over_channels(self, gout: Any, channels: Any, terms: Callable[[Any], list[Any]]) -> None:
        """Sets the grid's gradient to the sum of `terms(channel)`, which gives one number for each axis."""
        totals = [self.xp.variable(self.xp.real(0.0)) for _ in range(self.dims)]
        for channel in self.xp.range(channels):
            for total, term in zip(totals, terms(channel), strict=True):
                total.set(total.get() + term)
        for axis, total in enumerate(totals):
            gout[(*self.index, axis)] = self.masked(total.get())


def pull(xp: Any, index: Any, out: Any, inp: Any, grid: Any, options: Options) -> None:
    """Samples the field."""
    point = Point(xp, index, grid, inp, options, derivatives=0)
    for channel in xp.range(inp.shape[-1]):
        out[(*index, channel)] = point.gather(inp, channel, [point.plain])[0]


def push(xp: Any, index: Any, out: Any, inp: Any, grid: Any, options: Options) -> None:
    """Splats the sample."""
    point = Point(xp, index, grid, out, options, derivatives=0)
    for channel in xp.range(inp.shape[-1]):
        point.scatter(out, channel, {point.plain: xp.real(inp[(*index, channel)])})


def count(xp: Any, index: Any, out: Any, grid: Any, options: Options) -> None:
    """Splats a one."""
    point = Point(xp, index, grid, out, options, derivatives=0)
    point.scatter(out, 0, {point.plain: xp.real(1.0)})


def grad(xp: Any, index: Any, out: Any, inp: Any, grid: Any, options: Options) -> None:
    """Samples the field's slopes."""
    point = Point(xp, index, grid, inp, options, derivatives=1)
    for channel in xp.range(inp.shape[-1]):
        for axis, slope in enumerate(point.gather(inp, channel, point.slopes)):
            out[(*index, channel, axis)] = slope


def pull_backward(xp: Any, index: Any, out: Any, gout: Any, inp: Any, ginp: Any, grid: Any, options: Options) -> None:
    """Splats the incoming gradient, and weighs the field's slopes by it."""
    point = Point(xp, index, grid, inp, options, derivatives=1)

    def terms(channel: Any) -> list[Any]:
        incoming = xp.real(ginp[(*index, channel)])
        slopes = point.gather(inp, channel, point.slopes)
        point.scatter(out, channel, {point.plain: incoming})
        return [slope * incoming for slope in slopes]

    point.sum_over_channels(gout, inp.shape[-1], terms)


def push_backward(xp: Any, index: Any, out: Any, gout: Any, inp: Any, ginp: Any, grid: Any, options: Options) -> None:
    """Samples the incoming gradient, and weighs its slopes by the sample that was pushed."""
    point = Point(xp, index, grid, ginp, options, derivatives=1)

    def terms(channel: Any) -> list[Any]:
        value, *slopes = point.gather(ginp, channel, [point.plain, *point.slopes])
        out[(*index, channel)] = value
        return [slope * xp.real(inp[(*index, channel)]) for slope in slopes]

    point.sum_over_channels(gout, inp.shape[-1], terms)


def count_backward(xp: Any, index: Any, gout: Any, ginp: Any, grid: Any, options: Options) -> None:
    """Samples the incoming gradient's slopes."""
    point = Point(xp, index, grid, ginp, options, derivatives=1)
    point.sum_over_channels(gout, 1, lambda channel: point.gather(ginp, channel, point.slopes))


def grad_backward(xp: Any, index: Any, out: Any, gout: Any, inp: Any, ginp: Any, grid: Any, options: Options) -> None:
    """Splats the incoming gradient by the weights' slopes, and multiplies it by the field's Hessian."""
    point = Point(xp, index, grid, inp, options, derivatives=2)
    axes = range(options.dims)

    def terms(channel: Any) -> list[Any]:
        incoming = [xp.real(ginp[(*index, channel, axis)]) for axis in axes]
        hessian = point.gather(inp, channel, [point.along(row, column) for row in axes for column in axes])
        if options.spline:  # Order 0 has no slope.
            point.scatter(out, channel, dict(zip(point.slopes, incoming, strict=True)))
        totals = []
        for row in axes:
            products = [hessian[row * options.dims + column] * incoming[column] for column in axes]
            totals.append(reduce(add, products))
        return totals

    point.sum_over_channels(gout, inp.shape[-1], terms)
