"""Copies each token to the rows of its choices. It is read once, where a gather would read it for each."""

from dataclasses import dataclass

from cutlass import Int32, Int64

from ....formats.dtypes import BITS
from ....program.steps import Spread
from ..core.arguments import Address, Size
from ..core.constants import PIECE_BYTES
from ..core.launch import Launch
from ..isa import instructions as isa
from ..isa.dsl import Scalar, loop, when
from .flat import Flat, blocks_for, global_thread, load_piece

_IN_FLIGHT = 8  # Places that each thread loads before it uses the first.


@dataclass(frozen=True)
class SpreadArgs:
    source: Address
    places: Address
    target: Address
    rows: Size  # Of the source.
    pieces: Size  # In a row.
    count: Size
    blocks: Size


@dataclass(frozen=True)
class SpreadRows(Flat):
    """Each thread takes one piece of one row: 16 bytes, or one element where rows are not aligned."""

    piece_bytes: int

    Args = SpreadArgs

    def _write(self, address: Scalar, words: list[Scalar], live: Scalar) -> None:
        if self.piece_bytes == PIECE_BYTES:
            isa.store_vector(address, words, live)
        else:
            isa.store(address, words[0], 8 * self.piece_bytes, live)

    def run(self, args: SpreadArgs) -> None:
        isa.await_earlier_kernels()
        count = Int32(args.count)
        row = global_thread() // args.pieces
        piece = global_thread() - row * args.pieces
        with when(row < args.rows):
            words = load_piece(args.source + global_thread() * self.piece_bytes, self.piece_bytes)
            listed = args.places + row * args.count * 4
            for first in loop(0, count, _IN_FLIGHT):
                slots = [first + step for step in range(_IN_FLIGHT)]
                places = [isa.load(listed + Int64(slot) * 4, live=slot < count, otherwise=-1) for slot in slots]
                for place in places:
                    target = args.target + (Int64(place) * args.pieces + piece) * self.piece_bytes
                    self._write(target, words, live=place >= 0)


def launch_spread(step: Spread) -> Launch:
    rows, width, _ = step.source.shape
    element_bytes = BITS[step.source.dtype] // 8
    row_bytes = width * element_bytes
    kernel = SpreadRows(element_bytes if row_bytes % PIECE_BYTES else PIECE_BYTES)
    pieces = row_bytes // kernel.piece_bytes
    buffers = step.source.buffer, step.places, step.target.buffer
    args = SpreadArgs(*buffers, rows, pieces, step.count, blocks_for(rows * pieces))
    return Launch(kernel, args, {step.target.buffer})
