"""`RegisterWeights` for quantised weights that are stored transposed. `operands/turned.py` says how they are read."""

from dataclasses import dataclass
from functools import partial

from .....formula.record import RUN
from ...core.arguments import TileArgs
from ...core.constants import MMA_ROWS, STRIP
from ...core.scheduler import Tile
from ...epilogue.driver import Fetch
from ...epilogue.fragments import CELLS, Fragment, from_accumulator
from ...isa import instructions as isa
from ...isa.dsl import Scalar, Var, shared_base
from ...operands.decoders import PAIR_PLACES
from ...operands.turned import TurnedDecoder, row_in_run, turned_scales
from ...spec import PANEL
from .addends import between_addends
from .protocol import Consumer, Strips, live_mmas
from .register_weights import RegisterWeights, cells_by_weight
from .transposing import transposed_by_runs

_MMAS = RUN // STRIP  # Over which a warp's run is spread.


@dataclass(frozen=True)
class TurnedWeights(RegisterWeights):
    block_rows: int = RUN  # Of a run, that share a scale.

    @property
    def line_bytes(self) -> int:
        """What a stage holds of each of the tile's rows, though not in one line."""
        return PANEL * self.spec.b.bits // 8

    @property
    def table_bytes(self) -> int:
        return 0

    def unsupported_reason(self) -> str | None:
        if self.weight_mmas != _MMAS or self.spec.pairing != "single":
            return "each warp must take one whole run of the weights"
        return super().unsupported_reason()

    def multiply(self, consumer: Consumer, tile: Tile, strips: Strips) -> Fetch:
        row_of = partial(row_in_run, self.spec.b.bits)
        own_row = consumer.warp * RUN
        accumulators = [[Var(0.0) for _ in range(self.shape.m // 2)] for _ in range(_MMAS)]
        reader = _TurnedReader(self, consumer.args, tile, own_row)
        # An addend's weights are read as strips, in which a lane names the row of its own number.
        lane = isa.lane_index()
        addend_rows = [own_row + row_of(lane & 7, mma, (lane >> 3) & 1) - (lane & 15) for mma in range(_MMAS)]
        for live in live_mmas(tile, range(0, self.shape.m, MMA_ROWS)):
            used = [cells[: live * MMA_ROWS // 2] for cells in accumulators] if live else []
            add = partial(self._add_stage, consumer, addend_rows, used)
            cells = cells_by_weight(used, lambda mma, lower: own_row + row_of(lane >> 2, mma, lower))
            with between_addends(self, consumer, tile, add if live else None, cells):
                self._accumulate(consumer, tile, used, reader)
        first_rows = [row_of(lane >> 2, mma, 0) for mma in range(_MMAS)]
        by_tokens = transposed_by_runs(accumulators, first_rows, self.shape.m, consumer)

        def fetch(mma: int, run: int, side: int) -> Fragment:
            return from_accumulator(by_tokens[mma][run * CELLS : (run + 1) * CELLS])

        return fetch


class _TurnedReader:
    def __init__(self, k_loop: TurnedWeights, args: TileArgs, tile: Tile, row: Scalar) -> None:
        spec = k_loop.spec
        self._k_loop = k_loop
        self._base = isa.settled(shared_base())
        lane = isa.shuffle(isa.lane_index(), isa.lane_index())  # As in `RegisterWeights`, against spills.
        self._decoder = TurnedDecoder(spec.b.dtype, spec.a.dtype, row, lane)
        self._scales = turned_scales(spec, args, tile, self._decoder, row, k_loop.block_rows)

    def open(self, index: Scalar, number: Scalar) -> None:
        self._decoder.open(self._base + index * self._k_loop.memory.layout.operand_bytes + self._k_loop.panel_bytes)
        self._scales.turn_to(number)

    def prefetch(self, step: int, groups_ahead: int) -> None:
        return None

    def read(self, step: int) -> list[list[Scalar]]:
        return [
            [self._scales.weights(mma * STRIP + lower, step, further) for lower, further in PAIR_PLACES]
            for mma in range(_MMAS)
        ]
