"""Applies the weights' scales that are constant along the depth to a tile's sums, for addends to join them afterwards.

Without addends the epilogue applies them.
"""

from collections.abc import Iterable

from .....formula.record import RUN
from ...core.arguments import TileArgs
from ...core.scheduler import Tile
from ...epilogue.tensor_io import TensorIO
from ...isa.dsl import Scalar, Var, quotient, select
from ...spec import TileShape
from .protocol import KLoop

# A thread's cells of the accumulator, by the row of the tile's weights that they were multiplied with.
CellsByWeight = Iterable[tuple[Scalar, list[Var]]]


def _side_and_column(shape: TileShape, weight_row: Scalar) -> tuple[Scalar, Scalar]:
    """Within the tile."""
    if shape.pairing == "single":
        return 0, weight_row
    period = RUN if shape.pairing == "runs" else shape.columns
    count = quotient(weight_row, period)
    return count & 1, weight_row - (count - (count >> 1)) * period


def apply_early_scales(k_loop: KLoop, args: TileArgs, tile: Tile, cells_by_weight: CellsByWeight) -> None:
    scales = {scale: TensorIO(scale.tensor, access, args, tile) for scale, access in k_loop.spec.early_scales}
    constants = {
        scale: io.load_column(scale.part, tile.column) for scale, io in scales.items() if not io.access.by_column
    }
    for weight_row, cells in cells_by_weight:
        side, column = _side_and_column(k_loop.shape, weight_row)
        factor: Scalar = 1.0
        for scale, io in scales.items():
            number = constants[scale] if scale in constants else io.load_column(scale.part, tile.column + column)
            factor = factor * select(side == scale.side, number, 1.0)
        for cell in cells:
            cell.set(cell.get() * factor)
