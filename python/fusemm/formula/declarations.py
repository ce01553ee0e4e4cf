"""How a user's formula declares its inputs, by annotation, and its reductions."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias, get_args

from .values import Operand, Value, refusal

Scalar: TypeAlias = Annotated[Value, "scalar"]
"""A Python number. A new value compiles nothing."""

GroupScalar: TypeAlias = Annotated[Value, "per_group"]
"""One float32 for each expert or batch."""

RowVector: TypeAlias = Annotated[Value, "per_row"]
"""One float32 for each row."""

ColumnVector: TypeAlias = Annotated[Any, "per_column"]
"""One number for each column of the product and each expert or batch. In a gated formula it is a pair."""

Tile: TypeAlias = Annotated[Value, "tile"]
"""A matrix of the result's shape."""

WideTile: TypeAlias = Annotated[tuple[Value, Value], "wide_tile"]
"""A matrix twice as wide as the result, read as the pair of gate and up."""

KINDS = [get_args(kind)[-1] for kind in (Scalar, GroupScalar, RowVector, ColumnVector, Tile, WideTile)]


class GateAndUp(tuple[Value, Value]):
    """What a formula gets for a wide input. A plain tuple would repeat itself under `*`, and grow under `+`."""

    __add__ = __radd__ = __mul__ = __rmul__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = refusal(
        "+, * and comparisons do not apply to a pair; take it apart first, as in `gate, up = acc`"
    )


@dataclass(frozen=True, eq=False)
class Reduction:
    """A result that combines many elements. It is complete only after the kernel, so a formula can only return it."""

    kind: Literal["row_sum", "column_sum", "amax"]
    value: Any

    __bool__ = __eq__ = __ne__ = refusal("a reduction (row_sum, column_sum or amax) can only be returned")


def row_sum(x: Operand) -> Reduction:
    """A result: the sum along each row, in float32."""
    return Reduction("row_sum", x)


def column_sum(x: Operand | tuple[Operand, Operand]) -> Reduction:
    """A result: the sum down each column over each expert's or batch's rows, in float32."""
    return Reduction("column_sum", x)


def amax(x: Operand) -> Reduction:
    """A result: the largest *magnitude* of each expert or batch, `abs(x).max()`, as FP8 training uses the word."""
    return Reduction("amax", x)
