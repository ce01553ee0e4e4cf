"""Picks a config for a problem: a pure function of its plan, its sizes and the number of SMs."""

from collections.abc import Callable

from ...engine.program import Problem
from ...formats.layouts import COLUMNS, ROWS, ceil_div
from .plan import ATOM, Config, GemmPlan

WIDE = Config(128, 256, pingpong=False)
TALL = Config(256, 128, pingpong=False, walk=COLUMNS)
SQUARE = Config(128, 128, pingpong=False)
ALTERNATING = Config(128, 192, pingpong=True)
ALTERNATING_SQUARE = Config(128, 128, pingpong=True)
THIN = Config(64, 128, pingpong=True)
SMALL = Config(128, 64, pingpong=False)
CONFIGS = (
    WIDE, TALL, ALTERNATING, ALTERNATING_SQUARE, THIN,
    Config(128, 256, False, tma_stores=False), Config(128, 256, False, rolled=True), Config(128, 256, False, cluster=1),
    Config(128, 192, True, tma_stores=False),
    Config(128, 128, True, tma_stores=False, rolled=True, load_depth=3), Config(128, 128, True, rolled=True),
    Config(256, 192, False, walk=COLUMNS), Config(192, 128, True, walk=COLUMNS), Config(64, 256, True),
    Config(64, 64, True),
)


def choose(plan_with: Callable[[Config], GemmPlan], problem: Problem, sm_count: int) -> GemmPlan:
    rows = problem.rows // problem.groups if problem.kind == "ragged_rows" else problem.rows
    ranking = [THIN] if rows <= ATOM else []
    if plan_with(WIDE).epilogue.staged_loads or problem.depth < 2048:
        ranking += [Config(128, 128, True, rolled=True)]
    ranking += [WIDE, SQUARE, SMALL]
    return next(plan for plan in map(plan_with, ranking) if not plan.objection())


def band_size(plan: GemmPlan, problem: Problem) -> int:
    """Tiles that a band spans along the walk."""
    return 2048 // (plan.config.tile_m if plan.config.walk == ROWS else plan.config.tile_n) & -2


def tile_bound(problem: Problem, reach: int, tile_rows: int, tile_columns: int, cluster: int) -> int:
    """The most clusters that the problem can occupy, whatever its offsets."""
    across = ceil_div(reach, tile_columns)
    if problem.kind == "ragged_rows":
        groups = min(problem.groups, problem.rows)
        return ceil_div(((problem.rows + groups * (tile_rows - 1)) // tile_rows * across + groups * (cluster - 1)), cluster)
    return ceil_div(ceil_div(problem.rows, tile_rows) * across, cluster) * problem.groups
