"""Picks a config for a problem: a pure function of its plan, its sizes and the number of SMs.

Each legal config is priced in cycles by a small model, whose constants were fitted with `benchmarks/sweep.py`.
"""

from collections.abc import Callable

from ...engine.program import Problem
from ...formats.layouts import COLUMNS, ROWS, ceil_div
from .plan import ATOM, LINE_BYTES, Config, GemmPlan

# Each config, with the time of its MMAs relative to the best. Small tiles spend more power on moving operands.
CONFIGS = {
    Config(128, 192, pingpong=True): 1.00,
    Config(128, 128, pingpong=True): 1.03,
    Config(128, 256, pingpong=False): 0.98,
    Config(256, 128, pingpong=False, walk=COLUMNS): 0.99,
    Config(128, 128, pingpong=False): 1.10,
    Config(64, 256, pingpong=True): 1.06,
    Config(64, 128, pingpong=True): 1.40,
    Config(64, 64, pingpong=True): 2.50,
}
_SM_BYTES_PER_CYCLE = 52  # What one SM can pull from L2.
_MEMORY_BYTES_PER_CYCLE = 2000


def _cycles(plan: GemmPlan, problem: Problem, sm_count: int) -> float:
    config, ragged = plan.config, problem.kind == "ragged_rows"
    across = ceil_div(problem.columns, plan.tile_columns)
    depth = problem.depth / problem.groups if problem.kind == "ragged_depth" else problem.depth
    steps = max(depth / plan.tile_depth, 1) * (3 if plan.split else 1)
    groups = min(problem.groups, problem.rows) if ragged else problem.groups
    rows = problem.rows / groups if ragged else problem.rows
    # A ragged group's last tile is half empty on average, and its empty atoms are skipped.
    down, atoms = (max(rows / size + 0.5, 1) if ragged else ceil_div(problem.rows, size) for size in (config.tile_m, ATOM))
    live_rows = ATOM * (atoms / down if config.pingpong else max(atoms / down, config.tile_m / ATOM / 2))
    multiplying = live_rows * config.tile_n / 32 * CONFIGS[config]
    loading = (config.tile_m + config.tile_n) * LINE_BYTES / _SM_BYTES_PER_CYCLE
    if down >= 2:  # Then multicast delivers part of it.
        loading *= 0.75
    area = config.tile_m * plan.tile_columns
    epilogue = area * (0.06 + 0.04 * plan.epilogue.moved_bytes) * (2 if plan.epilogue.heavy else 1)
    mainloop = steps * max(multiplying, loading)
    tile = max(mainloop, (mainloop + epilogue) / 2) if config.pingpong else mainloop + epilogue
    waves = ceil_div(int(groups * down * across), sm_count)
    weights = groups * across * steps * config.tile_n * LINE_BYTES / _MEMORY_BYTES_PER_CYCLE
    computing = waves * tile + epilogue * config.pingpong
    return max(computing, weights) + 0.1 * min(computing, weights)


def choose(plan_with: Callable[[Config], GemmPlan], problem: Problem, sm_count: int) -> GemmPlan:
    legal = [plan for plan in map(plan_with, CONFIGS) if not plan.objection()]
    return min(legal, key=lambda plan: _cycles(plan, problem, sm_count))


def band_size(plan: GemmPlan, problem: Problem) -> int:
    """Tiles that a band spans along the walk."""
    return plan.config.band // (plan.config.tile_m if plan.config.walk == ROWS else plan.config.tile_n) & -2


def tile_bound(problem: Problem, reach: int, tile_rows: int, tile_columns: int, cluster: int) -> int:
    """The most clusters that the problem can occupy, whatever its offsets."""
    across = ceil_div(reach, tile_columns)
    if problem.kind == "ragged_rows":
        groups = min(problem.groups, problem.rows)
        tiles = (problem.rows + groups * (tile_rows - 1)) // tile_rows * across
        return ceil_div(tiles + groups * (cluster - 1), cluster)
    return ceil_div(ceil_div(problem.rows, tile_rows) * across, cluster) * problem.groups
