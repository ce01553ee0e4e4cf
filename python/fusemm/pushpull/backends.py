"""What `point` computes with: a GPU thread, a block of them that shares its reads, or NumPy over all points."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from cutlass import Int32, Int64, cute

from ..backends.cute.isa import compat, dsl
from ..backends.cute.isa import instructions as isa
from .splines import Node, mapped_nodes

# A block of threads takes a *brick* of a volume's points, and each of its warps one line.
BRICK_WIDTH = 32
BRICK_LINES = 4
BRICK_PLANES = 4
_WARP = 32
_WARPS = BRICK_LINES * BRICK_PLANES
_BLOCK_THREADS = _WARP * _WARPS

# Shared memory holds the *box*, the part of the field that a brick touches, and then each warp's bounds on it.
_BOX_BYTES = 47 * 1024
_BOUNDS_BYTES = 32
_MAX_BOX_EXTENT = 1024  # No box this long fits, and its size in bytes cannot overflow.
_BANK_ROW_BYTES = 128


class Window(NamedTuple):
    """The nodes that a point touches: `size` along each axis, from `firsts` on."""

    batch: tuple[Any, ...]
    firsts: Sequence[Any]
    size: int
    bound: int

    def nodes(self, xp: Any, field: Any) -> list[list[Node]]:
        """For each axis, where the boundary sends them."""
        sides = zip(self.firsts, field.shape[len(self.batch) : -1], strict=True)
        return [mapped_nodes(xp, first, self.size, extent, self.bound) for first, extent in sides]


class Lattice(NamedTuple):
    """A window in one channel of a field. An element lies at `origin` plus the place of one node from each axis."""

    origin: Any
    nodes: list[list[Node]]
    read: Callable[[Any], Any]
    add: Any = None  # Takes an element, an amount, and whether to add it.


def _read(pointer: Any) -> Any:
    return cute.make_tensor(pointer, cute.make_layout(1))[0]


class _Unshared:
    lattice: Any

    def sample(self, field: Any, channel: Any, window: Window, sums: Callable[[Lattice], Any]) -> Any:
        """`sums` of the window, read from the field itself."""
        return sums(self.lattice(field, channel, window))


class Thread(_Unshared):
    """One point on a GPU thread, in the tensors' own dtype."""

    where = staticmethod(dsl.select)
    variable = dsl.Var
    integer = Int32

    def __init__(self, real: Any) -> None:
        self.real = real

    def floor(self, x: Any) -> Any:
        """As NumPy's."""
        return self.real(cute.math.floor(x))

    def modulo(self, j: Any, period: Any) -> Any:
        """As NumPy's, which is never negative."""
        flipped = j ^ (j >> 31)  # -1 - j if negative, whose remainder counts down from the period's end.
        rest = flipped - dsl.quotient(flipped, period) * period
        return dsl.select(j < 0, period - 1 - rest, rest)

    def range(self, count: Any) -> Any:
        """A loop that is unrolled if its count is a constant."""
        return range(count) if isinstance(count, int) else dsl.loop(0, count)

    def lattice(self, field: Any, channel: Any, window: Window) -> Lattice:
        """Places are offsets in elements."""
        *strides, channel_stride = field.stride
        origin = channel * channel_stride
        for index, stride in zip(window.batch, strides, strict=False):
            origin = origin + index * stride
        nodes = []
        for along_axis, stride in zip(window.nodes(self, field), strides[len(window.batch) :], strict=True):
            nodes.append([node._replace(place=node.place * stride) for node in along_axis])

        def add(offset: Any, amount: Any, live: Any) -> None:
            with dsl.when(live):
                compat.atomic_add(field.iterator + offset, amount)

        return Lattice(origin, nodes, lambda offset: _read(field.iterator + offset), add)


