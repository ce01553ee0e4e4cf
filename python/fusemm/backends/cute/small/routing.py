"""The two ends of a mixture-of-experts layer: sorting the router's choices, and summing each token's results."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64, cute

from ....formats.dtypes import BITS
from ..core.kernel import Geometry
from ..isa import convert
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, as_bits, least, loop, quotient, select, shared_base, when
from ..isa.instructions import WARP
from .elementwise import Flat, global_thread

_IN_FLIGHT = 8  # Loads that each thread issues before it uses the first.


@dataclass(frozen=True)
class SortChoices:
    """One block per expert, and one for the choices of none. Each reads all choices twice: to count, then to place.

    That repeats work, but takes one launch, no scratch and no atomics, and the ids stay in L2.
    """

    id_dtype: str
    weight_dtype: str
    compact_ids: bool

    PER_SM = 2  # Blocks that run at once.

    def prepare(self, args: Mapping[str, Any]) -> tuple[Geometry, dict[str, Any]]:
        return Geometry(args["experts"] + 1, WARP * WARP, shared_bytes=WARP * 8), {}

    def _address(self, args: Mapping[str, Any], name: str, choice: Scalar, dtype: str) -> Scalar:
        offset = Int64(choice)
        if name != "ids" or not self.compact_ids:
            token = Int64(quotient(choice, args["top_k"]))
            offset = token * args[f"{name}.down"] + (offset - token * args["top_k"]) * args[f"{name}.across"]
        return args[name] + offset * (BITS[dtype] // 8)

    def _choices(self, args: Mapping[str, Any]) -> Iterator[tuple[Scalar, Scalar]]:
        """This warp's share in order, as (index, expert). Past its end the expert is one that no block has."""
        count, experts = Int32(args["choices"]), Int32(args["experts"])
        share = quotient(count + (WARP * WARP - 1), WARP * WARP) * WARP
        first = isa.warp_index() * share
        end = least(first + share, count)
        for start in loop(first, end, WARP * _IN_FLIGHT):
            choices = [start + step * WARP + isa.lane_index() for step in range(_IN_FLIGHT)]
            places = [self._address(args, "ids", least(choice, end - 1), self.id_dtype) for choice in choices]
            for choice, found in zip(choices, [isa.load(place, BITS[self.id_dtype]) for place in places], strict=True):
                local = (found >= 0) & (found < type(found)(experts))
                yield choice, select(choice < end, select(local, Int32(found), experts), experts + 1)

    def run(self, args: Mapping[str, Any]) -> None:
        isa.await_earlier_kernels()
        expert, lane, warp = cute.arch.block_idx()[0], isa.lane_index(), isa.warp_index()
        earlier, own = Var(0), Var(0)
        for _, found in self._choices(args):
            earlier.set(earlier.get() + Int32(found < expert))
            own.set(own.get() + Int32(found == expert))
        isa.store_shared(shared_base() + warp * 8, [_warp_sum(earlier.get()), _warp_sum(own.get())])
        isa.sync_threads(0, WARP * WARP)
        each_earlier, each_own = isa.load_shared(shared_base() + lane * 8, count=2)
        start, local = _warp_sum(each_earlier), expert < Int32(args["experts"])
        isa.store(args["ends"] + Int64(expert) * 4, start + _warp_sum(each_own), live=local & (isa.thread_index() == 0))
        next_row = Var(start + _warp_sum(select(lane < warp, each_own, 0)))
        for choice, found in self._choices(args):
            mine = isa.ballot(found == expert)
            with when(found == expert):
                row = next_row.get() + isa.count_bits(mine & ((Int32(1) << lane) - 1))
                isa.store(args["places"] + Int64(choice) * 4, select(local, row, -1))
                isa.store(args["sources"] + Int64(row) * 4, choice)
            next_row.set(next_row.get() + isa.count_bits(mine))
        self._fetch_weights(args, start, start + _warp_sum(each_own))

    def _fetch_weights(self, args: Mapping[str, Any], start: Scalar, end: Scalar) -> None:
        """Apart from the scan, which each would stall. Until now `sources` holds choices, and not yet tokens."""
        isa.sync_threads(0, WARP * WARP)
        for row in loop(start + isa.thread_index(), end, WARP * WARP):
            choice = isa.load(args["sources"] + Int64(row) * 4)
            code = isa.load(self._address(args, "weights", choice, self.weight_dtype), BITS[self.weight_dtype])
            isa.store(args["sorted_weights"] + Int64(row) * 4, as_bits(convert.decode(code, self.weight_dtype)))
            isa.store(args["sources"] + Int64(row) * 4, quotient(choice, args["top_k"]))


