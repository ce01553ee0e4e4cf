"""Sorts many choices by expert in two launches, whose blocks each read only their own chunk of them.

The first counts each chunk's choices of each expert. From those counts the second knows where a chunk's rows start.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cutlass import Int32, Int64, cute

from ....formats.dtypes import I32
from ....program.steps import Route
from ..core.arguments import Address
from ..core.kernel import Geometry, TensorMaps
from ..core.launch import Launch
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, loop, quotient, select, shared_base, when
from ..isa.instructions import WARP
from .sorting import SortArgs, SortChoices, sort_parts

_CHUNKS = 64
_WARPS = 20
_THREADS = _WARPS * WARP  # One for each expert, one for the choices of none, and one for lanes without a choice.
_TABLE_BYTES = _WARPS * _THREADS * 4
_IN_FLIGHT = 16  # Loads that each thread issues before it uses the first.
_LEAST_CHOICES = 2**14  # With fewer, one launch that reads them all in every block is faster.


@dataclass(frozen=True)
class ChunkArgs:
    sort: SortArgs
    counts: Address  # (chunks, experts + 1).


def _cell(warp: Scalar, expert: Scalar) -> Scalar:
    """Of a table in shared memory. It holds first how many of a warp's choices name the expert, then its next row."""
    return shared_base() + (warp * _THREADS + expert) * 4


def _read(warp: Scalar, expert: Scalar) -> Scalar:
    return isa.load_shared(_cell(warp, expert))[0]


def _sync() -> None:
    isa.sync_threads(0, _THREADS)


@dataclass(frozen=True)
class CountChunks:
    sort: SortChoices  # Knows how to read the ids and weights.

    Args = ChunkArgs

    def prepare(self, args: ChunkArgs) -> tuple[Geometry, TensorMaps]:
        return Geometry(_CHUNKS, _THREADS, shared_bytes=_TABLE_BYTES + WARP * 4), {}

    def _numbered_choices(self, args: ChunkArgs) -> Iterator[tuple[Scalar, Scalar, Scalar]]:
        """This warp's, as (index, expert, number). Each takes the next number from its expert's cell."""
        warp = isa.warp_index()
        lower_lanes = (Int32(1) << isa.lane_index()) - 1
        for choice, expert in self.sort.choices(args.sort, cute.arch.block_idx()[0] * _WARPS + warp, _CHUNKS * _WARPS):
            rivals = isa.lanes_with_same(expert)
            first = _read(warp, expert)
            isa.sync_warp()
            isa.store_shared(_cell(warp, expert), [first + isa.count_bits(rivals)], live=(rivals & lower_lanes) == 0)
            isa.sync_warp()
            yield choice, expert, first + isa.count_bits(rivals & lower_lanes)

    def _count(self, args: ChunkArgs) -> list[Scalar]:
        """For the expert with this thread's number: how many choices of each warp name it."""
        for warp in range(_WARPS):
            isa.store_shared(_cell(warp, isa.thread_index()), [Int32(0)])
        _sync()
        for _ in self._numbered_choices(args):
            pass
        _sync()
        return [_read(warp, isa.thread_index()) for warp in range(_WARPS)]

    def _count_address(self, args: ChunkArgs, chunk: Scalar) -> Scalar:
        return args.counts + Int64(chunk * (Int32(args.sort.experts) + 1) + isa.thread_index()) * 4

    def run(self, args: ChunkArgs) -> None:
        isa.await_earlier_kernels()
        has_expert = isa.thread_index() <= Int32(args.sort.experts)
        isa.store(self._count_address(args, cute.arch.block_idx()[0]), sum(self._count(args)), live=has_expert)


@dataclass(frozen=True)
class PlaceChunks(CountChunks):
    def run(self, args: ChunkArgs) -> None:
        isa.await_earlier_kernels()
        sort = args.sort
        experts = Int32(sort.experts)
        own_expert = isa.thread_index()
        by_warp = self._count(args)
        total, in_earlier_chunks = self._add_up_chunks(args)
        end = _running_total(total)
        is_first_chunk = cute.arch.block_idx()[0] == 0
        isa.store(sort.ends + Int64(own_expert) * 4, end, live=is_first_chunk & (own_expert < experts))

        next_row = end - total + in_earlier_chunks
        for warp, count in enumerate(by_warp):
            isa.store_shared(_cell(warp, own_expert), [next_row])
            next_row = next_row + count
        _sync()

        for choice, expert, row in self._numbered_choices(args):
            with when(expert <= experts):
                isa.store(sort.places + Int64(choice) * 4, select(expert < experts, row, -1))
                isa.store(sort.sources + Int64(row) * 4, quotient(choice, sort.top_k))
                isa.store(sort.sorted_weights + Int64(row) * 4, self.sort.weight(sort, choice))

    def _add_up_chunks(self, args: ChunkArgs) -> tuple[Scalar, Scalar]:
        """The choices of this thread's expert: in all chunks, and in those before this block's."""
        has_expert = isa.thread_index() <= Int32(args.sort.experts)
        total = Var(0)
        earlier = Var(0)
        for first in loop(0, _CHUNKS, _IN_FLIGHT):
            chunks = [first + step for step in range(_IN_FLIGHT)]
            counts = [isa.load(self._count_address(args, chunk), live=has_expert) for chunk in chunks]
            for chunk, count in zip(chunks, counts, strict=True):
                total.set(total.get() + count)
                earlier.set(earlier.get() + select(chunk < cute.arch.block_idx()[0], count, 0))
        return total.get(), earlier.get()


def _running_total(value: Scalar) -> Scalar:
    """Over the block's threads, up to and including this one."""
    lane = isa.lane_index()
    by_warp = shared_base() + _TABLE_BYTES
    in_warp = isa.scan(value, operator.add)
    isa.store_shared(by_warp + isa.warp_index() * 4, [in_warp], live=lane == WARP - 1)
    _sync()
    (of_warp,) = isa.load_shared(by_warp + select(lane < _WARPS, lane, 0) * 4)
    return in_warp + isa.warp_reduce("add", select(lane < isa.warp_index(), of_warp, 0))


def suits_chunks(step: Route) -> bool:
    tokens, top_k, _ = step.ids.shape
    return tokens * top_k >= _LEAST_CHOICES and step.experts + 2 <= _THREADS


def launch_in_chunks(step: Route, new_scratch: Callable[[str, int], str]) -> list[Launch]:
    sort, sort_args, results = sort_parts(step)
    counts = new_scratch(I32, _CHUNKS * (step.experts + 1))
    counting_args = ChunkArgs(sort_args.without_results(), counts)
    return [
        Launch(CountChunks(sort), counting_args, {counts}),
        Launch(PlaceChunks(sort), ChunkArgs(sort_args, counts), results),
    ]
