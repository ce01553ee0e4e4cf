"""What every generation's GEMM is compiled from: dtypes, majors and the formula. No sizes and no values."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ...formats.dtypes import BITS
from ...formats.layouts import COLUMNS, Atoms, Layout
from ...formula.record import RUN, Pairing
from ...program.steps import EarlyScale, Kind, View
from .core.constants import LINE_BYTES, PIECE_BYTES
from .core.order import Order
from .epilogue.plan import Access, EpiloguePlan

PANEL = 64  # An operand that is not depth-major comes in panels of this many rows.


class Blocks(NamedTuple):
    """How an operand's scales or zero points lie: one number for each block of it."""

    dtype: str
    layout: Layout
    varies: bool = True  # Along the depth.
    groups_share_rows: bool = False  # Of atoms: the groups are slices of one matrix's depth.

    @classmethod
    def of(cls, view: View | None) -> "Blocks | None":
        if view is None:
            return None
        down, across, between = view.strides
        return cls(view.dtype, view.layout, across != 0, isinstance(view.layout, Atoms) and 0 < between < down)

    @property
    def block(self) -> int:
        """Along the depth."""
        return self.layout.block[COLUMNS]

    @property
    def in_atoms(self) -> bool:
        return isinstance(self.layout, Atoms)


@dataclass(frozen=True)
class OperandSpec:
    """How the mainloop reads one operand."""

    dtype: str
    depth_major: bool
    indirect: bool = False
    gather: bool = False
    scales: Blocks | None = None  # Applied in the mainloop.
    shuffled: bool = False  # Each 16 of depth hold their even pairs first, to meet FP8 weights read as whole words.
    zero_points: Blocks | None = None
    zero_point: int = 0  # Of every element, if there are no `zero_points`.
    piece_bytes: int = PIECE_BYTES  # What lines start on a multiple of. With less than 16, TMA cannot load them.
    apart: bool = False  # The two halves of a pairing are two arrays.

    @property
    def bits(self) -> int:
        return BITS[self.dtype]

    @property
    def is_turned(self) -> bool:
        """Whether it is quantised, and stored transposed."""
        return self.bits < 16 and not self.depth_major

    @property
    def line_depth(self) -> int:
        """The elements in a whole line of a stage."""
        return LINE_BYTES * 8 // self.bits


class AddendSpec(NamedTuple):
    """See `Addend`."""

    a: OperandSpec
    b: OperandSpec
    side: int | None


@dataclass(frozen=True)
class GemmSpec:
    kind: Kind
    a: OperandSpec
    b: OperandSpec
    pairing: Pairing
    epilogue: EpiloguePlan
    two_planes: bool = False  # Each operand is the sum of a high and a low plane; all products but low x low are taken.
    addends: tuple[AddendSpec, ...] = ()
    early_scales: tuple[tuple[EarlyScale, Access], ...] = ()

    @property
    def starts_with_addends(self) -> bool:
        """Otherwise any addends come last, as the product's scales must not reach them."""
        return bool(self.addends) and not self.early_scales

    @property
    def weights(self) -> list[OperandSpec]:
        """Every B."""
        return [self.b, *(addend.b for addend in self.addends)]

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

    def unsupported_reason(self, *weights: OperandSpec) -> str | None:
        if self.columns % RUN or self.n > 256:
            return "the tile is not made of whole runs"
        adjacent_rows = self.columns if self.pairing == "halves" else self.n
        if adjacent_rows % PANEL and not all(b.depth_major for b in weights):
            return f"an N-major operand comes in panels of {PANEL} columns"
        return None


class Choice(NamedTuple):
    """A wish for one generation's config. A mainloop that cannot meet it makes its own choice."""

    config: Any
    order: Order | None = None
