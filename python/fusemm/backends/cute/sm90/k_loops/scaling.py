"""The K-loop for FP8 with float scales: one for each token and stage, and one for each block of weights.

A stage's MMAs start from zero, and their sum joins the total in one multiply-add with both scales. The tile is taken in
chunks, so that the sum needs few registers. While one warpgroup adds a chunk, the other's MMAs run.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Float32

from .....formats.layouts import FP8_BLOCK, round_up
from ...core.arguments import TileArgs
from ...core.constants import LINE_BYTES, STRIP
from ...core.scheduler import Tile
from ...epilogue.fragments import ROW_STEPS, lane_row
from ...isa import instructions as isa
from ...isa.dsl import Scalar, Var, as_float, instruction, loop, select, shared_base, when
from ...operands.fp8_scales import SCALE_BYTES, ScaleLine, token_scales, weight_scales
from ...operands.loaders import Issue, Loader
from ...operands.shared_memory import StageLayout
from .. import wgmma
from .direct import Accumulators, Direct, StageMmas
from .protocol import PRODUCER_THREADS, Consumer, StageCopy

_WIDEST_CHUNK = 128
_multiply_add = instruction("fma.rn.f32", Float32)


@dataclass(frozen=True)
class Scaling(Direct):
    """A stage's scales are those of its tokens, and then one for each `weight_rows` of its weights."""

    weight_rows: int = FP8_BLOCK  # Of a tile, that always lie in one block.

    @property
    def _weight_scales(self) -> int:
        return self.shape.n // self.weight_rows if self.spec.b.scales else 0

    @property
    def _chunk(self) -> int:
        return _WIDEST_CHUNK if self.shape.n % _WIDEST_CHUNK == 0 else self.shape.n

    @property
    def stage_layout(self) -> StageLayout:
        scale_bytes = round_up((self.shape.m + self._weight_scales) * SCALE_BYTES, 16)
        return super().stage_layout._replace(scale_bytes=scale_bytes)

    @property
    def needs_copy_threads(self) -> bool:
        return True

    @property
    def accumulator_registers(self) -> int:
        return self.config.accumulators + self._chunk // 2

    def unsupported_reason(self) -> str | None:
        if self.shape.m > PRODUCER_THREADS:
            return "each of the producer's threads copies the scale of one token"
        return super().unsupported_reason()

    def copies(self, args: TileArgs, tile: Tile, values: Sequence[tuple[Loader, Issue]]) -> list[StageCopy]:
        thread = isa.thread_index()
        copies = [self._scale_copy(token_scales(self.spec, args, tile, thread), 0, self.shape.m)]
        if self.spec.b.scales:
            of_weights = weight_scales(self.shape, args, tile, thread * self.weight_rows)
            copies.append(self._scale_copy(of_weights, self.shape.m, self._weight_scales))
        return super().copies(args, tile, values) + copies

    def _scale_copy(self, line: ScaleLine, place: int, count: int) -> StageCopy:
        """The first `count` threads each copy a scale, to the stage's from `place` on."""
        thread = isa.thread_index()
        size = select(line.exists, SCALE_BYTES, 0)

        def start(shared: Scalar, depth: Scalar, barrier: Scalar) -> None:
            source = line.address(depth)
            with when(thread < count if count < PRODUCER_THREADS else True):
                isa.copy_word_async(shared + thread * SCALE_BYTES, source, SCALE_BYTES, size)

        memory = self.memory
        return StageCopy(start, memory.scales_offset + place * SCALE_BYTES, memory.layout.scale_bytes, tma_bytes=0)

    def _accumulate(self, consumer: Consumer, tile: Tile, mmas: StageMmas, totals: Accumulators) -> None:
        stages = consumer.stages
        memory = self.memory
        partial = [Var(0.0) for _ in range(self._chunk // 2)]
        pieces = [(mma, column) for mma in range(len(totals)) for column in range(0, self.shape.n, self._chunk)]
        own_rows = [mma_row + (consumer.warp & 3) * STRIP + lane_row() for mma_row in mmas.rows]
        count = self._stage_count(tile)
        for step in loop(0, count):
            consumer.await_stage(first=step == 0, last=step == count - 1)
            scales = shared_base() + memory.scales_offset + stages.index.get() * memory.layout.scale_bytes
            for mma, column in pieces:
                mmas.issue_chunk(partial, mma, column * LINE_BYTES)
                factors = self._factors(scales, own_rows[mma], column)
                wgmma.wait(0, [partial])
                if (mma, column) == pieces[-1]:
                    isa.sync_warp()  # One lane releases what all have read.
                    stages.release(stages.index.get())
                for cell, (total, value) in enumerate(zip(totals[mma][column // 2 :], partial, strict=False)):
                    eight, place = divmod(cell, 4)
                    factor = factors[8 * eight // self.weight_rows][place // 2]
                    total.set(_multiply_add(value.get(), factor, total.get()))
            stages.advance()

    def _factors(self, scales: Scalar, row: Scalar, first_column: int) -> list[list[Scalar]]:
        """For each `weight_rows` of a chunk's columns, the factors of this lane's two rows."""

        def read(place: Scalar) -> Scalar:
            return as_float(isa.load_shared(scales + place * SCALE_BYTES)[0])

        by_row = [read(row + below) for below in ROW_STEPS]
        columns = range(first_column, first_column + self._chunk, self.weight_rows)
        if not self.spec.b.scales:
            return [by_row for _ in columns]
        by_column = [read(self.shape.m + column // self.weight_rows) for column in columns]
        return [[of_row * of_column for of_row in by_row] for of_column in by_column]
