"""A step's product as one mainloop will read it, and what a generation of GPU answers when asked to run it."""

from typing import Any, NamedTuple

from ....formats.dtypes import BF16, F32, FP8, HALF
from ....formats.layouts import COLUMNS, FP8_BLOCK, ROWS, Layout
from ....formula.record import RUN
from ....program.steps import Addend, FusedStep, Operand
from ..core.order import Order, rows_per_group
from ..epilogue.plan import Access, EpiloguePlan
from ..spec import AddendSpec, GemmSpec
from .copies import OperandPlan

_MOST_DECODE_ROWS = 256  # In a group.


def operands_of(step: FusedStep) -> tuple[Operand, Operand]:
    assert step.a and step.b
    return step.a, step.b


def _has_fp8_blocks(step: FusedStep) -> bool:
    """Whether the tokens have a float32 scale for each row and block of depth, and the weights for each run or more."""
    a, b = operands_of(step)

    def rows_per_scale(operand: Operand) -> int:
        scales = operand.scales
        if scales is None or len(operand.parts) != 2 or operand.values.dtype != a.values.dtype:
            return 0
        plain = type(scales.layout) is Layout and scales.dtype == F32 and scales.layout.block[COLUMNS] == FP8_BLOCK
        return scales.layout.block[ROWS] if plain else 0

    if step.problem.kind == "ragged_depth" or rows_per_scale(a) != 1:
        return False
    halves = [b, b.second_half] if b.second_half else [b]
    if all(len(half.parts) == 1 and half.values.dtype == a.values.dtype for half in halves):
        return True
    second_half_starts_on_run = step.pairing != "halves" or b.second_half is not None or step.problem.columns % RUN == 0
    return second_half_starts_on_run and all(rows_per_scale(half) == FP8_BLOCK for half in halves)


class AddendPlan(NamedTuple):
    a: OperandPlan
    b: OperandPlan
    side: int | None

    @classmethod
    def of(cls, addend: Addend, step: FusedStep, depth_major: bool = False) -> "AddendPlan":
        dtype = addend.a.values.dtype
        b_is_cut = depth_major or (addend.side is None and _second_half_is_unaligned(step))
        a = OperandPlan.plain(addend.a, step.problem, dtype, rows_are_cut=True, whole_pieces=False)
        return cls(a, OperandPlan.plain(addend.b, step.problem, dtype, b_is_cut, whole_pieces=False), addend.side)


def _second_half_is_unaligned(step: FusedStep) -> bool:
    return step.pairing == "halves" and step.problem.columns % 8 != 0


class Product(NamedTuple):
    step: FusedStep
    a: OperandPlan
    b: OperandPlan
    two_planes: bool = False
    addends: tuple[AddendPlan, ...] = ()

    @classmethod
    def plain(cls, step: FusedStep, *, has_tma: bool, scales_sums: bool = False) -> "Product":
        """Both operands in a dtype that the MMAs take. GPUs with TMA also have MMAs for FP8 and tf32.

        With `scales_sums`, the mainloop can apply FP8 operands' scales to the sums over each block of depth.
        """
        a, b = operands_of(step)
        dtype = a.values.dtype
        if dtype in FP8:
            is_bare = len(a.parts) == len(b.parts) == 1
            is_native = b.values.dtype == dtype and ((has_tma and is_bare) or (scales_sums and _has_fp8_blocks(step)))
        else:
            is_native = dtype in HALF or (dtype == F32 and has_tma and step.tf32)
        two_planes = dtype == F32 and not is_native
        dtype = dtype if is_native else BF16

        def plan(operand: Operand, rows_are_cut: bool) -> OperandPlan:
            by_copies = not has_tma or operand.gather is not None  # `cp.async` moves whole pieces of 16 bytes.
            return OperandPlan.plain(operand, step.problem, dtype, rows_are_cut, whole_pieces=by_copies)

        # TMA boxes start on 16-byte boundaries, so an axis that is cut anywhere cannot be the contiguous one.
        a_is_cut = step.problem.kind == "ragged_rows"
        b_is_cut = _second_half_is_unaligned(step) and not b.second_half
        addends = tuple(AddendPlan.of(addend, step) for addend in step.addends)
        return cls(step, plan(a, a_is_cut), plan(b, b_is_cut), two_planes, addends)

    def decoding(self) -> "Product | None":
        """The same with quantised weights read at their stored size, if a decoder can do that beside these tokens."""
        if self.step.problem.kind == "ragged_depth" or self.two_planes or self.a.dtype not in HALF:
            return None
        weights = OperandPlan.decoded(self.b.operand)
        # No cost model has constants for transposed weights, so they are decoded only where memory counts most.
        if weights is None and self.step.spares_memory and self.step.pairing == "single":
            weights = OperandPlan.decoded_turned(self.b.operand)
        # An addend's weights take the place of these in a stage, whose lines may be too short for the other major.
        addends = tuple(AddendPlan.of(addend, self.step, depth_major=True) for addend in self.step.addends)
        return self._replace(b=weights, addends=addends) if weights else None

    @property
    def must_decode(self) -> bool:
        """With few tokens, scratch of a weight's size is never worth it either, whatever a cost model says."""
        is_wanted = self.step.spares_memory or rows_per_group(self.step.problem) <= _MOST_DECODE_ROWS
        return is_wanted and self.decoding() is not None

    def spec(self, epilogue: EpiloguePlan) -> GemmSpec:
        step = self.step
        addends = tuple(AddendSpec(addend.a.spec, addend.b.spec, addend.side) for addend in self.addends)
        early_scales = tuple((scale, Access.of(step, scale.tensor)) for scale in step.early_scales)
        return GemmSpec(
            step.problem.kind, self.a.spec, self.b.spec, step.pairing, epilogue, self.two_planes, addends, early_scales
        )


class Chosen(NamedTuple):
    kernel: Any
    product: Product
    order: Order
