"""How a mainloop comes by an operand: as it is, or through a copy that expands, splits or realigns it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...engine.program import Operand, Problem, Tiles, View
from ...formats.dtypes import BITS, E5M3, HALF
from ...formats.layouts import COLUMNS, ROWS, Atoms, round_up
from ...formula.record import Formula, Part
from ...formula.values import leaf, round_to
from .plan import Scales, Source


def scaled_along_depth(operand: Operand) -> bool:
    """Whether it has the usual block-scaled form: aligned rows, whose scales lie in atoms and fit a bf16."""
    scales, values = operand.scales, operand.values
    return (
        scales is not None
        and type(scales.layout) is Atoms
        and scales.layout.block[COLUMNS] > 1
        and scales.dtype != E5M3
        and scales.aligned
        and values.vectorizes(COLUMNS)
        and values.strides[0] > 0
    )


@dataclass(frozen=True)
class Supply:
    operand: Operand
    dtype: str
    axis: int = COLUMNS  # The contiguous one.
    copied: bool = False

    @classmethod
    def packed(cls, operand: Operand) -> "Supply":
        """For a mainloop that applies the scales itself."""
        return cls(operand, operand.values.dtype)

    @classmethod
    def plain(cls, operand: Operand, problem: Problem, dtype: str, rows_are_cut: bool, whole_pieces: bool) -> "Supply":
        view = operand.values
        axes = [COLUMNS] if rows_are_cut or dtype not in HALF else [COLUMNS, ROWS]
        axes = [ROWS] if problem.kind == "ragged_depth" else axes
        axis = next((axis for axis in axes if view.strides[axis] == 1), axes[0])
        fits = view.strides[1 - axis] > 0 and not (whole_pieces and view.shape[axis] * BITS[dtype] % 128)
        usable = dtype == view.dtype and not operand.scales and view.vectorizes(axis) and fits
        return cls(operand, dtype, axis, copied=not usable)

    @property
    def source(self) -> Source:
        values, scales, gather = self.operand.values, self.operand.scales, self.operand.gather is not None
        if self.copied:
            return Source(self.dtype, self.axis == COLUMNS, gather=gather)
        applied = Scales(scales.dtype, scales.layout.block[COLUMNS]) if scales else None
        return Source(self.dtype, self.axis == COLUMNS, values.indirect, gather, applied)

    def copy(self, problem: Problem, split: bool, new_scratch: Callable[[str, int], str]) -> tuple[Tiles, list[View]]:
        """The step that makes the copy, and its planes."""
        operand, dtype = self.operand, self.dtype
        views = {"values": operand.values} | ({"scales": operand.scales} if operand.scales else {})
        if self.axis == ROWS:
            views = {name: view.transposed() for name, view in views.items()}
        rows, columns, groups = views["values"].shape
        value = leaf("load", ("values", Part())) * (leaf("load", ("scales", Part())) if operand.scales else 1)
        results = {"high": value} | ({"low": value - round_to(value, dtype)} if split else {})
        width = round_up(columns, 128 // BITS[dtype])
        for name in results:
            strides = (width, 1, rows * width if groups > 1 else 0)
            views[name] = View(new_scratch(dtype, groups * rows * width), dtype, (rows, width, groups), strides)
        space = Problem("dense", rows, columns, groups)
        if problem.kind == "ragged_depth" and not operand.gather:  # Its layouts may depend on the groups.
            space = problem._replace(kind="ragged_rows", rows=rows, columns=columns, depth=0)
        formula = Formula.record(("store", name, Part(), x.parts[0]) for name, x in results.items())
        planes = [replace(views[name], shape=(rows, columns, groups)) for name in results]
        return Tiles(space, formula, views), [plane.transposed() if self.axis == ROWS else plane for plane in planes]
