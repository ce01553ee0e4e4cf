"""What the K-loops share whose MMAs read both operands straight from the stages."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from .....formats.layouts import FP8_BLOCK
from .....formula.record import RUN
from ...core.arguments import TileArgs
from ...core.constants import LINE_BYTES, MMA_ROWS, STRIP
from ...core.kernel import TensorMaps
from ...core.scheduler import Tile
from ...epilogue.driver import Fetch
from ...epilogue.fragments import CELLS, Fragment, from_accumulator, lane_column
from ...epilogue.plan import LOADS_IN_FLIGHT, Staging
from ...isa import instructions as isa
from ...isa.dsl import Scalar, Var, loop, shared_base
from ...operands.descriptors import descriptor
from ...operands.loaders import Issue, Loader
from ...operands.passes import stages_per_pass
from ...operands.shared_memory import SharedMemory, StageLayout
from ...spec import AddendSpec, GemmSpec, TileShape
from .. import wgmma
from ..config import Config
from .addends import between_addends
from .early_scales import CellsByWeight
from .protocol import Consumer, StageCopy, Strips, live_mmas, passes_of

Accumulators = list[list[Var]]  # For each of a warpgroup's MMAs.

# Registers that accumulators may take. A rolled epilogue keeps them all alive to its end.
_MOST_WITH_UNROLLED_EPILOGUE = 192
_MOST_WITH_ROLLED_EPILOGUE = 128
_LONGEST_UNROLLED_PAIRS = 110  # Where columns pair up there are half as many runs, so a longer formula can be unrolled.


class StageMmas:
    """Issues one warpgroup's MMAs on whichever stage is current."""

    def __init__(
        self, k_loop: "Direct", spec: GemmSpec | AddendSpec, consumer: Consumer, mma_rows: Sequence[Scalar]
    ) -> None:
        self.rows = mma_rows
        self._spec = spec
        self._stages = consumer.stages
        self._stage_units = k_loop.memory.layout.operand_bytes >> 4
        first_row = mma_rows[0] if mma_rows else 0
        a_start = isa.settled(descriptor(shared_base() + first_row * LINE_BYTES, self._spec.a))
        self._b_start = isa.settled(descriptor(shared_base() + k_loop.shape.m * LINE_BYTES, self._spec.b))
        apart = MMA_ROWS * k_loop.config.warpgroups_per_tile * LINE_BYTES >> 4
        self._a_starts = [a_start + mma * apart for mma in range(len(mma_rows))]
        self.running = Var(0)  # For a K-loop that does not wait for them: the stage that the latest MMAs read.

    def issue(self, accumulators: Accumulators, **options: Any) -> None:
        shift = self._stages.index.get() * self._stage_units
        a_starts = [start + shift for start in self._a_starts]
        wgmma.multiply(accumulators, self._spec.a, self._spec.b, a_starts, self._b_start + shift, **options)

    def issue_chunk(self, cells: list[Var], mma: int, b_offset: int) -> None:
        """Overwrites `cells` with one MMA's product with the rows of B that start that many bytes into the tile."""
        shift = self._stages.index.get() * self._stage_units
        b_start = self._b_start + shift + (b_offset >> 4)
        wgmma.multiply([cells], self._spec.a, self._spec.b, [self._a_starts[mma] + shift], b_start, overwrite=True)


def _cells_by_weight(accumulators: Accumulators) -> CellsByWeight:
    """Of each eight columns a thread has two, each in two rows of every MMA."""
    for first in range(0, len(accumulators[0]), 4):
        for odd in range(2):
            cells = [accumulator[first + lower + odd] for accumulator in accumulators for lower in (0, 2)]
            yield 2 * first + lane_column() + odd, cells


