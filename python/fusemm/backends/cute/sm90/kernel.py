"""The Hopper GEMM: persistent and warp-specialised.

Warpgroup 0 produces. Its first warp runs the scheduler, publishes each tile as a record and fills the stages by TMA;
the other three join in only for `cp.async`. Warpgroups 1 and 2 consume: MMAs, then the epilogue, warp by warp.

  stage full   one arrival with the TMA bytes, plus one from each copying thread
  stage empty  one arrival from each warp that read it, in every block of the cluster
  stage lent   in some configs, one more after each tile, unfilled: the epilogue stores through it
  turn         ping-pong only: a warpgroup starts its MMAs once the other has reached its last stage
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Int32, cute

from ..core.barriers import Loan, Records, Stages, Tickets
from ..core.kernel import Footprint, Geometry
from ..core.scheduler import Assignment, Scheduler, Tile
from ..epilogue.driver import EpilogueDriver
from ..epilogue.fragments import Fragment, from_accumulator
from ..epilogue.tensor_io import patch_maps
from ..isa import instructions as isa
from ..isa import tma
from ..isa.dsl import Scalar, Var, branches, greatest, loop, ptx, quotient, select, shared_base, when
from ..operands.loaders import (
    GATHER_THREADS,
    CopyLoader,
    Issue,
    Loader,
    TmaLoader,
    begin_pass,
    make_passes,
    pass_stages,
    tensor_maps,
)
from ..plan import ATOM, CONSUMER_WARPS, LINE_BYTES, STRIP, Config, GemmPlan
from . import wgmma

_TURN_BARRIER = 8  # And the next. Lower numbers are the epilogue's and the producer's.
_CONSUMER_THREADS = CONSUMER_WARPS * isa.WARP
_CLAIM_AHEAD = 4  # Stages before a tile's last, which is enough to hide the atomic that claims the next tile.


class Side(NamedTuple):
    """Copies that fill a part of each stage."""

    start: Issue
    offset: int
    between_stages: int
    tma_bytes: int  # 0 for `cp.async`.
    depth: int = 0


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
        epilogue = self.plan.epilogue
        maps = tensor_maps(self.passes, args) | patch_maps("load", epilogue, args) | patch_maps("store", epilogue, args)
        threads = GATHER_THREADS + _CONSUMER_THREADS
        return Geometry(args["blocks"], threads, self.plan.shared_bytes, self.config.cluster), maps

    def run(self, args: Mapping[str, Any]) -> None:
        plan, warp, control = self.plan, isa.warp_index(), isa.settled(shared_base() + self.plan.control_offset)
        producers, cluster = GATHER_THREADS if plan.copies else isa.WARP, self.config.cluster
        records, tickets = Records(control, CONSUMER_WARPS), Tickets(control + Records.bytes, cluster, producers, args)
        stages = Stages(control + Records.bytes + Tickets.bytes, plan.stages, cluster, lends=self.config.lends)
        with when(warp == 0):
            records.initialize()
            tickets.initialize()
            stages.initialize(1 + GATHER_THREADS * plan.copies, CONSUMER_WARPS // (1 + self.config.pingpong))
            ptx("fence.mbarrier_init.release.cluster;")
        with when(warp == 1):
            for value in args.values():
                if isinstance(value, tuple):
                    tma.prefetch(value)
        isa.publish_barriers(self.config.cluster)
        isa.await_earlier_kernels(args["admits_next"])
        producer_registers, consumer_registers = (56, 224) if plan.copies else (40, 232)
        for producing in branches(warp < 4):
            if producing:
                isa.set_registers(producer_registers)
                with when(warp < producers // isa.WARP):
                    self._produce(args, records, tickets, stages, warp)
            else:
                isa.set_registers(consumer_registers)
                self._consume(args, records, stages, warp - 4)

    def _stage_count(self, tile: Tile) -> Scalar:
        return pass_stages(self.plan, tile) * len(self.passes)

    def _sides(self, args: Mapping[str, Any], loaders: tuple[Loader, Loader], work: Assignment) -> list[Side]:
        rank = cute.arch.block_idx()[0] & (self.config.cluster - 1)
        sharing = [(work.shares_rows, rank, 0b11), (~work.shares_rows, rank, 0b11)]
        return [
            Side(start, offset, self.plan.stage_bytes, 0 if x.source.gather else x.extent * x.line_bytes)
            for x, start, offset in begin_pass(self.plan, loaders, args, work.tile, sharing)
        ]

    def _fill_stage(self, sides: list[Side], stages: Stages, step: Scalar, warp: Scalar) -> None:
        def start(by_tma: bool) -> None:
            for side in sides:
                if bool(side.tma_bytes) == by_tma:
                    target = shared_base() + stages.index.get() * side.between_stages + side.offset
                    side.start(target, step * self.plan.tile_depth + side.depth, stages.full)

        stages.await_empty()
        with when(warp == 0 if self.plan.copies else True):
            stages.expect(sum(side.tma_bytes for side in sides))
            start(by_tma=True)
        if self.plan.copies:
            start(by_tma=False)
            stages.arrive_after_copies()
        stages.advance()

    def _produce(
        self, args: Mapping[str, Any], records: Records, tickets: Tickets, stages: Stages, warp: Scalar
    ) -> None:
        plan, config, block = self.plan, self.config, cute.arch.block_idx()[0]
        scheduler = Scheduler(plan.kind, config.tile_m, plan.tile_columns, config.cluster, config.walk, args)
        for work in scheduler.assignments(quotient(block, config.cluster), tickets.after, block & (config.cluster - 1)):
            records.publish(work.tile._replace(row_end=select(work.exists, work.tile.row_end, 0)))
            for loaders in self.passes:
                sides, count = self._sides(args, loaders, work), pass_stages(plan, work.tile)
                early = greatest(count - _CLAIM_AHEAD, 0) if loaders == self.passes[-1] else count
                for step in loop(0, early):
                    self._fill_stage(sides, stages, step, warp)
            tickets.claim()
            for step in loop(early, count):
                self._fill_stage(sides, stages, step, warp)
            if config.lends:
                self._fill_stage([], stages, 0, warp)
        records.publish(None)
        stages.drain()

    def _consume(self, args: Mapping[str, Any], records: Records, stages: Stages, warp: Scalar) -> None:
        plan, warpgroup, shared = self.plan, warp >> 2, shared_base() + self.plan.epilogue_offset
        columns = self.footprint.epilogue_columns
        driver = EpilogueDriver(plan.epilogue, plan.staging, args, shared, warp, CONSUMER_WARPS, columns)
        loan = Loan(stages, driver.await_slots) if self.config.lends else None
        if self.config.pingpong:
            with when(warpgroup == 1):
                isa.arrive_threads(_TURN_BARRIER, _CONSUMER_THREADS)
        for tile in records.each():
            for mine in branches(records.turn == warpgroup) if self.config.pingpong else [True]:
                if mine:
                    self._work(tile, stages, driver, warp, loan)
                else:
                    stages.skip(self._stage_count(tile))
        if loan:
            loan.give_back()
        driver.close()

    def _live_atoms(self, tile: Tile, atom_rows: list[Scalar]) -> Iterator[int]:
        """Branches on how many atoms start before the group's end.

        Skipping the others saves time, and power, which is what limits the clock.
        """
        for live in branches(tile.row + atom_rows[-1] < tile.row_end) if atom_rows else [True]:
            yield from [len(atom_rows)] if live else self._live_atoms(tile, atom_rows[:-1])

    def _await_stage(self, stages: Stages, warp: Scalar, first: Scalar, last: Scalar) -> None:
        """The turn is taken as late and passed on as early as can be, so that the tensor cores never wait for it."""
        if self.config.pingpong:
            isa.sync_threads(_TURN_BARRIER + (warp >> 2), _CONSUMER_THREADS, first)
        stages.await_full()
        if self.config.pingpong:
            isa.arrive_threads(_TURN_BARRIER + 1 - (warp >> 2), _CONSUMER_THREADS, last)

    def _work(self, tile: Tile, stages: Stages, driver: EpilogueDriver, warp: Scalar, loan: Loan | None) -> None:
        config = self.config
        # Sharing a tile, the warpgroups take alternate atoms, so that a short tile still occupies both.
        atom_rows = [ATOM * (atom if config.pingpong else 2 * atom + (warp >> 2)) for atom in range(config.atoms)]
        finish = driver.begin(tile, atom_rows, (warp & 3) * STRIP)
        accumulators = [[Var(0.0) for _ in range(config.tile_n // 2)] for _ in atom_rows]
        for live in self._live_atoms(tile, atom_rows):
            self._multiply(tile, stages, accumulators[:live], atom_rows[:live], warp, loan)
        if loan:
            driver.store_memory = shared_base() + loan.take() * config.stage_bytes

        def fetch(atom: int, run: int, side: int) -> Fragment:
            index = self.plan.accumulator_run(run, side)
            return from_accumulator([cell.get() for cell in accumulators[atom][16 * index : 16 * index + 16]])

        finish(fetch)

    def _multiply(
        self,
        tile: Tile,
        stages: Stages,
        accumulators: list[list[Var]],
        atom_rows: list[Scalar],
        warp: Scalar,
        loan: Loan | None,
    ) -> None:
        plan, config = self.plan, self.config
        overlapped = bool(accumulators) and not plan.promotes
        a_start = isa.settled(wgmma.descriptor(shared_base() + (atom_rows or [0])[0] * LINE_BYTES, plan.a))
        b_start = isa.settled(wgmma.descriptor(shared_base() + config.tile_m * LINE_BYTES, plan.b))
        apart = ATOM * (1 if config.pingpong else 2) * LINE_BYTES >> 4
        a_starts = [a_start + atom * apart for atom in range(len(atom_rows))]
        partials = [[Var(0.0) for _ in accumulator] for accumulator in accumulators] if plan.promotes else accumulators
        previous, count = Var(Int32(0)), self._stage_count(tile)

        def issue(**options: Any) -> None:
            shift = stages.index.get() * (config.stage_bytes >> 4)
            wgmma.multiply(partials, plan.a, plan.b, [a + shift for a in a_starts], b_start + shift, **options)
            wgmma.wait(int(overlapped), () if overlapped else partials)

        # A ragged depth fills its last stage by half on average, so that stage is taken 16 at a time.
        has_tail = overlapped and plan.kind == "ragged_depth" and not plan.split
        for step in loop(0, count - int(has_tail)):
            self._await_stage(stages, warp, first=step == 0, last=step == count - 1)
            if accumulators:
                issue(overwrite=plan.promotes)
            if loan:  # By now the last tile's stores have had a stage's time to drain.
                loan.give_back(step == 1)
            if overlapped:
                stages.release(previous.get(), step > 0)
                previous.set(stages.index.get())
            else:
                stages.release(stages.index.get())
                for accumulator, partial in zip(accumulators, partials, strict=True):
                    for total, cell in zip(accumulator, partial, strict=True):
                        total.set(total.get() + cell.get())
            stages.advance()
        if has_tail:
            self._await_stage(stages, warp, first=count == 1, last=True)
            left = tile.depth_end - tile.depth_start - (count - 1) * plan.tile_depth
            for step in loop(0, greatest((left + 15) >> 4, 1)):
                issue(steps=[step])
                stages.release(previous.get(), (step == 0) & (count > 1))
            previous.set(stages.index.get())
            stages.advance()
        if overlapped:
            wgmma.wait(0, accumulators)
            stages.release(previous.get())
