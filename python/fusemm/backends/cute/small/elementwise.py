"""The epilogue driver with no mainloop: a formula on its own, which quantises, expands or copies."""

from dataclasses import dataclass

from cutlass import Float32

from ....formats.layouts import COLUMNS
from ....program.steps import Kind
from ..core.arguments import TileArgs
from ..core.constants import MMA_ROWS, STRIP
from ..core.kernel import Footprint, Geometry, TensorMaps
from ..core.scheduler import Scheduler
from ..epilogue import fragments
from ..epilogue.driver import EpilogueDriver
from ..epilogue.plan import EpiloguePlan, Staging
from ..isa import instructions as isa
from ..isa.dsl import shared_base

_WARPS = MMA_ROWS // STRIP


@dataclass(frozen=True)
class Elementwise:
    kind: Kind
    epilogue: EpiloguePlan
    staging: Staging

    Args = TileArgs
    BAND = 64
    BLOCKS_PER_SM = 16
    footprint = Footprint(MMA_ROWS, 128, 128)

    @classmethod
    def within(cls, kind: Kind, epilogue: EpiloguePlan, shared_bytes: int) -> "Elementwise":
        """The one that keeps most loads in flight, of those that fit."""
        kernels = (cls(kind, plan, Staging(loads, stores=1)) for plan in epilogue.ever_smaller() for loads in (4, 2))
        return next(kernel for kernel in kernels if kernel.shared_bytes <= shared_bytes)

    @property
    def shared_bytes(self) -> int:
        return self.staging.total_bytes(self.epilogue, _WARPS)

    def prepare(self, args: TileArgs) -> tuple[Geometry, TensorMaps]:
        return Geometry(args.blocks, _WARPS * isa.WARP, self.shared_bytes), {}

    def run(self, args: TileArgs) -> None:
        isa.await_earlier_kernels()
        warp = isa.warp_index()
        rows, columns = self.footprint[:2]
        driver = EpilogueDriver(self.epilogue, self.staging, args, shared_base(), warp, _WARPS, columns)
        scheduler = Scheduler(self.kind, rows, columns, 1, COLUMNS, args.problem, args.order.band)
        for tile in scheduler.tiles():
            finish = driver.begin(tile, [0], warp * STRIP)
            finish(lambda mma, run, side: fragments.uniform(Float32(0)))
