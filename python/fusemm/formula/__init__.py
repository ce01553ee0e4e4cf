"""The vocabulary of formulas, for the catalogue and for `@fusemm.epilogue` alike. Nothing here knows a back end.

Each operator and function means what it does in NumPy, in float32, or raises an error that names it.
"""

from .activations import gelu, gelu_tanh, relu, silu, squared_relu
from .declarations import ColumnVector, GroupScalar, RowVector, Scalar, Tile, WideTile, amax, column_sum, row_sum
from .values import Value, clamp, exp, maximum, minimum, reciprocal, round_to, sigmoid, tanh, where

__all__ = [
    "ColumnVector",
    "GroupScalar",
    "RowVector",
    "Scalar",
    "Tile",
    "Value",
    "WideTile",
    "amax",
    "clamp",
    "column_sum",
    "exp",
    "gelu",
    "gelu_tanh",
    "maximum",
    "minimum",
    "reciprocal",
    "relu",
    "round_to",
    "row_sum",
    "sigmoid",
    "silu",
    "squared_relu",
    "tanh",
    "where",
]