@dataclass(frozen=True)
class SortManyChoices(SortChoices):
    """For more experts than blocks run at once. A block takes a `span` of up to 32, and each lane counts for one."""

    def prepare(self, args: Mapping[str, Any]) -> tuple[Geometry, dict[str, Any]]:
        blocks = args["experts"] // args["span"] + 1
        return Geometry(blocks, WARP * WARP, shared_bytes=(WARP + 1) * WARP * 4), {}

    def run(self, args: Mapping[str, Any]) -> None:
        isa.await_earlier_kernels()
        lane = isa.lane_index()
        experts = Int32(args["experts"])
        first = cute.arch.block_idx()[0] * Int32(args["span"])
        last = least(first + Int32(args["span"]) - 1, experts)

        earlier = Var(0)
        own = Var(0)
        for _, found in self._choices(args):
            earlier.set(earlier.get() + Int32(found < first))
            in_span = isa.ballot((found >= first) & (found <= last))
            with when(in_span != 0):
                own.set(own.get() + isa.count_bits(_lanes_that_chose(found - first, in_span)))

        start, total, in_earlier_warps = self._add_up(earlier.get(), own.get())
        expert_end = start + isa.scan(total, operator.add)
        is_local = (first + lane <= last) & (first + lane < experts)
        isa.store(args["ends"] + Int64(first + lane) * 4, expert_end, live=is_local & (isa.warp_index() == 0))

        next_row = Var(expert_end - total + in_earlier_warps)
        for choice, found in self._choices(args):
            is_ours = (found >= first) & (found <= last)
            in_span = isa.ballot(is_ours)
            with when(in_span != 0):
                choosers = _lanes_that_chose(found - first, in_span)
                counting_lane = (found - first) & (WARP - 1)
                lower_rivals = isa.shuffle(choosers, counting_lane) & ((Int32(1) << lane) - 1)
                row = isa.shuffle(next_row.get(), counting_lane) + isa.count_bits(lower_rivals)
                isa.store(args["places"] + Int64(choice) * 4, select(found < experts, row, -1), live=is_ours)
                isa.store(args["sources"] + Int64(row) * 4, choice, live=is_ours)
                next_row.set(next_row.get() + isa.count_bits(choosers))
        self._fetch_weights(args, start, isa.shuffle(expert_end, WARP - 1))

    def _add_up(self, earlier: Scalar, own: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """Over the block: the rows before its span, those of this lane's expert, and those of them in earlier warps."""
        lane = isa.lane_index()
        warp = isa.warp_index()
        earlier_by_warp = shared_base() + WARP * WARP * 4
        isa.store_shared(shared_base() + isa.thread_index() * 4, [own])
        isa.store_shared(earlier_by_warp + warp * 4, [_warp_sum(earlier)])
        isa.sync_threads(0, WARP * WARP)
        counts = [isa.load_shared(shared_base() + (other * WARP + lane) * 4)[0] for other in range(WARP)]
        in_earlier_warps = sum(select(other < warp, count, 0) for other, count in enumerate(counts))
        return _warp_sum(isa.load_shared(earlier_by_warp + lane * 4)[0]), sum(counts), in_earlier_warps


def _lanes_that_chose(number: Scalar, among: Scalar) -> Scalar:
    """In lane i, the mask of those lanes `among` whose `number` is i. It is found bit by bit."""
    for bit in (1, 2, 4, 8, 16):
        having = isa.ballot((number & bit) != 0)
        among = among & select((isa.lane_index() & bit) != 0, having, ~having)
    return among


def _warp_sum(value: Scalar) -> Scalar:
    return isa.warp_reduce("add", value)


@dataclass(frozen=True)
class CombineRows(Flat):
    """Each thread sums one piece of a row: 16 bytes, or one element where rows are not aligned."""

    source_dtype: str
    target_dtype: str
    elements: int

    def _read(self, address: Scalar, live: Scalar) -> list[Scalar]:
        if self.elements == 1:
            return [isa.load(address, BITS[self.source_dtype], live)]
        return isa.load_vector(address, live)

    def _decode(self, words: list[Scalar]) -> list[Scalar]:
        if len(words) == self.elements:
            return [convert.decode(word, self.source_dtype) for word in words]
        return [value for word in words for value in convert.decode_pair(word, self.source_dtype)]

    def run(self, args: Mapping[str, Any]) -> None:
        isa.await_earlier_kernels()
        pieces, count = args["pieces"], Int32(args["count"])
        row = global_thread() // pieces
        piece, piece_bytes = global_thread() - row * pieces, self.elements * BITS[self.source_dtype] // 8
        with when(row < args["rows"]):
            totals, listed = [Var(0.0) for _ in range(self.elements)], args["places"] + row * args["count"] * 4
            for first in loop(0, count, _IN_FLIGHT):
                slots = [first + step for step in range(_IN_FLIGHT)]
                places = [
                    select(slot < count, isa.load(listed + Int64(slot) * 4, live=slot < count), -1) for slot in slots
                ]
                addresses = [args["source"] + (Int64(place) * pieces + piece) * piece_bytes for place in places]
                for words in [
                    self._read(address, place >= 0) for address, place in zip(addresses, places, strict=True)
                ]:
                    for total, value in zip(totals, self._decode(words), strict=True):
                        total.set(total.get() + value)
            self._write(args["target"], [total.get() for total in totals])

    def _write(self, target: Scalar, values: list[Scalar]) -> None:
        bits = BITS[self.target_dtype]
        address = target + global_thread() * (self.elements * bits // 8)
        if self.elements == 1:
            isa.store(address, convert.encode(values[0], self.target_dtype), bits)
        elif bits == 32:
            isa.store_vector(address, [*map(as_bits, values)])
        else:
            isa.store_vector(
                address, [convert.encode_pair(values[i], values[i + 1], self.target_dtype) for i in range(0, 8, 2)]
            )
