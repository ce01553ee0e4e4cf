"""The portable GEMM, for SM80 and newer: `cp.async` into a ring of stages, `ldmatrix`, and `mma.sync`.

Eight warps load and multiply together, four down and two across, and one block barrier a stage keeps them in step. The
epilogue reuses the stages' memory, so that three fit in the 99 KiB of the smaller chips.
"""

from dataclasses import dataclass
from functools import partial

from ....formats.layouts import ROWS
from ....formula.record import RUN
from ..core.arguments import TileArgs
from ..core.constants import CONSUMER_WARPS, LINE_BYTES, MMA_ROWS, STRIP
from ..core.kernel import Footprint, Geometry, TensorMaps
from ..core.scheduler import Scheduler, Tile
from ..epilogue.driver import EpilogueDriver
from ..epilogue.fragments import CELLS, Fragment, from_accumulator
from ..epilogue.plan import LOADS_IN_FLIGHT, Staging
from ..isa import instructions as isa
from ..isa.dsl import Scalar, Var, loop, select, shared_base, when
from ..operands.descriptors import MMAS_PER_LINE
from ..operands.loaders import CopyLoader, read_strip
from ..operands.passes import Pass, begin_pass, make_passes, stages_per_pass
from ..spec import GemmSpec, TileShape
from . import mma
from .config import Config
from .scaling import ScaledSums

_THREADS = CONSUMER_WARPS * isa.WARP
_LEAST_STAGES = 3
_MOST_STAGES = 4
_MOST_SCALED_ROWS = 128  # A stage's sums take as many registers as the totals.


@dataclass(frozen=True)
class PortableGemm:
    spec: GemmSpec
    config: Config
    stages: int

    Args = TileArgs

    @classmethod
    def within(cls, spec: GemmSpec, config: Config, shared_bytes: int) -> "PortableGemm | None":
        """With as many stages as fit, or None if too few do."""
        if spec.a.scales and config.tile_m > _MOST_SCALED_ROWS:
            return None
        kernels = (cls(spec, config, stages) for stages in range(_MOST_STAGES, _LEAST_STAGES - 1, -1))
        return next((kernel for kernel in kernels if kernel.shared_bytes <= shared_bytes), None)

    @property
    def shape(self) -> TileShape:
        return TileShape(self.config.tile_m, self.config.tile_n, self.spec.a.line_depth, self.spec.pairing)

    @property
    def stage_bytes(self) -> int:
        return (self.shape.m + self.shape.n) * LINE_BYTES

    @property
    def staging(self) -> Staging:
        return Staging(LOADS_IN_FLIGHT, stores=1, rolled=self.spec.epilogue.heavy)

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * self.stage_bytes, self.staging.total_bytes(self.spec.epilogue, CONSUMER_WARPS))

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.shape.m, self.shape.columns, epilogue_columns=self.shape.columns // 2)

    def prepare(self, args: TileArgs) -> tuple[Geometry, TensorMaps]:
        return Geometry(args.blocks, _THREADS, self.shared_bytes), {}

    def run(self, args: TileArgs) -> None:
        shape = self.shape
        warp = isa.warp_index()
        width = self.footprint.epilogue_columns
        driver = EpilogueDriver(self.spec.epilogue, self.staging, args, shared_base(), warp, CONSUMER_WARPS, width)
        scheduler = Scheduler(self.spec.kind, shape.m, shape.columns, 1, ROWS, args.problem, args.order.band)
        mma_rows = range(0, shape.m, MMA_ROWS)
        loader = partial(CopyLoader, threads=_THREADS)
        for tile in scheduler.tiles():
            accumulators = [[Var(0.0) for _ in range(2 * CELLS)] for _ in mma_rows]
            for loaders in make_passes(self.spec, shape, loader, loader):
                self._accumulate(args, tile, loaders, accumulators, warp)
            own = tile._replace(column=tile.column + (warp >> 2) * width)
            finish = driver.begin(own, mma_rows, (warp & 3) * STRIP)
            finish(partial(_fetch, accumulators))
            isa.sync_threads(0, _THREADS)

    def _accumulate(
        self, args: TileArgs, tile: Tile, loaders: Pass, accumulators: list[list[Var]], warp: Scalar
    ) -> None:
        spec = self.spec
        shape = self.shape
        count = stages_per_pass(shape, tile)
        copies = begin_pass(shape, loaders, args, tile)

        def request(number: Scalar, slot: Scalar) -> None:
            with when(number < count):
                for loader, start in copies:
                    start(shared_base() + slot * self.stage_bytes + loader.offset, number * shape.depth, None)
            isa.commit_copies()

        for number in loop(0, self.stages - 1):
            request(number, number)
        # A warp takes two runs of the accumulator: adjacent ones, or one from each half.
        if spec.pairing == "halves":
            first = (warp >> 2) * RUN
            apart = shape.columns
        else:
            first = (warp >> 2) * (2 * RUN)
            apart = RUN
        b_rows = [shape.m + first + side * apart + row for side in range(2) for row in (0, STRIP)]
        a_rows = [index * MMA_ROWS + (warp & 3) * STRIP for index in range(len(accumulators))]

        def read(stage: Scalar, step: int) -> tuple[list[list[Scalar]], list[Scalar]]:
            a = [read_strip(stage, spec.a, row, step, row_bit=8) for row in a_rows]
            b = [word for row in b_rows for word in read_strip(stage, spec.b, row, step, row_bit=16)]
            return a, b

        runs = [first, first + apart]
        scaled = ScaledSums(spec, shape, args, tile, a_rows, runs) if spec.a.scales else None
        steps = MMAS_PER_LINE
        slot = Var(0)
        for number in loop(0, count):
            isa.await_copies(self.stages - 2)
            isa.sync_threads(0, _THREADS)
            stage = shared_base() + slot.get() * self.stage_bytes
            sums = scaled.begin_stage(number * shape.depth) if scaled else accumulators
            current = read(stage, 0)
            for step in range(steps):
                following = read(stage, step + 1) if step + 1 < steps else current
                mma.multiply(spec.a.dtype, sums, *current)
                if step == 0:  # Behind the first MMAs, into the stage that every warp has just left.
                    request(number + self.stages - 1, select(slot.get() == 0, self.stages - 1, slot.get() - 1))
                current = following
            if scaled:
                scaled.add_stage_to(accumulators)
            slot.set(select(slot.get() == self.stages - 1, 0, slot.get() + 1))
        isa.await_copies(0)
        isa.sync_threads(0, _THREADS)


def _fetch(accumulators: list[list[Var]], index: int, run: int, side: int) -> Fragment:
    first = CELLS * (run + side)
    return from_accumulator([cell.get() for cell in accumulators[index][first : first + CELLS]])