@dataclass(frozen=True)
class Direct(ABC):
    spec: GemmSpec
    config: Config

    @property
    def shape(self) -> TileShape:
        return TileShape(self.config.tile_m, self.config.tile_n, self.spec.a.line_depth, self.spec.pairing)

    @property
    def stage_layout(self) -> StageLayout:
        return StageLayout((self.shape.m + self.shape.n) * LINE_BYTES)

    @cached_property
    def memory(self) -> SharedMemory:
        epilogue = self.spec.epilogue
        rolled = epilogue.heavy and self.config.accumulators <= _MOST_WITH_ROLLED_EPILOGUE
        staging = Staging(LOADS_IN_FLIGHT, stores=self.config.store_slots, rolled=rolled, in_stage=self.config.lends)
        pairs_runs = self.shape.columns % (2 * RUN) == 0
        return SharedMemory(self.stage_layout, epilogue, staging, self.config.stages, pairs_runs)

    @property
    def epilogue_columns(self) -> int:
        return self.shape.columns

    @property
    def needs_copy_threads(self) -> bool:
        return self.spec.gathers

    @property
    @abstractmethod
    def accumulator_registers(self) -> int: ...

    def unsupported_reason(self) -> str | None:
        config = self.config
        epilogue = self.spec.epilogue
        if config.mmas < 1 or config.tile_m % MMA_ROWS:
            return "the tile is not made of whole MMAs"
        if config.lends and config.pingpong:
            return "only warpgroups that share a tile can borrow a stage"
        if config.lends and self.spec.addends:
            return "the addends' stages could wait for the one that is lent"
        if config.pingpong and self.spec.early_scales:
            return "a warpgroup would pass its turn on before the addends"
        unrolls = not epilogue.heavy or (self.spec.pairing != "single" and epilogue.length <= _LONGEST_UNROLLED_PAIRS)
        if self.accumulator_registers > (_MOST_WITH_UNROLLED_EPILOGUE if unrolls else _MOST_WITH_ROLLED_EPILOGUE):
            return "the accumulator does not fit in registers"
        if self.memory.stages < (4 if config.lends else 3):
            return "fewer than three stages are left in shared memory"
        if epilogue.fp8_sinks and (self.shape.columns % FP8_BLOCK or self.memory.least_staging.rolled):
            return "the epilogue cannot hold a whole block of its result"
        return self.shape.unsupported_reason(*self.spec.weights)

    def tensor_maps(self, args: TileArgs) -> TensorMaps:
        return {}

    def copies(self, args: TileArgs, tile: Tile, values: Sequence[tuple[Loader, Issue]]) -> list[StageCopy]:
        between = self.memory.layout.operand_bytes
        return [StageCopy.of(loader, start, between) for loader, start in values]

    def set_up(self, warp: Scalar) -> None:
        return None

    def strips(self, tile: Tile, warp: Scalar) -> Strips:
        mmas = range(self.config.mmas)
        if self.config.pingpong:
            mma_rows = [MMA_ROWS * mma for mma in mmas]
        else:  # The warpgroups take alternate MMAs, so that a short tile still occupies both.
            mma_rows = [MMA_ROWS * (2 * mma + (warp >> 2)) for mma in mmas]
        return Strips(tile, mma_rows, (warp & 3) * STRIP)

    def multiply(self, consumer: Consumer, tile: Tile, strips: Strips) -> Fetch:
        accumulators = [[Var(0.0) for _ in range(self.shape.n // 2)] for _ in strips.mma_rows]
        for live in live_mmas(tile, strips.mma_rows):
            rows = strips.mma_rows[:live]
            add = partial(self._add_stage, consumer, rows, accumulators[:live])
            cells = _cells_by_weight(accumulators[:live])
            with between_addends(self, consumer, tile, add if live else None, cells) as for_own_stages:
                mmas = StageMmas(self, self.spec, consumer, rows)
                if live:
                    self._accumulate(for_own_stages, tile, mmas, accumulators[:live])
                else:
                    self._pass_over(for_own_stages, tile)

        def fetch(mma: int, run: int, side: int) -> Fragment:
            first = CELLS * self.shape.accumulator_run(run, side)
            return from_accumulator([cell.get() for cell in accumulators[mma][first : first + CELLS]])

        return fetch

    def _add_stage(
        self, consumer: Consumer, mma_rows: Sequence[Scalar], totals: Accumulators, spec: AddendSpec, steps: Scalar
    ) -> None:
        mmas = StageMmas(self, spec, consumer, mma_rows)
        for step in loop(0, steps):
            mmas.issue(totals, steps=[step])
            wgmma.wait(1)
        wgmma.wait(0, totals)

    def _stage_count(self, tile: Tile) -> Scalar:
        return stages_per_pass(self.shape, tile) * len(passes_of(self))

    @abstractmethod
    def _accumulate(self, consumer: Consumer, tile: Tile, mmas: StageMmas, totals: Accumulators) -> None:
        """Consumes the tile's stages, adding their products to `totals`."""

    def _pass_over(self, consumer: Consumer, tile: Tile) -> None:
        """For a warpgroup whose rows all lie past the group's end. It must still free each stage."""
        stages = consumer.stages
        count = self._stage_count(tile)
        for step in loop(0, count):
            consumer.await_stage(first=step == 0, last=step == count - 1)
            if consumer.borrowed:
                consumer.borrowed.give_back(step == 1)
            stages.release(stages.index.get())
            stages.advance()
