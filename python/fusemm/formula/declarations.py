"""How a user's formula declares its inputs, by annotation, and its reductions."""

from typing import Annotated, Any, NamedTuple, get_args

from .values import Value

Scalar = Annotated[Value, "scalar"]  # A Python number.
GroupScalar = Annotated[Value, "per_group"]  # One float32 for each expert or batch.
RowVector = Annotated[Value, "per_row"]
ColumnVector = Annotated[Any, "per_column"]  # As wide as the accumulator, and so a pair if that is one.
Tile = Annotated[Value, "tile"]
WideTile = Annotated[tuple[Value, Value], "wide_tile"]  # Gate and up.
KINDS = [get_args(kind)[-1] for kind in (Scalar, GroupScalar, RowVector, ColumnVector, Tile, WideTile)]


class Reduction(NamedTuple):
    kind: str
    value: Any


def row_sum(x: Value) -> Reduction:
    return Reduction("row_sum", x)


def column_sum(x: Value | tuple[Value, Value]) -> Reduction:
    """Over each expert's or batch's rows."""
    return Reduction("column_sum", x)


def amax(x: Value) -> Reduction:
    """The largest magnitude of each expert or batch."""
    return Reduction("amax", x)
