"""Prices a K-loop on a problem. `python -m benchmarks.sweep` fits the constants to measurements."""

from typing import NamedTuple

from ....formats.layouts import COLUMNS, ROWS, ceil_div
from ....formula.record import RUN
from ....program.steps import Problem
from ..core.constants import MMA_ROWS
from ..core.order import busy_groups, row_tiles, rows_per_group
from ..operands.product import Product
from .config import SHALLOW, Config
from .k_loops.protocol import KLoop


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
_STEP_DEPTH = 64
_UNHIDDEN_SCALING = 1.5  # A warpgroup that multiplies alone leaves the tensor cores idle while it scales.
_ABSENT_LINE = 7.5  # Cycles that TMA takes to fill a line past the operand's end with zeros.
_L2_LINES = 36  # That L2 delivers to the whole GPU in a cycle.
_HEAVY_EPILOGUE = 4  # Times the cost of a light one.
_STORE_WAIT = 1300  # In a weight gradient: cycles until TMA, behind the loads, has read a warp's panel.
_SKIPPED_ROW = 0.5  # Of a live one, in a weight gradient: the last tile down skips its MMAs, but not its stages.
_FEWER_STAGES = 1.01  # What the K-loop of a shallow config loses.
# The sweep's bursts are short. A longer product meets the power limit, where the lines of small tiles cost more.
_LONG_CYCLES = 400_000
_SMALL_TILE_WHEN_LONG = 1.035
_SMALL_TILE = 128 * 128


def _lines(k_loop: KLoop, rows: float) -> float:
    """Of 128 bytes, that a block loads in a step, in a group of `rows`."""
    config = k_loop.config
    a_lines = config.tile_m * k_loop.spec.a.bits / 16
    b_lines = config.tile_n * k_loop.spec.b.bits / 16
    if config.cluster == 1 or (k_loop.spec.a.gather and config.walk != ROWS):
        return a_lines + b_lines
    shares_a = config.walk == COLUMNS or rows <= config.tile_m
    return a_lines + b_lines - (a_lines if shares_a else b_lines) / 2


def _absent_lines(k_loop: KLoop, problem: Problem) -> int:
    """Of a step, where the tile is larger than the whole problem."""
    shape = k_loop.shape
    of_b = max(shape.columns - problem.columns, 0) * shape.n // shape.columns
    return of_b + (0 if problem.kind == "ragged_rows" else max(shape.m - problem.rows, 0))


def _multiplying(k_loop: KLoop, live_rows: float, costs: Costs) -> float:
    spec = k_loop.spec
    width = k_loop.config.tile_n
    if not k_loop.config.swapped:
        alone = spec.a.scales and (k_loop.config.pingpong or live_rows <= MMA_ROWS)
        return max(live_rows * width / 32 * spec.a.bits / 16 * (_UNHIDDEN_SCALING if alone else 1), costs.least_step)
    bytewise = costs.swapped_shuffled if spec.a.shuffled else costs.swapped_8
    decoding = {16: costs.swapped_16, 8: bytewise, 4: costs.swapped_4}[spec.b.bits]
    return costs.swapped_step + width * (decoding + costs.swapped_token * live_rows)


def _step_cycles(k_loop: KLoop, problem: Problem, rows: float, live_rows: float, costs: Costs) -> float:
    spec = k_loop.spec
    lines = _lines(k_loop, rows)
    multiplying = _multiplying(k_loop, live_rows, costs)
    sides = ((spec.a, k_loop.config.tile_m), (spec.b, k_loop.config.tile_n))
    gathered = sum(extent for operand, extent in sides if operand.gather)
    fetching = 0.0
    if spec.kind == "ragged_depth" and gathered:
        multiplying += costs.gathered_step + costs.gathered_depth * gathered
    elif spec.kind == "ragged_rows":
        fetching = costs.gathered_row * min(gathered, rows)
    loading = costs.load * lines + (_ABSENT_LINE - costs.load) * _absent_lines(k_loop, problem)
    return max(multiplying + costs.line * lines, loading, fetching)


