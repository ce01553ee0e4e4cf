"""What `point` computes with: a GPU thread, a block of them that shares its reads, or NumPy over all points."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from cutlass import Int32, Int64, cute

from ..backends.cute import compat, dsl
from ..backends.cute import instructions as isa

Places = Sequence[Sequence[Any]]  # For each axis, the indices of a point's nodes.
BLOCK = (32, 4, 4)
_BLOCK_THREADS, _BOX_BYTES = 512, 47 * 1024


class Lattice(NamedTuple):
    """One channel of a field round a point. A node lies at `origin` plus one of each axis's `steps`."""

    origin: Any
    steps: Places
    read: Callable[[Any], Any]
    add: Any = None  # Takes a node, an amount, and whether to add it.


class _Unshared:
    lattice: Any

    def sample(self, field: Any, batch: Any, channel: Any, places: Places, sums: Callable[[Lattice], Any]) -> Any:
        return sums(self.lattice(field, batch, channel, places))


class Thread(_Unshared):
    """Computes in the tensors' own dtype."""

    where, variable = staticmethod(dsl.select), dsl.Var

    def __init__(self, real: Any) -> None:
        self.real, self.integer, self._size = real, Int32, real.width // 8

    def floor(self, x: Any) -> Any:
        toward_zero = self.real(Int32(x))
        return dsl.select(toward_zero > x, toward_zero - 1, toward_zero)

    def modulo(self, j: Any, period: Any) -> Any:
        flipped = j ^ (j >> 31)  # -1 - j if negative, whose remainder counts down from the period's end.
        rest = flipped - dsl.quotient(flipped, period) * period
        return dsl.select(j < 0, period - 1 - rest, rest)

    def range(self, count: Any) -> Any:
        return dsl.loop(0, count)

    def _pointer(self, address: Any, space: Any = compat.AddressSpace.gmem) -> Any:
        return cute.make_ptr(self.real, address, space, assumed_align=self._size)

    def _read(self, address: Any, space: Any = compat.AddressSpace.gmem) -> Any:
        return cute.make_tensor(self._pointer(address, space), cute.make_layout(1))[0]

    def _add(self, address: Any, amount: Any, live: Any) -> None:
        with dsl.when(live):
            compat.atomic_add(self._pointer(address), amount)

    def lattice(self, field: Any, batch: Any, channel: Any, places: Places) -> Lattice:
        """In bytes, so that a node's address costs one addition."""
        *strides, between_channels = (Int64(stride) * self._size for stride in field.stride)
        first = Int64(field.iterator.toint()) + Int64(channel) * between_channels
        origin = sum((Int64(index) * stride for index, stride in zip(batch, strides, strict=False)), first)
        steps = [[Int64(x) * stride for x in axis] for axis, stride in zip(places, strides[len(batch) :], strict=True)]
        return Lattice(origin, steps, self._read, self._add)


class Block(Thread):
    """Reads a volume through shared memory, since a warp's nodes lie on too many lines for L1 to serve quickly.

    All threads of a block must take part. If the box round their nodes does not fit, each reads the volume itself.
    """

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        x, y, z = cute.arch.thread_idx()
        self._thread = x + BLOCK[0] * (y + BLOCK[1] * z)
        self._box = Int32(cute.arch.alloc_smem(Int32, (_BOX_BYTES + _BLOCK_THREADS) // 4, 16).toint())

    def _bounds(self, places: Places) -> tuple[list[Any], list[Any]]:
        """The box's corner and extents. A maximum is the minimum of the complements."""
        ends = [reduce(dsl.least, axis) for axis in places] + [~reduce(dsl.greatest, axis) for axis in places]
        ends, table = [isa.warp_reduce("min", end) for end in ends], self._box + _BOX_BYTES
        own, other = table + (self._thread >> 5) * 32, table + (self._thread & 15) * 32
        with dsl.when((self._thread & 31) == 0):
            isa.store_shared(own, ends[:4])
            isa.store_shared(own + 16, ends[4:])
        isa.sync_threads(0, _BLOCK_THREADS)
        found = isa.load_shared(other, count=4) + isa.load_shared(other + 16, count=2)
        ends = [isa.warp_reduce("min", end) for end in found]
        return ends[:3], [-high - low for low, high in zip(ends[:3], ends[3:], strict=True)]

    def sample(self, field: Any, batch: Any, channel: Any, places: Places, sums: Callable[[Lattice], Any]) -> Any:
        corner, (planes, lines, width) = self._bounds(places)
        plane_bytes = (lines * width * self._size + 127) & -128  # So that moving between planes keeps the bank.
        fits = ((planes | lines | width) < 512) & (planes * plane_bytes <= _BOX_BYTES)
        for index in dsl.loop(self._thread, dsl.select(fits, lines * width, 0), _BLOCK_THREADS):
            line = dsl.quotient(index, width)
            first = [corner[0], corner[0] + 1], [corner[1] + line], [corner[2] + index - line * width]
            origin, ((near, far), (down,), (across,)), *_ = self.lattice(field, batch, channel, first)
            source = dsl.Var(origin + near + down + across)
            for target in dsl.loop(index * self._size, planes * plane_bytes, plane_bytes):
                isa.copy_word_async(self._box + target, source.get(), self._size)
                source.set(source.get() + (far - near))
        isa.commit_copies()
        isa.await_copies(0)
        isa.sync_threads(0, _BLOCK_THREADS)
        sides = zip(places, corner, (plane_bytes, width * self._size, self._size), strict=True)
        steps = [[(x - low) * stride for x in axis] for axis, low, stride in sides]
        boxed = Lattice(self._box, steps, lambda address: self._read(address, compat.AddressSpace.smem))
        results = [dsl.Var(self.real(0.0)) for _ in places]  # A value, or a slope along each axis.
        for shared in dsl.branches(fits):
            found = sums(boxed if shared else self.lattice(field, batch, channel, places))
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

    def lattice(self, field: Any, batch: Any, channel: Any, places: Places) -> Lattice:
        def add(node: Any, amount: Any, live: Any) -> None:
            *index, amounts = (np.broadcast_to(x, live.shape)[live] for x in (*node, channel, amount))
            np.add.at(field, tuple(index), amounts)

        return Lattice(
            batch, [[(x,) for x in axis] for axis in places], lambda node: self.real(field[(*node, channel)]), add
        )
