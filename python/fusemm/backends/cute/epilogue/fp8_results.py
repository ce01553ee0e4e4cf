"""Quantises a result for the next FP8 product, as `QuantizeRows` would after a store in 16 bits."""

from cutlass import Int32

from ....formats.layouts import FP8_BLOCK
from ....formula.record import RUN
from ..isa import convert, fp8_blocks
from ..isa import instructions as isa
from ..isa.dsl import Scalar, as_bits, instruction, select
from . import fragments
from .fragments import ROW_STEPS, Fragment, lane_row
from .tensor_io import Subtile, TensorIO

_RUNS = FP8_BLOCK // RUN


class Fp8Results:
    """Holds a strip's runs, as pairs of 16-bit numbers, until they make a block."""

    def __init__(self, values: TensorIO, scales: TensorIO, dtype: str) -> None:
        self._values = values
        self._scales = scales
        self._dtype = dtype
        self._held: list[tuple[Subtile, list[list[Scalar]]]] = []
        self._larger = instruction(f"max.NaN.xorsign.abs.{convert.HALF_PAIRS[dtype]}", Int32)

    def add(self, subtile: Subtile, fragment: Fragment) -> None:
        rows = [
            [convert.encode_pair(row[i], row[i + 1], self._dtype) for i in range(0, 8, 2)]
            for row in fragments.full(fragment)
        ]
        self._held.append((subtile, rows))
        if len(self._held) == _RUNS:
            for r in range(2):
                self._store_row(r)
            self._held = []

    def _largest(self, r: int) -> Scalar:
        by_run = [
            select(subtile.column < self._values.width, fragments.fold(rows[r], self._larger), 0)
            for subtile, rows in self._held
        ]
        pair = fragments.fold(by_run, self._larger)
        for distance in (1, 2):
            pair = self._larger(pair, isa.shuffle(pair, distance, "bfly"))
        return convert.larger(*map(convert.absolute, convert.decode_pair(pair, self._dtype)))

    def _store_row(self, r: int) -> None:
        first = self._held[0][0]
        quarter = isa.lane_index() & 3
        row = first.row + lane_row() + ROW_STEPS[r]
        exists = row < first.tile.row_end
        scale, inverse = fp8_blocks.scale_and_inverse(self._largest(r))
        isa.store(
            self._scales.address(row, first.column),
            as_bits(scale),
            live=exists & (quarter == 0) & (first.column < self._values.width),
        )
        numbers = [
            value for _, rows in self._held for pair in rows[r] for value in convert.decode_pair(pair, self._dtype)
        ]
        words = [fp8_blocks.encode_four(numbers[i : i + 4], inverse) for i in range(0, len(numbers), 4)]
        for half in range(2):
            column = first.column + half * FP8_BLOCK // 2 + quarter * 16
            piece = _own_piece(words[4 * half : 4 * half + 4])
            isa.store_vector(self._values.address(row, column), piece, exists & (column < self._values.width))


def _own_piece(words: list[Scalar]) -> list[Scalar]:
    """Word i holds this lane's two pairs of the i-th 16 columns. Lane i of each four gets all 16, in order."""
    words = list(words)
    for distance in (1, 2):
        upper = (isa.lane_index() & distance) != 0
        for low in (i for i in range(4) if not i & distance):
            high = low + distance
            received = isa.shuffle(select(upper, words[low], words[high]), distance, "bfly")
            words[low] = select(upper, received, words[low])
            words[high] = select(upper, words[high], received)
    return [convert.pick_bytes(words[i], words[i + 1], halves) for halves in (0x5410, 0x7632) for i in (0, 2)]
