"""`mma.sync` on a warp's registers."""

from collections.abc import Sequence

from ....formats.dtypes import BF16
from ..isa.dsl import Scalar, Var, ptx, registers


def multiply(dtype: str, accumulators: Sequence[Sequence[Var]], a: Sequence[list[Scalar]], b: Sequence[Scalar]) -> None:
    """One step of depth. `a` has four registers for each accumulator's strip, and `b` two for each eight columns."""
    name = "bf16" if dtype == BF16 else "f16"
    total = registers(0, 4)
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {total}, {registers(4, 4)}, {{$8, $9}}, {total};"
    for accumulator, strip in zip(accumulators, a, strict=True):
        for eight in range(len(b) // 2):
            cells = accumulator[4 * eight : 4 * eight + 4]
            results = ptx(text, *strip, *b[2 * eight : 2 * eight + 2], update=[cell.get() for cell in cells])
            for cell, value in zip(cells, results, strict=True):
                cell.set(value)
