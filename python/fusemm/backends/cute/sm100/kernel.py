"""The Blackwell GEMM: persistent, with its accumulators in tensor memory. UNVERIFIED: compiled, but never run.

Warps 0 to 7 run the epilogue, a strip each. Warp 8 loads by TMA, and one thread of warp 9 issues the MMAs. The loader
runs the scheduler, whose tile is the cluster's. Blocks of one cluster row share A by multicast, and of one column B.
Each block issues its own 128-row MMAs; the paired form of the instruction is not used.

  stage full          one arrival with the TMA bytes
  stage empty         one commit from the MMA thread of each block of the cluster
  accumulator full    one commit from the MMA thread
  accumulator empty   one arrival from each epilogue warp
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from cutlass import Int32, Int64, cute

from ....formats.layouts import ATOM_BYTES, ATOM_ROWS, ROWS, ceil_div
from ....formula.record import RUN
from ..core.arguments import TileArgs
from ..core.barriers import Stages
from ..core.constants import CONSUMER_WARPS, MAX_STAGES, SHARED_BYTES, STRIP
from ..core.kernel import Footprint, Geometry, TensorMaps
from ..core.scheduler import Scheduler, Tile
from ..core.tile_queue import TileQueue
from ..epilogue.driver import EpilogueDriver
from ..epilogue.fragments import Fragment
from ..epilogue.tensor_io import subtile_maps
from ..isa import instructions as isa
from ..isa.dsl import Scalar, branches, least, loop, ptx, quotient, shared_base, when
from ..operands.loaders import Sharing, TmaLoader
from ..operands.passes import Pass, begin_pass, make_passes, stages_per_pass, tensor_maps
from ..spec import GemmSpec
from . import tcgen05
from .layout import COLUMNS_PER_ATOM, TILE_ROWS, TileLayout

MOST_BLOCKS = 16  # In a cluster: the bits of a multicast mask.
_LOAD_WARP = CONSUMER_WARPS
_MMA_WARP = CONSUMER_WARPS + 1
_THREADS = (CONSUMER_WARPS + 4) * isa.WARP  # Registers move between whole warpgroups, so two warps idle.
_EPILOGUE_REGISTERS = 224
_OTHER_REGISTERS = 56
# After the tile queue come the stages' barriers, the accumulators' barriers, and the address of tensor memory.
_ACCUMULATOR_BARRIERS = 256
_TENSOR_MEMORY_ADDRESS = 320


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(f"the Blackwell kernel would hang or overflow: {problem}")


@dataclass(frozen=True)
class BlackwellGemm:
    layout: TileLayout
    cluster: tuple[int, int]  # Blocks down and across.

    Args = TileArgs

    @property
    def spec(self) -> GemmSpec:
        return self.layout.spec

    @property
    def blocks(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def shared_bytes(self) -> int:
        return self.layout.memory.total_bytes

    @property
    def footprint(self) -> Footprint:
        down, across = self.cluster
        columns = self.layout.shape.columns
        return Footprint(TILE_ROWS * down, columns * across, epilogue_columns=columns, blocks=self.blocks)

    @property
    def passes(self) -> list[Pass]:
        down, across = self.cluster
        loaders = partial(TmaLoader, sharers=across), partial(TmaLoader, sharers=down)
        passes = make_passes(self.spec, self.layout.shape, *loaders)
        if self.spec.kind != "ragged_rows":
            return passes
        # Clipping at a group's end would overstate A's extent. The epilogue ignores those rows anyway.
        return [(replace(a, ragged=None), *rest) for a, *rest in passes]

    def check_budgets(self) -> None:
        layout = self.layout
        stages = layout.memory.stages
        _require(self.shared_bytes <= SHARED_BYTES, f"{self.shared_bytes} bytes of shared memory exceed {SHARED_BYTES}")
        _require(2 <= stages <= MAX_STAGES, f"{stages} stages are not between 2 and {MAX_STAGES}")
        _require(layout.accumulators >= 1, f"{layout.tile_n} columns and {layout.atoms} atoms exceed tensor memory")
        _require(self.blocks <= MOST_BLOCKS, f"a cluster of {self.blocks} exceeds the bits of a multicast mask")
        arriving = sum(loader.arriving_bytes for loader in self.passes[0] if isinstance(loader, TmaLoader))
        expected = layout.value_bytes
        _require(arriving == expected, f"copies bring {arriving} bytes to a stage whose barrier expects {expected}")

    def prepare(self, args: TileArgs) -> tuple[Geometry, TensorMaps]:
        self.check_budgets()
        maps = subtile_maps("store", self.spec.epilogue, args) | tensor_maps(self.passes, args)
        return Geometry(args.blocks, _THREADS, self.shared_bytes, self.blocks), maps

    def _synchronize(self) -> None:
        tcgen05.fence("before")
        isa.sync_cluster(self.blocks)
        tcgen05.fence("after")

    def run(self, args: TileArgs) -> None:
        warp = isa.warp_index()
        control = shared_base() + self.layout.memory.control_offset
        queue = TileQueue(control, CONSUMER_WARPS + 1, _LOAD_WARP)
        control = control + TileQueue.bytes
        stages = Stages(control, self.layout.memory.stages, self.blocks)
        results = Stages(control + _ACCUMULATOR_BARRIERS, self.layout.accumulators, 1)
        with when(warp == _MMA_WARP):
            queue.initialize()
            stages.initialize(producers=1, consumers=1)
            results.initialize(producers=1, consumers=CONSUMER_WARPS)
            ptx("fence.mbarrier_init.release.cluster;")
            tcgen05.allocate(control + _TENSOR_MEMORY_ADDRESS)
        self._synchronize()
        (memory,) = isa.load_shared(control + _TENSOR_MEMORY_ADDRESS)
        isa.await_earlier_kernels(args.order.admits_next)
        for finishing in branches(warp < CONSUMER_WARPS):
            isa.set_registers(_EPILOGUE_REGISTERS if finishing else _OTHER_REGISTERS)
            if finishing:
                self._finish(args, queue, results, memory, warp)
                continue
            with when(warp == _LOAD_WARP):
                self._load(args, queue, stages)
            with when(warp == _MMA_WARP):
                self._multiply(queue, stages, results, memory)
        self._synchronize()
        with when(warp == _MMA_WARP):
            tcgen05.free(memory)

    def _place(self) -> tuple[Scalar, Scalar]:
        """This block's, down and across its cluster."""
        rank = cute.arch.block_idx()[0] & (self.blocks - 1)
        return rank & (self.cluster[0] - 1), quotient(rank, self.cluster[0])

    def _tiles(self, args: TileArgs) -> Iterator[Tile]:
        """This block's part of each of its cluster's tiles. One past an edge still loads its share for the others."""
        whole = self.footprint
        scheduler = Scheduler(self.spec.kind, whole.rows, whole.columns, 1, ROWS, args.problem, args.order.band)
        down, across = self._place()
        for tile in scheduler.tiles(self.blocks):
            yield tile._replace(
                row=tile.row + down * TILE_ROWS, column=tile.column + across * self.layout.shape.columns
            )

    def _load(self, args: TileArgs, queue: TileQueue, stages: Stages) -> None:
        layout = self.layout
        down, across = self._place()
        height, width = self.cluster
        first_row_mask = sum(1 << height * column for column in range(width))
        first_column_mask = 2**height - 1
        a_sharing = Sharing(True, across, Int32(first_row_mask) << down)
        b_sharing = Sharing(True, down, Int32(first_column_mask) << height * across)
        for tile in self._tiles(args):
            queue.publish(tile)
            for loaders in self.passes:
                copies = begin_pass(layout.shape, loaders, args, tile, a_sharing, b_sharing)
                for step in loop(0, stages_per_pass(layout.shape, tile)):
                    stage = shared_base() + stages.index.get() * layout.stage_bytes
                    stages.await_empty()
                    stages.expect(layout.filled_bytes)
                    for loader, start in copies:
                        start(stage + loader.offset, step * layout.shape.depth, stages.full)
                    if layout.atoms:
                        self._load_scales(args, tile, step, stage + layout.value_bytes, stages.full)
                    stages.advance()
        queue.publish(None)
        stages.drain()

    def _load_scales(self, args: TileArgs, tile: Tile, step: Scalar, shared: Scalar, barrier: Scalar) -> None:
        """Atoms past an edge are clamped to the last. They only meet operands that TMA has filled with zeros."""
        layout = self.layout
        a, b = args.operands
        first_b_row = layout.shape.first_b_row(tile.column)
        places = [(a, tile.row)] + [(b, first_b_row + ATOM_ROWS * atom) for atom in range(layout.atoms_across - 1)]
        text = f"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], {ATOM_BYTES}, [$2];"
        with when(isa.elected()):
            for number, (operand, row) in enumerate(places):
                assert operand.scales and b.scales
                down = ceil_div(Int32(operand.rows), ATOM_ROWS)
                deep = quotient(b.scales.row_stride, ATOM_BYTES)
                line = Int64(least(tile.group, Int32(operand.groups) - 1) * down + least(row >> 7, down - 1))
                for atom in range(layout.atoms_deep):
                    source = (line * Int64(deep) + Int64(least(step * layout.atoms_deep + atom, deep - 1))) * ATOM_BYTES
                    target = shared + (atom * layout.atoms_across + number) * ATOM_BYTES
                    ptx(text, target, operand.scales.address + source, barrier)

    def _multiply(self, queue: TileQueue, stages: Stages, results: Stages, memory: Scalar) -> None:
        layout = self.layout
        scales = memory + layout.accumulators * layout.tile_n
        for tile in queue.each():
            results.await_empty()
            accumulator = memory + results.index.get() * layout.tile_n
            for step in loop(0, stages_per_pass(layout.shape, tile) * len(self.passes)):
                stage = shared_base() + stages.index.get() * layout.stage_bytes
                stages.await_full()
                tcgen05.fence("after")
                with when(isa.elected()):
                    for atom in range(layout.atoms):
                        tcgen05.copy_scales(
                            scales + COLUMNS_PER_ATOM * atom, stage + layout.value_bytes + atom * ATOM_BYTES
                        )
                    tcgen05.multiply(layout, accumulator, stage, scales, adds=step > 0)
                    tcgen05.commit(stages.empty, self.blocks)
                stages.advance()
            with when(isa.elected()):
                tcgen05.commit(results.full)
            results.advance()

    def _finish(self, args: TileArgs, queue: TileQueue, results: Stages, memory: Scalar, warp: Scalar) -> None:
        layout = self.layout
        strip = 2 * (warp & 3) + (warp >> 2)  # A warp can only read the quarter of the lanes that its number gives.
        shared = shared_base() + layout.memory.epilogue_offset
        driver = EpilogueDriver(
            self.spec.epilogue, layout.memory.staging, args, shared, strip, CONSUMER_WARPS, layout.shape.columns
        )
        for tile in queue.each():
            finish = driver.begin(tile, [0], strip * STRIP)
            first = memory + (strip * STRIP << 16) + results.index.get() * layout.tile_n
            results.await_full()
            tcgen05.fence("after")
            finish(partial(self._fetch, first))
            tcgen05.fence("before")
            isa.sync_warp()
            results.release(results.index.get())
            results.advance()
        driver.close()

    def _fetch(self, first: Scalar, mma: int, run: int, side: int) -> Fragment:
        return tcgen05.load(first + self.layout.shape.accumulator_run(run, side) * RUN)
