"""Turns the operands of a product into matrices of the numbers that the tensor cores would be given."""

import numpy as np

from ...formats import codec
from ...formats.dtypes import F32, F64, HALF, I32, WIDE
from ...program.steps import Operand, View
from .memory import Memory, Rows


def poison(view: View, rows: Rows) -> float:
    """A factor that is NaN where a group starts inside a block of scales, as on the GPU."""
    return 1.0 if rows.group_start % view.layout.group_multiple == 0 else np.nan


def read_rows(operand: Operand, other: Operand, memory: Memory, rows: Rows) -> np.ndarray:
    """Those rows of an operand, in float64. `other` is the operand that it is multiplied with."""
    rounds = _rounds(operand)
    matrix = decode_rows(operand, memory, rows, F32 if rounds else F64)
    if rounds and other.values.dtype in HALF:
        matrix = matrix.astype(other.values.dtype)
    return matrix.astype(F64, copy=False)


def decode_rows(operand: Operand, memory: Memory, rows: Rows, dtype: str) -> np.ndarray:
    """Those rows of an operand, with its scales applied in that dtype."""
    chosen: slice | np.ndarray = slice(None)
    if operand.gather:
        chosen = memory.flat(operand.gather, I32, rows.stop)[rows.start :]
        rows = Rows.all_of(operand.values)

    def read(view: View) -> np.ndarray:
        return codec.decode(memory.codes(view, rows)[chosen], view.dtype)

    matrix = read(operand.values)
    if operand.zero_points:
        matrix -= read(operand.zero_points)
    elif operand.zero_point:
        matrix -= operand.zero_point
    matrix = matrix.astype(dtype, copy=False)
    for scale in (operand.scales, operand.tensor_scale):
        if scale:
            matrix *= read(scale) * poison(scale, rows)
    return matrix


def read_group(operand: Operand, other: Operand, memory: Memory, group: int) -> np.ndarray:
    """One group's whole matrix. A second half follows the first."""
    first = read_rows(operand, other, memory, Rows.all_of(operand.values, group))
    if not operand.second_half:
        return first
    return np.concatenate([first, read_group(operand.second_half, other, memory, group)])


def read_depths(operand: Operand, other: Operand, memory: Memory, start: int, end: int) -> np.ndarray:
    """All rows of an operand whose depth is ragged, over one group's depth."""
    span = Rows(start, end, group=0, group_start=start, group_end=end)
    return read_rows(operand.transposed(), other, memory, span).T


def _rounds(operand: Operand) -> bool:
    """Whether it has a float among its scales. Narrow values times narrow scales are exact in 16 bits."""
    return operand.tensor_scale is not None or (operand.scales is not None and operand.scales.dtype in WIDE)
