"""What the host knows of a problem's tiles: how many there can be, and in what order they are dealt."""

import math
from typing import NamedTuple

from ....formats.layouts import COLUMNS, ROWS, ceil_div
from ....program.steps import Problem
from .kernel import Footprint

THINNEST_BAND = 2  # Tiles: those of one cluster.
_BAND_ROWS = 2048
_MOST_STAYING = 5 * 2**20  # Elements of an operand that stays in L2 while the other streams past.


class Order(NamedTuple):
    """It is passed at run time, and so costs no compiling."""

    band: int  # Tiles that a band spans along the walk.
    dynamic: bool  # Clusters claim tiles from a counter, which costs a launch to clear it.


def band(problem: Problem, tile_length: int, walk: int = ROWS) -> int:
    """A band's operand should stay in L2 while the other streams past. A tile has `tile_length` rows of it."""
    tiles = _BAND_ROWS // tile_length
    if walk == COLUMNS and _rows_can_stay(problem):
        tiles = THINNEST_BAND
    elif walk == COLUMNS and problem.kind == "ragged_depth":
        tiles *= 2
    return max(tiles - tiles % 2, THINNEST_BAND)


def _rows_can_stay(problem: Problem) -> bool:
    """Whether it is better to keep all of a group's first operand in L2, and to let the second stream past."""
    if problem.kind == "ragged_rows":
        return problem.busy_rows <= min(2 * _BAND_ROWS, problem.columns) * problem.groups
    depth = problem.depth / problem.groups
    only_the_first_fits = problem.rows * depth <= _MOST_STAYING < (problem.rows + problem.columns) * depth
    return problem.kind == "ragged_depth" and only_the_first_fits


def busy_groups(problem: Problem) -> float:
    """How many are expected to have rows."""
    if problem.kind != "ragged_rows":
        return problem.groups
    return -problem.groups * math.expm1(-problem.busy_rows / problem.groups)


def rows_per_group(problem: Problem) -> float:
    """Expected in each group that has any."""
    return problem.busy_rows / busy_groups(problem) if problem.kind == "ragged_rows" else problem.rows


def row_tiles(problem: Problem, rows: float, height: int) -> float:
    """Expected in a group of about `rows`. A ragged group's last tile is half empty on average."""
    if problem.kind == "ragged_rows":
        return max(rows / height + 0.5, 1)
    return ceil_div(problem.rows, height)


def most_workers(problem: Problem, reach: int, footprint: Footprint) -> int:
    """The most that the problem can occupy, whatever its offsets."""
    across = ceil_div(reach, footprint.columns)
    if problem.kind != "ragged_rows":
        return ceil_div(ceil_div(problem.rows, footprint.rows) * across, footprint.tiles) * problem.groups
    groups = min(problem.groups, problem.rows)
    down = (problem.rows + groups * (footprint.rows - 1)) // footprint.rows
    return ceil_div(down * across + groups * (footprint.tiles - 1), footprint.tiles)
