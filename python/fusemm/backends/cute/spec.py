"""What every generation's GEMM is compiled from: dtypes, majors and the formula. No sizes and no values."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ...formats.dtypes import BITS
from ...formula.record import RUN, Pairing
from ...program.steps import Kind
from .core.constants import LINE_BYTES
from .core.order import Order
from .epilogue.plan import EpiloguePlan

PANEL = 64  # An operand that is not depth-major comes in panels of this many rows.


class AtomScales(NamedTuple):
    """Block scales along the depth, which lie in atoms."""

    dtype: str
    block: int


@dataclass(frozen=True)
class OperandSpec:
    """How the mainloop reads one operand."""

    dtype: str
    depth_major: bool
    indirect: bool = False
    gather: bool = False
    scales: AtomScales | None = None  # Applied in the mainloop.
    shuffled: bool = False  # Each 16 of depth hold their even pairs first, to meet FP8 weights read as whole words.

    @property
    def bits(self) -> int:
        return BITS[self.dtype]

    @property
    def line_depth(self) -> int:
        """The elements in a whole line of a stage."""
        return LINE_BYTES * 8 // self.bits


@dataclass(frozen=True)
class GemmSpec:
    kind: Kind
    a: OperandSpec
    b: OperandSpec
    pairing: Pairing
    epilogue: EpiloguePlan
    two_planes: bool = False  # Each operand is the sum of a high and a low plane; all products but low x low are taken.

    @property
    def gathers(self) -> bool:
        return self.a.gather or self.b.gather


class TileShape(NamedTuple):
    """A block's accumulator, and the depth that one stage adds to it."""

    m: int
    n: int
    depth: int
    pairing: Pairing

    @property
    def columns(self) -> int:
        """Of the problem, which is half as wide as the accumulator when columns pair up."""
        return self.n if self.pairing == "single" else self.n // 2

    def first_b_row(self, column: Any) -> Any:
        return column * 2 if self.pairing == "runs" else column

    def accumulator_run(self, run: Any, side: Any) -> Any:
        """Where in the accumulator one side of the problem's run lies, counting in runs."""
        if self.pairing == "runs":
            return 2 * run + side
        if self.pairing == "halves":
            return side * self.n // (2 * RUN) + run
        return run

    def unsupported_reason(self, b: OperandSpec) -> str | None:
        if self.columns % RUN or self.n > 256:
            return "the tile is not made of whole runs"
        adjacent_rows = self.columns if self.pairing == "halves" else self.n
        if not b.depth_major and adjacent_rows % PANEL:
            return f"an N-major operand comes in panels of {PANEL} columns"
        return None


class Choice(NamedTuple):
    """A wish for one generation's config. A mainloop that cannot meet it makes its own choice."""

    config: Any
    order: Order | None = None
