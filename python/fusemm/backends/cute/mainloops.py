"""For a product on some GPU: its mainloop, the operands that this reads as they are, and its kernel."""

from collections.abc import Callable
from dataclasses import replace

from ...formats.dtypes import BF16, F32, FP8, HALF, byte_size
from ...formats.layouts import COLUMNS, ceil_div
from ...program.steps import FusedStep, Hints, Operand, Problem
from ...runtime.targets import BLACKWELL, HOPPER, PORTABLE, Target
from .operands.copies import Supply, scaled_along_depth
from .plan import Config, EpiloguePlan, GemmPlan
from .sm80 import kernel as portable
from .sm80.kernel import PortableGemm
from .sm90 import cost_model as config
from .sm90.cost_model import Order
from .sm90.kernel import HopperGemm
from .sm90.swapped import SwappedGemm
from .sm90.swapped_plan import SwappedPlan
from .sm100 import tcgen05
from .sm100.kernel import BlackwellGemm

Gemm = HopperGemm | PortableGemm | BlackwellGemm
PlanWith = Callable[[Config], GemmPlan]


def _blackwell_takes_scales(step: FusedStep, *operands: Operand) -> bool:
    """Tiles must start on the scales' atoms, which ragged groups do not, and no atom may hold padding along K."""
    if step.problem.kind != "dense" or step.pairing == "halves" or step.hints.tile[1] % 128:
        return False
    return all(
        x.scales is not None
        and scaled_along_depth(x)
        and step.problem.depth % (4 * x.scales.layout.block[COLUMNS]) == 0
        and not x.values.indirect
        and bool(x.values.strides[2]) == bool(x.scales.strides[2])
        for x in operands
    )


def _mma_dtype(step: FusedStep, a: Operand, mainloop: str) -> tuple[str, bool]:
    """What the MMAs take, and whether the operands are split into a high and a low plane of it."""
    dtype = a.values.dtype
    if dtype == F32:
        return (F32, False) if step.tf32 and mainloop != PORTABLE else (BF16, True)
    return (dtype if dtype in HALF or (dtype in FP8 and not a.scales and mainloop != PORTABLE) else BF16), False


def _overstates_small_array(supply: Supply, problem: Problem) -> bool:
    values = supply.operand.values
    overstates = problem.kind == "ragged_depth" or supply.source.indirect
    return overstates and byte_size(supply.dtype, values.shape[0] * values.shape[1]) < 128 * 1024