def _epilogue_cycles(k_loop: KLoop, live_rows: float, costs: Costs) -> float:
    epilogue = k_loop.spec.epilogue
    per_element = costs.element + costs.element_byte * epilogue.moved_bytes
    if epilogue.heavy:
        per_element *= _HEAVY_EPILOGUE
    return costs.tile + live_rows * k_loop.shape.columns * per_element


def _storing_cycles(k_loop: KLoop) -> float:
    """The least that a ping-pong epilogue takes, which waits for a free slot before each panel."""
    if k_loop.spec.kind != "ragged_depth" or k_loop.spec.gathers:
        return 0
    staging = k_loop.memory.staging
    panels = k_loop.config.mmas * k_loop.shape.columns // (RUN * staging.together)
    return _STORE_WAIT * panels / (staging.stores // staging.together)


def _live_rows(config: Config, problem: Problem, is_one_wave: bool) -> float:
    """Those that a tile pays for, on average."""
    rows = rows_per_group(problem)
    down = row_tiles(problem, rows, config.tile_m)
    mma_rows = min(MMA_ROWS, config.tile_m)
    mmas = row_tiles(problem, rows, mma_rows)  # Empty ones are skipped.
    live_rows = mma_rows * mmas / down
    if problem.kind == "ragged_depth" and down > 1:
        live_rows += _SKIPPED_ROW * (config.tile_m - live_rows)
    if not (config.pingpong or config.swapped):
        live_rows = max(live_rows, config.tile_m / 2)
    if is_one_wave and problem.kind != "ragged_rows":  # The tallest tile then sets the time.
        live_rows = max(live_rows, mma_rows * min(mmas, config.tile_m // mma_rows))
    return live_rows


def cycles(k_loop: KLoop, product: Product, sm_count: int, costs: Costs = COSTS) -> float:
    config = k_loop.config
    problem = product.step.problem
    ragged = problem.kind == "ragged_rows"
    depth = problem.depth / problem.groups if problem.kind == "ragged_depth" else problem.depth
    groups = busy_groups(problem)
    rows = rows_per_group(problem)

    tiles = groups * row_tiles(problem, rows, config.tile_m) * ceil_div(problem.columns, k_loop.shape.columns)
    live_rows = _live_rows(config, problem, is_one_wave=tiles <= sm_count)

    passes = 3 if product.two_planes else 1
    mainloop = max(depth / _STEP_DEPTH, 1) * passes * _step_cycles(k_loop, problem, rows, live_rows, costs)
    if config in SHALLOW:
        mainloop *= _FEWER_STAGES
    if config.swapped and not ragged:  # Each short tile reads all weights again.
        mainloop = max(mainloop, depth / _STEP_DEPTH * _lines(k_loop, rows) * min(tiles, sm_count) / _L2_LINES)
    epilogue = _epilogue_cycles(k_loop, live_rows, costs)
    waves = max(tiles / sm_count + 0.5, 1) if ragged else ceil_div(int(tiles), sm_count)
    if config.pingpong:
        working = waves * max(mainloop, (mainloop + max(epilogue, _storing_cycles(k_loop))) / 2) + epilogue
    else:
        working = waves * (mainloop + epilogue)
    is_small = config.tile_m * config.tile_n == _SMALL_TILE and not config.swapped and k_loop.spec.a.bits == 16
    if is_small and not ragged and working > _LONG_CYCLES:
        working *= _SMALL_TILE_WHEN_LONG

    tile_weight_bytes = depth * k_loop.spec.b.bits / 8 * config.tile_n
    streaming = problem.columns / k_loop.shape.columns * tile_weight_bytes / costs.bytes_per_cycle  # One group's.
    reading = groups * streaming + tile_weight_bytes * costs.last_tile
    total = (working**4 + reading**4) ** 0.25  # The larger of the two, or a little more where they are close.
    if product.b.expands:
        total += costs.launch + problem.groups * streaming * costs.copied_byte
    return total
