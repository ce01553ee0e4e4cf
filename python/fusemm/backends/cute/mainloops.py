"""For each mainloop: which operands it reads as they are, and the kernels that could run a problem, best first."""

from collections.abc import Callable
from dataclasses import replace

from ...engine.program import Hints, Operand, Tiles
from ...formats.dtypes import BF16, E5M3, F32, FP8, HALF
from ...formats.layouts import COLUMNS, Atoms, ceil_div
from . import config, portable, tcgen05
from .blackwell import BlackwellGemm
from .hopper import HopperGemm
from .plan import Config, GemmPlan
from .portable import PortableGemm
from .targets import BLACKWELL, HOPPER, PORTABLE, Target

Gemm = HopperGemm | PortableGemm | BlackwellGemm
PlanWith = Callable[[Config], GemmPlan]


def mainloop_for(a: Operand, b: Operand, target: Target) -> str:
    """Blackwell's mainloop loads by TMA alone, so it leaves gathers to the portable one."""
    return PORTABLE if target.mainloop == BLACKWELL and (a.gather or b.gather) else target.mainloop


def has_native_scales(step: Tiles, a: Operand, b: Operand, mainloop: str) -> bool:
    """Tiles must start on the scales' atoms, which ragged groups do not, and no atom may hold padding along K."""
    if mainloop != BLACKWELL or step.problem.kind != "dense" or step.pairing == "halves" or step.hints.tile[1] % 128:
        return False
    return all(
        x.scales is not None
        and type(x.scales.layout) is Atoms
        and x.scales.dtype != E5M3
        and x.scales.aligned
        and x.scales.layout.block[COLUMNS] > 1
        and step.problem.depth % (4 * x.scales.layout.block[COLUMNS]) == 0
        and x.values.vectorizes(COLUMNS)
        and not x.values.indirect
        and bool(x.values.strides[2]) == bool(x.scales.strides[2])
        for x in (a, b)
    )


def operand_dtype(step: Tiles, a: Operand, mainloop: str) -> tuple[str, bool]:
    """What the MMAs take, and whether the operands are split into a high and a low plane of it."""
    dtype = a.values.dtype
    if dtype == F32:
        return (F32, False) if step.tf32 and mainloop != PORTABLE else (BF16, True)
    return (dtype if dtype in HALF or (dtype in FP8 and not a.scales and mainloop != PORTABLE) else BF16), False


def _blackwell(plan_with: PlanWith, hints: Hints) -> BlackwellGemm:
    """An MMA tile of 256 rows is two blocks of one cluster. Widths are rounded up as the layouts need."""
    widths = [hints.tile[1], ceil_div(hints.tile[1], 64) * 64, ceil_div(hints.tile[1], 128) * 128]
    plans = (plan_with(Config(tcgen05.ROWS, width, pingpong=False, cluster=1)) for width in widths)
    plan = next(plan for plan in plans if not plan.layout_objection())
    down, across = max(hints.cluster[0], hints.tile[0] // tcgen05.ROWS), hints.cluster[1]
    if plan.stages < 2:
        plan = replace(plan, config=replace(plan.config, tile_n=128))
    return BlackwellGemm(plan, (down, min(across, 16 // down)))


def candidates(mainloop: str, plan_with: PlanWith, step: Tiles, target: Target, all_of_them: bool) -> list[Gemm]:
    problem = step.problem
    if mainloop == BLACKWELL:
        return [_blackwell(plan_with, step.hints)]
    if mainloop == HOPPER:
        others = [plan for plan in map(plan_with, config.CONFIGS) if not plan.objection()] if all_of_them else []
        return [HopperGemm(plan) for plan in (config.choose(plan_with, problem, target.sm_count), *others)]
    rows = problem.rows / problem.groups if problem.kind == "ragged_rows" else problem.rows
    fitting = filter(None, (PortableGemm.within(plan_with(option), target.shared_bytes) for option in portable.CONFIGS))

    def cost(kernel: PortableGemm) -> float:
        """Each tile pays for its rows, and for about 48 more in loading B."""
        height, across = kernel.footprint.rows, ceil_div(problem.columns, kernel.footprint.columns)
        down = max(rows / height + 0.5, 1) if problem.kind == "ragged_rows" else ceil_div(problem.rows, height)
        return ceil_div(int(down * across * problem.groups), target.sm_count) * (height + 48)

    return [*sorted(fitting, key=cost)]
