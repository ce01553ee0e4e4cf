"""The K-loop for plain FP8, whose MMAs accumulate with too few bits: each stage's sum is added to a float32 total."""

from dataclasses import dataclass

from ...core.scheduler import Tile
from ...isa.dsl import Var, loop
from .. import wgmma
from .direct import Accumulators, Direct, StageMmas
from .protocol import Consumer


@dataclass(frozen=True)
class Promoting(Direct):
    @property
    def accumulator_registers(self) -> int:
        return 2 * self.config.accumulators

    def _accumulate(self, consumer: Consumer, tile: Tile, mmas: StageMmas, totals: Accumulators) -> None:
        stages = consumer.stages
        partials = [[Var(0.0) for _ in cells] for cells in totals]
        count = self._stage_count(tile)
        for step in loop(0, count):
            consumer.await_stage(first=step == 0, last=step == count - 1)
            mmas.issue(partials, overwrite=True)
            wgmma.wait(0, partials)
            stages.release(stages.index.get())
            for total_cells, partial_cells in zip(totals, partials, strict=True):
                for total, partial in zip(total_cells, partial_cells, strict=True):
                    total.set(total.get() + partial.get())
            stages.advance()
