"""The Blackwell GEMM: persistent, with its accumulators in tensor memory. UNVERIFIED: compiled, but never run.

Warps 0 to 7 run the epilogue, a strip each. Warp 8 loads by TMA, and one thread of warp 9 issues the MMAs. The loader
runs the scheduler, whose tile is the cluster's. Blocks of one cluster row share A by multicast, and of one column B.
Each block issues its own 128-row MMAs; the paired form of the instruction is not used.

  stage full          one arrival with the TMA bytes
  stage empty         one commit from the MMA thread of each block of the cluster
  accumulator full    one commit from the MMA thread
  accumulator empty   one arrival from each epilogue warp
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64, cute

from ....formats.layouts import ATOM_BYTES, ceil_div
from ....formula.record import RUN
from ..core.barriers import Records, Stages
from ..core.kernel import Footprint, Geometry
from ..core.scheduler import Scheduler, Tile
from ..epilogue.driver import EpilogueDriver
from ..epilogue.fragments import Fragment
from ..epilogue.tensor_io import patch_maps
from ..isa import instructions as isa
from ..isa.dsl import Scalar, branches, least, loop, ptx, quotient, shared_base, when
from ..operands.loaders import TmaLoader, begin_pass, make_passes, pass_stages, tensor_maps
from ..plan import CONSUMER_WARPS, LINE_BYTES, MAX_STAGES, SHARED_BYTES, STRIP, GemmPlan
from . import tcgen05

_LOAD_WARP, _MMA_WARP = CONSUMER_WARPS, CONSUMER_WARPS + 1
_THREADS = (CONSUMER_WARPS + 4) * isa.WARP  # Registers move between whole warpgroups, so two warps idle.
_EPILOGUE_REGISTERS, _OTHER_REGISTERS = 224, 56


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(f"the Blackwell kernel would hang or overflow: {problem}")


@dataclass(frozen=True)
class BlackwellGemm:
    plan: GemmPlan
    cluster: tuple[int, int]  # Blocks down and across.

    @property
    def blocks(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def footprint(self) -> Footprint:
        rows, columns = tcgen05.ROWS * self.cluster[0], self.plan.tile_columns * self.cluster[1]
        return Footprint(rows, columns, epilogue_columns=self.plan.tile_columns, blocks=self.blocks)

    @property
    def scale_columns(self) -> int:
        return 4 * self.plan.scale_atoms[0] * self.plan.scale_atoms[1]

    @property
    def accumulators(self) -> int:
        """With two, the epilogue of one tile runs beside the MMAs of the next."""
        return min((tcgen05.COLUMNS - self.scale_columns) // self.plan.config.tile_n, 2)

    @property
    def passes(self) -> Any:
        return make_passes(self.plan, lambda source: TmaLoader, sharers=self.cluster[::-1], clips_rows=False)

    def check_budgets(self) -> None:
        plan, config = self.plan, self.plan.config
        used = plan.shared_bytes
        _require(used <= SHARED_BYTES, f"{used} bytes of shared memory exceed {SHARED_BYTES}")
        _require(2 <= plan.stages <= MAX_STAGES, f"{plan.stages} stages are not between 2 and {MAX_STAGES}")
        _require(self.accumulators >= 1, f"{config.tile_n} + {self.scale_columns} columns exceed tensor memory")
        _require(
            config.tile_m == tcgen05.ROWS == CONSUMER_WARPS * STRIP, f"{config.tile_m} rows are not a strip a warp"
        )
        _require(self.blocks <= 16, f"a cluster of {self.blocks} exceeds the 16 bits of a multicast mask")
        arriving = sum(loader.arriving_bytes for loader in self.passes[0]) + plan.scale_bytes
        expected = config.stage_bytes + plan.scale_bytes
        _require(arriving == expected, f"copies bring {arriving} bytes to a stage whose barrier expects {expected}")

    def prepare(self, args: Mapping[str, Any]) -> tuple[Geometry, dict[str, Any]]:
        self.check_budgets()
        maps = patch_maps("store", self.plan.epilogue, args) | tensor_maps(self.passes, args)
        return Geometry(args["blocks"], _THREADS, self.plan.shared_bytes, self.blocks), maps

    def _synchronize(self) -> None:
        tcgen05.fence("before")
        isa.sync_cluster(self.blocks)
        tcgen05.fence("after")

    def run(self, args: Mapping[str, Any]) -> None:
        warp, control = isa.warp_index(), shared_base() + self.plan.control_offset
        records, control = Records(control, CONSUMER_WARPS + 1, _LOAD_WARP), control + Records.bytes
        stages, results = Stages(control, self.plan.stages, self.blocks), Stages(control + 256, self.accumulators, 1)
        with when(warp == _MMA_WARP):
            records.initialize()
            stages.initialize(producers=1, consumers=1)
            results.initialize(producers=1, consumers=CONSUMER_WARPS)
            ptx("fence.mbarrier_init.release.cluster;")
            tcgen05.allocate(control + 320)
        self._synchronize()
        memory = isa.load_shared(control + 320)[0]
        isa.await_earlier_kernels(args["admits_next"])
        for finishing in branches(warp < CONSUMER_WARPS):
            isa.set_registers(_EPILOGUE_REGISTERS if finishing else _OTHER_REGISTERS)
            if finishing:
                self._finish(args, records, results, memory, warp)
                continue
            with when(warp == _LOAD_WARP):
                self._load(args, records, stages)
            with when(warp == _MMA_WARP):
                self._multiply(records, stages, results, memory)
        self._synchronize()
        with when(warp == _MMA_WARP):
            tcgen05.free(memory)

    def _place(self) -> tuple[Scalar, Scalar]:
        rank = cute.arch.block_idx()[0] & (self.blocks - 1)
        return rank & (self.cluster[0] - 1), quotient(rank, self.cluster[0])

    def _tiles(self, args: Mapping[str, Any]) -> Iterator[Tile]:
        """This block's part of each of its cluster's tiles. One past an edge still loads its share for the others."""
        scheduler = Scheduler(
            self.plan.kind, self.footprint.rows, self.footprint.columns, 1, self.plan.config.walk, args
        )
        down, across = self._place()
        for tile in scheduler.tiles(self.blocks):
            yield tile._replace(
                row=tile.row + down * tcgen05.ROWS, column=tile.column + across * self.plan.tile_columns
            )

    def _load(self, args: Mapping[str, Any], records: Records, stages: Stages) -> None:
        plan, (down, across), (height, width) = self.plan, self._place(), self.cluster
        same_row, same_column = sum(1 << height * i for i in range(width)), 2**height - 1
        sharing = (True, across, Int32(same_row) << down), (True, down, Int32(same_column) << height * across)
        for tile in self._tiles(args):
            records.publish(tile)
            for loaders in self.passes:
                sides = begin_pass(plan, loaders, args, tile, sharing)
                for step in loop(0, pass_stages(plan, tile)):
                    stage = shared_base() + stages.index.get() * plan.stage_bytes
                    stages.await_empty()
                    stages.expect(plan.config.stage_bytes + plan.scale_bytes)
                    for _, start_copies, offset in sides:
                        start_copies(stage + offset, step * plan.tile_depth, stages.full)
                    if plan.a.scales:
                        self._load_scales(args, tile, step, stage + plan.config.stage_bytes, stages.full)
                    stages.advance()
        records.publish(None)
        stages.drain()

    def _load_scales(self, args: Mapping[str, Any], tile: Tile, step: Scalar, shared: Scalar, barrier: Scalar) -> None:
        """Atoms past an edge are clamped to the last. They only meet operands that TMA has filled with zeros."""
        (across, deep), first_b = self.plan.scale_atoms, self.plan.first_b_row(tile.column)
        places = [("a", tile.row), *(("b", first_b + 128 * atom) for atom in range(across - 1))]
        text = f"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], {ATOM_BYTES}, [$2];"
        with when(isa.elected()):
            for number, (name, row) in enumerate(places):
                down, depth = ceil_div(Int32(args[f"{name}.rows"]), 128), quotient(args["b.scales.down"], ATOM_BYTES)
                line = Int64(least(tile.group, Int32(args[f"{name}.groups"]) - 1) * down + least(row >> 7, down - 1))
                for atom in range(deep):
                    source = (line * Int64(depth) + Int64(least(step * deep + atom, depth - 1))) * ATOM_BYTES
                    ptx(text, shared + (atom * across + number) * ATOM_BYTES, args[f"{name}.scales"] + source, barrier)

    def _multiply(self, records: Records, stages: Stages, results: Stages, memory: Scalar) -> None:
        plan, scales = self.plan, memory + self.accumulators * self.plan.config.tile_n
        for tile in records.each():
            results.await_empty()
            accumulator = memory + results.index.get() * plan.config.tile_n
            for step in loop(0, pass_stages(plan, tile) * len(self.passes)):
                stage = shared_base() + stages.index.get() * plan.stage_bytes
                stages.await_full()
                tcgen05.fence("after")
                with when(isa.elected()):
                    for atom in range(self.scale_columns // 4):
                        first = (tcgen05.ROWS + plan.config.tile_n) * LINE_BYTES
                        tcgen05.copy_scales(scales + 4 * atom, stage + first + atom * ATOM_BYTES)
                    tcgen05.multiply(plan, accumulator, stage, scales, adds=step > 0)
                    tcgen05.commit(stages.empty, self.blocks)
                stages.advance()
            with when(isa.elected()):
                tcgen05.commit(results.full)
            results.advance()

    def _finish(self, args: Mapping[str, Any], records: Records, results: Stages, memory: Scalar, warp: Scalar) -> None:
        plan = self.plan
        strip = 2 * (warp & 3) + (warp >> 2)  # A warp can only read the quarter of the lanes that its number gives.
        shared = shared_base() + plan.epilogue_offset
        driver = EpilogueDriver(plan.epilogue, plan.staging, args, shared, strip, CONSUMER_WARPS, plan.tile_columns)
        for tile in records.each():
            finish = driver.begin(tile, [0], strip * STRIP)
            first = memory + (strip * STRIP << 16) + results.index.get() * plan.config.tile_n

            def fetch(atom: int, run: int, side: int, first: Scalar = first) -> Fragment:
                return tcgen05.load(first + plan.accumulator_run(run, side) * RUN)

            results.await_full()
            tcgen05.fence("after")
            finish(fetch)
            tcgen05.fence("before")
            isa.sync_warp()
            results.release(results.index.get())
            results.advance()
        driver.close()
