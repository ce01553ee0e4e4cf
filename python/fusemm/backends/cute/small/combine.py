"""Sums each token's results, in the order of its choices."""

from dataclasses import dataclass

from cutlass import Int32, Int64

from ....formats.dtypes import BITS
from ....program.steps import Combine
from ..core.arguments import Address, Size
from ..core.launch import Launch
from ..isa import convert
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, as_bits, loop, select, when
from .flat import Flat, blocks_for, global_thread

_IN_FLIGHT = 8  # Loads that each thread issues before it uses the first.


@dataclass(frozen=True)
class CombineArgs:
    source: Address
    places: Address
    target: Address
    rows: Size
    pieces: Size  # In a row.
    count: Size
    blocks: Size


@dataclass(frozen=True)
class CombineRows(Flat):
    """Each thread sums one piece of a row: 16 bytes, or one element where rows are not aligned."""

    source_dtype: str
    target_dtype: str
    elements: int

    Args = CombineArgs

    def _read(self, address: Scalar, live: Scalar) -> list[Scalar]:
        if self.elements == 1:
            return [isa.load(address, BITS[self.source_dtype], live)]
        return isa.load_vector(address, live)

    def _decode(self, words: list[Scalar]) -> list[Scalar]:
        if len(words) == self.elements:
            return [convert.decode(word, self.source_dtype) for word in words]
        return [value for word in words for value in convert.decode_pair(word, self.source_dtype)]

    def run(self, args: CombineArgs) -> None:
        isa.await_earlier_kernels()
        pieces = args.pieces
        count = Int32(args.count)
        row = global_thread() // pieces
        piece = global_thread() - row * pieces
        piece_bytes = self.elements * BITS[self.source_dtype] // 8
        with when(row < args.rows):
            totals = [Var(0.0) for _ in range(self.elements)]
            listed = args.places + row * args.count * 4
            for first in loop(0, count, _IN_FLIGHT):
                slots = [first + step for step in range(_IN_FLIGHT)]
                places = [
                    select(slot < count, isa.load(listed + Int64(slot) * 4, live=slot < count), -1) for slot in slots
                ]
                addresses = [args.source + (Int64(place) * pieces + piece) * piece_bytes for place in places]
                loaded = [self._read(address, place >= 0) for address, place in zip(addresses, places, strict=True)]
                for words in loaded:
                    for total, value in zip(totals, self._decode(words), strict=True):
                        total.set(total.get() + value)
            self._write(args.target, [total.get() for total in totals])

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


def launch_combine(step: Combine) -> Launch:
    rows, width, _ = step.target.shape
    bits = BITS[step.target.dtype]
    in_vectors = step.source.dtype == step.target.dtype and width * bits % 128 == 0
    kernel = CombineRows(step.source.dtype, step.target.dtype, 128 // bits if in_vectors else 1)
    pieces = width // kernel.elements
    args = CombineArgs(
        step.source.buffer, step.places, step.target.buffer, rows, pieces, step.count, blocks_for(rows * pieces)
    )
    return Launch(kernel, args, {step.target.buffer})
