"""The portable GEMM, for SM80 and newer: `cp.async` into a ring of stages, `ldmatrix`, and `mma.sync`.

Eight warps load and multiply together, four down and two across, and one block barrier a stage keeps them in step. The
epilogue reuses the stages' memory, so that three fit in the 99 KiB of the smaller chips.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ....formats.dtypes import BF16
from ....formula.record import RUN
from ..core.kernel import Footprint, Geometry
from ..core.scheduler import Scheduler, Tile
from ..epilogue.driver import EpilogueDriver
from ..epilogue.fragments import Fragment, from_accumulator
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, loop, ptx, registers, select, shared_base, when
from ..operands.loaders import CopyLoader, begin_pass, make_passes, pass_stages, read_strip
from ..plan import ATOM, CONSUMER_WARPS, STRIP, Config, GemmPlan, Staging

CONFIGS = tuple(Config(rows, 128, pingpong=False, cluster=1) for rows in (256, 128, 64))
_THREADS = CONSUMER_WARPS * isa.WARP
_STEPS = 4  # MMAs along the depth of a stage.


@dataclass(frozen=True)
class PortableGemm:
    plan: GemmPlan
    stages: int

    @classmethod
    def within(cls, plan: GemmPlan, shared_bytes: int) -> "PortableGemm | None":
        """None if the plan's tile does not fit."""
        kernel = cls(plan, min(shared_bytes // plan.config.stage_bytes, 4))
        return kernel if kernel.stages >= 3 and kernel.shared_bytes <= shared_bytes else None

    @property
    def staging(self) -> Staging:
        return Staging(loads=2, stores=1, rolled=self.plan.epilogue.heavy)

    @property
    def shared_bytes(self) -> int:
        epilogue = self.staging.total_bytes(self.plan.epilogue, CONSUMER_WARPS)
        return max(self.stages * self.plan.config.stage_bytes, epilogue)

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.plan.config.tile_m, self.plan.tile_columns, epilogue_columns=self.plan.tile_columns // 2)

    def prepare(self, args: Mapping[str, Any]) -> tuple[Geometry, dict[str, Any]]:
        return Geometry(args["blocks"], _THREADS, self.shared_bytes), {}

    def run(self, args: Mapping[str, Any]) -> None:
        plan, warp, width = self.plan, isa.warp_index(), self.footprint.epilogue_columns
        driver = EpilogueDriver(plan.epilogue, self.staging, args, shared_base(), warp, CONSUMER_WARPS, width)
        scheduler = Scheduler(plan.kind, plan.config.tile_m, plan.tile_columns, 1, plan.config.walk, args)
        atom_rows = range(0, plan.config.tile_m, ATOM)
        for tile in scheduler.tiles():
            accumulators = [[Var(0.0) for _ in range(RUN)] for _ in atom_rows]
            for loaders in make_passes(plan, lambda source: CopyLoader, threads=_THREADS):
                self._mainloop(args, tile, loaders, accumulators, warp)

            def fetch(atom: int, run: int, side: int, cells: Any = accumulators) -> Fragment:
                return from_accumulator([cell.get() for cell in cells[atom][16 * (run + side) :][:16]])

            own = tile._replace(column=tile.column + (warp >> 2) * width)
            driver.begin(own, atom_rows, (warp & 3) * STRIP)(fetch)
            isa.sync_threads(0, _THREADS)

    def _mainloop(
        self, args: Mapping[str, Any], tile: Tile, loaders: Any, accumulators: list[list[Var]], warp: Scalar
    ) -> None:
        plan, stage_bytes, count = self.plan, self.plan.config.stage_bytes, pass_stages(self.plan, tile)
        sides = begin_pass(plan, loaders, args, tile)

        def request(step: Scalar, slot: Scalar) -> None:
            with when(step < count):
                for _, start_copies, offset in sides:
                    start_copies(shared_base() + slot * stage_bytes + offset, step * plan.tile_depth, None)
            isa.commit_copies()

        for step in loop(0, self.stages - 1):
            request(step, step)
        # A warp takes 64 columns of the accumulator: adjacent ones, or a run from each half.
        first, apart = ((warp >> 2) * RUN, 64) if plan.pairing == "halves" else ((warp >> 2) * 64, RUN)
        b_rows = [plan.config.tile_m + first + side * apart + row for side in range(2) for row in (0, STRIP)]
        a_rows = [atom * ATOM + (warp & 3) * STRIP for atom in range(len(accumulators))]
        slot = Var(0)
        for step in loop(0, count):
            isa.await_copies(self.stages - 2)
            isa.sync_threads(0, _THREADS)
            stage = shared_base() + slot.get() * stage_bytes

            def operands(depth: int, stage: Scalar = stage) -> tuple[Any, Any]:
                a = [read_strip(stage, plan.a, row, depth, row_bit=8) for row in a_rows]
                return a, [word for row in b_rows for word in read_strip(stage, plan.b, row, depth, row_bit=16)]

            current = operands(0)
            for depth in range(_STEPS):
                following = operands(depth + 1) if depth + 1 < _STEPS else current
                self._multiply(accumulators, *current)
                if not depth:  # Behind the first MMAs, into the stage that every warp has just left.
                    request(step + self.stages - 1, select(slot.get() == 0, self.stages - 1, slot.get() - 1))
                current = following
            slot.set(select(slot.get() == self.stages - 1, 0, slot.get() + 1))
        isa.await_copies(0)
        isa.sync_threads(0, _THREADS)

    def _multiply(self, accumulators: list[list[Var]], a: list[list[Scalar]], b: list[Scalar]) -> None:
        name, total = "bf16" if self.plan.a.dtype == BF16 else "f16", registers(0, 4)
        text = (
            f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {total}, {registers(4, 4)}, {{$8, $9}}, {total};"
        )
        for row, strip in zip(accumulators, a, strict=True):
            for eight in range(len(b) // 2):
                cells = row[4 * eight :][:4]
                results = ptx(text, *strip, *b[2 * eight :][:2], update=[cell.get() for cell in cells])
                for cell, value in zip(cells, results, strict=True):
                    cell.set(value)
