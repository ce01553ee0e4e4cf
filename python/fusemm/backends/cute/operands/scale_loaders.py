"""The scales of swapped weights: how their atoms reach a stage, and where a row finds its own there."""

from collections.abc import Mapping
from typing import Any

from cutlass import Int32, Int64

from ....formats.layouts import ATOM_BLOCKS, ATOM_BYTES, ATOM_ROWS, Atoms, Position, ceil_div
from ..core.scheduler import Tile
from ..isa.dsl import Scalar, quotient, select
from ..isa.tma import Box, TensorMap
from ..sm90.swapped_plan import SwappedPlan
from .loaders import Issue, spanning_axes, spanning_coordinates

_ATOM_WORDS = ATOM_BYTES // 4


def _box(plan: SwappedPlan) -> Box:
    return Box("load", 32, _ATOM_WORDS, plan.scale_atoms[1])


def _lines_apart(args: Mapping[str, Any]) -> Scalar:
    """A line of atoms holds 128 rows, and the groups' lines follow each other."""
    return args["b.scales.between"] // args["b.scales.down"]


def scale_maps(plan: SwappedPlan, args: Mapping[str, Any]) -> dict[str, TensorMap]:
    if not plan.b.scales:
        return {}
    lines = ceil_div(args["b.rows"], ATOM_ROWS) + (args["groups"] - 1) * _lines_apart(args)
    far, apart = spanning_axes(32) if plan.b.indirect else ([], [])
    extents = [_ATOM_WORDS, args["b.scales.down"] // ATOM_BYTES, lines, *far]
    strides = [Int64(_ATOM_WORDS), args["b.scales.down"] // 4, *apart]
    return {"b.scales.map": _box(plan).map(args["b.scales"] & -16, extents, strides)}


def begin_scales(plan: SwappedPlan, args: Mapping[str, Any], tile: Tile) -> Issue:
    assert plan.b.scales
    (across, deep), first = plan.scale_atoms, plan.first_b_row(tile.column)
    atom_depth, earlier = ATOM_BLOCKS * plan.b.scales.block, tile.group * Int32(_lines_apart(args))
    outer = spanning_coordinates(args["b.scales"], tile.group) if plan.b.indirect else []
    lines = [earlier + quotient(first, ATOM_ROWS) + atom for atom in range(across)]
    if plan.pairing == "halves":
        second = first + Int32(args["columns"])
        top, bottom = (earlier + quotient(row, ATOM_ROWS) for row in (second, second + plan.tile_columns - 1))
        lines = [lines[0], top, select(bottom > top, bottom, -1)]  # Out of bounds, which costs no read.

    def issue(shared: Scalar, depth: Scalar, barrier: Scalar) -> None:
        for number, line in enumerate(lines):
            corner = (0, quotient(depth, atom_depth), line, *outer)
            _box(plan).copy(args["b.scales.map"], corner, shared + number * deep * ATOM_BYTES, barrier)

    return issue


def locate_scales(plan: SwappedPlan, tile: Tile, row: Scalar, below: int, columns: Scalar) -> Scalar:
    """Where among a stage's scales those of the tile's weight row `row + below` start."""

    def place(row: Scalar) -> Scalar:
        return Atoms().offset(Position(row, 0, 0, 0, 0), (plan.scale_atoms[1] * ATOM_BYTES, 0, 0))

    if plan.pairing != "halves":  # The two have no bit in common, so one register serves all of a lane's rows.
        return place(row) + place(below)
    second = row >= plan.tile_columns
    start = (tile.column + select(second, columns, 0)) & (ATOM_ROWS - 1)
    return place(start + row + below + select(second, ATOM_ROWS - plan.tile_columns, 0))
