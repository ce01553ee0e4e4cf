"""`mma.sync` on a warp's registers."""

from collections.abc import Sequence

from ....formats.dtypes import BF16, E4M3, F16
from ..isa.dsl import Scalar, Var, ptx, registers

# Each takes 32 bytes of depth, which lie alike in the registers.
_TYPES = {BF16: ("bf16", 16), F16: ("f16", 16), E4M3: ("e4m3", 32)}


def multiply(dtype: str, accumulators: Sequence[Sequence[Var]], a: Sequence[list[Scalar]], b: Sequence[Scalar]) -> None:
    """One step of depth. `a` has four registers for each accumulator's strip, and `b` two for each eight columns."""
    name, depth = _TYPES[dtype]
    operation = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{name}.{name}.f32"
    total = registers(0, 4)
    text = f"{operation} {total}, {registers(4, 4)}, {{$8, $9}}, {total};"
    for accumulator, strip in zip(accumulators, a, strict=True):
        for eight in range(len(b) // 2):
            cells = accumulator[4 * eight : 4 * eight + 4]
            results = ptx(text, *strip, *b[2 * eight : 2 * eight + 2], update=[cell.get() for cell in cells])
            for cell, value in zip(cells, results, strict=True):
                cell.set(value)
