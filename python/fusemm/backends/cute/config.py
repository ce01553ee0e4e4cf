"""Picks Hopper's config for a problem: a pure function of its plan, its sizes and the number of SMs.

Each legal config is priced in cycles by a small model, whose constants were fitted with `benchmarks/sweep.py`.
"""

from collections.abc import Callable

from ...engine.program import Problem
from ...formats.layouts import COLUMNS, ceil_div
from .plan import ATOM, LINE_BYTES, Config, GemmPlan

# Each config, with the time of its MMAs relative to the best. Small tiles spend more power on moving operands.
CONFIGS = {
    Config(128, 192, pingpong=True): 0.97,
    Config(128, 128, pingpong=True): 1.03,
    Config(128, 256, pingpong=False): 0.98,
    Config(256, 128, pingpong=False, walk=COLUMNS): 1.01,
    Config(128, 128, pingpong=False): 1.07,
    Config(64, 256, pingpong=True): 1.02,
    Config(64, 128, pingpong=True): 1.38,
    Config(64, 64, pingpong=True): 2.60,
}
_SM_BYTES_PER_CYCLE = 48  # What one SM can pull from L2.
_WEIGHT_BYTES_PER_CYCLE = 1280
_BAND_ROWS = 2048


def _step_cycles(plan: GemmPlan, rows: float, live_rows: float, depth: float) -> float:
    """Of one stage of a tile, in a group of `rows`."""
    config = plan.config
    multiplying = live_rows * config.tile_n / 32 * CONFIGS[config]
    if plan.kind == "ragged_rows" and config.tile_m == ATOM:  # No tile has an atom to skip, so clusters stay in step.
        multiplying *= 0.97
    if config.pingpong:  # Over a long depth, blocks drift apart and stop sharing their operands in L2.
        multiplying *= 1 + min(depth, 16384) * 1e-6
    loading = config.stage_bytes / _SM_BYTES_PER_CYCLE * (0.57 if rows > 1.5 * config.tile_m else 1)  # By multicast.
    gathered = config.tile_m * plan.a.gather + config.tile_n * plan.b.gather
    if plan.kind == "ragged_rows":
        loading = max(loading, 4.75 * min(gathered, rows))
    elif gathered:
        multiplying = (multiplying + 0.64 * gathered) * (1.08 if config.pingpong else 1)
    return max(multiplying, loading)


def _cycles(plan: GemmPlan, problem: Problem, sm_count: int) -> float:
    config, ragged = plan.config, problem.kind == "ragged_rows"
    depth = problem.depth / problem.groups if problem.kind == "ragged_depth" else problem.depth
    steps = max(depth / plan.tile_depth, 1) * (3 if plan.split else 1)
    groups = min(problem.groups, problem.rows) if ragged else problem.groups
    rows, across = problem.rows / (groups if ragged else 1), ceil_div(problem.columns, plan.tile_columns)
    # A ragged group's last tile is half empty on average, and its empty atoms are skipped.
    down, atoms = (max(rows / n + 0.5, 1) if ragged else ceil_div(problem.rows, n) for n in (config.tile_m, ATOM))
    live_rows = max(ATOM * atoms / down, 0 if config.pingpong else config.tile_m / 2)
    mainloop = steps * _step_cycles(plan, rows, live_rows, depth)
    per_element = (0.03 + 0.0064 * plan.epilogue.moved_bytes) * (4 if plan.epilogue.heavy else 1)
    epilogue = live_rows * plan.tile_columns * per_element
    tile = max(mainloop, (mainloop + epilogue) / 2) if config.pingpong else mainloop + epilogue
    tiles = groups * down * across
    waves = tiles / sm_count + 0.9 if ragged and rows > ATOM else ceil_div(int(tiles), sm_count)
    streaming = groups * across * steps * config.tile_n * LINE_BYTES / _WEIGHT_BYTES_PER_CYCLE
    return waves * tile + epilogue * config.pingpong + streaming


def choose(plan_with: Callable[[Config], GemmPlan], problem: Problem, sm_count: int) -> GemmPlan:
    legal = [plan for plan in map(plan_with, CONFIGS) if not plan.objection()]
    return min(legal, key=lambda plan: _cycles(plan, problem, sm_count))


def band_size(tile_length: int) -> int:
    """Tiles that a band spans along the walk."""
    return max(_BAND_ROWS // tile_length & -2, 2)


def tile_bound(problem: Problem, reach: int, tile_rows: int, tile_columns: int, cluster: int) -> int:
    """The most clusters that the problem can occupy, whatever its offsets."""
    across = ceil_div(reach, tile_columns)
    if problem.kind == "ragged_rows":
        groups = min(problem.groups, problem.rows)
        tiles = (problem.rows + groups * (tile_rows - 1)) // tile_rows * across
        return ceil_div(tiles + groups * (cluster - 1), cluster)
    return ceil_div(ceil_div(problem.rows, tile_rows) * across, cluster) * problem.groups
