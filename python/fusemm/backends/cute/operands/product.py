"""A step's product as one mainloop will read it, and what a generation of GPU answers when asked to run it."""

from typing import Any, NamedTuple

from ....formats.dtypes import BF16, F32, FP8, HALF
from ....program.steps import FusedStep, Operand
from ..core.order import Order, rows_per_group
from ..epilogue.plan import EpiloguePlan
from ..spec import GemmSpec
from .copies import OperandPlan

_MOST_DECODE_ROWS = 256  # In a group.


def operands_of(step: FusedStep) -> tuple[Operand, Operand]:
    assert step.a and step.b
    return step.a, step.b


class Product(NamedTuple):
    step: FusedStep
    a: OperandPlan
    b: OperandPlan
    two_planes: bool = False

    @classmethod
    def plain(cls, step: FusedStep, *, has_tma: bool) -> "Product":
        """Both operands in a dtype that the MMAs take. GPUs with TMA also have MMAs for FP8 and tf32."""
        a, b = operands_of(step)
        dtype = a.values.dtype
        if dtype in FP8:
            is_native = has_tma and not a.scales and not b.scales and b.values.dtype == dtype
        else:
            is_native = dtype in HALF or (dtype == F32 and has_tma and step.tf32)
        two_planes = dtype == F32 and not is_native
        dtype = dtype if is_native else BF16

        def plan(operand: Operand, rows_are_cut: bool) -> OperandPlan:
            by_copies = not has_tma or operand.gather is not None  # `cp.async` moves whole pieces of 16 bytes.
            return OperandPlan.plain(operand, step.problem, dtype, rows_are_cut, whole_pieces=by_copies)

        # TMA boxes start on 16-byte boundaries, so an axis that is cut anywhere cannot be the contiguous one.
        a_is_cut = step.problem.kind == "ragged_rows"
        b_is_cut = step.pairing == "halves" and step.problem.columns % 8 != 0 and not b.second_half
        return cls(step, plan(a, a_is_cut), plan(b, b_is_cut), two_planes)

    def decoding(self) -> "Product | None":
        """The same with quantised weights read at their stored size, if a decoder can do that beside these tokens."""
        if self.step.problem.kind == "ragged_depth" or self.two_planes or self.a.dtype not in HALF:
            return None
        weights = OperandPlan.decoded(self.b.operand)
        return self._replace(b=weights) if weights else None

    @property
    def must_decode(self) -> bool:
        """With so few tokens, scratch of a weight's size is never worth it, whatever a cost model says."""
        return rows_per_group(self.step.problem) <= _MOST_DECODE_ROWS and self.decoding() is not None

    def spec(self, epilogue: EpiloguePlan) -> GemmSpec:
        return GemmSpec(self.step.problem.kind, self.a.spec, self.b.spec, self.step.pairing, epilogue, self.two_planes)


class Chosen(NamedTuple):
    kernel: Any
    product: Product
    order: Order
