"""Picks Hopper's config and tile order: a pure function of a product's plan, its sizes and the number of SMs.

Each legal config is priced by a small model, whose constants `python -m benchmarks.sweep` fits to measurements.
"""

import math
from typing import NamedTuple

from ....formats.dtypes import BITS
from ....formats.layouts import COLUMNS, ROWS, ceil_div
from ....program.steps import FusedStep, Problem
from ..plan import ATOM, Config, GemmPlan


class Order(NamedTuple):
    """How tiles are dealt. It is passed at run time, and so costs no compiling."""

    band: int  # Tiles that a band spans along the walk.
    dynamic: bool  # Clusters claim tiles from a counter, which costs a launch to clear it.


class Choice(NamedTuple):
    config: Config
    order: Order | None = None


CONFIGS = (
    Config(128, 192, pingpong=True),
    Config(192, 128, pingpong=True, walk=COLUMNS),
    Config(128, 128, pingpong=True),
    Config(64, 256, pingpong=True),
    Config(64, 128, pingpong=True),
    Config(64, 64, pingpong=True),
    Config(256, 192, pingpong=False, lends=True),
    Config(128, 256, pingpong=False),
    Config(128, 192, pingpong=False),
    Config(128, 128, pingpong=False),
    *(Config(m, n, pingpong=False, cluster=1, walk=COLUMNS, swapped=True) for m in (16, 32) for n in (128, 256)),
    *(Config(m, n, pingpong=False, walk=COLUMNS, swapped=True) for m, n in ((64, 128), (64, 256), (128, 256))),
)


class Costs(NamedTuple):
    """In cycles of one SM. A step is 64 of a tile's depth."""

    line: float = 0.414  # For each row of either operand in a step: moving it takes power, which lowers the clock.
    least_step: float = 357
    load: float = 1.91  # Of 128 bytes, from L2.
    gathered_row: float = 5.04
    gathered_depth: float = 1.0
    gathered_step: float = 250
    swapped_token: float = 0.0229  # For each weight row, as are the next four.
    swapped_16: float = 0.932
    swapped_8: float = 2.05
    swapped_shuffled: float = 1.4
    swapped_4: float = 1.74
    swapped_step: float = 109
    element: float = 0.0078  # Of the epilogue.
    element_byte: float = 0.0215
    tile: float = 347
    bytes_per_cycle: float = 1970  # Of the whole GPU's memory.
    last_tile: float = 0.0019  # For each byte of a tile's weights: the last ones stream with much of the GPU idle.
    copied_byte: float = 1.37  # Relative to a byte that is only read.
    launch: float = 4050


COSTS = Costs()
_BAND_ROWS = 2048
_LEAST_CLAIMED_CYCLES = 200_000  # About 0.1 ms. Below that the counter's launch costs more than claiming gains.


def _step_cycles(plan: GemmPlan, rows: float, live_rows: float, costs: Costs) -> float:
    """In a group of `rows`."""
    config, bits = plan.config, BITS[plan.b.dtype]
    height, width, narrow = config.tile_m, config.tile_n, BITS[plan.a.dtype] / 16
    shared = (height if config.walk == COLUMNS or rows <= height else width * bits / 16 / narrow) * (config.cluster - 1)
    lines = height * narrow + width * bits / 16 - shared * narrow / 2 * (not plan.a.gather or config.walk == ROWS)
    if config.swapped:
        bytewise = costs.swapped_shuffled if plan.a.shuffled else costs.swapped_8
        expanding = {16: costs.swapped_16, 8: bytewise, 4: costs.swapped_4}[bits]
        multiplying = costs.swapped_step + width * (expanding + costs.swapped_token * live_rows)
    else:
        multiplying = max(live_rows * width / 32 * narrow, costs.least_step)
    gathered = height * plan.a.gather + width * plan.b.gather
    if plan.kind == "ragged_depth" and gathered:
        multiplying += costs.gathered_step + costs.gathered_depth * gathered
    fetching = costs.gathered_row * min(gathered, rows) * (plan.kind == "ragged_rows")
    return max(multiplying + costs.line * lines, costs.load * lines, fetching)


