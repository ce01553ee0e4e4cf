"""What `point` computes with: a GPU thread, a block of them that shares its reads, or NumPy over all points."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from cutlass import Int32, Int64, cute

from ..backends.cute.isa import compat, dsl
from ..backends.cute.isa import instructions as isa
from .splines import Node, mapped_nodes

BLOCK = (32, 4, 4)
_BLOCK_THREADS, _BOX_BYTES = 512, 47 * 1024


class Window(NamedTuple):
    """The nodes that a point touches: `size` along each axis, from `firsts` on."""

    batch: tuple[Any, ...]
    firsts: Sequence[Any]
    size: int
    bound: int

    def nodes(self, xp: Any, field: Any) -> list[list[Node]]:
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
        return sums(self.lattice(field, channel, window))


class Thread(_Unshared):
    """Computes in the tensors' own dtype."""

    where, variable = staticmethod(dsl.select), dsl.Var

    def __init__(self, real: Any) -> None:
        self.real, self.integer, self._size = real, Int32, real.width // 8

    def floor(self, x: Any) -> Any:
        return self.real(cute.math.floor(x))

    def modulo(self, j: Any, period: Any) -> Any:
        flipped = j ^ (j >> 31)  # -1 - j if negative, whose remainder counts down from the period's end.
        rest = flipped - dsl.quotient(flipped, period) * period
        return dsl.select(j < 0, period - 1 - rest, rest)

    def range(self, count: Any) -> Any:
        return range(count) if isinstance(count, int) else dsl.loop(0, count)

    def lattice(self, field: Any, channel: Any, window: Window) -> Lattice:
        *strides, between_channels = field.stride
        origin = sum((index * x for index, x in zip(window.batch, strides, strict=False)), channel * between_channels)
        sides = zip(window.nodes(self, field), strides[len(window.batch) :], strict=True)
        nodes = [[node._replace(place=node.place * stride) for node in axis] for axis, stride in sides]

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
        x, y, z = cute.arch.thread_idx()
        self._lane, self._warp = x, y + BLOCK[1] * z
        self._box = Int32(cute.arch.alloc_smem(Int32, (_BOX_BYTES + _BLOCK_THREADS) // 4, 16).toint())

    def _read_box(self, address: Any) -> Any:
        return _read(cute.make_ptr(self.real, address, compat.AddressSpace.smem, assumed_align=self._size))

    def _bounds(self, window: Window) -> tuple[list[Any], list[Any]]:
        """The box's corner, and its extents up to 1024. A maximum is the minimum of the complements."""
        ends = [isa.warp_reduce("min", end) for end in (*window.firsts, *(~first for first in window.firsts))]
        own, other = (self._box + _BOX_BYTES + warp * 32 for warp in (self._warp, self._lane & 15))
        with dsl.when(self._lane == 0):
            isa.store_shared(own, ends[:4])
            isa.store_shared(own + 16, ends[4:])
        isa.sync_threads(0, _BLOCK_THREADS)
        found = isa.load_shared(other, count=4) + isa.load_shared(other + 16, count=2)
        ends = [isa.warp_reduce("min", end) for end in found]
        sides = zip(ends[:3], ends[3:], strict=True)
        return ends[:3], [dsl.least(~high, low + 1024) - low + window.size for low, high in sides]

    def _stage(self, field: Any, channel: Any, box: Window, extents: list[Any], plane_bytes: Any) -> None:
        """A thread copies one element of each plane. Lane i works out where plane i lies, for the whole warp."""
        (planes, lines, width), (x, y, z) = extents, box.firsts
        for first in dsl.loop(self._warp * 32, lines * width, _BLOCK_THREADS):
            index = dsl.least(first + self._lane, lines * width - 1)
            line = dsl.quotient(index, width)
            element = box._replace(firsts=(x + self._lane, y + line, z + index - line * width), size=1)
            origin, nodes, *_ = self.lattice(field, channel, element)
            plane, down, across = (node for (node,) in nodes)
            live = [Int32(1) if node.live is None else Int32(node.live) for node in (plane, down, across)]
            for number in dsl.loop(0, planes):
                offset = origin + down.place + across.place + isa.shuffle(plane.place, number)
                wanted = 1 if plane.live is None else isa.shuffle(live[0], number) & live[1] & live[2]
                with dsl.when(first + self._lane < lines * width):
                    target = self._box + number * plane_bytes + index * self._size
                    isa.copy_word_async(
                        target, Int64((field.iterator + offset).toint()), self._size, wanted * self._size
                    )

    def sample(self, field: Any, channel: Any, window: Window, sums: Callable[[Lattice], Any]) -> Any:
        corner, (planes, lines, width) = self._bounds(window)
        plane_bytes = (lines * width * self._size + 127) & -128  # So that moving between planes keeps the bank.
        fits = (planes <= 32) & (planes * plane_bytes <= _BOX_BYTES)
        with dsl.when(fits):
            self._stage(field, channel, window._replace(firsts=corner), [planes, lines, width], plane_bytes)
        isa.commit_copies()
        isa.await_copies(0)
        isa.sync_threads(0, _BLOCK_THREADS)
        strides = plane_bytes, width * self._size, self._size
        offsets = ((x - low) * stride for x, low, stride in zip(window.firsts, corner, strides, strict=True))
        nodes = [[Node(step * stride) for step in range(window.size)] for stride in strides]
        boxed = Lattice(sum(offsets, self._box), nodes, self._read_box)
        results = [dsl.Var(self.real(0.0)) for _ in strides]  # A value, or a slope along each axis.
        for shared in dsl.branches(fits):
            found = sums(boxed if shared else self.lattice(field, channel, window))
            for result, value in zip(results, found, strict=False):
                result.set(value)
        return [result.get() for result in results[: len(found)]]


class _Cell:
    def __init__(self, value: Any) -> None:
        self.set(value)

    def get(self) -> Any:
        return self._value

    def set(self, value: Any) -> None:
        self._value = value


class AllPoints(_Unshared):
    """Computes in float64."""

    where, floor, modulo, range, variable = staticmethod(np.where), np.floor, np.mod, range, _Cell

    def real(self, x: Any) -> Any:
        return np.asarray(x, np.float64)

    def integer(self, x: Any) -> Any:
        return x.astype(np.int64)

    def lattice(self, field: Any, channel: Any, window: Window) -> Lattice:
        """Adding places joins them into an index."""

        def add(element: Any, amount: Any, live: Any) -> None:
            *index, amounts = (np.broadcast_to(x, live.shape)[live] for x in (*element, channel, amount))
            np.add.at(field, tuple(index), amounts)

        nodes = [[x._replace(place=(x.place,)) for x in axis] for axis in window.nodes(self, field)]
        return Lattice(window.batch, nodes, lambda element: self.real(field[(*element, channel)]), add)
