"""The usual K-loop: one stage's MMAs run while the next stage's are issued."""

from dataclasses import dataclass

from ...core.constants import STEP
from ...core.scheduler import Tile
from ...isa.dsl import greatest, loop
from .. import wgmma
from .direct import Accumulators, Direct, StageMmas
from .protocol import Consumer


@dataclass(frozen=True)
class Overlapped(Direct):
    @property
    def accumulator_registers(self) -> int:
        return self.config.accumulators

    def _accumulate(self, consumer: Consumer, tile: Tile, mmas: StageMmas, totals: Accumulators) -> None:
        stages = consumer.stages
        count = self._stage_count(tile)
        # A ragged depth fills its last stage by half on average, so that stage is taken a step at a time.
        has_tail = self.spec.kind == "ragged_depth" and not self.spec.two_planes
        for step in loop(0, count - 1 if has_tail else count):
            consumer.await_stage(first=step == 0, last=step == count - 1)
            mmas.issue(totals)
            wgmma.wait(1)
            if consumer.borrowed:  # By now the last tile's stores have had a stage's time to drain.
                consumer.borrowed.give_back(step == 1)
            stages.release(mmas.running.get(), step > 0)
            mmas.running.set(stages.index.get())
            stages.advance()
        if has_tail:
            consumer.await_stage(first=count == 1, last=True)
            left = tile.depth_end - tile.depth_start - (count - 1) * self.shape.depth
            for step in loop(0, greatest((left + (STEP - 1)) >> 4, 1)):
                mmas.issue(totals, steps=[step])
                wgmma.wait(1)
                stages.release(mmas.running.get(), (step == 0) & (count > 1))
            mmas.running.set(stages.index.get())
            stages.advance()
        wgmma.wait(0, totals)
        stages.release(mmas.running.get())
