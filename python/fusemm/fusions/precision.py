"""`precision="fp8"` in the block-scaled fusions."""

from ..program import fp8
from ..program.call import Call
from ..program.steps import Operand


def in_precision(call: Call, a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """The operands to multiply: as they are, or converted to E4M3 with scales that Hopper's FP8 MMAs can work under."""
    if call.choice("precision", (None, "fp8")) is None:
        return a, b
    if not a.scales:
        call.fail("precision", "must be None unless the inputs are block-scaled")
    if not all(a.values.shape + b.values.shape):
        return a, b
    return fp8.tokens_in_fp8(call, a), fp8.weight_in_fp8(call, b)
