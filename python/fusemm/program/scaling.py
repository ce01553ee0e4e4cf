"""Decides where each scale of a product applies.

A scale that is constant along the depth can wait: it multiplies the float32 sums in the epilogue, where it costs no
time in the K-loop and no rounding. Every other scale stays on its operand, whose elements a back end then forms as
`(value - zero point) * scale * tensor scale` in float32, and rounds to the dtype of 16-bit tokens.
"""

from dataclasses import replace
from typing import NamedTuple

from ..formats.dtypes import E4M3, F16
from ..formats.layouts import COLUMNS, ROWS, STRIDED, Halves
from .steps import Operand, View


class Placed(NamedTuple):
    """An operand without the scales that wait, and those scales as views of its own (rows, depth, groups)."""

    operand: Operand
    waiting: list[View]
    waiting_in_second_half: list[View]


def place_scales(operand: Operand, other: Operand) -> Placed:
    """Splits one operand's scales. `other` is the operand that it is multiplied with."""
    waiting = []
    if operand.scales and _can_wait(operand.scales, operand):
        waiting.append(operand.scales)
        operand = replace(operand, scales=None)
    if operand.tensor_scale and _can_wait(operand.tensor_scale, operand) and _fits_alone(operand, other):
        waiting.append(operand.tensor_scale)
        operand = replace(operand, tensor_scale=None)
    if not operand.second_half:
        return Placed(operand, waiting, [])
    second = place_scales(operand.second_half, other)
    return Placed(replace(operand, second_half=second.operand), waiting, second.waiting)


def _can_wait(scale: View, operand: Operand) -> bool:
    # An epilogue reads a number a row, or one a half. In other layouts, a stride of 0 need not mean constant.
    readable = scale.layout == STRIDED or isinstance(scale.layout, Halves)
    # Nor does it know which row of a gathered operand it has before it.
    gathered = operand.gather is not None and scale.strides[ROWS] != 0
    return readable and scale.strides[COLUMNS] == 0 and not gathered


def _fits_alone(operand: Operand, other: Operand) -> bool:
    """Whether the operand, without its tensor scale, stays in the range of the dtype that it is rounded to.

    Only fp16 is a concern. It holds every bare code, and FP4 times any E4M3, but not a code times a float.
    """
    return other.values.dtype != F16 or operand.scales is None or operand.scales.dtype == E4M3
