"""The Hopper GEMM: persistent and warp-specialised.

Warpgroup 0 produces. Its first warp runs the scheduler, publishes each tile as a record and fills the stages by TMA;
the other three join in only to gather. Warpgroups 1 and 2 consume: MMAs, then the epilogue, warp by warp.

  stage full   one arrival with the TMA bytes, plus one from each gathering thread
  stage empty  one arrival from each warp that read it, in every block of the cluster
  turn         ping-pong only: a warpgroup starts its MMAs once the other has issued its last
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute

from . import instructions as isa
from . import tma, wgmma
from .barriers import Records, Stages
from .dsl import Scalar, Var, branches, loop, ptx, quotient, shared_base, when
from .epilogue_driver import EpilogueDriver, store_maps
from .fragments import Fragment, from_accumulator
from .kernel import Footprint, Geometry
from .loaders import GATHER_THREADS, CopyLoader, Loader, TmaLoader, begin_pass, make_passes, pass_stages, tensor_maps
from .plan import ATOM, CONSUMER_WARPS, CONTROL_BYTES, LINE_BYTES, STRIP, Config, GemmPlan
from .scheduler import Assignment, Scheduler, Tile

_TURN_BARRIER = 8  # And the next. Lower numbers are the epilogue's.
_CONSUMER_THREADS = CONSUMER_WARPS * isa.WARP


@dataclass(frozen=True)
class HopperGemm:
    plan: GemmPlan

    def __post_init__(self) -> None:
        if objection := self.plan.objection():
            raise ValueError(f"{self.config}: {objection}")

    @property
    def config(self) -> Config:
        return self.plan.config

    @property
    def passes(self) -> list[tuple[Loader, Loader]]:
        return make_passes(self.plan, lambda x: CopyLoader if x.gather else TmaLoader, (self.config.cluster,) * 2)

    @property
    def footprint(self) -> Footprint:
        config, columns = self.config, self.plan.tile_columns
        return Footprint(config.tile_m, columns, columns, tiles=config.cluster, blocks=config.cluster)

    def prepare(self, args: Mapping[str, Any]) -> tuple[Geometry, dict[str, Any]]:
        maps = store_maps(self.plan.epilogue, args) | tensor_maps(self.passes, args)
        threads, shared_bytes = GATHER_THREADS + _CONSUMER_THREADS, self.plan.control_offset + CONTROL_BYTES
        return Geometry(args["blocks"], threads, shared_bytes, self.config.cluster), maps

    def run(self, args: Mapping[str, Any]) -> None:
        plan, warp, base = self.plan, isa.warp_index(), shared_base()
        records = Records(base + plan.control_offset)
        stages = Stages(base + plan.control_offset + Records.bytes, plan.stages, self.config.cluster)
        with when(warp == 0):
            records.initialize()
            stages.initialize(1 + GATHER_THREADS * plan.gathers, CONSUMER_WARPS // (1 + self.config.pingpong))
            ptx("fence.mbarrier_init.release.cluster;")
        with when(warp == 1):
            for value in args.values():
                if isinstance(value, tuple):
                    tma.prefetch(value)
        isa.sync_cluster(self.config.cluster)
        isa.await_earlier_kernels()
        producer_registers, consumer_registers = (56, 224) if plan.gathers else (40, 232)
        for producing in branches(warp < 4):
            if producing:
                isa.set_registers(producer_registers)
                with when(warp < (4 if plan.gathers else 1)):
                    self._produce(args, records, stages, warp)
            else:
                isa.set_registers(consumer_registers)
                self._consume(args, records, stages, warp - 4)

    def _stage_count(self, tile: Tile) -> Scalar:
        return pass_stages(self.plan, tile) * len(self.passes)

    def _load_pass(
        self,
        args: Mapping[str, Any],
        stages: Stages,
        loaders: tuple[Loader, Loader],
        work: Assignment,
        rank: Scalar,
        warp: Scalar,
    ) -> None:
        plan, config, (tile, shares_rows) = self.plan, self.config, work
        sides = begin_pass(plan, loaders, args, tile, [(shares_rows, rank, 0b11), (~shares_rows, rank, 0b11)])
        for step in loop(0, pass_stages(self.plan, tile)):
            stage, depth = shared_base() + stages.index.get() * config.stage_bytes, step * plan.tile_depth
            stages.await_empty()
            with when(warp == 0 if plan.gathers else True):
                stages.expect(sum(loader.extent * LINE_BYTES for loader in loaders if not loader.source.gather))
                for loader, start_copies, offset in sides:
                    if not loader.source.gather:
                        start_copies(stage + offset, depth, stages.full)
            for loader, start_copies, offset in sides:
                if loader.source.gather:
                    start_copies(stage + offset, depth, stages.full)
                    stages.arrive_after_copies()
            stages.advance()

    def _produce(self, args: Mapping[str, Any], records: Records, stages: Stages, warp: Scalar) -> None:
        plan, config = self.plan, self.config
        block, blocks = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        rank = block & (config.cluster - 1)
        scheduler = Scheduler(plan.kind, config.tile_m, plan.tile_columns, config.cluster, config.walk, args)
        for work in scheduler.assignments(quotient(block, config.cluster), quotient(blocks, config.cluster), rank):
            records.publish(work.tile)
            for loaders in self.passes:
                self._load_pass(args, stages, loaders, work, rank, warp)
        records.publish(None)
        stages.drain()

    def _consume(self, args: Mapping[str, Any], records: Records, stages: Stages, warp: Scalar) -> None:
        plan, config, warpgroup = self.plan, self.config, warp >> 2
        # Sharing a tile, the warpgroups take alternate atoms, so that a short tile still occupies both.
        atom_rows = [ATOM * (atom if config.pingpong else 2 * atom + warpgroup) for atom in range(config.atoms)]
        driver = EpilogueDriver(
            plan.epilogue,
            plan.staging,
            args,
            shared_base() + plan.epilogue_offset,
            warp,
            CONSUMER_WARPS,
            plan.tile_columns,
        )
        if config.pingpong:
            with when(warpgroup == 1):
                isa.arrive_threads(_TURN_BARRIER, _CONSUMER_THREADS)
        for tile in records.each():
            for mine in branches((records.count.get() & 1) == warpgroup) if config.pingpong else [True]:
                if mine:
                    finish = driver.begin(tile, atom_rows, (warp & 3) * STRIP)
                    finish(self._multiply(tile, stages, atom_rows, warpgroup))
                else:
                    stages.skip(self._stage_count(tile))
        driver.close()

    def _multiply(
        self, tile: Tile, stages: Stages, atom_rows: list[Scalar], warpgroup: Scalar
    ) -> Callable[[int, int, int], Fragment]:
        """Runs a tile's MMAs, and returns how to fetch (atom, run, side) of the accumulator."""
        plan, config = self.plan, self.config
        accumulators = [[Var(0.0) for _ in range(config.tile_n // 2)] for _ in atom_rows]
        if config.pingpong:
            isa.sync_threads(_TURN_BARRIER + warpgroup, _CONSUMER_THREADS)

        def run_live_atoms(count: int) -> None:
            # Atoms past a group's end are skipped: that saves time, and power, which is what limits the clock.
            for live in branches(tile.row + atom_rows[count - 1] < tile.row_end) if count else [True]:
                if live:
                    self._mainloop(tile, stages, accumulators[:count], atom_rows[:count], warpgroup)
                else:
                    run_live_atoms(count - 1)

        run_live_atoms(len(atom_rows))

        def fetch(atom: int, run: int, side: int) -> Fragment:
            index = plan.accumulator_run(run, side)
            return from_accumulator([cell.get() for cell in accumulators[atom][16 * index : 16 * index + 16]])

        return fetch

    def _mainloop(
        self, tile: Tile, stages: Stages, accumulators: list[list[Var]], atom_rows: list[Scalar], warpgroup: Scalar
    ) -> None:
        plan, config = self.plan, self.config
        overlapped = bool(accumulators) and not plan.promotes
        a_starts = [wgmma.descriptor(shared_base() + row * LINE_BYTES, plan.a) for row in atom_rows]
        b_start = wgmma.descriptor(shared_base() + config.tile_m * LINE_BYTES, plan.b)
        partials = [[Var(0.0) for _ in accumulator] for accumulator in accumulators] if plan.promotes else accumulators
        previous = Var(Int32(0))
        for step in loop(0, self._stage_count(tile)):
            index = stages.index.get()
            stages.await_full()
            if accumulators:
                shift = index * (config.stage_bytes >> 4)
                starts = [start + shift for start in a_starts]
                wgmma.multiply(partials, plan.a, plan.b, starts, b_start + shift, overwrite=plan.promotes)
                wgmma.wait(int(overlapped), () if overlapped else partials)
            if overlapped:
                stages.release(previous.get(), step > 0)
                previous.set(index)
            else:
                stages.release(index)
                for accumulator, partial in zip(accumulators, partials, strict=True):
                    for total, cell in zip(accumulator, partial, strict=True):
                        total.set(total.get() + cell.get())
            stages.advance()
        if config.pingpong:
            isa.arrive_threads(_TURN_BARRIER + 1 - warpgroup, _CONSUMER_THREADS)
        if overlapped:
            wgmma.wait(0, accumulators)
            stages.release(previous.get())
