"""Brings weights from a stage into the registers of an MMA, as pairs of 16-bit numbers.

There is one decoder for each type of stored value. A lane holds, of each 16 by 16 block, rows `lane / 4` and 8 further
down, and of those the two elements from `2 * (lane % 4)` and the two 8 further on. That suits WGMMA's A and
`mma.sync`'s B alike.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable

from cutlass import Int32

from ....formats.dtypes import BF16, FP4
from ..core.constants import LINE_BYTES, STRIP
from ..isa import convert
from ..isa import instructions as isa
from ..isa.dsl import Scalar, instruction

TABLE_BYTES = 256 * LINE_BYTES  # For FP4: the two values of each byte, once for each lane.
_FP4_BIAS = 0x7E807E80  # 2^126, twice.
_FP4_FIELDS = 0x81C081C0 - 2**32  # The sign, and the three bits at the foot of the exponent, twice.
pick_bytes = instruction("prmt.b32", Int32)
_dot_bytes = instruction("dp4a.u32.u32", Int32)
_multiply = instruction("mul.bf16x2", Int32)


class StageReader:
    """Reads one stage at a time, and each thing in it only once."""

    def open(self, address: Scalar) -> None:
        self.address = address
        self._loaded: dict[Hashable, list[Scalar]] = {}

    def once(self, key: Hashable, load: Callable[..., list[Scalar]], *arguments: Scalar) -> list[Scalar]:
        if key not in self._loaded:
            self._loaded[key] = load(*arguments)
        return self._loaded[key]


class Decoder(StageReader, ABC):
    """For a warp whose rows of weights start at `row` of the stage's lines."""

    def __init__(self, dtype: str, line_bytes: int, row: Scalar, lane: Scalar) -> None:
        self.dtype = dtype
        self.line_bytes = line_bytes
        self.quarter = lane & 3  # Four lanes share a row.
        self.own_row = row + (lane >> 2)
        line, byte = self._place(row, lane)
        self._start = isa.swizzled(line * line_bytes + byte, line_bytes)

    def _place(self, row: Scalar, lane: Scalar) -> tuple[Scalar, Scalar]:
        """The line, and the byte in it, from which this lane reads."""
        return self.own_row, 0

    def _piece_address(self, below: int, piece: int) -> Scalar:
        """Of that 16-byte piece of this lane's line, or of a line a multiple of 8 `below` it."""
        return self.address + (self._start ^ (piece * 16)) + below * self.line_bytes

    @abstractmethod
    def pair(self, below: int, step: int, further: int) -> Scalar:
        """Two exact bf16 values of the row that far `below` the lane's first, from that step of 16 into the stage."""


class Fp8Decoder(Decoder):
    def _place(self, row: Scalar, lane: Scalar) -> tuple[Scalar, Scalar]:
        return self.own_row, self.quarter * 2

    def pair(self, below: int, step: int, further: int) -> Scalar:
        (codes,) = isa.load_shared(self._piece_address(below, step) + 8 * further, 16)
        return convert.recode_pair(codes, self.dtype, BF16)


class ShuffledFp8Decoder(Decoder):
    """Reads whole words, for tokens whose depth is shuffled to match. Shared memory is what limits large tiles."""

    def _place(self, row: Scalar, lane: Scalar) -> tuple[Scalar, Scalar]:
        return row + (lane & 15), lane & 16  # For `ldmatrix`, each lane names 16 bytes of one row.

    def pair(self, below: int, step: int, further: int) -> Scalar:
        strip, row_in_strip = divmod(below, STRIP)
        two_steps, odd_step = divmod(step, 2)
        address = self._piece_address(strip * STRIP, 2 * two_steps)
        words = self.once((strip, two_steps), isa.load_matrices, address)
        return convert.recode_pair(words[2 * odd_step + row_in_strip // 8], self.dtype, BF16, further)


class Fp4Decoder(Decoder):
    """Looking a pair up in the table takes two instructions, and working it out takes five."""

    def __init__(
        self, line_bytes: int, row: Scalar, lane: Scalar, base: Scalar, table_offset: int, spares_memory: bool
    ) -> None:
        super().__init__(FP4, line_bytes, row, lane)
        self._table = base + table_offset + lane * 4
        self._spares_memory = spares_memory  # Large MMAs leave shared memory time for only half of the look-ups.

    def pair(self, below: int, step: int, further: int) -> Scalar:
        piece, odd_step = divmod(step, 2)
        words = self.once((below, piece), isa.load_shared, self._piece_address(below, piece), 32, 4)
        word = words[2 * odd_step + further]  # This lane's pair is one of its bytes.
        if further and self._spares_memory:
            return self._worked_out(word)
        # A dot product of bytes picks this lane's and multiplies it by the table's stride.
        return isa.load_shared(_dot_bytes(word, Int32(LINE_BYTES) << self.quarter * 8, self._table))[0]

    def _worked_out(self, word: Scalar) -> Scalar:
        """Each nibble moves to the foot of a bf16's exponent, which reads as 2^-126 of its value, subnormal or not."""
        nibbles = pick_bytes(word * 16, word, self.quarter * 0x1111 + 0xC480)  # Each atop a byte, its sign above.
        return _multiply((nibbles * 4) & _FP4_FIELDS, _FP4_BIAS)


def fill_table(table: Scalar, byte: Scalar) -> None:
    """One thread for each byte."""
    pair = convert.recode_pair(byte, FP4, BF16)
    for piece in range(8):
        isa.store_shared(table + byte * LINE_BYTES + ((byte + piece) & 7) * 16, [pair] * 4)