class Product:
    def __init__(self, step: FusedStep, target: Target) -> None:
        assert step.a and step.b
        a, b, problem = step.a, step.b, step.problem
        self._step, self._epilogue, self._target = step, EpiloguePlan.of(step), target
        # Blackwell's mainloop loads by TMA alone, so it leaves gathers to the portable one.
        self._mainloop = PORTABLE if target.mainloop == BLACKWELL and (a.gather or b.gather) else target.mainloop
        self._plan_operands(a, b)
        if self._mainloop == BLACKWELL and any(_overstates_small_array(x, problem) for x in self._supplies):
            self._mainloop = PORTABLE
            self._plan_operands(a, b)
        for self._epilogue in self._epilogue.ever_smaller():  # noqa: B020
            if self._fits():
                break

    def _fits(self) -> bool:
        if self._mainloop == BLACKWELL:
            return self.plan(Config(tcgen05.ROWS, 128, pingpong=False, cluster=1)).stages >= 2
        if self._mainloop == PORTABLE:
            return any(PortableGemm.within(self.plan(x), self._target.shared_bytes) for x in portable.CONFIGS)
        return bool(self.hopper_plans())

    def _plan_operands(self, a: Operand, b: Operand) -> None:
        step, problem = self._step, self._step.problem
        dtype, self._split = _mma_dtype(step, a, self._mainloop)
        # TMA boxes start on 16-byte boundaries, so an axis that is cut anywhere cannot be the contiguous one.
        cuts = problem.kind == "ragged_rows", step.pairing == "halves" and problem.columns % 8 != 0
        self._supplies = [  # `cp.async` moves whole pieces of 16 bytes.
            Supply.plain(x, problem, dtype, cut, whole_pieces=self._mainloop == PORTABLE or x.gather is not None)
            for x, cut in zip((a, b), cuts, strict=True)
        ]
        if self._mainloop == BLACKWELL and _blackwell_takes_scales(step, a, b):
            self._supplies = [Supply.packed(a), Supply.packed(b)]
        self._swapped_supplies = self._supplies
        if scaled_along_depth(b):
            weights = Supply.packed(b)
            self._swapped_supplies = [self._supplies[0].beside(weights), weights]

    @property
    def can_claim_tiles(self) -> bool:
        return self._mainloop == HOPPER

    def supplies(self, option: Config) -> list[Supply]:
        return self._swapped_supplies if option.swapped else self._supplies

    def plan(self, option: Config) -> GemmPlan:
        if not self._target.clusters_at_once(option.cluster):
            option = replace(option, cluster=1)
        step, (a, b) = self._step, (supply.source for supply in self.supplies(option))
        kind = SwappedPlan if option.swapped else GemmPlan
        return kind(step.problem.kind, a, b, step.pairing, self._epilogue, option, self._split)

    def hopper_plans(self) -> list[GemmPlan]:
        """Those that can run, from the one that the cost model thinks fastest."""
        plans = (plan for plan in map(self.plan, config.CONFIGS) if not plan.objection())
        return sorted(plans, key=self.cycles)

    def cycles(self, plan: GemmPlan) -> float:
        return config.cycles(plan, self._step, self._target.sm_count)

    def order(self, plan: GemmPlan) -> Order:
        dynamic = self.can_claim_tiles and config.claiming_pays(plan, self.cycles(plan))
        return Order(config.band(plan, self._step.problem), dynamic)

    def kernel(self, wanted: Config | None) -> Gemm:
        """With the wanted config if this mainloop can run it, else with the best."""
        if self._mainloop == BLACKWELL:
            return _blackwell(self.plan, self._step.hints, self._target)
        if self._mainloop == PORTABLE:
            return self._portable(wanted)
        plan = self.plan(wanted) if wanted else None
        if plan is None or plan.objection():
            plan = self.hopper_plans()[0]
        return SwappedGemm(plan) if isinstance(plan, SwappedPlan) else HopperGemm(plan)

    def _portable(self, wanted: Config | None) -> PortableGemm:
        problem, target = self._step.problem, self._target
        rows = problem.rows / problem.groups if problem.kind == "ragged_rows" else problem.rows

        def cost(kernel: PortableGemm) -> tuple[bool, float]:
            """Each tile pays for its rows, and for about 48 more in loading B."""
            height, across = kernel.footprint.rows, ceil_div(problem.columns, kernel.footprint.columns)
            down = config.row_tiles(problem, rows, height)
            waves = ceil_div(int(down * across * problem.groups), target.sm_count)
            return kernel.plan.config != wanted, waves * (height + 48)

        fitting = (PortableGemm.within(self.plan(option), target.shared_bytes) for option in portable.CONFIGS)
        return min(filter(None, fitting), key=cost)


def _blackwell(plan_with: PlanWith, hints: Hints, target: Target) -> BlackwellGemm:
    """An MMA tile of 256 rows is two blocks of one cluster. Widths are rounded up as the layouts need."""
    widths = [hints.tile[1], ceil_div(hints.tile[1], 64) * 64, ceil_div(hints.tile[1], 128) * 128]
    plans = (plan_with(Config(tcgen05.ROWS, width, pingpong=False, cluster=1)) for width in widths)
    plan = next(plan for plan in plans if not plan.layout_objection())
    down, across = max(hints.cluster[0], hints.tile[0] // tcgen05.ROWS), hints.cluster[1]
    if plan.stages < 2:
        plan = replace(plan, config=replace(plan.config, tile_n=128))
    across = min(across, 16 // down)
    while not target.clusters_at_once(down * across):
        down, across = (down // 2, across) if down > across else (down, across // 2)
    return BlackwellGemm(plan, (down, across))
