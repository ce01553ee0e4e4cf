"""Where an element of a tensor lies, as integer formulas.

The formulas use only operators, so the host runs them on NumPy index arrays and kernels on registers.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

ROWS = 0
COLUMNS = 1

FP8_BLOCK = 128  # The depth over which FP8 MMAs sum before their scales apply.

# An atom holds the scales of 128 rows by 4 blocks, a byte each.
ATOM_ROWS = 128
ATOM_BLOCKS = 4
ATOM_BYTES = 512
ATOM_SHAPE = (32, 4, 4)  # Its axes in memory: row % 32, row // 32, and block.
# Contiguous atoms are (groups, down, across, *ATOM_SHAPE). The fusions' *atom view* has those axes in this order.
ATOM_VIEW = (3, 4, 1, 5, 2, 0)
ATOM_VIEW_INVERSE = (5, 2, 4, 0, 1, 3)


class Position(NamedTuple):
    """An element, and the rows of the group that holds it. Rows count from the top of the whole tensor."""

    row: Any
    column: Any
    group: Any
    group_start: Any
    group_rows: Any


def ceil_div(a: Any, b: Any) -> Any:
    """`a / b`, rounded up."""
    return (a + (b - 1)) // b


def round_up(a: int, b: int) -> int:
    """The least multiple of `b` that is not below `a`."""
    return ceil_div(a, b) * b


def atom_counts(rows: int, depth: int, block: int) -> tuple[int, int]:
    """How many atoms hold the scales of a (rows, depth) operand: down, and across."""
    return ceil_div(rows, ATOM_ROWS), ceil_div(ceil_div(depth, block), ATOM_BLOCKS)


def _divide(index: Any, size: int) -> Any:
    """By a shift where that will do: the division of a signed register takes several instructions."""
    if size & (size - 1):
        return index // size
    return index >> (size.bit_length() - 1)


def _within_atom(row: Any, block: Any) -> Any:
    """The byte at (row % 32, row // 32, block) of `ATOM_SHAPE`. Both indices wrap around."""
    return (row & 31) * 16 + ((row >> 5) & 3) * 4 + (block & 3)


@dataclass(frozen=True)
class Layout:
    """Ordinary strides. One stored element may stand for a `block` of (rows, columns), as a scale does."""

    block: tuple[int, int] = (1, 1)

    @property
    def group_multiple(self) -> int:
        """What the first row of a ragged group must be a multiple of."""
        return self.block[ROWS]

    def transposed(self) -> "Layout":
        """The layout of the same memory, seen with rows and columns swapped."""
        return replace(self, block=self.block[::-1])

    def offset(self, at: Position, strides: Any) -> Any:
        """In elements from the start of the buffer. `strides` are down, across, and to the next group."""
        rows, columns = self.block
        return _divide(at.row, rows) * strides[0] + _divide(at.column, columns) * strides[1] + at.group * strides[2]


STRIDED = Layout()


@dataclass(frozen=True)
class Halves(Layout):
    """Two adjacent numbers a group, one for each half of `axis`. That axis's stride is the length of a half."""

    axis: int = ROWS

    def transposed(self) -> "Layout":
        return replace(self, axis=1 - self.axis)

    def offset(self, at: Position, strides: Any) -> Any:
        index = at.row if self.axis == ROWS else at.column
        in_second_half = ((strides[self.axis] - 1 - index) >> 63) & 1  # The sign, as a number.
        return in_second_half + at.group * strides[2]


@dataclass(frozen=True)
class Plane(Layout):
    """Always that one matrix of a stack."""

    index: int = 0

    def offset(self, at: Position, strides: Any) -> Any:
        return at.row * strides[0] + at.column * strides[1] + self.index * strides[2]


@dataclass(frozen=True)
class Periodic(Layout):
    """The first `period` columns, repeated across."""

    period: int = 64

    def offset(self, at: Position, strides: Any) -> Any:
        return at.row * strides[0] + (at.column & (self.period - 1)) * strides[1]


@dataclass(frozen=True)
class XorDiagonal(Layout):
    """Entry (r, r ^ distance) of a 16 x 16 matrix, r being the row within its run of 16."""

    distance: int = 0

    def offset(self, at: Position, strides: Any) -> Any:
        row = (at.row - at.group_start) & 15
        return row * strides[0] + (row ^ self.distance) * strides[1]


@dataclass(frozen=True)
class Atoms(Layout):
    """Scale-factor atoms. The strides step from atom to atom: down, across, and to the next group."""

    def offset(self, at: Position, strides: Any) -> Any:
        row = _divide(at.row, self.block[ROWS])
        column = _divide(at.column, self.block[COLUMNS])
        if self.block[ROWS] == 1:
            atom = (row >> 7) * strides[0] + (column >> 2) * strides[1] + _within_atom(row, column)
        else:  # Transposed: an atom is 4 blocks of rows by 128 columns.
            atom = (row >> 2) * strides[0] + (column >> 7) * strides[1] + _within_atom(column, row)
        return atom + at.group * strides[2]


@dataclass(frozen=True)
class GroupAtoms(Layout):
    """Scales of blocks of rows, each group in atoms of its own. `strides[0]` is the padded column count."""

    @property
    def group_multiple(self) -> int:
        return self.block[ROWS] * ATOM_BLOCKS

    def offset(self, at: Position, strides: Any) -> Any:
        span = self.group_multiple
        block = _divide(at.row - at.group_start, self.block[ROWS])
        atoms = _divide(at.group_rows + (span - 1), span)  # Along the group's rows.
        first = _divide(at.group_start, span) * ATOM_BLOCKS * strides[0]
        return first + self._within_group(at.column, block, atoms, strides)

    def _within_group(self, column: Any, block: Any, atoms: Any, strides: Any) -> Any:
        return ((column >> 7) * atoms + (block >> 2)) * ATOM_BYTES + _within_atom(column, block)


@dataclass(frozen=True)
class GroupAtomViews(GroupAtoms):
    """As `GroupAtoms`, but each group's six-axis atom view is itself contiguous."""

    def _within_group(self, column: Any, block: Any, atoms: Any, strides: Any) -> Any:
        line = ((column & 31) * 4 + ((column >> 5) & 3)) * (strides[0] >> 7) + (column >> 7)
        return (line * 4 + (block & 3)) * atoms + (block >> 2)


@dataclass(frozen=True)
class GroupTransposed(Layout):
    """Each group is a compact matrix with adjacent rows adjacent. `strides[0]` is the column count."""

    def offset(self, at: Position, strides: Any) -> Any:
        return at.group_start * strides[0] + at.column * at.group_rows + (at.row - at.group_start)
