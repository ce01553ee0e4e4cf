"""The warpgroup of Hopper's shell that finds the tiles and fills their stages.

Finding a tile is a long chain of dependent instructions, which the stages of a shallow tile cannot hide. So where TMA
brings everything, one warp finds the next tile while another fills. Where all four must copy with `cp.async`, each does
both.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from cutlass import Int32, cute

from ..core.arguments import TileArgs
from ..core.barriers import Stages
from ..core.scheduler import Assignment, Scheduler, Tile
from ..core.tile_queue import TileCounter, TileQueue
from ..isa import instructions as isa
from ..isa.dsl import Scalar, greatest, loop, quotient, select, shared_base, when
from ..operands.loaders import Sharing
from ..operands.passes import Pass, begin_pass, stages_per_pass
from .k_loops.addends import addend_passes
from .k_loops.protocol import PRODUCER_THREADS, KLoop, Mover, StageCopy, passes_of

PRODUCER_WARPS = PRODUCER_THREADS // isa.WARP
_BOTH_BLOCKS = 0b11
_NEXT_TILE_BARRIER = 5
# How many stages before a tile's last the next is claimed. The later, the closer in time are tiles that share operands.
_TO_HIDE_A_CLAIM = 4
_TO_HIDE_FINDING_TOO = 6


class Roles(NamedTuple):
    """Which of the warpgroup's warps do what."""

    scheduling: range
    queue_readers: int  # Those that only fill, and learn of each tile from the queue.
    arrivals: int  # That make a stage full.

    @classmethod
    def of(cls, k_loop: KLoop) -> "Roles":
        if k_loop.needs_copy_threads:
            return cls(range(PRODUCER_WARPS), queue_readers=0, arrivals=1 + PRODUCER_THREADS)
        return cls(range(1, 2), queue_readers=1, arrivals=1)


class Producer:
    """One warp's part."""

    def __init__(
        self, k_loop: KLoop, args: TileArgs, queue: TileQueue, counter: TileCounter, stages: Stages, warp: Scalar
    ) -> None:
        self._k_loop = k_loop
        self._args = args
        self._queue = queue
        self._counter = counter
        self._stages = stages
        self._warp = warp
        self._rank = cute.arch.block_idx()[0] & (k_loop.config.cluster - 1)
        self._shared = isa.settled(shared_base())

    def run(self) -> None:
        if self._k_loop.needs_copy_threads:
            for work in self._published_tiles():
                self._fill_tile(work.tile, work.shares_rows, _TO_HIDE_A_CLAIM, self._counter.claim)
            self._stages.drain()
            return
        with when(self._warp == Roles.of(self._k_loop).scheduling.start):
            for _ in self._published_tiles():
                isa.sync_threads(_NEXT_TILE_BARRIER, 2 * isa.WARP)
                self._counter.claim()
        with when(self._warp == 0):
            ask_for_next = partial(isa.arrive_threads, _NEXT_TILE_BARRIER, 2 * isa.WARP)
            for tile, note in self._queue.each_with_note():
                self._fill_tile(tile._replace(row_end=note >> 1), (note & 1) != 0, _TO_HIDE_FINDING_TOO, ask_for_next)
            self._stages.drain()

    def _published_tiles(self) -> Iterator[Assignment]:
        """A tile that only helps to load has no rows for the consumers. The note has its true end, and its sharing."""
        config = self._k_loop.config
        shape = self._k_loop.shape
        args = self._args
        scheduler = Scheduler(
            self._k_loop.spec.kind, shape.m, shape.columns, config.cluster, config.walk, args.problem, args.order.band
        )
        first = quotient(cute.arch.block_idx()[0], config.cluster)
        for work in scheduler.assignments(first, self._counter.after, self._rank):
            row_end = work.tile.row_end
            note = 2 * row_end + Int32(work.shares_rows)
            self._queue.publish(work.tile._replace(row_end=select(work.exists, row_end, 0)), note)
            yield work
        self._queue.publish(None)

    def _fill_tile(self, tile: Tile, shares_rows: Scalar, ahead: int, near_the_end: Callable[[], None]) -> None:
        """`near_the_end` is called once, when `ahead` of the tile's own stages are left."""
        k_loop = self._k_loop
        depth = k_loop.shape.depth
        passes = passes_of(k_loop)
        if k_loop.spec.starts_with_addends:
            self._fill_addends(tile)
        count = stages_per_pass(k_loop.shape, tile)
        for loaders in passes:
            copies = self._copies(loaders, tile, shares_rows)
            early = greatest(count - ahead, 0) if loaders == passes[-1] else count
            for step in loop(0, early):
                self._fill_stage(copies, step * depth)
        near_the_end()
        for step in loop(early, count):
            self._fill_stage(copies, step * depth)
        if not k_loop.spec.starts_with_addends:
            self._fill_addends(tile)
        if k_loop.config.lends:
            self._fill_stage([], 0)

    def _copies(self, loaders: Pass, tile: Tile, shares_rows: Scalar) -> list[StageCopy]:
        a_sharing = Sharing(shares_rows, self._rank, _BOTH_BLOCKS)
        b_sharing = Sharing(~shares_rows, self._rank, _BOTH_BLOCKS)
        values = begin_pass(self._k_loop.shape, loaders, self._args, tile, a_sharing, b_sharing)
        return self._k_loop.copies(self._args, tile, values)

    def _fill_addends(self, tile: Tile) -> None:
        between = self._k_loop.memory.layout.operand_bytes
        for addend in addend_passes(self._k_loop):
            values = begin_pass(self._k_loop.shape, addend.loaders, self._args, tile)
            copies = [StageCopy.of(loader, start, between) for loader, start in values]
            for step in loop(0, addend.stage_count(self._args)):
                self._fill_stage(copies, step * addend.stage_depth)

    def _fill_stage(self, copies: list[StageCopy], depth: Scalar) -> None:
        """That which starts so far into its pass."""
        stages = self._stages
        all_copy = self._k_loop.needs_copy_threads

        def start(copy: StageCopy) -> None:
            target = self._shared + stages.index.get() * copy.between_stages + copy.offset
            copy.start(target, depth + copy.depth, stages.full)

        by_mover = {mover: [copy for copy in copies if copy.mover == mover] for mover in Mover}
        tma_bytes = sum(copy.tma_bytes for copy in copies)
        stages.await_empty()
        with when(self._warp == 0 if all_copy else True):
            # The arrival publishes any plain stores. Bytes may come before they are announced.
            arrives_last = bool(by_mover[Mover.FIRST_WARP])
            if not arrives_last:
                stages.expect(tma_bytes)
            for copy in (*by_mover[Mover.TMA], *by_mover[Mover.FIRST_WARP]):
                start(copy)
            if arrives_last:
                stages.expect(tma_bytes)
        if all_copy:
            for copy in by_mover[Mover.THREADS]:
                start(copy)
            stages.arrive_after_copies()
        stages.advance()
