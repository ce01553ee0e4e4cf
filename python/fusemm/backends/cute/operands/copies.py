"""How a mainloop comes by an operand: as it is, or through a copy that expands, splits or realigns it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ....formats.dtypes import BF16, BITS, E5M3, FP8, HALF, byte_size
from ....formats.layouts import COLUMNS, ROWS, Atoms, round_up
from ....formula.record import Formula, Part
from ....formula.values import Value, clamp, leaf, round_to, where
from ....program.steps import FusedStep, Operand, Problem, View
from ..spec import AtomScales, OperandSpec

_BF16_MAX = 2.0**128 - 2.0**120
_FARTHEST_LINE = 2**31  # Bytes. Loaders hold the distance between lines in 32 bits; few lines can lie further apart.


def scaled_along_depth(operand: Operand) -> bool:
    """Whether it has the usual block-scaled form: aligned rows, whose scales lie in atoms and fit a bf16."""
    scales = operand.scales
    values = operand.values
    return (
        scales is not None
        and type(scales.layout) is Atoms
        and scales.layout.block[COLUMNS] > 1
        and scales.dtype != E5M3
        and scales.aligned
        and values.vectorizes(COLUMNS)
        and values.strides[0] > 0
    )


def _two_planes(value: Value) -> dict[str, Value]:
    """Two bf16 numbers whose sum is nearly the value.

    The high plane stays finite, since it meets the other operand's low one, which may be zero or of the other sign.
    """
    limit = where(abs(value) < math.inf, _BF16_MAX, 1.0)
    high = round_to(clamp(value, -limit, limit), BF16)
    return {"high": high, "low": value - high}


@dataclass(frozen=True)
class OperandPlan:
    operand: Operand
    dtype: str
    axis: int = COLUMNS  # The contiguous one.
    copied: bool = False
    shuffled: bool = False

    @classmethod
    def packed(cls, operand: Operand) -> "OperandPlan":
        """For a mainloop that applies the scales itself."""
        return cls(operand, operand.values.dtype)

    @classmethod
    def plain(
        cls, operand: Operand, problem: Problem, dtype: str, rows_are_cut: bool, whole_pieces: bool
    ) -> "OperandPlan":
        view = operand.values
        axes = [COLUMNS] if rows_are_cut or dtype not in HALF else [COLUMNS, ROWS]
        axes = [ROWS] if problem.kind == "ragged_depth" else axes
        axis = next((axis for axis in axes if view.strides[axis] == 1), axes[0])
        fits = 0 < byte_size(dtype, view.strides[1 - axis]) < _FARTHEST_LINE and not (
            whole_pieces and view.shape[axis] * BITS[dtype] % 128
        )
        usable = dtype == view.dtype and not operand.scales and view.vectorizes(axis) and fits
        return cls(operand, dtype, axis, copied=not usable)

    @property
    def spec(self) -> OperandSpec:
        values = self.operand.values
        scales = self.operand.scales
        gather = self.operand.gather is not None
        if self.copied:
            return OperandSpec(self.dtype, self.axis == COLUMNS, gather=gather, shuffled=self.shuffled)
        applied = AtomScales(scales.dtype, scales.layout.block[COLUMNS]) if scales else None
        return OperandSpec(self.dtype, self.axis == COLUMNS, values.indirect, gather, applied)

    def only_expands(self, two_planes: bool) -> bool:
        """Whether `ExpandRows`, which counts pieces of eight in 32 bits, can make the copy."""
        values = self.operand.values
        usual = scaled_along_depth(self.operand) and self.axis == COLUMNS and self.dtype in HALF
        return (
            usual
            and not (two_planes or values.indirect or values.shape[COLUMNS] % 8)
            and math.prod(values.shape) < 2**33
        )

    def beside(self, weights: "OperandPlan") -> "OperandPlan":
        """For tokens that meet packed weights. Those that are expanded anyway can be shuffled at no cost."""
        both_fp8 = {self.operand.values.dtype, weights.dtype} <= {*FP8}
        whole = self.operand.values.shape[COLUMNS] % 16 == 0
        return replace(self, shuffled=both_fp8 and whole and self.only_expands(two_planes=False))

    def _along_rows(self, view: View) -> View:
        """With the contiguous axis second, or back."""
        return view.transposed() if self.axis == ROWS else view

    def new_planes(self, two_planes: bool, new_scratch: Callable[[str, int], str]) -> list[View]:
        """Room for the copy: its high plane, and a low one if there are two."""
        rows, columns, groups = shape = self._along_rows(self.operand.values).shape
        width = round_up(columns, 128 // BITS[self.dtype])
        buffers = [new_scratch(self.dtype, groups * rows * width) for _ in range(2 if two_planes else 1)]
        strides = (width, 1, rows * width if groups > 1 else 0)
        return [self._along_rows(View(buffer, self.dtype, shape, strides)) for buffer in buffers]

    def copy_into(self, planes: Sequence[View], problem: Problem) -> FusedStep:
        operand = self.operand
        sources = {"values": operand.values} | ({"scales": operand.scales} if operand.scales else {})
        views = {name: self._along_rows(view) for name, view in sources.items()}
        rows, columns, groups = views["values"].shape
        value = leaf("load", ("values", Part())) * (leaf("load", ("scales", Part())) if operand.scales else 1)
        results = _two_planes(value) if len(planes) > 1 else {"high": value}
        for name, plane in zip(results, map(self._along_rows, planes), strict=True):
            views[name] = replace(plane, shape=(rows, plane.strides[ROWS], groups))  # Whole pieces store faster.
        space = Problem("dense", rows, columns, groups)
        if problem.kind == "ragged_depth" and not operand.gather:  # Its layouts may depend on the groups.
            space = problem._replace(kind="ragged_rows", rows=rows, columns=columns, depth=0)
        return FusedStep(
            space, Formula.record(("store", name, Part(), x.parts[0]) for name, x in results.items()), views
        )
