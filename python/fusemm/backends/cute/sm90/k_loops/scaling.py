"""The K-loop for FP8 with float scales: one for each token and stage, and one for each block of weights.

A stage's MMAs start from zero, and their sum joins the total in one multiply-add with both scales. The tile is taken in
chunks, so that the sum needs few registers. While one warpgroup adds a chunk, the other's MMAs run.

That leaves no slack: any cycle between one chunk's last MMA and the next one's first is lost. So all else is done
while MMAs run, be it waiting for the next stage, reading its scales, freeing the last one, or the loop's own branch.
Shared memory answers slowly meanwhile, so scales are read a whole chunk before their first use.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from cutlass import Float32

from .....formats.layouts import FP8_BLOCK
from ...core.arguments import TileArgs
from ...core.constants import LINE_BYTES, STRIP
from ...core.scheduler import Tile
from ...epilogue.fragments import ROW_STEPS, lane_row
from ...isa import convert
from ...isa import instructions as isa
from ...isa.dsl import Scalar, Var, loop
from ...operands.loaders import Issue, Loader
from ...operands.shared_memory import StageLayout
from .. import wgmma
from .direct import Accumulators, Direct, StageMmas
from .protocol import PRODUCER_THREADS, Consumer, StageCopy
from .staged_scales import Factors, StagedScales

_WIDEST_CHUNK = 128


@dataclass(frozen=True)
class Scaling(Direct):
    weight_rows: int = FP8_BLOCK  # Of a tile, that always lie in one block.
    scales_by_tma: bool = False  # The tokens' scales.

    @property
    def _scales(self) -> StagedScales:
        return StagedScales(self.spec, self.shape, self.weight_rows, self.scales_by_tma)

    @property
    def _chunk(self) -> int:
        return _WIDEST_CHUNK if self.shape.n % _WIDEST_CHUNK == 0 else self.shape.n

    @property
    def stage_layout(self) -> StageLayout:
        return super().stage_layout._replace(scale_bytes=self._scales.bytes)

    @property
    def needs_copy_threads(self) -> bool:
        return not self.scales_by_tma

    @property
    def accumulator_registers(self) -> int:
        return self.config.accumulators + self._chunk // 2

    def unsupported_reason(self) -> str | None:
        if self.shape.m > PRODUCER_THREADS:
            return "each of the producer's threads copies the scale of one token"
        return super().unsupported_reason()

    def copies(self, args: TileArgs, tile: Tile, values: Sequence[tuple[Loader, Issue]]) -> list[StageCopy]:
        return super().copies(args, tile, values) + self._scales.copies(args, tile, self.memory.scales_offset)

    def _accumulate(self, consumer: Consumer, tile: Tile, mmas: StageMmas, totals: Accumulators) -> None:
        stages = consumer.stages
        partial = [Var(0.0) for _ in range(self._chunk // 2)]
        chunks = [(mma, column) for mma in range(len(totals)) for column in range(0, self.shape.n, self._chunk)]
        count = self._stage_count(tile)
        first_token = self._scales.first_token(tile) + (consumer.warp & 3) * STRIP + lane_row()
        tokens = [first_token + mma_row + below for mma_row in mmas.rows for below in ROW_STEPS]
        scales = self._scales.reader(self.memory.scales_offset, tokens)

        def issue(mma: int, column: int) -> None:
            mmas.issue_chunk(partial, mma, column * LINE_BYTES)

        def finish_stage(following_is_last: Scalar | None) -> None:
            """Its first chunk has been issued. So will that of the following stage, if there is one."""
            own_stage = stages.index.get()
            factors = scales.factors()
            for chunk, following in pairwise(chunks):
                self._add_chunk(totals, partial, *chunk, factors)
                issue(*following)
            stages.advance()
            if following_is_last is not None:
                consumer.await_stage(first=False, last=following_is_last)
                scales.request(stages.index.get())
            self._add_chunk(totals, partial, *chunks[-1], factors)
            if following_is_last is not None:
                issue(*chunks[0])
            isa.sync_warp()  # One lane releases what all have read.
            stages.release(own_stage)

        consumer.await_stage(first=True, last=count == 1)
        scales.request(stages.index.get())
        issue(*chunks[0])
        if not self.spec.starts_with_addends:
            zero = isa.settled(Float32(0))  # A plain zero would have the totals cleared before the first MMA.
            for total in (total for cells in totals for total in cells):
                total.set(zero)
        for number in loop(1, count):
            finish_stage(following_is_last=number == count - 1)
        finish_stage(None)

    def _add_chunk(self, totals: Accumulators, partial: list[Var], mma: int, column: int, factors: Factors) -> None:
        wgmma.wait(0, [partial])
        for cell, (total, value) in enumerate(zip(totals[mma][column // 2 :], partial, strict=False)):
            eight, place = divmod(cell, 4)
            factor = factors[2 * mma + place // 2][(column + 8 * eight) // self.weight_rows]
            total.set(convert.multiply_add(value.get(), factor, total.get()))
