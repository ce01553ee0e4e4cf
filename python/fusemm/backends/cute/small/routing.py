"""The two ends of a mixture-of-experts layer: sorting the router's choices, and summing each token's results."""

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
        # The weights are fetched apart, all at once, since each would stall the scan.
        isa.sync_threads(0, WARP * WARP)
        for row in loop(start + isa.thread_index(), start + _warp_sum(each_own), WARP * WARP):
            choice = isa.load(args["sources"] + Int64(row) * 4)
            code = isa.load(self._address(args, "weights", choice, self.weight_dtype), BITS[self.weight_dtype])
            isa.store(args["sorted_weights"] + Int64(row) * 4, as_bits(convert.decode(code, self.weight_dtype)))
            isa.store(args["sources"] + Int64(row) * 4, quotient(choice, args["top_k"]))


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