def row_tiles(problem: Problem, rows: float, height: int) -> float:
    """In a group of about `rows`. A ragged group's last tile is half empty on average."""
    return max(rows / height + 0.5, 1) if problem.kind == "ragged_rows" else ceil_div(problem.rows, height)


def cycles(plan: GemmPlan, step: FusedStep, sm_count: int, costs: Costs = COSTS) -> float:
    config, problem, ragged = plan.config, step.problem, plan.kind == "ragged_rows"
    depth = problem.depth / problem.groups if plan.kind == "ragged_depth" else problem.depth
    groups = -problem.groups * math.expm1(-problem.rows / problem.groups) if ragged else problem.groups  # Not empty.
    rows, across = problem.rows / (groups if ragged else 1), ceil_div(problem.columns, plan.tile_columns)
    atom = min(ATOM, config.tile_m)  # Empty ones are skipped.
    down, atoms = (row_tiles(problem, rows, height) for height in (config.tile_m, atom))
    live_rows = max(atom * atoms / down, 0 if config.pingpong or config.swapped else config.tile_m / 2)
    tiles = groups * down * across
    if tiles <= sm_count and not ragged:  # The tallest tile then sets the time.
        live_rows = max(live_rows, atom * min(atoms, config.tile_m // atom))
    mainloop = max(depth / 64, 1) * (3 if plan.split else 1) * _step_cycles(plan, rows, live_rows, costs)
    per_element = (costs.element + costs.element_byte * plan.epilogue.moved_bytes) * (4 if plan.epilogue.heavy else 1)
    epilogue = costs.tile + live_rows * plan.tile_columns * per_element
    tile = max(mainloop, (mainloop + epilogue) / 2) if config.pingpong else mainloop + epilogue
    waves = max(tiles / sm_count + 0.5, 1) if ragged else ceil_div(int(tiles), sm_count)
    weight_bytes = depth * BITS[plan.b.dtype] / 8 * config.tile_n
    streaming = problem.columns / plan.tile_columns * weight_bytes / costs.bytes_per_cycle
    working, reading = waves * tile + epilogue * config.pingpong, groups * streaming + weight_bytes * costs.last_tile
    expands_first = bool(step.b and step.b.scales and not plan.b.scales)
    expanding = expands_first * (costs.launch + problem.groups * streaming * costs.copied_byte)
    slower = (working**4 + reading**4) ** 0.25  # The larger of the two, or a little more where they are close.
    return slower + expanding


def band(plan: GemmPlan, problem: Problem) -> int:
    """A band's operand should stay in L2 while the other streams past."""
    config = plan.config
    length = _BAND_ROWS // (config.tile_m if config.walk == ROWS else config.tile_n)
    if config.walk == COLUMNS and plan.kind == "ragged_rows" and problem.rows <= 2 * _BAND_ROWS * problem.groups:
        length = 2  # A group's rows are what stays.
    elif config.walk == COLUMNS and plan.kind == "ragged_depth":
        length *= 2
    return max(length & -2, 2)


def claiming_pays(plan: GemmPlan, cycles: float) -> bool:
    """Uneven groups make uneven tiles. A producer that gathers along the depth has no time to spare for claiming."""
    uneven = plan.kind == "ragged_rows" or (plan.kind == "ragged_depth" and not plan.copies)
    return uneven and cycles > _LEAST_CLAIMED_CYCLES


def tile_bound(problem: Problem, reach: int, tile_rows: int, tile_columns: int, cluster: int) -> int:
    """The most clusters that the problem can occupy, whatever its offsets."""
    across = ceil_div(reach, tile_columns)
    if problem.kind == "ragged_rows":
        groups = min(problem.groups, problem.rows)
        tiles = (problem.rows + groups * (tile_rows - 1)) // tile_rows * across
        return ceil_div(tiles + groups * (cluster - 1), cluster)
    return ceil_div(ceil_div(problem.rows, tile_rows) * across, cluster) * problem.groups
