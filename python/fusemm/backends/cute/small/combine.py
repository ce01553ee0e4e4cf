"""Sums each token's results, in the order of its choices."""

from dataclasses import dataclass
from itertools import product

from cutlass import Int32, Int64

from ....formats.dtypes import BITS
from ....formats.layouts import ceil_div
from ....program.steps import Combine
from ..core.arguments import Address, Size
from ..core.launch import Launch
from ..isa import convert
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, as_bits, loop, select, when
from .flat import Flat, blocks_for, global_thread, load_piece

_IN_FLIGHT = 8  # Loads that each thread issues before it uses the first.


@dataclass(frozen=True)
class CombineArgs:
    source: Address
    places: Address
    target: Address
    rows: Size
    pieces: Size  # In a row.
    threads_in_row: Size
    count: Size
    blocks: Size


@dataclass(frozen=True)
class CombineRows(Flat):
    """Each thread sums a few pieces of one row. A piece is 16 bytes, or one element where rows are not aligned."""

    source_dtype: str
    target_dtype: str
    elements: int
    slots: int  # The choices that it loads at once. With few, it takes more pieces, to keep as many loads in flight.

    Args = CombineArgs

    def run(self, args: CombineArgs) -> None:
        isa.await_earlier_kernels()
        count = Int32(args.count)
        row = global_thread() // args.threads_in_row
        first_piece = global_thread() - row * args.threads_in_row
        pieces = [first_piece + turn * args.threads_in_row for turn in range(_IN_FLIGHT // self.slots)]
        piece_bytes = self.elements * BITS[self.source_dtype] // 8
        with when(row < args.rows):
            totals = [[Var(0.0) for _ in range(self.elements)] for _ in pieces]
            listed = args.places + row * args.count * 4
            for first in loop(0, count, self.slots):
                slots = [first + step for step in range(self.slots)]
                places = [
                    select(slot < count, isa.load(listed + Int64(slot) * 4, live=slot < count), -1) for slot in slots
                ]
                loaded = []
                for place, (piece, sums) in product(places, zip(pieces, totals, strict=True)):
                    address = args.source + (Int64(place) * args.pieces + piece) * piece_bytes
                    loaded.append((sums, load_piece(address, piece_bytes, (place >= 0) & (piece < args.pieces))))
                for sums, words in loaded:
                    for total, value in zip(
                        sums, convert.decode_words(words, self.source_dtype, self.elements), strict=True
                    ):
                        total.set(total.get() + value)
            for piece, sums in zip(pieces, totals, strict=True):
                with when(piece < args.pieces):
                    self._write(args.target, row * args.pieces + piece, [total.get() for total in sums])

    def _write(self, target: Scalar, piece: Scalar, values: list[Scalar]) -> None:
        bits = BITS[self.target_dtype]
        address = target + piece * (self.elements * bits // 8)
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
    slots = next((slots for slots in (1, 2, 4) if step.count <= slots), _IN_FLIGHT)
    kernel = CombineRows(step.source.dtype, step.target.dtype, 128 // bits if in_vectors else 1, slots)
    pieces = width // kernel.elements
    threads_in_row = ceil_div(pieces * slots, _IN_FLIGHT)
    buffers = step.source.buffer, step.places, step.target.buffer
    args = CombineArgs(*buffers, rows, pieces, threads_in_row, step.count, blocks_for(rows * threads_in_row))
    return Launch(kernel, args, {step.target.buffer})
