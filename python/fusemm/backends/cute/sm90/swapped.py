"""Hopper's GEMM with its operands swapped: the weights are the MMA's rows, and reach it through registers.

A tile can then have as few as 16 tokens, and block-scaled weights are expanded on their way, so that memory is read at
their own size. The accumulator comes out transposed, and is turned in shared memory before the usual epilogue. The
products and their order are those of `hopper`, and so are the result's bits.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from cutlass import Int32

from ..core.barriers import Loan, Records, Stages
from ..core.kernel import Footprint, Geometry
from ..core.scheduler import Assignment, Tile
from ..epilogue.driver import EpilogueDriver
from ..epilogue.fragments import Fragment, from_accumulator
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, as_bits, as_float, loop, select, shared_base
from ..operands.decoders import WeightReader, fill_table
from ..operands.loaders import Loader
from ..operands.scale_loaders import begin_scales, scale_maps
from ..plan import ATOM, CONSUMER_WARPS, LINE_BYTES, STRIP
from . import wgmma
from .kernel import HopperGemm, Side
from .swapped_plan import SwappedPlan

_TABLE_BARRIER = 4


@dataclass(frozen=True)
class SwappedGemm(HopperGemm):
    plan: SwappedPlan

    @property
    def passes(self) -> list[tuple[Loader, Loader]]:
        return [(a, replace(b, line_bytes=self.plan.line_bytes)) for a, b in super().passes]

    @property
    def footprint(self) -> Footprint:
        return super().footprint._replace(epilogue_columns=self.plan.tile_columns // 2)

    def prepare(self, args: Mapping[str, Any]) -> tuple[Geometry, dict[str, Any]]:
        geometry, maps = super().prepare(args)
        return geometry, maps | scale_maps(self.plan, args)

    def _sides(self, args: Mapping[str, Any], loaders: tuple[Loader, Loader], work: Assignment) -> list[Side]:
        plan, (tokens, weights) = self.plan, super()._sides(args, loaders, work)
        panel_bytes = self.config.tile_m * LINE_BYTES
        sides = [weights._replace(offset=plan.panels * panel_bytes)]
        sides += [tokens._replace(offset=panel * panel_bytes, depth=panel * 64) for panel in range(plan.panels)]
        if plan.b.scales:
            start = begin_scales(plan, args, work.tile)
            sides.append(Side(start, plan.scales_offset, between_stages=plan.scale_bytes, tma_bytes=plan.scale_bytes))
        return sides

    def _consume(self, args: Mapping[str, Any], records: Records, stages: Stages, warp: Scalar) -> None:
        if self.plan.table_bytes:
            fill_table(shared_base() + self.plan.table_offset, warp * isa.WARP + isa.lane_index())
            isa.sync_threads(_TABLE_BARRIER, CONSUMER_WARPS * isa.WARP)
        super()._consume(args, records, stages, warp)

    def _work(self, tile: Tile, stages: Stages, driver: EpilogueDriver, warp: Scalar, loan: Loan | None) -> None:
        plan, config, strip = self.plan, self.config, warp & 3
        column = (warp >> 2) * driver.tile_columns
        atom_rows: list[Scalar] = list(range(0, config.tile_m, ATOM))
        strip_row = strip * STRIP
        if config.tile_m < ATOM:  # Warps without a strip get rows past the end, and skip them unless others wait.
            beyond = select(strip_row < config.tile_m, 0, tile.row_end - tile.row)
            atom_rows, strip_row = ([0], strip_row + beyond) if plan.epilogue.exchanges else ([beyond], strip_row)
        finish = driver.begin(tile._replace(column=tile.column + column), atom_rows, strip_row)
        # An MMA's 64 rows are two runs of the accumulator: adjacent ones, or the two sides of a pair.
        paired = plan.pairing != "single"
        run, side = ((column >> 5), strip >> 1) if paired else ((column >> 5) + (strip >> 1), 0)
        own_row = plan.accumulator_run(run, side) * 32 + (strip & 1) * STRIP
        offsets = [32 * plan.accumulator_run(atom * (1 if paired else 2), 0) for atom in range(plan.weight_atoms)]
        accumulators = [[Var(0.0) for _ in range(config.tile_m // 2)] for _ in offsets]
        reader = WeightReader(plan, driver.args, tile, own_row, offsets)
        for live in self._live_atoms(tile, list(range(0, config.tile_m, ATOM))):
            used = [accumulator[: 32 * live] for accumulator in accumulators] if live else []
            self._expand_and_multiply(tile, stages, used, reader)
        turned = self._turn(accumulators, driver, warp)

        def fetch(atom: int, run: int, side: int) -> Fragment:
            weight_atom, half = (run, side) if paired else divmod(run, 2)
            return from_accumulator(turned[weight_atom][32 * atom + 16 * half :][:16])

        finish(fetch)

    def _expand_and_multiply(
        self, tile: Tile, stages: Stages, accumulators: list[list[Var]], reader: WeightReader
    ) -> None:
        """One group of MMAs runs while the next one's weights are expanded into other registers."""
        plan, panel_bytes = self.plan, self.config.tile_m * LINE_BYTES
        tokens, previous = isa.settled(wgmma.descriptor(shared_base(), plan.a)), Var(Int32(0))
        steps = plan.tile_depth // 16
        group = 1 if plan.weight_atoms * self.config.tile_m > 2 * ATOM else min(steps // 2, 4)  # As registers allow.
        for number in loop(0, self._stage_count(tile)):
            index = stages.index.get()
            stages.await_full()
            reader.open(index, number)
            for first in range(0, steps, group) if accumulators else ():
                taken = range(first, first + group)
                places = [(step // 4 * panel_bytes + step % 4 * 32) >> 4 for step in taken]
                starts = [tokens + index * (plan.stage_bytes >> 4) + place for place in places]
                wgmma.multiply_registers(accumulators, plan.a, [*map(reader.read, taken)], starts)
                wgmma.wait(1)
                if not first:
                    isa.sync_warp()  # One lane releases what all have read.
                    stages.release(previous.get(), number > 0)
            if not accumulators:
                stages.release(index)
            previous.set(index)
            stages.advance()
        if accumulators:
            wgmma.wait(0, accumulators)
            isa.sync_warp()
            stages.release(previous.get())

    def _turn(self, accumulators: list[list[Var]], driver: EpilogueDriver, warp: Scalar) -> list[list[Scalar]]:
        """Transposes, 64 by 64, through the warpgroup's idle store slots.

        Of a 16 by 16 block, weights (w, w + 8) by tokens (t, t + 8) lie in one thread both before and after, and so
        move as 16 bytes. Their place, 8 w + (w ^ t), is free of bank conflicts both ways.
        """
        lane, strip, strips = isa.lane_index(), warp & 3, min(self.config.tile_m, ATOM) // STRIP
        driver.await_slots()
        memory = driver.slots_of(warp & 4)
        eighth, pairs = lane >> 2, [(lane & 3) * 2 + odd for odd in range(2)]
        targets = [memory + strip * 1024 + (eighth * 8 + (eighth ^ token)) * 16 for token in pairs]
        sources = [memory + (strip & (strips - 1)) * 4096 + (weight * 8 + (weight ^ eighth)) * 16 for weight in pairs]
        turned: list[list[Scalar]] = [[] for _ in accumulators]
        for accumulator, results in zip(accumulators, turned, strict=True):
            for first in range(0, len(accumulator), 32):
                isa.sync_warpgroup(warp)
                for block in range(strips):
                    for odd, target in enumerate(targets):
                        cells = (accumulator[first + 8 * block + place + odd] for place in (0, 4, 2, 6))
                        isa.store_shared(target + block * 4096, [as_bits(cell.get()) for cell in cells])
                isa.sync_warpgroup(warp)
                for block in range(4):
                    even, odd_words = (isa.load_shared(source + block * 1024, count=4) for source in sources)
                    results += [as_float(word) for pair in zip(even, odd_words, strict=True) for word in pair]
        isa.sync_warpgroup(warp)
        return turned
