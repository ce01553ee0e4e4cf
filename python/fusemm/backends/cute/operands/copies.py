"""How a mainloop comes by an operand: as it is, or through a copy that expands, splits or realigns it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ....formats.dtypes import BF16, BITS, E5M3, FP4, FP8, HALF, U4, byte_size
from ....formats.layouts import COLUMNS, ROWS, STRIDED, Atoms, Layout, round_up
from ....formula import blocks
from ....formula.record import RUN, Formula, Part
from ....formula.values import Value, clamp, leaf, round_to, where
from ....program.steps import FusedStep, Operand, Problem, View
from ..core.constants import PIECE_BYTES
from ..spec import Blocks, OperandSpec

_BF16_MAX = 2.0**128 - 2.0**120
_FARTHEST_LINE = 2**31  # Bytes. Loaders hold the distance between lines in 32 bits; few lines can lie further apart.
_DECODED = (*FP8, FP4, U4)  # The dtypes that have a decoder.
_LEAST_BLOCK = 8  # Of depth: what four lanes decode together.
_LEAST_PIECE_BYTES = 4  # That `cp.async` moves.


def piece_bytes(values: View) -> int:
    """The largest copy that suits a depth-major operand's lines, or 0 if none does."""
    if values.vectorizes(COLUMNS):
        return PIECE_BYTES
    if values.layout != STRIDED or not values.aligned or values.strides[COLUMNS] != 1:
        return 0
    elements = math.gcd(values.strides[ROWS], values.strides[2], values.shape[COLUMNS])
    size = math.gcd(elements * BITS[values.dtype], 8 * PIECE_BYTES) // 8
    return size if size >= _LEAST_PIECE_BYTES else 0


def _is_readable(numbers: View) -> bool:
    """Whether a decoder's lanes can fetch these scales or zero points, by offsets of 32 bits within a group."""
    rows, depth, _ = numbers.shape
    down, across, _ = numbers.strides
    block_rows, block_depth = numbers.layout.block
    if type(numbers.layout) not in (Layout, Atoms) or numbers.dtype == E5M3:
        return False
    if type(numbers.layout) is Layout and rows // block_rows * down + depth // block_depth * across >= 2**28:
        return False
    return across == 0 or block_depth % _LEAST_BLOCK == 0


def is_decodable(operand: Operand) -> bool:
    """Whether a K-loop can read it at its stored size, and turn it into 16-bit numbers on the way."""
    values = operand.values
    if values.dtype not in _DECODED or operand.tensor_scale or not piece_bytes(values):
        return False
    if (operand.zero_points or operand.zero_point) and values.dtype != U4:
        return False
    lines_are_near = 0 < byte_size(values.dtype, values.strides[ROWS]) < _FARTHEST_LINE
    return lines_are_near and all(_is_readable(view) for view in (operand.scales, operand.zero_points) if view)


def rows_sharing_numbers(operand: Operand) -> int:
    """How many of a run's rows are sure to have the same scale and zero point at each depth."""
    varying = [view for view in (operand.scales, operand.zero_points) if view and view.strides[ROWS]]
    return math.gcd(RUN, *(view.layout.block[ROWS] for view in varying))


