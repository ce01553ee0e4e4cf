"""`DecodingGemm` for quantised weights that are stored transposed. `operands/turned.py` says how they are read."""

from dataclasses import dataclass

from ....formula.record import RUN
from ..core.arguments import TileArgs
from ..core.constants import STRIP
from ..core.scheduler import Tile
from ..epilogue.fragments import CELLS, ROW_STEPS, Fragment, from_accumulator, lane_column, lane_row
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, as_bits, as_float, shared_base
from ..operands.decoders import Decoder
from ..operands.dequantizer import Dequantizer
from ..operands.turned import TurnedCopyLoader, TurnedDecoder, row_in_run, turned_scales
from ..spec import PANEL, TileShape
from .decoding import FRAGMENT_BYTES, DecodingGemm


@dataclass(frozen=True)
class TurnedGemm(DecodingGemm):
    block_rows: int = RUN  # Of a run, that share a scale.

    WeightLoader = TurnedCopyLoader

    @property
    def shape(self) -> TileShape:
        return TileShape(self.config.tile_m, self.config.tile_n, PANEL, self.spec.pairing)

    @property
    def handover_bytes(self) -> int:
        """Each warp puts one fragment at a time in order."""
        return self.shape.n // RUN * FRAGMENT_BYTES

    def _decoding(self, args: TileArgs, tile: Tile, own_row: Scalar) -> tuple[Decoder, Dequantizer]:
        spec = self.spec
        decoder = TurnedDecoder(spec.b.dtype, spec.a.dtype, own_row, isa.lane_index(), self.shape.n * spec.b.bits // 8)
        return decoder, turned_scales(spec, args, tile, decoder, own_row, self.block_rows)

    def _fetch(self, accumulators: list[list[Var]], own_run: Scalar, strip: int, run: int, side: int) -> Fragment:
        """The run's weights came in another order, so its columns change lanes, two at a time."""
        memory = shared_base() + own_run * FRAGMENT_BYTES

        def place(below: int, column: Scalar) -> Scalar:
            row = lane_row() + below
            return memory + (row * RUN + (column ^ (row & 3) * 8)) * 4

        isa.sync_warp()
        for mma in range(RUN // STRIP):
            for cell in range(4):
                row, odd = divmod(cell, 2)
                column = row_in_run(self.spec.b.bits, lane_column() + odd, mma, 0)
                pair = [accumulators[strip][4 * (2 * mma + lower) + cell].get() for lower in range(2)]
                isa.store_shared(place(ROW_STEPS[row], column), [as_bits(value) for value in pair])
        isa.sync_warp()
        places = [place(below, 8 * eight + lane_column()) for eight in range(CELLS // 4) for below in ROW_STEPS]
        return from_accumulator([as_float(word) for at in places for word in isa.load_shared(at, count=2)])