class Block(Thread):
    """Reads a volume through shared memory, since a warp's nodes lie on too many lines for L1 to serve quickly.

    All threads of a block must take part, and the boundary must not change signs. If the box round their windows does
    not fit, each thread reads the volume itself.
    """

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self._element_bytes = real.width // 8
        x, y, z = cute.arch.thread_idx()
        self._lane = x
        self._warp = y + BRICK_LINES * z
        words = (_BOX_BYTES + _WARPS * _BOUNDS_BYTES) // 4
        self._box = Int32(cute.arch.alloc_smem(Int32, words, 16).toint())

    def _read_box(self, address: Any) -> Any:
        return _read(cute.make_ptr(self.real, address, compat.AddressSpace.smem, assumed_align=self._element_bytes))

    def _bounds_of(self, warp: Any) -> Any:
        return self._box + _BOX_BYTES + warp * _BOUNDS_BYTES

    def _bounds(self, window: Window) -> tuple[list[Any], list[Any]]:
        """The box's corner and extents. A maximum is found as the minimum of the complements."""
        complements = [~first for first in window.firsts]
        of_warp = [isa.warp_reduce("min", end) for end in (*window.firsts, *complements)]
        other_warp = self._lane & (_WARPS - 1)
        own = self._bounds_of(self._warp)
        other = self._bounds_of(other_warp)
        with dsl.when(self._lane == 0):
            isa.store_shared(own, of_warp[:4])
            isa.store_shared(own + 16, of_warp[4:])
        isa.sync_threads(0, _BLOCK_THREADS)
        of_other = isa.load_shared(other, count=4) + isa.load_shared(other + 16, count=2)
        of_block = [isa.warp_reduce("min", end) for end in of_other]
        corner = of_block[:3]
        extents = []
        for low, complement in zip(corner, of_block[3:], strict=True):
            extents.append(dsl.least(~complement, low + _MAX_BOX_EXTENT) - low + window.size)
        return corner, extents

    def _stage(self, field: Any, channel: Any, box: Window, extents: list[Any], plane_bytes: Any) -> None:
        """A thread copies one element of each plane. Lane i works out where plane i lies, for the whole warp."""
        planes, lines, width = extents
        first_plane, first_line, first_column = box.firsts
        size = self._element_bytes
        for first in dsl.loop(self._warp * _WARP, lines * width, _BLOCK_THREADS):
            index = dsl.least(first + self._lane, lines * width - 1)
            line = dsl.quotient(index, width)
            firsts = (first_plane + self._lane, first_line + line, first_column + index - line * width)
            element = self.lattice(field, channel, box._replace(firsts=firsts, size=1))
            plane, down, across = (node for (node,) in element.nodes)
            live = [Int32(1) if node.live is None else Int32(node.live) for node in (plane, down, across)]
            for number in dsl.loop(0, planes):
                offset = element.origin + down.place + across.place + isa.shuffle(plane.place, number)
                # How many elements to read. The copy fills in zeros for the rest.
                count = 1 if plane.live is None else isa.shuffle(live[0], number) & live[1] & live[2]
                with dsl.when(first + self._lane < lines * width):
                    target = self._box + number * plane_bytes + index * size
                    source = Int64((field.iterator + offset).toint())
                    isa.copy_word_async(target, source, size, count * size)

    def _in_box(self, window: Window, corner: list[Any], strides: tuple[Any, ...]) -> Lattice:
        """Places are offsets in bytes."""
        nodes = [[Node(step * stride) for step in range(window.size)] for stride in strides]
        origin = self._box
        for first, low, stride in zip(window.firsts, corner, strides, strict=True):
            origin = origin + (first - low) * stride
        return Lattice(origin, nodes, self._read_box)

    def sample(self, field: Any, channel: Any, window: Window, sums: Callable[[Lattice], Any]) -> Any:
        """`sums` of the window, read from the box if that fits."""
        corner, extents = self._bounds(window)
        planes, lines, width = extents
        size = self._element_bytes
        # In whole rows of banks, so that moving between planes keeps the bank.
        plane_bytes = (lines * width * size + (_BANK_ROW_BYTES - 1)) & -_BANK_ROW_BYTES
        fits = (planes <= _WARP) & (planes * plane_bytes <= _BOX_BYTES)
        with dsl.when(fits):
            self._stage(field, channel, window._replace(firsts=corner), extents, plane_bytes)
        isa.commit_copies()
        isa.await_copies(0)
        isa.sync_threads(0, _BLOCK_THREADS)
        boxed = self._in_box(window, corner, strides=(plane_bytes, width * size, size))
        results = [dsl.Var(self.real(0.0)) for _ in extents]  # A value, or a slope along each axis.
        for from_box in dsl.branches(fits):
            found = sums(boxed if from_box else self.lattice(field, channel, window))
            for result, value in zip(results, found, strict=False):
                result.set(value)
        return [result.get() for result in results[: len(found)]]


class _Cell:
    """As `dsl.Var`."""

    def __init__(self, value: Any) -> None:
        self.set(value)

    def get(self) -> Any:
        return self._value

    def set(self, value: Any) -> None:
        self._value = value


class AllPoints(_Unshared):
    """Every point at once, in NumPy and in float64."""

    where = staticmethod(np.where)
    floor = np.floor
    modulo = np.mod
    range = range
    variable = _Cell

    def real(self, x: Any) -> Any:
        """Converts to the type that sums have."""
        return np.asarray(x, np.float64)

    def integer(self, x: Any) -> Any:
        """Converts to the type that node numbers have."""
        return x.astype(np.int64)

    def lattice(self, field: Any, channel: Any, window: Window) -> Lattice:
        """Places are tuples, so that adding them joins them into an index."""

        def read(element: Any) -> Any:
            return self.real(field[(*element, channel)])

        def add(element: Any, amount: Any, live: Any) -> None:
            def of_live_points(x: Any) -> Any:
                return np.broadcast_to(x, live.shape)[live]

            np.add.at(field, tuple(map(of_live_points, (*element, channel))), of_live_points(amount))

        nodes = []
        for along_axis in window.nodes(self, field):
            nodes.append([node._replace(place=(node.place,)) for node in along_axis])
        return Lattice(window.batch, nodes, read, add)