def is_decodable_turned(operand: Operand) -> bool:
    """The same for weights that are stored transposed, in lines of whole, aligned pieces."""
    if operand.second_half or operand.values.indirect:
        return False
    stored = operand.transposed()
    if not (stored.values.vectorizes(COLUMNS) and is_decodable(stored)):
        return False
    if byte_size(stored.values.dtype, stored.values.shape[COLUMNS]) % PIECE_BYTES:
        return False
    return rows_sharing_numbers(operand) >= (RUN // 2 if BITS[operand.values.dtype] == 4 else RUN)


def has_usual_atoms(operand: Operand) -> bool:
    """Whether it is an aligned MX or NVFP4 operand, whose values and scales TMA can both bring."""
    scales = operand.scales
    if scales is None or type(scales.layout) is not Atoms or not scales.aligned or operand.values.dtype == U4:
        return False
    return is_decodable(operand) and piece_bytes(operand.values) == PIECE_BYTES and not operand.second_half


def _two_planes(value: Value) -> dict[str, Value]:
    """Two bf16 numbers whose sum is nearly the value.

    The high plane stays finite, since it meets the other operand's low one, which may be zero or of the other sign.
    """
    limit = where(abs(value) < math.inf, _BF16_MAX, 1.0)
    high = round_to(clamp(value, -limit, limit), BF16)
    return {"high": high, "low": value - high}


@dataclass(frozen=True)
class OperandPlan:
    """The same plan serves both halves of an operand that is two arrays."""

    operand: Operand
    dtype: str  # That the mainloop reads.
    axis: int = COLUMNS  # The contiguous one.
    copied: bool = False
    shuffled: bool = False
    keeps_scales: bool = False  # The K-loop applies them to its sums, so a copy holds the values alone.

    @classmethod
    def packed(cls, operand: Operand) -> "OperandPlan":
        """For a mainloop that applies the scales itself."""
        return cls(operand, operand.values.dtype)

    @classmethod
    def decoded(cls, operand: Operand) -> "OperandPlan | None":
        """For a K-loop with a decoder, or None if no decoder can read it."""
        plan = cls.packed(operand)
        halves = plan.halves()
        alike = len({half.spec for half in halves}) == 1
        return plan if alike and all(is_decodable(half.operand) for half in halves) else None

    @classmethod
    def decoded_turned(cls, operand: Operand) -> "OperandPlan | None":
        """The same for a K-loop that reads weights across their lines."""
        return cls(operand, operand.values.dtype, axis=ROWS) if is_decodable_turned(operand) else None

    @classmethod
    def plain(
        cls, operand: Operand, problem: Problem, dtype: str, rows_are_cut: bool, whole_pieces: bool
    ) -> "OperandPlan":
        """As bare numbers of that dtype, which in FP8 may have scales beside them."""
        if problem.kind == "ragged_depth":
            axes = [ROWS]
        elif rows_are_cut or dtype not in HALF:
            axes = [COLUMNS]
        else:
            axes = [COLUMNS, ROWS]
        axis = next((axis for axis in axes if operand.values.strides[axis] == 1), axes[0])
        plan = cls(operand, dtype, axis, keeps_scales=dtype in FP8)
        return replace(plan, copied=not all(half._is_usable(whole_pieces) for half in plan.halves()))

    def _is_usable(self, whole_pieces: bool) -> bool:
        view = self.operand.values
        if view.dtype != self.dtype or len(self._to_copy.parts) > 1 or not view.vectorizes(self.axis):
            return False
        if whole_pieces and byte_size(self.dtype, view.shape[self.axis]) % PIECE_BYTES:
            return False
        return 0 < byte_size(self.dtype, view.strides[1 - self.axis]) < _FARTHEST_LINE

    def halves(self) -> list["OperandPlan"]:
        """One plan for each of the operand's arrays."""
        second = self.operand.second_half
        if second is None:
            return [self]
        return [replace(self, operand=half) for half in (replace(self.operand, second_half=None), second)]

    @property
    def _to_copy(self) -> Operand:
        return replace(self.operand, scales=None) if self.keeps_scales else self.operand

    @property
    def applied_scales(self) -> View | None:
        """Those that are left to the mainloop."""
        return self.operand.scales if self.keeps_scales or not self.copied else None

    @property
    def expands(self) -> bool:
        """Whether narrow values are copied into 16 bits."""
        return self.copied and BITS[self.operand.values.dtype] < BITS[self.dtype]

    @property
    def spec(self) -> OperandSpec:
        operand = self.operand
        spec = OperandSpec(
            self.dtype,
            depth_major=self.axis == COLUMNS,
            gather=operand.gather is not None,
            shuffled=self.shuffled,
            apart=operand.second_half is not None,
        )
        if self.copied:
            return replace(spec, scales=Blocks.of(self.applied_scales))
        return replace(
            spec,
            dtype=operand.values.dtype,
            indirect=operand.values.indirect,
            scales=Blocks.of(operand.scales),
            zero_points=Blocks.of(operand.zero_points),
            zero_point=operand.zero_point,
            piece_bytes=piece_bytes(self._along_rows(operand.values)),
        )

    @property
    def along_rows(self) -> Operand:
        """The operand with the copy's contiguous axis second."""
        return self._to_copy.transposed() if self.axis == ROWS else self._to_copy

    def only_expands(self, two_planes: bool) -> bool:
        """Whether `ExpandRows`, which counts pieces of eight in 32 bits, can make the copy."""
        operand = self.along_rows
        values = operand.values
        if two_planes or self.dtype not in HALF or values.indirect or not is_decodable(operand):
            return False
        return values.shape[COLUMNS] % _LEAST_BLOCK == 0 and math.prod(values.shape) < 2**33

    def beside(self, weights: "OperandPlan") -> "OperandPlan":
        """For tokens that meet packed weights. Those that are expanded anyway can be shuffled at no cost."""
        both_mxfp8 = all(x.values.dtype in FP8 and has_usual_atoms(x) for x in (self.operand, weights.operand))
        whole = self.operand.values.shape[COLUMNS] % 16 == 0
        return replace(self, shuffled=both_mxfp8 and whole and self.only_expands(two_planes=False))

    def _along_rows(self, view: View) -> View:
        """With the contiguous axis second, or back."""
        return view.transposed() if self.axis == ROWS else view

    def new_planes(self, two_planes: bool, new_scratch: Callable[[str, int], str]) -> list[View]:
        """Room for the copy: its high plane, and a low one if there are two."""
        rows, columns, groups = shape = self.along_rows.values.shape
        width = round_up(columns, 8 * PIECE_BYTES // BITS[self.dtype])
        buffers = [new_scratch(self.dtype, groups * rows * width) for _ in range(2 if two_planes else 1)]
        strides = (width, 1, rows * width if groups > 1 else 0)
        return [self._along_rows(View(buffer, self.dtype, shape, strides)) for buffer in buffers]

    def copy_into(self, planes: Sequence[View], problem: Problem) -> FusedStep:
        """The step that makes the copy, whatever the operand's format and layout."""
        operand = self.along_rows
        views = operand.parts
        rows, columns, groups = operand.values.shape
        loaded = {name: leaf("load", (name, Part())) for name in views}
        scales = [loaded[name] for name in ("scales", "tensor_scale") if name in loaded]
        value = blocks.decode(loaded["values"], loaded.get("zero_points", operand.zero_point), *scales)
        results = _two_planes(value) if len(planes) > 1 else {"high": value}
        for name, plane in zip(results, map(self._along_rows, planes), strict=True):
            views[name] = replace(plane, shape=(rows, plane.strides[ROWS], groups))  # Whole pieces store faster.
        space = Problem("dense", rows, columns, groups)
        if problem.kind == "ragged_depth" and not operand.gather:  # Its layouts may depend on the groups.
            space = problem._replace(kind="ragged_rows", rows=rows, columns=columns, depth=0)
        formula = Formula.record(("store", name, Part(), result.parts[0]) for name, result in results.items())
        return FusedStep(space, formula, views)
